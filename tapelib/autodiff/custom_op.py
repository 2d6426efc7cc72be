"""`CustomOp`: one call of something whose rules the user wrote.

`record_operation`, `custom_gradient`, `primitive` and `recompute_grad` all come down to this.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from tapelib import nest
from tapelib.autodiff.backward import backward
from tapelib.autodiff.batcher import Batcher
from tapelib.autodiff.per_example import batcher_of, joined, results_per_example
from tapelib.autodiff.tape import Tape
from tapelib.core.chain import Chain, current
from tapelib.core.conversions import DIFFERENTIATING_RULE
from tapelib.core.dispatch import dispatch, pack, unpack
from tapelib.core.keys import Key, Keys
from tapelib.core.op import Array, Op, Params, Plan, Pull, Saved, Values
from tapelib.core.opaque import contents
from tapelib.core.operands import as_tensor, is_inexact, is_opaque
from tapelib.core.placement import RUNTIME, key_for
from tapelib.core.storage import ensure_key
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import ConversionError, InvalidTypeError, InvalidValueError, NoRuleError
from tapelib.ops.fitting import fit_tangent

# rule(op, derivatives, saved) takes a Tensor or None per output and returns a derivative or None
# per input, or the other way round for forward mode.
CustomRule = Callable[["CustomOp", list[Any], Saved], Sequence[Any]]


class CustomOp(Op):
    """Either rule may be None, and is then derived from the other."""

    differentiable = several_outputs = custom = True
    # True if the rules only run the user's function again, and differentiate that.
    replays = False

    def __init__(
        self,
        name: str,
        backward: CustomRule | None,
        forward: CustomRule | None,
        reads_values: bool = False,
    ) -> None:
        super().__init__(name, _no_kernel)
        if RUNTIME and backward:
            backward = RUNTIME[0].refusing_collectives(backward)
        self.backward, self.forward = backward, forward
        self.reads_values = reads_values
        self.inputs: list[Key] = []

    def record(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> tuple[Tensor, ...]:
        """Tell the recorders that `inputs` gave `outputs`, and return those under new keys."""
        if not outputs:
            return ()
        try:
            results = tuple(as_tensor(output)._value for output in outputs)
        except InvalidTypeError as error:
            raise InvalidTypeError(
                f"Every output of {self.name} must be an array. {error}"
            ) from None
        unpacked = list(map(unpack, inputs))
        values, keys = tuple(pair[0] for pair in unpacked), [pair[1] for pair in unpacked]
        self.inputs = [key_for(x) for x in map(_with_shape, values)]
        self.kernel = lambda *_: results
        try:
            return dispatch(current(), self, keys, values, ())
        finally:
            # The tape keeps this op, which must not keep the results.
            self.kernel = _no_kernel

    def meets_batcher(
        self, batcher: Batcher, outer: Chain, keys: Keys, values: Values, params: Params
    ) -> Any:
        """To the recorders outside, a batch of calls is one call whose rules are batched."""
        results = self.kernel()
        if not any(map(batcher.owns, (*values, *results))):
            return dispatch(outer, self, keys, values, params)

        def batched(rule: Callable[..., Any], likes: Sequence[Key]) -> CustomRule:
            def on_examples(op: CustomOp, derivatives: list[Any], saved: Saved) -> list[Any]:
                found = batcher.run(rule, *nest.map_leaves(_example(batcher), (derivatives, saved)))
                return [
                    batcher.whole(result) if result is not None and is_inexact(like) else None
                    for result, like in zip(found, likes, strict=True)
                ]

            return on_examples

        outputs = [Key(result.shape, result.dtype) for result in results]
        whole = CustomOp(
            self.name,
            self.backward and batched(self.vjp, self.inputs),
            self.forward and batched(functools.partial(self.jvp, out=outputs), outputs),
            self.reads_values,
        )
        # Even a shared input is repeated, so that the rule gives each example's share of it.
        arrays = [list(map(wrap, results)), list(map(pack, values, keys))]
        return batcher.examples(
            outer.run(lambda: whole.record(*[list(map(batcher.whole, part)) for part in arrays]))
        )

    def reads(self, position: int) -> Collection[int]:
        return ()

    def plan(self, tracked: tuple[bool, ...]) -> Plan:
        keep = self.reads_values
        return Plan(super().plan(tracked).steps, keep, (keep,) * len(tracked))

    def pull(self, position: int) -> Pull:
        return lambda gradients, saved, like: gradients[position]

    def common(self, cotangents: Sequence[Array], saved: Saved) -> list[Array]:
        results = self.vjp(cotangents, saved)
        if RUNTIME:
            results = [
                g if g is None else RUNTIME[0].arrived(g, key)
                for g, key in zip(results, self.inputs, strict=True)
            ]
        if current().observed():
            return results
        # As views, which nobody takes for arrays that the walk made and may give away.
        return [None if result is None else result._value[...] for result in results]

    def vjp(self, cotangents: Sequence[Array], saved: Saved) -> list[Tensor | None]:
        gradients = [None if g is None else _own_tensor(g) for g in cotangents]
        if self.backward is not None:
            return self._call(self.backward, gradients, saved, self.inputs, "input")
        outputs = [Key(out.shape, out.dtype) for out in saved[0]]
        return self._transposed(
            Tape(), lambda dummies: self.jvp(dummies, saved, outputs), self.inputs, gradients
        )

    def jvp(self, tangents: Sequence[Array | None], saved: Saved, out: Any) -> list[Tensor | None]:
        assert self.forward is not None
        given = [None if tangent is None else _own_tensor(tangent) for tangent in tangents]
        return self._call(self.forward, given, saved, out, "output")

    def jvp_from_backward(
        self, tape: Tape, tangents: Sequence[Tensor | None], saved: Saved, outputs: list[Key]
    ) -> list[Tensor | None]:
        if RUNTIME:
            # Their own keys learn where they are only when all the recorders are done.
            outputs = [key_for(as_tensor(y)._value) for y in saved[0]]
        return self._transposed(tape, lambda dummies: self.vjp(dummies, saved), outputs, tangents)

    def zeros_for_absent(self, tangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        """`tangents`, in which every float or complex input has one."""
        return [
            _zeros(like) if t is None and is_inexact(like) else t
            for t, like in zip(tangents, self.inputs, strict=True)
        ]

    def _call(
        self, rule: CustomRule, given: list[Any], saved: Saved, likes: Sequence[Key], role: str
    ) -> list[Tensor | None]:
        token = DIFFERENTIATING_RULE.set(current().active_recorders())
        batcher = batcher_of((given, saved)) if current().interceptor else None
        try:
            # The rule may write to what it is given, and may have to be given it again.
            returned = rule(self, nest.map_leaves(as_tensor, given) if batcher else given, saved)
        except Exception:
            # Code for plain arrays fails on a batched tensor in any number of ways.
            if batcher is None:
                raise
            returned = None
        finally:
            DIFFERENTIATING_RULE.reset(token)
        if returned is None:
            assert batcher is not None
            return self._call_per_example(rule, (given, saved), likes, role, batcher)
        kind = "gradient" if role == "input" else "tangent"
        if len(returned) != len(likes):
            raise InvalidValueError(
                f"The rule of {self.name} returned {len(returned)} {kind}s for {len(likes)} "
                f"{role}s. Return one for each, with None for those that have none."
            )
        results = [None if result is None else as_tensor(result) for result in returned]
        for position, (result, like) in enumerate(zip(results, likes, strict=True)):
            if result is not None and result.shape != like.shape and is_inexact(like):
                raise InvalidValueError(
                    f"The rule of {self.name} returned a {kind} of shape {result.shape} for "
                    f"{role} {position}, which has shape {like.shape}. They must be equal."
                    + (" Sum it over the axes that were broadcast." if role == "input" else "")
                )
        return results

    def _call_per_example(
        self, rule: CustomRule, arguments: Any, likes: Sequence[Key], role: str, batcher: Batcher
    ) -> list[Tensor | None]:
        def call(example: Any) -> list[Tensor | None]:
            return self._call(rule, example[0], example[1], likes, role)

        rows = results_per_example(f"The rule of {self.name}", call, arguments, batcher)
        return [
            joined(self.name, [_zeros(like) if x is None else x for x in column], batcher)
            if is_inexact(like) and any(x is not None for x in column)
            else None
            for column, like in zip(zip(*rows, strict=True), likes, strict=True)
        ]

    def _transposed(
        self,
        tape: Tape,
        rule: Callable[[list[Any]], list[Tensor | None]],
        likes: Sequence[Key],
        seeds: Sequence[Tensor | None],
    ) -> list[Tensor | None]:
        """Apply the transpose of `rule` to `seeds`, which turns either mode into the other.

        A rule is linear in the derivatives that it is given, and the gradient of a linear function
        is its transpose, at whatever point it is taken. So this takes it at dummy ones.
        """
        dummies = [_on_device_of(like, wrap(np.ones(like.shape, like.dtype)[()])) for like in likes]
        keys = [ensure_key(dummy) for dummy in dummies]
        for key in keys:
            tape.watch(key)
        tape.enter()
        try:
            results = rule(list(map(as_tensor, dummies)))
        except (ConversionError, NoRuleError) as error:
            raise self._underivable("cannot be differentiated") from error
        finally:
            tape.exit()

        pairs = [
            (result, fit_tangent(seed, ensure_key(result)))
            for result, seed in zip(results, seeds, strict=True)
            if result is not None and seed is not None and is_inexact(seed) and is_inexact(result)
        ]
        entries = tape.take_entries((), tape.watched_ids)
        transposed = backward(entries, [(ensure_key(y), seed) for y, seed in pairs], keys)
        # At ones the sums may cancel, as softmax's do, and then say nothing.
        if not _agree(results, seeds, dummies, transposed):
            others = [_on_device_of(like, _scattered(like)) for like in likes]
            if not _agree(rule(list(map(as_tensor, others))), seeds, others, transposed):
                raise self._underivable(
                    "is not linear in the derivative it is given, or detaches it"
                )
        return transposed

    def _underivable(self, reason: str) -> NoRuleError:
        given, missing = ("reverse", "forward") if self.forward is None else ("forward", "reverse")
        return NoRuleError(
            f"{self.name} has no {missing} rule, and none can be derived from its {given} rule, "
            f"which {reason}. Write that rule with NumPy functions on the tensors themselves, or "
            "give both rules: tl.primitive(fn, vjp=..., jvp=...)."
        )


def _agree(
    results: Sequence[Tensor | None],
    seeds: Sequence[Tensor | None],
    given: Sequence[Tensor],
    transposed: Sequence[Tensor | None],
) -> bool:
    """Whether ⟨rule(given), seeds⟩ = ⟨given, transposed⟩, as it must be for a linear rule."""

    def terms(lefts: Sequence[Any], rights: Sequence[Any]) -> list[Array]:
        pairs = [
            (x, y) for x, y in zip(lefts, rights, strict=True) if x is not None and y is not None
        ]
        return [
            np.real(np.conj(_raw(x)) * _raw(y)) for x, y in pairs if is_inexact(x) and is_inexact(y)
        ]

    products = [*terms(results, seeds), *[-term for term in terms(given, transposed)]]
    excess = abs(sum(map(_total, products))) - 1e-4 * sum(_total(abs(term)) for term in products)
    return not np.any(contents(as_tensor(excess)._value) > 0)


def _total(terms: Array) -> Array:
    """The sum, also over the components of a parallel tensor."""
    total = np.sum(terms)
    return RUNTIME[0].arrived(total, None) if RUNTIME and isinstance(total, Tensor) else total


def _raw(tensor: Tensor) -> Array:
    """For a check that no recorder need see."""
    return wrap(tensor._value) if is_opaque(tensor) else tensor._value


def _on_device_of(like: Key, dummy: Tensor) -> Tensor:
    """An ordinary dummy for a parallel tensor would get the sum of the components' derivatives."""
    return wrap(RUNTIME[0].arrived(dummy, like)._value) if hasattr(like, "place") else dummy


def _scattered(like: Key) -> Tensor:
    return wrap(np.random.default_rng(0).uniform(-4, -1, like.shape).astype(like.dtype)[()])


def _zeros(like: Key) -> Tensor:
    return wrap(np.zeros(like.shape, like.dtype)[()])


def _with_shape(value: Array) -> Array:
    return value if hasattr(value, "shape") else np.asarray(value)


def _example(batcher: Batcher) -> Callable[[Array], Tensor]:
    return lambda whole: batcher.example(_own_tensor(whole))


def _no_kernel(*values: Array) -> Any:
    raise AssertionError("a custom op is recorded once, by CustomOp.record")


def _own_tensor(derivative: Array) -> Tensor:
    """A tensor that a rule may write to without harm to anybody else's."""
    return as_tensor(derivative) if isinstance(derivative, Tensor) else wrap(derivative)
