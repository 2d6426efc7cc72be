"""Differences, integrals, interpolation and convolution of sampled functions."""

from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.operands import as_array, as_operand, as_tensor, is_opaque
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.numpy._dispatch.arguments import as_floats, flattened, in_dtype
from tapelib.numpy._dispatch.checks import complain_if
from tapelib.numpy._dispatch.declare import UNSET, axes_of, composite
from tapelib.ops.arrays import convolution, shapes
from tapelib.ops.arrays.cumulative import part_along
from tapelib.ops.declaring.rules import conjugate
from tapelib.ops.declaring.table import POSITIVE, Domain, Draw, Sample, call
from tapelib.ops.declaring.zero_wins import times


def _grid(draw: Draw, length: int) -> Array:
    """Unevenly spaced, increasing coordinates from about -1."""
    return np.cumsum(draw.real(length, domain=Domain(0.5, 1))) - 2


@composite(
    np.diff,
    samples=lambda draw: [
        call(draw(2, 4), 2),
        call(draw(2, 3), axis=0, prepend=draw(), append=draw(2, 3)),
    ],
)
def diff(a: Any, n: int = 1, axis: Any = -1, prepend: Any = UNSET, append: Any = UNSET) -> Array:
    if n == 0:
        return a
    a = as_array(a)
    if n < 0 or not a.ndim:
        raise InvalidValueError("diff needs an order n >= 0 and an array of at least 1 dimension.")
    (axis,) = axes_of(axis, a.ndim)
    if prepend is not UNSET or append is not UNSET:
        edge = shapes.kept_shape(a.shape, (axis,))
        pieces = [as_array(piece) for piece in (prepend, a, append) if piece is not UNSET]
        a = shapes.concatenate([x if x.ndim else np.broadcast_to(x, edge) for x in pieces], axis)
    for _ in range(n):
        later, earlier = part_along(a, axis, 1, None), part_along(a, axis, -1)
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@composite(np.ediff1d, samples=lambda draw: [call(draw(2, 2)), call(draw(3), draw(2), draw())])
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Array:
    ary = flattened(as_array(ary))
    pieces = [x for x in (to_begin, ary[1:] - ary[:-1], to_end) if x is not None]
    return np.concatenate(list(map(as_array, pieces)), axis=None, dtype=ary.dtype)


def _steps(spacing: Any, f: Array, axis: int) -> Array:
    """One step for the whole axis, or the steps between its points, shaped to broadcast."""
    spacing = as_operand(spacing)
    if not np.ndim(spacing):
        return spacing
    if spacing.shape != (f.shape[axis],):
        raise InvalidValueError(
            f"The spacing along axis {axis} must be a scalar or {f.shape[axis]} coordinates, but "
            f"has shape {spacing.shape}."
        )
    steps = diff(as_floats(spacing))
    # Even steps in a tensor do not count: each coordinate still has a derivative of its own.
    if type(steps) is np.ndarray and np.all(steps == steps[0]):
        return steps[0]
    return shapes.reshape(steps, (-1,) + (1,) * (f.ndim - axis - 1))


def _slopes_along(f: Array, spacing: Any, axis: int, edge_order: int) -> Array:
    """The slope at each point of the parabola through it and its neighbours."""
    if f.shape[axis] <= edge_order:
        raise InvalidValueError(
            f"A gradient with edge_order={edge_order} needs {edge_order + 1} points along each "
            f"axis, but axis {axis} has {f.shape[axis]}."
        )

    def part(x: Array, *bounds: int | None) -> Array:
        return part_along(x, axis, *bounds)

    h = _steps(spacing, f, axis)
    even = not np.ndim(h)
    if even:
        inside = (part(f, 2, None) - part(f, -2)) / (2.0 * h)
    else:
        chords = diff(f, axis=axis) / h
        inside = (h[1:] * part(chords, -1) + h[:-1] * part(chords, 1, None)) / (h[1:] + h[:-1])
    first = (part(f, 1, 2) - part(f, 1)) / (h if even else h[0])
    last = (part(f, -1, None) - part(f, -2, -1)) / (h if even else h[-1])
    if edge_order != 1:
        # The slope of a parabola's chord is the mean of the slopes at its two ends.
        first, last = 2 * first - part(inside, 1), 2 * last - part(inside, -1, None)
    return in_dtype(shapes.concatenate([first, inside, last], axis), f.dtype)


@composite(
    np.gradient,
    samples=lambda draw: [
        call(draw(2)),
        call(draw(3, 4), draw.real(domain=POSITIVE), edge_order=2),
        call(draw(2, 4), 0.5, _grid(draw, 4)),
        call(draw(4, 2), _grid(draw, 4), axis=0, edge_order=2),
    ],
    asks_layout=True,
)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f = as_floats(f)
    axes = axes_of(axis, f.ndim)
    spacings = varargs or (1.0,)
    if len(spacings) == 1 and not np.ndim(as_array(spacings[0])):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise InvalidTypeError(f"Give one scalar spacing, or one for each of {len(axes)} axes.")
    if edge_order > 2:
        raise InvalidValueError(f"edge_order must be 1 or 2, not {edge_order}.")
    slopes = [_slopes_along(f, *pair, edge_order) for pair in zip(spacings, axes, strict=True)]
    return slopes[0] if len(axes) == 1 else tuple(slopes)


@composite(
    np.trapezoid,
    samples=lambda draw: [
        call(draw(4), dx=draw()),
        call(draw(3, 2), draw(3), axis=0),
        call(draw(2, 3), draw(2, 3)),
    ],
)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Array:
    y = as_array(y)
    (along,) = axes_of(axis, y.ndim)
    if x is None:
        widths = as_operand(dx)
    elif (x := as_array(x)).ndim == 1:
        widths = shapes.reshape(diff(x), (-1,) + (1,) * (y.ndim - along - 1))
    else:
        widths = diff(x, axis=axis)
    return np.sum(widths * (part_along(y, along, 1, None) + part_along(y, along, -1)) / 2.0, axis)


