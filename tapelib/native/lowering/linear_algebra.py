"""The rules that call a routine, and those for matrix products, which may be loops instead."""

from tapelib.graph.ir.body import Node
from tapelib.native.linalg import (  # noqa: F401
    decompositions,
    exponential,
    factorisations,
    fourier,
    ordering,
    products,
    sparse,
)
from tapelib.native.linalg.routine import ROUTINES, StridedType
from tapelib.native.llvm.value import BOOL
from tapelib.native.loop_ir import expressions
from tapelib.native.loop_ir.expressions import Affine, Expression, Index, from_identity, pairwise
from tapelib.native.loop_ir.statements import RoutineCall
from tapelib.native.loop_ir.views import LazyView, guarded
from tapelib.native.lowering.body import Lowered, Lowering, rule
from tapelib.native.lowering.elementwise import cast_all, is_lowered

_SHORT_PRODUCT = 4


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
        return expressions.apply(times, x.broadcast_element(left), y.broadcast_element(right))

    if inner > _SHORT_PRODUCT:
        return lowering.reduced(
            (*shape, inner), [len(shape)], lambda i: term(i[:-1], i[-1]), "add", name
        )

    def element(index: Index) -> Expression:
        return from_identity("add", pairwise("add", [term(index, Affine(k)) for k in range(inner)]))

    return lowering.written(shape, dtype, element, name)


@rule("convolution", "times_filter")
def _convolution(lowering: Lowering, node: Node, *operands: LazyView) -> Lowered:
    (shape, dtype), times = node.types[0], "times" if node.op.name == "times_filter" else "multiply"
    views = cast_all(operands, [dtype, dtype])
    if views is None or not is_lowered("add", dtype) or dtype == BOOL:
        return None
    short, long = sorted(views, key=lambda x: x.size)

    def term(index: Index) -> Expression:
        tap, place = index[0], index[1] + index[0] * -1 + node.params[0]
        return guarded(
            (place, place * -1 + (long.size - 1)),
            (),
            lambda known: expressions.apply(
                times, short.element((tap,)), long.element((place,), known)
            ),
            lambda: expressions.constant(0, dtype),
        )

    return lowering.reduced((short.size, *shape), [0], term, "add", node.op.name)
