"""Reading an image between its pixels, from the B-spline that goes through them."""

import functools
from typing import Any

import numpy as np
from scipy import ndimage

from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.core.tensor import Tensor
from tapelib.numpy._dispatch.arguments import in_dtype
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.declare import OpFunction, linear
from tapelib.ops.declaring.table import call
from tapelib.ops.results.basic import same_shape
from tapelib.ops.results.params import AXIS, between, one_of
from tapelib.scipy._correlation import extended, folded
from tapelib.scipy._declare import stock
from tapelib.scipy._ndimage.filters import delivered, edge_for
from tapelib.scipy._values import double, require, take

# By a mode, how the coefficients of its spline go on beyond the edges.
_BEYOND = {"constant": "mirror", "wrap": "mirror", "grid-wrap": "wrap", "grid-mirror": "reflect"}
# In the other two modes, SciPy finds the coefficients of an image with so many more pixels.
_MARGIN = 12
# Along a longer axis the two edges are too far apart to matter to each other.
_SHORT = 64


def _prefilter(x: Array, axis: int, order: int, mode: str) -> Array:
    return ndimage.spline_filter1d(x, order, axis, np.result_type(x, np.float32), mode)


def _transposed(g: Array, axis: int, order: int, mode: str) -> Array:
    """The filter is symmetric, if a pixel on a mirror counts as half of one."""
    weights = np.ones((g.shape[axis], *[1] * (g.ndim - axis - 1)), np.finfo(g.dtype).dtype)
    weights[[0, -1]] = 0.5 if mode == "mirror" else 1
    return _coefficients(g / weights, axis, order, mode) * weights


_coefficients: OpFunction = linear(
    "scipy.ndimage.spline_coefficients",
    _prefilter,
    "x; axis, order, mode",
    transpose=_transposed,
    result=same_shape(AXIS, between(2, 5), one_of("mirror", "reflect", "grid-wrap")),
    samples=lambda draw: [call(draw(4, 2), 0, 3, "mirror"), call(draw(3), 0, 5, "grid-wrap")],
)


def _along(x: Array, axis: int, order: int, mode: str) -> Array:
    edge_for(mode)
    if order < 2:
        return x
    if x.shape[axis] <= _SHORT:
        # Here SciPy's result for "reflect" is only near the symmetric one.
        matrix = _prefilter(np.eye(x.shape[axis]), 1, order, mode)
        return np.moveaxis(np.moveaxis(x, axis, -1) @ matrix, -1, axis)
    if mode != "grid-wrap":
        mode = "reflect" if mode in ("reflect", "grid-mirror", "nearest") else "mirror"
    return _coefficients(x, axis, order, mode)


def _check_order(order: int) -> None:
    if not 0 <= order <= 5:
        raise RuntimeError("spline order not supported")


@stock(ndimage.spline_filter1d)
def spline_filter1d(
    input: Any, order: int = 3, axis: int = -1, output: Any = np.float64, mode: str = "mirror"
) -> Array:
    _check_order(order)
    x = as_array(input)
    return delivered(_along(double(x), range(x.ndim)[axis], order, mode), output, x)


@functools.cache
def _polynomials(order: int) -> Array:
    """By falling power, the weight of each neighbour as a polynomial in the place between two."""
    t = np.polynomial.Polynomial([0, 1])
    pieces: list[Any] = [t**0]
    for degree in range(1, order + 1):
        pairs = enumerate(zip([0, *pieces], [*pieces, 0], strict=True))
        pieces = [((t + degree - n) * a + (n + 1 - t) * b) / degree for n, (a, b) in pairs]
    return np.array([piece.coef[::-1] for piece in pieces]).T[..., None]


