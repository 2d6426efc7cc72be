"""Points at which an op has no derivative, although the function around it may have one.

`sqrt(x) ** 2` has the slope 1 at 0, where the chain rule gives zero times infinity. An op declares
such points by a function of `saved`, which returns one of the classes here, or None.
`tapelib.autodiff.limits` does the rest.

At a `Removable` point the op's forward rule has the form

    tangent = regular(t) + turned(numerator(t) / gap)

where the gap is zero: it is the root itself, a length, or the difference of two eigenvalues. If
the whole function is smooth, the factor that later ops give to the quotient vanishes with the gap.
L'Hôpital's rule then finds the limit: move the op's output by a small *offset*, and divide the rate
at which that factor changes by the rate at which the gap does.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tapelib.core.chain import EMPTY, Tracing
from tapelib.core.devices import Placed, placed_in
from tapelib.core.dispatch import apply
from tapelib.core.op import Array
from tapelib.core.opaque import Opaque, contents
from tapelib.core.operands import as_tensor
from tapelib.core.tensor import Tensor, wrap
from tapelib.ops.declaring.rules import Elementwise
from tapelib.ops.declaring.zero_wins import over, times
from tapelib.ops.elementwise.doubt import DOUBT, doubt
from tapelib.ops.elementwise.logic import where

# An item for each operand, or for each output. None stands for zero.
Arrays = Sequence[Array]
# The op's ordinary forward rule.
Push = Callable[[Arrays], Arrays]


def is_traced(array: Array) -> bool:
    value = array._value if isinstance(array, Tensor) else array
    while isinstance(value, Opaque) and value.owner is not None:
        if isinstance(value.owner, Tracing):
            return True
        value = value.data
    return False


def may_hold(flags: Array) -> bool:
    """Whether any flag is true, for any example of a batch or in any call of a graph."""
    if not isinstance(flags, Tensor):
        return bool(np.count_nonzero(flags))
    if is_traced(flags):
        return True
    if (placed := placed_in(flags._value)) is None:
        return bool(np.count_nonzero(contents(flags._value)))
    # The whole batch at once, on its device.
    found = as_tensor(EMPTY.run(np.any, wrap(placed)))._value
    return found.is_true() if isinstance(found, Placed) else bool(found)


def detached(array: Array) -> Array:
    return wrap(array._value) if isinstance(array, Tensor) else array


def tolerance(like: Array) -> float:
    """Two routes to one number may lose half of its digits."""
    return 16 * float(np.finfo(like.dtype).eps) ** 0.5


def differ(a: Array, b: Array) -> Array:
    """Where two estimates differ by more than rounding. A NaN differs from nothing."""
    size = np.max(where(np.isfinite(a), abs(a), 0), initial=0)
    return abs(a - b) > tolerance(a) * size


_UNKNOWN_SLOPE = Elementwise(
    "unknown_slope", lambda x: x * 0, [lambda: DOUBT], (times, over), promote=False
)
_UNKNOWN_SLOPE.singularity, _UNKNOWN_SLOPE.is_steep = lambda out, x: _Jump(np.True_, None), True


def unknown_slope(x: Array, flags: Array = np.True_) -> Array:
    """Zeros whose derivative by the flagged entries of `x` is NaN."""
    return apply(_UNKNOWN_SLOPE, where(flags, x, 0))


class Pole:
    """Entries at which the slope by an `operand`, or by any, is infinite, with no limit in reach.

    `lives` are false where a cotangent is zero whatever the inputs are, and None if all of it is.
    """

    # False if only derivatives of second and higher order are at stake.
    is_steep = True
    # True if its own rules are right, and it only has to move in step with other ops.
    is_passive = False
    # If so, a smooth factor that is zero wins over its slope: that of x * sqrt(x) is zero.
    is_continuous = True
    # Whether a factor that ought to vanish with the gap may be a rounding error instead.
    is_inexact = False

    def __init__(self, flags: Array, operand: int | None = 0, output: int = 0) -> None:
        self.flags, self.operand, self.output = flags, operand, output

    def matters(self, tracked: Sequence[bool], forward: bool) -> bool:
        return (self.operand is None or tracked[self.operand]) and may_hold(self.flags)

    def is_left(self, tangents: Arrays) -> bool:
        """False if the operand stays on the pole, as `rate * t` does at t = 0."""
        if type(self) is not Pole or self.operand is None:
            return True
        moves = tangents[self.operand] != 0
        # The flag of a determinant stands for a whole matrix.
        return may_hold(self.flags & (moves if self.output == 0 else np.any(moves, (-2, -1))))

    def reached(self, lives: Arrays) -> Array:
        """The singular entries on which a result can depend."""
        live = lives[self.output]
        return np.False_ if live is None else both(self.flags, live)

    def doubted(self, gs: Arrays, lives: Callable[[], Arrays]) -> Arrays:
        """The cotangents, with NaN where the ordinary rule could give a wrong number."""
        gs = list(gs)
        g: Array = gs[self.output]
        zeros = np.True_ if self.is_inexact else g == 0
        # In a graph the flags are unknown, but the cotangent of a sum is not.
        suspects = both(self.flags, zeros) if may_hold(zeros) else np.False_
        live = lives()[self.output] if may_hold(suspects) else None
        if live is not None and may_hold(suspects := both(suspects, live)):
            gs[self.output] = where(suspects, doubt(g), g)
        return gs

    def doubted_share(self, share: Array, position: int, lives: Arrays) -> Array:
        """The same for an operand's share, if it is not steep: its slope may be zero, and win."""
        return where(self.reached(lives), doubt(share), share)

    def doubted_tangents(self, results: Arrays, tangents: Arrays) -> Arrays:
        """The same for the results of the ordinary forward rule."""
        results = list(results)
        t: Array = results[self.output]
        results[self.output] = where(self.flags & (t != 0), doubt(t), t)
        return results

    def with_unknown_curvature(self, results: Arrays, tangents: Arrays) -> Arrays:
        """The results, with NaN for their derivative where the slope has only met a zero."""
        results = list(results)
        t: Array = results[self.output]
        results[self.output] = t + unknown_slope(t, self.flags & (t == 0))
        return results


