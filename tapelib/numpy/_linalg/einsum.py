"""`einsum`, as sums, transposes and matrix products. `einsum_plan` decides on which."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.core.storage import layout_of
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.numpy._dispatch.arguments import in_dtype
from tapelib.numpy._dispatch.declare import composite, derivative_free
from tapelib.numpy._linalg.einsum_plan import LETTERS, Arrangement, Contraction, plan
from tapelib.ops.aliasing.views import view
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.indexing import Patch
from tapelib.ops.arrays.reductions import sum_over
from tapelib.ops.declaring.batching import with_params
from tapelib.ops.declaring.declare import linear
from tapelib.ops.declaring.table import Draw, Sample, call
from tapelib.ops.results.rearranging import on_labelled_diagonal

derivative_free(np.einsum_path)


def _onto_diagonal(g: Array, subscripts: str) -> Patch:
    labels, output = subscripts.replace("...", "").split("->")
    places = np.indices(g.shape[g.ndim - len(output) :], sparse=True)
    return Patch(g, None, (..., *(places[output.index(label)] for label in labels)))


# An einsum of one operand that sums nothing. Unlike np.diagonal, it gives a writable view.
_diagonal = linear(
    "einsum_diagonal",
    lambda x, subscripts: np.einsum(subscripts, x),
    "x; subscripts",
    transpose=_onto_diagonal,
    result=on_labelled_diagonal,
    batch=with_params(
        lambda batch, subscripts: ("..." + subscripts.replace("...", "").replace("->", "->..."),)
    ),
    reach="gather",
    samples=lambda draw: [call(draw(2, 3, 2), "iji->ji"), call(draw(2, 2, 2), "iii->i")],
    traits={"view", "reorders"},
)


def _spelled(sublist: Any) -> str:
    numbers = [label if label is ... else operator.index(label) for label in sublist]
    if not all(number is ... or 0 <= number < len(LETTERS) for number in numbers):
        raise InvalidValueError(f"Subscripts must be in the range [0, 52), but got {sublist}.")
    return "".join("..." if number is ... else LETTERS[number] for number in numbers)


def _subscripts_and_arrays(operands: Sequence[Any]) -> tuple[str, list[Array]]:
    first, *others = operands
    if isinstance(first, (str, bytes)):
        return first if isinstance(first, str) else first.decode(), list(map(as_array, others))
    subscripts = ",".join(map(_spelled, operands[1::2]))
    if len(operands) % 2:
        subscripts += "->" + _spelled(operands[-1])
    return subscripts, list(map(as_array, operands[:-1:2]))


def _arranged(x: Array, arrangement: Arrangement) -> Array:
    summed, order, shape = arrangement
    if summed:
        # Unlike np.sum, einsum does not widen small integers and booleans.
        x = in_dtype(sum_over(x, summed), x.dtype)
    if order is not None:
        x = shapes.transpose(x, order)
    return x if x.shape == shape else shapes.reshape(x, shape)


def _contract(arrays: list[Array], contraction: Contraction) -> Array:
    arrays = [
        x if subscripts is None else _diagonal(x, subscripts)
        for x, subscripts in zip(arrays, contraction.diagonals, strict=True)
    ]
    for (first, second), left, right, by_matmul, shape in contraction.products:
        y, x = _arranged(arrays.pop(second), right), _arranged(arrays.pop(first), left)
        result = x @ y if by_matmul else x * y
        arrays.append(result if result.shape == shape else shapes.reshape(result, shape))
    return _arranged(arrays[0], contraction.finish)


def _view(x: Array, subscripts: str) -> Array:
    labels, output = subscripts.split("->")
    if len(labels) > len(output):
        return view(x, _diagonal, subscripts)
    return np.transpose(x, list(map(labels.index, output))) if labels else x[()]


def _common_dtype(arrays: list[Array], out: Any, dtype: Any, casting: Any) -> np.dtype[Any]:
    given = [x.dtype for x in arrays]
    targets = [] if out is None else [out.dtype]
    dtype = np.result_type(*given, *targets) if dtype is None else np.dtype(dtype)
    for source, target in [*((x, dtype) for x in given), *((dtype, x) for x in targets)]:
        if source != target and not np.can_cast(source, target, casting):
            raise InvalidTypeError(
                f"einsum cannot cast from {source} to {target} under the rule {casting!r}. Pass "
                "another `casting`, or a wider dtype."
            )
    return dtype


def _samples(draw: Draw) -> list[Sample]:
    return [
        call("ij,jk", draw(2, 3), draw(3, 2)),
        call("ii,ij->", draw(2, 2), draw(2, 3)),
        call("...ij, ...j -> i...", draw(2, 1, 2, 3), draw(2, 3)),
        call("ij,ij->i", draw(2, 3), draw(2, 1)),
        call("i,ij,j,->", draw(2), draw(2, 3), draw(3), draw(), optimize=True),
        call("iji->ji", draw(2, 3, 2)),
        call(draw(2), [27], draw(3), [0]),
    ]


@composite(np.einsum, samples=_samples, asks_layout=True)
def einsum(
    *operands: Any,
    out: Any = None,
    optimize: Any = False,
    dtype: Any = None,
    order: Any = "K",
    casting: Any = "safe",
) -> Array:
    subscripts, arrays = _subscripts_and_arrays(operands)
    if isinstance(optimize, (list, tuple)):
        optimize = tuple(tuple(part) if isinstance(part, list) else part for part in optimize)
    contraction = plan(subscripts, tuple([x.shape for x in arrays]), optimize)
    if contraction.view is not None and out is None:
        # NumPy gives a view here, whatever dtype and order were asked for.
        return _view(arrays[0], contraction.view)
    dtype = _common_dtype(arrays, out, dtype, casting)
    result = _contract([in_dtype(x, dtype) for x in arrays], contraction)
    if order in ("A", "a"):
        order = "F" if all(layout_of(x).flags.f_contiguous for x in arrays) else "C"
    return result if order in ("K", "k", None) or not result.ndim else shapes.copy(result, order)