def _neighbours(places: Array, size: int, order: int, mode: str) -> tuple[Array, Array]:
    """The indices along one axis that each place reads, and their weights."""
    last = size - 1
    if mode == "wrap" and last:
        # In this mode the first pixel lies on the last.
        outside = np.where(places < 0, last - -places % last, places % last)
        places = np.where((places < 0) | (places > last), outside, places)
    places = places + 0.5 * (order % 2 == 0)
    below = np.floor(shapes.stop_gradient(places))
    between, (weights, *rest) = places - below, _polynomials(order)
    for coefficients in rest:
        weights = weights * between + coefficients
    indices = in_dtype(np.nan_to_num(np.clip(below, -(2**62), 2**62)), np.intp)
    indices = indices + (np.arange(order + 1) - order // 2)[:, None]
    return folded(indices, size, _BEYOND.get(mode, mode)), weights


@stock(ndimage.map_coordinates)
def map_coordinates(
    input: Any,
    coordinates: Any,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Array:
    _check_order(order)
    image, coordinates = as_array(input), double(coordinates)
    if coordinates.ndim < 2 or len(coordinates) != image.ndim:
        raise RuntimeError("invalid shape for coordinate array")
    spline, edge, margin = double(image), edge_for(mode), 0
    if prefilter and order > 1:
        margin = _MARGIN * (mode in ("nearest", "grid-constant"))
        spline = extended(spline, [(margin, margin)] * image.ndim, edge, cval)
        for axis in range(image.ndim):
            spline = _along(spline, axis, order, mode)
    if mode == "grid-constant":
        spline, margin = extended(spline, [(1, 1)] * image.ndim, edge, cval), margin + 1
    places = coordinates.reshape(image.ndim, -1)
    index, all_weights = np.intp(0), []
    for axis, size in enumerate(spline.shape):
        indices, weights = _neighbours(places[axis] + margin, size, order, mode)
        index = (index * size)[..., None, :] + indices if axis else indices
        all_weights.append(weights)
    result = take(np.ravel(spline), index)
    for weights in reversed(all_weights):
        result = np.sum(result * weights, -2)
    if mode == "constant":
        is_outside = (places < 0) | (places > np.array(image.shape)[:, None] - 1)
        result = np.where(np.any(is_outside, 0), cval, result)
    return delivered(result.reshape(coordinates.shape[1:]), output, image)


def _pixels(shape: Any) -> Array:
    return np.indices(shape, float).reshape(len(shape), -1)


@stock(ndimage.affine_transform)
def affine_transform(
    input: Any,
    matrix: Any,
    offset: Any = 0.0,
    output_shape: Any = None,
    output: Any = None,
    *args: Any,
    **options: Any,
) -> Array:
    image, matrix = as_array(input), double(matrix)
    rank = image.ndim
    if output_shape is None:
        output_shape = (output if isinstance(output, (np.ndarray, Tensor)) else image).shape
    shape = tuple(map(int, output_shape))
    if matrix.shape in ((rank, rank + 1), (rank + 1, rank + 1)):
        require(matrix[rank:] == np.eye(rank + 1)[-1], "The last row must be 0, ..., 0, 1.")
        matrix, offset = matrix[:rank, :rank], matrix[:rank, rank]
    moved = matrix[:, None] * _pixels(shape) if matrix.ndim == 1 else matrix @ _pixels(shape)
    places = moved + np.reshape(double(offset), (-1, 1))
    return map_coordinates(image, places.reshape(-1, *shape), output, *args, **options)


@stock(ndimage.shift)
def shift(input: Any, shift: Any, *args: Any, **options: Any) -> Array:
    image = as_array(input)
    return affine_transform(image, np.ones(image.ndim), -double(shift), None, *args, **options)


@stock(ndimage.zoom)
def zoom(input: Any, zoom: Any, *args: Any, grid_mode: bool = False, **options: Any) -> Array:
    """The factor counts only through the shape that it gives."""
    image = as_array(input)
    old = np.array(image.shape)
    new = np.array([round(size) for size in old * as_array(zoom)])
    ends = 0 if grid_mode else 1
    steps = np.divide(old - ends, new - ends, out=np.ones(len(old)), where=new != ends)
    return affine_transform(image, steps, (steps - 1) / 2 * grid_mode, new, *args, **options)
