"""Running results of a binary ufunc: `out[k] = ufunc(out[k - 1], x[k])` along an axis.

Whatever the ufunc, the tangent obeys a linear recurrence whose coefficients are the ufunc's two
partial derivatives. Solving that takes only products and sums, so zeros need no special care.
"""

import math

import numpy as np

from tapelib.core.op import Array
from tapelib.core.overrides import OPS
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.precision import widened
from tapelib.ops.arrays.reductions import cumsum
from tapelib.ops.declaring.declare import constant_valued, general
from tapelib.ops.declaring.rules import conjugate
from tapelib.ops.declaring.table import NONZERO, call
from tapelib.ops.declaring.zero_wins import over, times
from tapelib.ops.elementwise.arithmetic import nonzero
from tapelib.ops.elementwise.singularities import corner
from tapelib.ops.results.basic import same_shape
from tapelib.ops.results.matrices import like_first
from tapelib.ops.results.params import AXIS, BINARY_UFUNC

EXTREMES = (np.maximum, np.minimum, np.fmax, np.fmin)
_LOGARITHMS_OF_BASES = {np.logaddexp: 1.0, np.logaddexp2: math.log(2)}


def part_along(x: Array, axis: int, *bounds: int | None) -> Array:
    """`x[slice(*bounds)]` along `axis`."""
    return x[shapes.along(axis, slice(*bounds))]