def both(a: Array, b: Array) -> Array:
    """`a & b`, which adds no node to a graph if one of them is just True."""
    return b if a is np.True_ else a if b is np.True_ else a & b


def pole(distance: Array, operand: int | None = 0) -> Pole | None:
    """The pole at the zeros of `distance`, which is None if no rule is going to read it."""
    return None if _is_clear(distance) else Pole(distance == 0, operand)


class _Jump(Pole):
    is_continuous = False


def jump(distance: Array) -> Pole | None:
    """The same for an angle, whose value at the origin depends on the way there."""
    return None if _is_clear(distance) else _Jump(distance == 0, None)


def infinity(out: Array, x: Array) -> Pole | None:
    """The pole at which the output is infinite, for an op that has no other way to get there."""
    return None if type(out) is not Tensor and not np.isinf(out).any() else Pole(np.isinf(out))


def _is_clear(distance: Array) -> bool:
    if type(distance) is np.ndarray:
        return np.count_nonzero(distance) == distance.size
    return distance is None or (type(distance) is not Tensor and distance != 0)


class Removable(Pole):
    """Entries at which the limit can be taken. Numerators, gaps and quotients come in lists."""

    # False if it may leave the point in any way, whatever its operands do.
    follows_path = True

    def follow(self, velocities: Arrays, accelerations: Arrays, path: int) -> Arrays:
        """The offsets of the outputs, beyond the regular ones, when the operands move like this.

        Two ops that meet the same point must leave it in step, as they do along any real path.
        """
        raise NotImplementedError

    def is_still(self, offsets: Arrays) -> bool:
        """Whether the path that gave these offsets stays on the point."""
        return self.follows_path and not may_hold(offsets[0] != 0)

    def has_to_guess(self, is_differentiated: bool) -> bool:
        """Whether in forward mode the tangents may not tell how it leaves the point."""
        return not self.follows_path

    def guess(self, offsets: Arrays, path: int, seed: int) -> tuple[Arrays, Array]:
        """Offsets in place of those that are zero, and what to add to the numerators there.

        Paths 1 and 2 only check that the guess does not matter, and need numerators for that.
        Each op gets a `seed` of its own.
        """
        return offsets, 0

    def meets_pole(self, moving: Sequence[Arrays]) -> bool:
        """Whether an operand brings an offset or a pole that this point cannot take on."""
        return False

    def with_unknown_side(self, results: Arrays, tangents: Arrays) -> Arrays:
        return results

    def shown(self, results: Arrays) -> Arrays:
        """The tangents, with NaN at the point whether or not it does any harm."""
        return [where(self.flags, doubt(results[0]), results[0])]

    def split(self, tangents: Arrays, ordinary: Push) -> tuple[Arrays, list[Array]]:
        """The regular part of the outputs' tangents, and the numerators."""
        raise NotImplementedError

    def turned(self, quotients: Sequence[Array]) -> Arrays:
        return quotients

    def openings(self, own: Arrays, whole: Arrays) -> list[Array]:
        """How fast the gaps open, given the offsets without and with the regular ones.

        It is inf for a gap that stays shut.
        """
        return [where(own[0] == 0, np.inf, own[0])]

    def quotients(self, factors: Arrays, limits: Sequence[Arrays], gs: Arrays) -> list[Array]:
        """`factors / gaps`, given the limits that two different paths have led to.

        If those differ, the whole function has a kink here, and the op's convention applies.
        """
        [first], [second] = limits
        return [where(differ(first, second), 0, first)]

    def unknown(self, lives: Arrays) -> list[Array]:
        """Zeros to add to the quotients, since their own derivative would take further terms."""
        raise NotImplementedError