def _piecewise_linear(x: Array, xp: Array, fp: Array) -> Array:
    """The line of the segment that starts at or before `x`. The last knot ends the last one."""
    segment = np.searchsorted(xp[1:-1], x, "right")
    if is_opaque(segment):
        xp, fp = as_tensor(xp), as_tensor(fp)
    x0, x1, f0, f1 = xp[segment], xp[segment + 1], fp[segment], fp[segment + 1]
    with np.errstate(all="ignore"):
        # Measured from the knot that it lies on, the result is exact whatever the neighbour holds.
        # From a knot at -inf nothing can be measured.
        at_end = (x == x1) | (x - x0 == np.inf)
        # From -inf, as in a table of logarithms, the line stays at -inf.
        slope = np.where(np.isinf(f0), f0 + f1, (f1 - f0) / (x1 - x0))
        line = np.where(at_end, f1, f0) + times(slope, x - np.where(at_end, x1, x0))
    return np.where(np.isnan(x), x, line)


@composite(
    np.interp,
    samples=lambda draw: [
        call(draw.real(2, 3), _grid(draw, 4), draw(4)),
        call([-5, 0.1, 5], _grid(draw, 3), draw(3), draw.real(), draw.real()),
        call(draw.real(), [0], draw(1)),
        call(4 * draw.real(4), draw.real(3), draw(3), period=draw.real(domain=Domain(2, 3))),
    ],
)
def interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Array:
    x, xp, fp = as_array(x), as_array(xp), as_array(fp)
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise InvalidValueError(
            f"xp and fp must be non-empty vectors of one length, not {xp.shape} and {fp.shape}."
        )
    if "c" in (x.dtype.kind, xp.dtype.kind):
        raise InvalidTypeError("interp needs real x and xp. Only fp may be complex.")
    x, xp = in_dtype(x, np.float64), in_dtype(xp, np.float64)
    fp = in_dtype(fp, np.complex128 if fp.dtype.kind == "c" else np.float64)
    if period is not None:
        period = abs(as_array(period))
        complain_if(period == 0, InvalidValueError, "period must be a non-zero value")
        x, xp = x % period, xp % period
        order = np.argsort(xp)
        xp, fp = xp[order], fp[order]
        xp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period])
        return _piecewise_linear(x, xp, np.concatenate([fp[-1:], fp, fp[:1]]))[()]
    inside = fp[0] if len(xp) == 1 else _piecewise_linear(x, xp, fp)
    left = fp[0] if left is None else in_dtype(as_array(left), fp.dtype)
    right = fp[-1] if right is None else in_dtype(as_array(right), fp.dtype)
    return np.where(x < xp[0], left, np.where(x > xp[-1], right, inside))[()]


def _vector(a: Any, scalar_allowed: bool) -> Array:
    a = as_array(a)
    if a.ndim > 1 or not a.size or not (a.ndim or scalar_allowed):
        raise InvalidValueError(f"Expected a non-empty vector, but got the shape {a.shape}.")
    return flattened(a)


def _filter_samples(draw: Draw) -> list[Sample]:
    return [
        call(draw(left), draw(right), mode)
        for left, right in [(4, 2), (2, 3)]
        for mode in ("full", "same", "valid")
    ]


@composite(np.convolve, samples=_filter_samples)
def convolve(a: Any, v: Any, mode: Any = "full") -> Array:
    a, v = _vector(a, True), _vector(v, True)
    short, long = sorted((len(a), len(v)))
    parts = {
        4: (0, long + short - 1),
        3: ((short - 1) // 2, (short - 1) // 2 + long),
        2: (short - 1, long),
    }
    # NumPy has several spellings of each mode. The length of a trial tells which this is.
    return convolution.convolve(a, v, *parts[len(np.convolve(np.ones(3), np.ones(2), mode))])


@composite(np.correlate, samples=_filter_samples)
def correlate(a: Any, v: Any, mode: Any = "valid") -> Array:
    a, v = _vector(a, False), conjugate(_vector(v, False))
    # It is the shorter vector that slides, which decides how the mode "same" is centred.
    if len(a) < len(v):
        return shapes.copy(convolve(v, a[::-1], mode)[::-1], "C")
    return convolve(a, v[::-1], mode)


@composite(
    np.unwrap,
    samples=lambda draw: [
        call(4 * draw(2, 4)),
        call(3 * draw(4, 2), 2.0, 0, period=draw(domain=Domain(2, 3))),
    ],
    real_only=True,
    asks_layout="always",
)
def unwrap(p: Any, discont: Any = None, axis: Any = -1, *, period: Any = 2 * np.pi) -> Array:
    p, period = as_array(p), as_operand(period)
    jumps, length = diff(shapes.stop_gradient(p), axis=axis), shapes.stop_gradient(period)
    (axis,) = axes_of(axis, p.ndim)
    dtype = np.result_type(jumps, length)
    half = length / 2 if dtype.kind == "f" else length // 2
    turns, rest = np.divmod(jumps + half, length)
    # A jump of exactly half a period keeps its direction.
    turns = turns - ((rest == 0) & (jumps > 0) & (2 * half == length))
    turns = np.where(abs(jumps) < (length / 2 if discont is None else discont), 0, turns)
    later = part_along(p, axis, 1, None) - np.cumsum(turns, axis) * period
    return in_dtype(shapes.concatenate([part_along(p, axis, 1), later], axis), dtype)
