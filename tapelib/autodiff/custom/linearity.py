"""Whether a user's rule is linear in the derivatives that it is given.

Only then is one mode the transpose of the other, and the rule of a sum the sum of the rules. Most
rules apply nothing but linear ops, which settles it at any magnitude. One that does more may be
linear all the same, if it only guards against NaN or rescales a system, so that one is tried.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapelib.core.chain import Chain, Recorder
from tapelib.core.devices import devices
from tapelib.core.keys import Key, Keys
from tapelib.core.looks import ONLOOKERS
from tapelib.core.op import OUT, Array, Op, Params, Values
from tapelib.core.opaque import Opaque, contents
from tapelib.core.operands import is_inexact
from tapelib.core.storage import ensure_key
from tapelib.core.tensor import Tensor, wrap
from tapelib.ops.declaring.rules import Linear

Derivatives = Sequence[Tensor | None]
Rule = Callable[[list[Any]], Derivatives]

# A rule may solve a system by iteration, and then is linear only to its solver's tolerance.
_TOLERANCE = 1e-4


class Audit(Recorder):
    """Follows what a rule makes of its derivatives. `is_linear` holds if every use of them is."""

    def __init__(self) -> None:
        super().__init__()
        self.is_linear = True

    def run(self, rule: Rule, given: list[Tensor]) -> Derivatives:
        for x in filter(is_inexact, given):
            self.file(ensure_key(x), True)
        look = self._look
        try:
            ONLOOKERS.append(look)
            results = self.around(rule, [wrap(x._value, x._key) for x in given])
        finally:
            ONLOOKERS.remove(look)
        for y in results:
            self.is_linear &= y is None or self.tracks(y._key) or _is_zero(y._value)
        return results

    def tracks(self, key: Key | None) -> bool:
        return self.note_on(key) is not None

    def _look(self, keys: Keys, values: Values, by_op: bool) -> None:
        self.is_linear &= not any(map(self.tracks, keys))

    def record(
        self, outer: Chain, op: Op, keys: Keys, values: Values, params: Params, out: Any
    ) -> None:
        if places := [position for position, key in enumerate(keys) if self.tracks(key)]:
            self.is_linear = self.is_linear and _is_linear_in(op, places, values)
            self.file_outputs(op, out)


def _is_linear_in(op: Op, places: list[int], values: Values) -> bool:
    if isinstance(op, Linear) or "additive" in op.traits:
        # In a linear op, an operand without a transpose is an index or a mask.
        return all(
            position in places or (isinstance(op, Linear) and not op.pull(position)) or _is_zero(x)
            for position, x in enumerate(values)
        )
    if len(places) > 1 or op.several_outputs:
        return False
    # A product or a solve, whose slope in this operand depends on the other operands alone.
    reads = set(op.reads(places[0]))
    first_operand = 1 + op.param_count
    has_factor = any(place >= first_operand for place in reads)
    return has_factor and reads.isdisjoint({OUT, first_operand + places[0]})


def _is_zero(value: Array) -> bool:
    return not (isinstance(value, Opaque) or np.any(value))


def filled(like: Key, numbers: Array) -> Tensor:
    """A made-up derivative for the array with this key."""
    dummy = wrap(np.full(like.shape, numbers).astype(like.dtype)[()])
    # An ordinary dummy for a parallel tensor would get the sum of the components' derivatives.
    return wrap(devices().arrived(dummy, like)._value) if hasattr(like, "place") else dummy


class Trial:
    """Tries a rule on random derivatives, and judges the results that are `wanted`."""

    def __init__(self, rule: Rule, likes: Sequence[Key], wanted: Sequence[bool]) -> None:
        self.rule, self.likes, self.wanted = rule, likes, wanted
        self.random = np.random.default_rng(0)
        self.probe = [
            self.random.uniform(1, 2, like.shape) * self.random.choice([-1, 1], like.shape)
            for like in likes
        ]
        self.results = self._apply(self.probe)
        formats = [np.finfo(like.dtype) for like in likes if is_inexact(like)] or [np.finfo(float)]
        self.eps = max(float(each.eps) for each in formats)
        # Beyond any bound that is meant to bite, but with a square that does not overflow.
        self.large = 2.0 ** min(40, *[each.maxexp // 2 - 1 for each in formats])

    def is_linear(self) -> bool:
        return self._is_homogeneous() and self._is_additive()

    def _is_homogeneous(self) -> bool:
        """Whether it commutes with scaling, which by a power of two rounds nothing."""
        for factor in (self.large, -self.large, self.large**-0.25):
            scaled = self._apply([factor * x for x in self.probe])
            if not self._cancel([1 / factor, -1], scaled, self.results):
                return False
        return True

    def _is_additive(self) -> bool:
        # Its largest entries are where the probe has its smallest, for a rule that picks those.
        other = [(3 - abs(x)) * self.random.choice([-1, 1], np.shape(x)) for x in self.probe]
        total = self._apply([x + y for x, y in zip(self.probe, other, strict=True)])
        return self._cancel([1, 1, -1], self.results, self._apply(other), total)

    def is_transposed(self, seeds: Derivatives, transposed: Derivatives) -> bool:
        """Whether ⟨rule(probe), seeds⟩ = ⟨probe, transposed⟩, for each example of a batch."""
        given = list(map(filled, self.likes, self.probe))
        products = [*_products(self.results, seeds), *[-x for x in _products(given, transposed)]]
        sizes = [abs(_raw(seed)) for seed in seeds if seed is not None and is_inexact(seed)]
        allowed = self._allowed(sum(_total(abs(x)) for x in products), sum(map(_total, sizes)))
        return not np.any(_numbers(abs(sum(map(_total, products))) - allowed) > 0)

    def is_blind(self) -> bool:
        """Whether all its results are zero, which shows nothing of what it does elsewhere."""
        return not any(np.any(_numbers(y)) for y in self.results if y is not None)

    def _apply(self, probe: list[Array]) -> Derivatives:
        with np.errstate(all="ignore"):
            return self.rule(list(map(filled, self.likes, probe)))

    def _cancel(self, weights: list[float], *runs: Derivatives) -> bool:
        for results in itertools.compress(zip(*runs, strict=True), self.wanted):
            with np.errstate(all="ignore"):
                pairs = zip(np.array(weights), results, strict=True)
                terms = [weight * _numbers(y) for weight, y in pairs if y is not None]
                sizes = [np.max(abs(x), initial=0, where=np.isfinite(x)) for x in terms]
                error = abs(np.asarray(sum(terms)))
            if np.any(np.isfinite(error) & (error > self._allowed(sum(sizes), 1))):
                return False
        return True

    def _allowed(self, size: Array, unit: Array) -> Array:
        """Terms that cancel or underflow leave an error that is no share of the result."""
        return max(_TOLERANCE, 16 * self.eps) * size + self.eps * unit


def _products(lefts: Derivatives, rights: Derivatives) -> list[Array]:
    pairs = [(x, y) for x, y in zip(lefts, rights, strict=True) if x is not None and y is not None]
    return [
        np.real(np.conj(_raw(x)) * _raw(y)) for x, y in pairs if is_inexact(x) and is_inexact(y)
    ]


def _total(terms: Array) -> Array:
    """The sum, also over the components of a parallel tensor."""
    total = np.sum(terms)
    return devices().arrived(total, None) if isinstance(total, Tensor) else total


def _raw(tensor: Tensor) -> Array:
    """For a check that no recorder need see."""
    return wrap(tensor._value) if isinstance(tensor._value, Opaque) else tensor._value


def _numbers(x: Array) -> Array:
    return contents(x._value) if isinstance(x, Tensor) else x


def is_linear(rule: Rule, likes: Sequence[Key], count: int) -> bool:
    """For a rule with `count` results, which may be code for plain arrays."""
    audit = Audit()
    try:
        audit.run(rule, [filled(like, 1) for like in likes])
    except Exception:  # Code for plain arrays fails on a tracked tensor in any number of ways.
        audit.is_linear = False
    if audit.is_linear:
        return True
    trial = Trial(rule, likes, [True] * count)
    return trial.is_linear() and not trial.is_blind()
