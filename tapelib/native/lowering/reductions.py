"""The rules for sums and their kin, running ones included."""

import math

from tapelib.graph.ir.body import Node
from tapelib.native.llvm.value import BOOL, I64
from tapelib.native.loop_ir.expressions import Affine, Expression, Index, apply, constant, convert
from tapelib.native.loop_ir.statements import LoopNest
from tapelib.native.loop_ir.unrolling import every_index
from tapelib.native.loop_ir.views import LazyView, guarded, replaced
from tapelib.native.lowering.body import Lowered, Lowering, rule
from tapelib.native.lowering.elementwise import cast, is_lowered
from tapelib.native.lowering.rearranging import reshaped
from tapelib.native.math.elements import ELEMENTS

_COMBINED_BY = {"sum_over": "add", "prod_over": "multiply", "max_over": "maximum"}
_COMBINED_BY |= {"min_over": "minimum", "any": "logical_or", "all": "logical_and"}
_COMBINED_BY |= {"count_nonzero": "add", "long_sum": "add"}


@rule(*_COMBINED_BY)
def _reduce(lowering: Lowering, node: Node, x: LazyView) -> Lowered:
    name, (shape, dtype) = node.op.name, node.types[0]
    combine = _COMBINED_BY[name]
    if dtype == BOOL:
        combine = {"maximum": "logical_or", "minimum": "logical_and"}.get(combine, combine)
    terms = cast(x, BOOL if name == "count_nonzero" else dtype)
    has_options = len(node.params) > 1 and dict(node.params[1]).keys() - {"keepdims"}
    if terms is None or has_options or not is_lowered(combine, dtype):
        return None
    axes = [axis % len(x.shape) for axis in node.params[0]]
    if combine == "multiply" and dtype.kind == "f" and x.size > 2 * math.prod(shape):
        return _product_in_order(lowering, terms, sorted(axes), node)
    total = lowering.reduced(
        x.shape, axes, lambda i: convert(terms.element(i), dtype), combine, name
    )
    return reshaped(lowering, total, shape)


def _product_in_order(lowering: Lowering, x: LazyView, axes: list[int], node: Node) -> Lowered:
    """In the lanes of a vector, 10 * 0.1 * 10 * 0.1 * ... would be infinity times zero."""
    first, stop = axes[0], axes[-1] + 1
    if stop - first != len(axes):
        return None
    length = math.prod(x.shape[first:stop])
    rows = reshaped(lowering, x, (*x.shape[:first], length, *x.shape[stop:]))
    running = _running(lowering, rows, first, "multiply", node.op.name)

    def last(index: Index) -> Expression:
        return running.element((*index[:first], Affine(length - 1), *index[first:]))

    return lowering.written(*node.types[0], last, node.op.name)


@rule("euclidean_length")
def _euclidean_length(lowering: Lowering, node: Node, x: LazyView) -> Lowered:
    if not is_lowered("sqrt", x.dtype):
        return None
    axes = [axis % len(x.shape) for axis in node.params[0]]
    squares = lowering.reduced(x.shape, axes, lambda i: apply("_squared", x.element(i)), "add", "")
    length = lowering.new_array(squares.shape, x.dtype)
    return lowering.write(length, lambda i: apply("sqrt", squares.element(i)), node.op.name)


@rule("argmax", "argmin")
def _place_of_extreme(lowering: Lowering, node: Node, x: LazyView) -> Lowered:
    """The first place that holds the extreme, which is NaN if any element is."""
    combine = "maximum" if node.op.name == "argmax" else "minimum"
    if x.dtype == BOOL or not is_lowered(combine, x.dtype):
        return None
    axis = node.params[0] % len(x.shape)
    extreme = lowering.reduced(x.shape, [axis], x.element, combine, "")

    def place(index: Index) -> Expression:
        value, wanted = x.element(index), extreme.element(index[:axis] + index[axis + 1 :])
        is_nan = apply("not_equal", value, value, dtype=BOOL)
        found = apply("logical_or", apply("equal", value, wanted, dtype=BOOL), is_nan)
        here = Expression("index", I64, detail=index[axis])
        return apply("select", found, here, constant(x.shape[axis], I64))

    places = lowering.reduced(x.shape, [axis], place, "minimum", node.op.name)
    return reshaped(lowering, places, node.types[0].shape)


@rule("cumsum_along")
def _cumsum(lowering: Lowering, node: Node, x: LazyView) -> Lowered:
    shape, dtype = node.types[0]
    terms = cast(x, dtype)
    if terms is None or shape != x.shape or not is_lowered("add", dtype):
        return None
    return _running(lowering, terms, node.params[0] % len(shape), "add", node.op.name)


@rule("accumulate")
def _accumulate(lowering: Lowering, node: Node, x: LazyView) -> Lowered:
    ufunc, axis = node.params
    name = ufunc.__name__
    fits = name in ELEMENTS and is_lowered(name, x.dtype) and x.dtype == node.types[0].dtype
    return _running(lowering, x, axis % len(x.shape), name, node.op.name) if fits else None


def _running(lowering: Lowering, terms: LazyView, axis: int, combine: str, op: str) -> LazyView:
    shape = terms.shape
    target = lowering.new_array(shape, terms.dtype)
    lengths, index = every_index(shape)
    term, before = terms.element(index), index[axis] + -1
    total = guarded(
        (before,),
        (),
        lambda guards: apply(combine, target.element(replaced(index, axis, before), guards), term),
        lambda: term,
    )
    serial = sum(length > 1 for length in shape[: axis + 1])
    lowering.schedule.add(LoopNest(lengths, [target.store(index, total)], [op], serial))
    return target