class Root(Removable):
    """Near the point, the output moves by `side * sqrt(2 * residue * dx)`.

    `kept` is the operand or the output, whichever the tape keeps. Unless the root is `steep`, its
    operand is a sum of squares, which gives it a corner like that of a norm. If the output is not
    zero at the point, `blur` is its size: sin(arccos(-1)) is a rounding error, and not zero.
    """

    def __init__(
        self,
        flags: Array,
        kept: Array,
        residue: Array = 0.5,
        side: Array = 1,
        steep: bool = True,
        blur: float = 0.0,
    ) -> None:
        super().__init__(flags)
        self.kept, self.is_steep, self.blur, self.is_inexact = kept, steep, blur, blur > 0
        self.residue, self.side = detached(residue), detached(side)

    def follow(self, velocities: Arrays, accelerations: Arrays, path: int) -> Arrays:
        change = 0 if velocities[0] is None else 2 * velocities[0]
        if accelerations[0] is not None:
            change = where(change == 0, accelerations[0], change)
        return [where(self.flags, self.side * np.sqrt(abs(self.residue * change)), 0)]

    def with_unknown_curvature(self, results: Arrays, tangents: Arrays) -> Arrays:
        t = tangents[0]
        return results if t is None else [results[0] + unknown_slope(t, self.flags & (t == 0))]

    def has_to_guess(self, is_differentiated: bool) -> bool:
        return is_differentiated

    def guess(self, offsets: Arrays, path: int, seed: int) -> tuple[Arrays, Array]:
        own: Array = offsets[0]
        is_still = self.flags & (own == 0)
        steps = np.random.default_rng([path, seed]).uniform(1, 2, own.shape)
        guessed = self.side * (steps.astype(own.dtype) if path else 1)
        return [where(is_still, guessed, own)], where(is_still, own.dtype.type(path > 0), 0)

    def meets_pole(self, moving: Sequence[Arrays]) -> bool:
        return any(may_hold(self.flags & (x != 0)) for x in moving[0] if x is not None)

    def split(self, tangents: Arrays, ordinary: Push) -> tuple[Arrays, list[Array]]:
        t, *others = tangents
        if t is None:
            return ordinary(tangents), []
        regular = ordinary([where(self.flags, 0, t), *others])
        return regular, [where(self.flags, times(t, self.residue), 0)]

    def quotients(self, factors: Arrays, limits: Sequence[Arrays], gs: Arrays) -> list[Array]:
        if not self.is_steep:
            return super().quotients(factors, limits, gs)
        g, first, second = (arrays[0] for arrays in (factors, *limits))
        infinite = over(g, self.side * g.dtype.type(0))
        slack = 4 * np.finfo(g.dtype).eps * self.blur * abs(detached(first)) if self.blur else 0
        vanishes = ~(abs(g) > slack) & ~np.isnan(g)
        return [where(vanishes, where(differ(first, second), np.nan, first), infinite)]

    def unknown(self, lives: Arrays) -> list[Array]:
        return [unknown_slope(self.kept, self.reached(lives))]


def root(distance: Array, **details: Any) -> Pole | None:
    """The `Root` at the zeros of `distance`."""
    if _is_clear(distance):
        return None
    # Around a complex zero there is no one side for the root to leave by.
    if distance.dtype.kind == "c":
        return Pole(distance == 0)
    return Root(distance == 0, details.pop("kept", distance), **details)


