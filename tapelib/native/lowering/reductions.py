"""The rules for sums and their kin, and for matrix products, which are sums or else routines."""

import math

from tapelib.graph.ir.body import Node
from tapelib.native.linalg import decompositions, factorisations, products  # noqa: F401
from tapelib.native.linalg.routine import ROUTINES, StridedType
from tapelib.native.llvm.value import BOOL, I64
from tapelib.native.loop_ir import expressions
from tapelib.native.loop_ir.expressions import Affine, Expression, Index, apply, constant, convert
from tapelib.native.loop_ir.statements import LoopNest, RoutineCall
from tapelib.native.loop_ir.unrolling import every_index
from tapelib.native.loop_ir.views import LazyView, guarded, replaced
from tapelib.native.lowering.body import Lowered, Lowering, rule
from tapelib.native.lowering.elementwise import cast, cast_all, is_lowered
from tapelib.native.lowering.rearranging import reshaped

_COMBINED_BY = {"sum_over": "add", "prod_over": "multiply", "max_over": "maximum"}
_COMBINED_BY |= {"min_over": "minimum", "any": "logical_or", "all": "logical_and"}
_COMBINED_BY |= {"count_nonzero": "add", "long_sum": "add"}
_SHORT_PRODUCT = 4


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


@rule(*ROUTINES)
def _routine(lowering: Lowering, node: Node, *operands: LazyView) -> Lowered:
    views = list(map(lowering.in_memory, operands))
    layouts = [StridedType(x.shape, x.strides, x.dtype) for x in views]
    routine = ROUTINES[node.op.name](lowering.module, layouts, node.types, node.params)
    if routine is None:
        return None
    statement = RoutineCall(routine, lowering.python_call(node, views))
    lowering.own.add(statement.scratch)
    lowering.schedule.add(statement)
    return statement.instead.results


@rule("matmul", "times_matrix")
def _matrix_product(lowering: Lowering, node: Node, *operands: LazyView) -> Lowered:
    name, (shape, dtype) = node.op.name, node.types[0]
    views = cast_all(operands, [dtype, dtype])
    if views is None:
        return None
    (x, y), times = views, "times" if name == "times_matrix" else "multiply"
    rows, columns, inner = len(x.shape) > 1, len(y.shape) > 1, x.shape[-1]
    is_a_loop = inner <= _SHORT_PRODUCT or not shape or dtype.kind != "f"
    if not (is_a_loop and is_lowered("add", dtype) and dtype != BOOL):
        return _routine(lowering, node, x, y) if name in ROUTINES else None

    def term(index: Index, k: Affine) -> Expression:
        stack, own = index[: len(index) - rows - columns], index[len(index) - rows - columns :]
        left, right = (*stack, *own[:rows], k), (*stack, k, *own[rows:])
        return apply(times, x.broadcast_element(left), y.broadcast_element(right))

    if inner > _SHORT_PRODUCT:
        return lowering.reduced(
            (*shape, inner), [len(shape)], lambda i: term(i[:-1], i[-1]), "add", name
        )

    def element(index: Index) -> Expression:
        terms = [term(index, Affine(k)) for k in range(inner)]
        return expressions.from_identity("add", expressions.pairwise("add", terms))

    return lowering.written(shape, dtype, element, name)