def _solve_recurrence(factors: Array, terms: Array, axis: int) -> Array:
    """The `y` with `y[0] = terms[0]` and `y[k] = factors[k - 1] * y[k - 1] + terms[k]`.

    The odd entries obey such a recurrence of half the length, and each even one follows from the
    one before it. So the work is linear, in a logarithmic number of array operations.
    """
    length = terms.shape[axis]
    if length == 1:
        return terms
    pairs = length // 2

    def part(x: Array, *bounds: int | None) -> Array:
        return part_along(x, axis, *bounds)

    into_odd, into_even = part(factors, 0, None, 2), part(factors, 1, None, 2)
    odd = _solve_recurrence(
        times(part(into_odd, 1, None), part(into_even, pairs - 1)),
        times(into_odd, part(terms, 0, -1, 2)) + part(terms, 1, None, 2),
        axis,
    )
    even = times(into_even, part(odd, (length - 1) // 2)) + part(terms, 2, None, 2)
    even = shapes.concatenate([part(terms, 1), even], axis)
    woven = shapes.stack(part(even, pairs), odd, axis + 1)
    woven = shapes.reshape(woven, (*terms.shape[:axis], 2 * pairs, *terms.shape[axis + 1 :]))
    return shapes.concatenate([woven, part(even, pairs, None)], axis) if length % 2 else woven


def _share_of_newcomer(x: Array, out: Array) -> Array:
    """Along the last axis: 1 / m for the m-th entry to reach the running extreme, else 0."""
    reached = x == out
    seen = np.cumsum(reached, -1)
    changed = out != np.roll(out, 1, -1)
    outdone = np.maximum.accumulate(np.where(changed, seen - reached, 0), -1)
    return (reached / (seen - outdone)).astype(x.dtype)


_newcomers = constant_valued(
    _share_of_newcomer,
    2,
    result=like_first("(n),(n)->(n)"),
    in_machine_code=lambda types: lambda x, out: [_share_of_newcomer(x, out)],
)


def _weights_of_scores(x: Array, scale: float, axis: int) -> tuple[Array, Array]:
    """`_partials` for `logaddexp`. Its results will not do: -1e9 + log(3) is -1e9 in float32.

    Each running sum of exponentials is taken relative to the largest score so far.
    """
    tops = _scan(shapes.stop_gradient(x), np.maximum, axis)

    def relative(scores: Array, tops: Array) -> Array:
        return np.exp(scale * np.where(np.isinf(tops) & (scores == tops), 0, scores - tops))

    terms = relative(x, tops)
    decays = relative(part_along(tops, axis, -1), part_along(tops, axis, 1, None))
    sums = _solve_recurrence(decays, terms, axis)
    return decays * part_along(sums, axis, -1) / part_along(sums, axis, 1, None), terms / sums


def _partials(x: Array, out: Array, ufunc: np.ufunc, axis: int) -> tuple[Array, Array]:
    """The slopes of each result but the first in the one before it, and of each in its entry."""
    if ufunc in EXTREMES:
        # The ufunc's own partials would give the last of three equal entries a half.
        shares = _newcomers(np.swapaxes(x, axis, -1), np.swapaxes(out, axis, -1))
        shares = np.swapaxes(shares, axis, -1)
        return 1 - part_along(shares, axis, 1, None), shares
    # The slope of one result in a distant one may be out of range, although both are in it.
    x, out = widened(x), widened(out)
    if ufunc in _LOGARITHMS_OF_BASES:
        return _weights_of_scores(x, _LOGARITHMS_OF_BASES[ufunc], axis)
    later = part_along(out, axis, 1, None)
    saved = (later, part_along(out, axis, -1), part_along(x, axis, 1, None))
    ones = np.ones(later.shape, later.dtype)
    carried, taken = (push(ones, saved, later) if push else ones for push in OPS[ufunc].pushes)
    return carried, shapes.concatenate([part_along(ones, axis, 1), taken], axis)


def _push(t: Array, partials: tuple[Array, Array], axis: int) -> Array:
    carried, taken = partials
    return _solve_recurrence(carried, times(t, taken), axis)


def _pull(g: Array, partials: tuple[Array, Array], axis: int) -> Array:
    carried, taken = partials
    totals = _solve_recurrence(np.flip(conjugate(carried), axis), np.flip(g, axis), axis)
    return times(np.flip(totals, axis), taken, True)


_scan = general(
    "accumulate",
    lambda x, ufunc, axis: ufunc.accumulate(x, axis),
    "x; ufunc, axis",
    vjp=lambda g, x, out, ufunc, axis: _pull(g, _partials(x, out, ufunc, axis), axis),
    jvp=lambda t, x, out, ufunc, axis: _push(t, _partials(x, out, ufunc, axis), axis),
    result=same_shape(BINARY_UFUNC, AXIS),
    reach="scan",
    samples=lambda draw: [
        call(draw(7), np.multiply, 0),
        call(draw(2, 2, domain=NONZERO), np.divide, 1),
        call(draw(4, 2), np.maximum, 0),
    ],
)


def _partials_of_norms(x: Array, out: Array, axis: int) -> tuple[Array, Array]:
    """The slope of norm k in entry j is `x[j] / out[k]`, whatever the norms in between."""
    norms = nonzero(out)
    return over(part_along(norms, axis, -1), part_along(norms, axis, 1, None)), over(x, norms)


# Step by step, the norm of (0, 0, 1) would pass through the corner at (0, 0) and lose its
# curvature there.
_running_norm = general(
    "running_norm",
    lambda x, axis: np.hypot.accumulate(abs(x), axis),
    "x; axis",
    vjp=lambda g, x, out, axis: _pull(g, _partials_of_norms(x, out, axis), axis),
    jvp=lambda t, x, out, axis: _push(t, _partials_of_norms(x, out, axis), axis),
    result=same_shape(AXIS),
    reach="scan",
    samples=lambda draw: [call(draw(2, 3, domain=NONZERO), 1)],
    kink=lambda out, axis, x: corner(out, x, total=lambda terms: cumsum(terms, axis)),
    real_only=True,
)


def accumulate(ufunc: np.ufunc, x: Array, axis: int) -> Array:
    """`ufunc.accumulate(x, axis)`, for an `x` that already has the dtype of the result."""
    if x.shape[axis] <= 1:
        return shapes.copy(x, "K")
    if ufunc is np.add:
        return cumsum(x, axis)
    if ufunc is np.hypot:
        # NumPy passes the first entry on as it is, sign and all.
        norms = part_along(_running_norm(x, axis), axis, 1, None)
        return shapes.concatenate([part_along(x, axis, 1), norms], axis)
    return _scan(x, ufunc, axis)