class Kink(Removable):
    """Near the point, the output is a smooth part plus `side * sqrt(q)`, for a quadratic form q.

    `halves(*operands)` is half the gradient of q, and so is linear. The terms that go into one
    element of the output are summed over `axes`, or by `total`.
    """

    is_steep = False

    def __init__(
        self,
        flags: Array,
        operands: Arrays,
        halves: Callable[..., Sequence[Array]] = lambda *operands: operands,
        side: int = 1,
        total: Callable[[Array], Array] | None = None,
        axes: tuple[int, ...] = (),
    ) -> None:
        super().__init__(flags)
        self.operands, self.halves, self.side, self.axes = operands, halves, side, axes
        self.total = total or (lambda terms: np.sum(terms, axes) if axes else terms)
        # In abs(x**2) the operand does not cross the kink, but leans to one side of it. For each
        # path: the operands' accelerations, and their size where they decide.
        self.leanings: list[tuple[Arrays, Array]] = []

    def matters(self, tracked: Sequence[bool], forward: bool) -> bool:
        return may_hold(self.flags)

    def _halves(self, arrays: Arrays) -> Sequence[Array]:
        return self.halves(*[0.0 if array is None else array for array in arrays])

    def _sum(self, terms: Iterable[Array], flags: Array) -> Array:
        return where(flags, np.real(sum(map(self.total, terms))), 0)

    def _form(self, left: Arrays, right: Arrays) -> Array:
        pairs = zip(right, self._halves(left), strict=True)
        return self._sum([times(x, half, True) for x, half in pairs if x is not None], self.flags)

    def _size(self, arrays: Arrays) -> Array:
        return np.sqrt(abs(detached(self._form(arrays, arrays))))

    def follow(self, velocities: Arrays, accelerations: Arrays, path: int) -> Arrays:
        size = self._size(velocities)
        if may_hold((bend := where(size == 0, self._size(accelerations), 0)) != 0):
            self.leanings.append((list(map(detached, accelerations)), bend))
        return [self.side * size]

    def split(self, tangents: Arrays, ordinary: Push) -> tuple[Arrays, list[Array]]:
        [regular] = ordinary(tangents)
        if self.leanings:
            (first, bend), (last, other_bend) = self.leanings[0], self.leanings[-1]
            leans = (bend != 0) & ~differ(bend * other_bend, self._form(first, last))
            divisor = where(leans, self.side * bend, np.inf)
            regular = regular + over(self._form(first, tangents), divisor)
        return [regular], [self._form(self.operands, tangents)]

    def doubted_share(self, share: Array, position: int, lives: Arrays) -> Array:
        flags = np.expand_dims(self.reached(lives), self.axes)
        unknown = unknown_slope(self._halves(self.operands)[position], flags)
        return where(flags, doubt(share), share) + unknown

    def is_still(self, offsets: Arrays) -> bool:
        return not self.leanings and super().is_still(offsets)

    def with_unknown_curvature(self, results: Arrays, tangents: Arrays) -> Arrays:
        [result] = self.with_unknown_side(results, tangents)
        return [result + unknown_slope(self._form(self.operands, tangents))]

    def with_unknown_side(self, results: Arrays, tangents: Arrays) -> Arrays:
        """A tangent that stays on the kink cannot tell to which side its own derivative leans."""
        stays = self.flags & (self._size(tangents) == 0)
        # Zero wins over these NaNs: if no later slope asks for it, the side does not matter.
        crossings = [times(half, doubt(results[0])) for half in self._halves(tangents)]
        return [results[0] + self._sum(crossings, stays)]

    def unknown(self, lives: Arrays) -> list[Array]:
        # By way of a square, whose first derivative is zero: the limit holds to third order.
        halves = [half for half in self._halves(self.operands) if isinstance(half, Tensor)]
        squares = [times(half, half, True) for half in halves]
        return [unknown_slope(self._sum(squares, self.reached(lives)))]


def corner(length: Array, *operands: Array, **details: Any) -> Kink | None:
    """The `Kink` of a Euclidean length, where that is zero."""
    return None if _is_clear(length) else Kink(length == 0, operands, **details)


def tie(side: int) -> Callable[[Array, Array, Array], Kink | None]:
    """The `Kink` of a maximum or, on the other side, a minimum: (x + y) / 2 ± |x - y| / 2."""

    def halves(x: Array, y: Array) -> Sequence[Array]:
        quarter = (x - y) / 4
        return quarter, -quarter

    def singularity(out: Array, x: Array, y: Array) -> Kink | None:
        if _is_clear(gap := x - y) or gap.dtype.kind == "c":
            return None
        return Kink(gap == 0, (x, y), halves, side)

    return singularity
