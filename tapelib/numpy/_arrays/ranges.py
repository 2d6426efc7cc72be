"""Evenly spaced values and grids, which are differentiable in their ends and steps."""

import operator
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.operands import INEXACT, as_array, as_operand
from tapelib.core.tensor import Tensor
from tapelib.errors import InvalidValueError
from tapelib.numpy._dispatch.arguments import common_dtype, created, in_dtype, plain
from tapelib.numpy._dispatch.declare import composite, unsupported
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.table import POSITIVE, Domain, call


@composite(
    np.arange,
    samples=lambda draw: [
        call(draw(domain=Domain(0.1, 0.2)), 3, draw(domain=Domain(0.8, 0.85))),
        call(draw(domain=Domain(2.2, 2.8))),
    ],
    real_only=True,
)
def arange(
    start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None, *, device: Any = None
) -> Array:
    if stop is None:
        start, stop = None, start
    bounds = [plain(bound) for bound in (start, stop) if bound is not None]
    values = np.arange(*bounds, step=plain(step), dtype=dtype, device=device)  # type: ignore[call-overload]
    result = created(values)
    if values.dtype.kind in INEXACT:
        # The values stay NumPy's to the last bit: each term is zero, and only carries a slope.
        for source, slope in ((start, 1), (step, np.arange(len(values), dtype=values.dtype))):
            if isinstance(source, Tensor):
                source = in_dtype(source, values.dtype)
                result = result + (source - shapes.stop_gradient(source)) * slope
    return result


def _finished(values: Array, dtype: Any, axis: Any) -> Array:
    return in_dtype(np.moveaxis(values, 0, axis) if operator.index(axis) else values, dtype)


def _row(value: Array, like: Array) -> Array:
    return shapes.broadcast_to(value, (1, *like.shape[1:]))


@composite(
    np.linspace,
    samples=lambda draw: [
        call(draw(), 2, 4, retstep=True),
        call(draw(2, 1), draw(3), 3, False, axis=-1),
        call(draw(), draw(), 1),
    ],
    asks_layout=True,
)
def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: Any = 0,
    *,
    device: Any = None,
) -> Any:
    if device not in (None, "cpu"):
        unsupported(f"device={device!r}")
    num = operator.index(num)
    if num < 0:
        raise InvalidValueError(f"Number of samples, {num}, must be non-negative.")
    start, stop = as_operand(start), as_operand(stop)
    working = common_dtype(start, stop, 1.0)
    start, stop = in_dtype(start, working), in_dtype(stop, working)
    intervals = num - 1 if endpoint else num
    step = (stop - start) / max(intervals, 1)
    ends_at_stop = endpoint and num > 1
    counts = np.arange(intervals if ends_at_stop else num, dtype=working)
    values = counts.reshape(-1, *[1] * step.ndim) * step + start
    if ends_at_stop:
        values = shapes.concatenate([values, _row(stop, values)], 0)
    if dtype is not None and np.issubdtype(dtype, np.integer):
        values = np.floor(values)
    values = _finished(values, dtype, axis)
    return (values, step if intervals > 0 else np.nan) if retstep else values


@composite(
    np.logspace,
    samples=lambda draw: [
        call(draw(domain=Domain(-1, 0)), 0.5, 3),
        call(draw(), draw(), 3, False, draw(2, domain=Domain(1.5, 2)), axis=1),
    ],
    asks_layout=True,
)
def logspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: Any = 0,
) -> Array:
    base = as_operand(base)
    if np.ndim(base):
        start, stop, base = np.broadcast_arrays(as_array(start), as_array(stop), base)
    return _finished(np.power(base, linspace(start, stop, num, endpoint)), dtype, axis)


@composite(
    np.geomspace,
    samples=lambda draw: [
        call(draw(domain=POSITIVE), 5, 4),
        call(-draw(2, domain=POSITIVE), -draw(1, domain=POSITIVE), 3, False, axis=1),
    ],
    asks_layout=True,
)
def geomspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, dtype: Any = None, axis: Any = 0
) -> Array:
    start, stop = as_array(start), as_array(stop)
    if np.any(start == 0) or np.any(stop == 0):
        raise InvalidValueError("Geometric sequence cannot include zero")
    working = common_dtype(start, stop, 1.0, np.zeros((), dtype))
    start, stop = in_dtype(start, working), in_dtype(stop, working)
    # Turned so that it starts on the positive axis. Any fixed turn gives the same function.
    turn = np.sign(shapes.stop_gradient(start))
    values = turn * logspace(np.log10(start / turn), np.log10(stop / turn), num, endpoint)
    if len(values):
        last = [_row(stop, values)] if endpoint and len(values) > 1 else []
        middle = values[1 : len(values) - len(last)]
        values = shapes.concatenate([_row(start, values), middle, *last], 0)
    return _finished(values, dtype, axis)


@composite(
    np.meshgrid,
    samples=lambda draw: [
        call(draw(2), draw(3), draw()),
        call(draw(2), draw(2, 2), indexing="ij", sparse=True),
        call(draw(2), draw(3), copy=False),
    ],
)
def meshgrid(
    *xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> tuple[Array, ...]:
    if indexing not in ("xy", "ij"):
        raise InvalidValueError("Valid values for `indexing` are 'xy' and 'ij'.")
    axes = list(range(len(xi)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    grids: Any = [
        np.reshape(as_array(x), [-1 if other == axis else 1 for other in range(len(xi))])
        for x, axis in zip(xi, axes, strict=True)
    ]
    if not sparse:
        grids = np.broadcast_arrays(*grids)
    return tuple(shapes.copy(grid, "C") if copy else grid for grid in grids)


@composite(np.kaiser, samples=lambda draw: [call(5, draw()), call(1, draw())], real_only=True)
def kaiser(M: Any, beta: Any) -> Array:
    length = plain(M)
    if length <= 0 or length == 1:
        return created(np.kaiser(length, 0))
    beta = in_dtype(as_array(beta), np.float64)
    centre = (length - 1) / 2
    return np.i0(beta * np.sqrt(1 - ((np.arange(length) - centre) / centre) ** 2)) / np.i0(beta)
