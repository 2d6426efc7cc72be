"""The rules for elementwise ops, with NumPy's choice of dtypes."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapelib.core.op import Op
from tapelib.core.overrides import OPS
from tapelib.graph.ir.body import Node
from tapelib.native.llvm.value import BOOL, DType, has_parts, is_computable
from tapelib.native.loop_ir.expressions import Expression, Guards, Index, apply, constant
from tapelib.native.loop_ir.views import Composed, Filled, LazyView, complex_part, converted
from tapelib.native.lowering.body import MOST_COST_OF_A_VIEW, Lowered, Lowering, rule
from tapelib.native.math.elements import ELEMENTS

# Each factor adds up to half an ulp.
_HIGHEST_UNROLLED_POWER = 12


def is_lowered(op: str, dtype: DType) -> bool:
    return is_computable(dtype) and dtype.kind in ELEMENTS[op].kinds


def cast(x: LazyView, dtype: DType) -> LazyView | None:
    """None if the cast is NumPy's to make, or to refuse."""
    if type(x) is Filled and x.weak_type:
        try:
            with np.errstate(all="ignore"):
                return Filled((), dtype, np.array(x.number, dtype)[()])
        except (OverflowError, TypeError, ValueError):
            return None
    if x.dtype == dtype:
        return x
    # What a negative float becomes as an unsigned integer differs between instructions.
    is_sure = is_computable(x.dtype) and is_computable(dtype) and x.dtype.kind + dtype.kind != "fu"
    return converted(x, dtype) if is_sure else None


def cast_all(operands: Sequence[LazyView], dtypes: Sequence[DType]) -> list[LazyView] | None:
    found = [y for y in map(cast, operands, dtypes) if y is not None]
    return found if len(found) == len(operands) else None


@functools.lru_cache(maxsize=4096)
def _loop_dtypes(op: Op, given: tuple[Any, ...], result: DType) -> Sequence[DType] | None:
    """`given` has the `weak_type` of each operand that has one, and the dtype of any other."""
    dtypes = [BOOL, result, result] if op.name == "select" else [result] * len(given)
    for ufunc, declared in list(OPS.items()):
        if declared is op and isinstance(ufunc, np.ufunc):
            weak = {"int": int, "float": float, "complex": complex, "bool": BOOL}
            types: Any = [weak[kind] if isinstance(kind, str) else kind for kind in given]
            *dtypes, found = ufunc.resolve_dtypes((*types, None))
            if found != result or {dtype.kind for dtype in dtypes} == {"i", "u"}:
                return None
    fits = all(map(is_computable, (*dtypes, result))) and is_lowered(op.name, dtypes[-1])
    return dtypes if fits else None


@rule(*ELEMENTS)
def elementwise(lowering: Lowering, node: Node, *operands: LazyView) -> Lowered:
    name, (shape, dtype) = node.op.name, node.types[0]
    dtypes = _loop_dtypes(node.op, tuple([x.weak_type or x.dtype for x in operands]), dtype)
    views = dtypes and cast_all(operands, dtypes)
    if not views:
        return None

    def element(index: Index, guards: Guards = ()) -> Expression:
        found = {x: x.broadcast_element(index, guards) for x in dict.fromkeys(views)}
        return Expression(name, dtype, tuple([found[x] for x in views]))

    formula = Composed(shape, dtype, element, views)
    if formula.cost <= MOST_COST_OF_A_VIEW and lowering.recomputation.suits(node, formula):
        return formula
    return lowering.written(shape, dtype, element, name)


@rule("power")
def _power(lowering: Lowering, node: Node, x: LazyView, y: LazyView) -> Lowered:
    shape, dtype = node.types[0]
    base = cast(x, dtype)
    if type(y) is not Filled or base is None or not is_lowered("multiply", dtype):
        return elementwise(lowering, node, x, y)
    exponent = np.asarray(y.number).item()
    # NumPy too takes a root, unless for a scalar. The two differ at -0.0 and -inf.
    is_root = exponent == 0.5 and bool(x.shape) and not y.shape
    lowest = -_HIGHEST_UNROLLED_POWER if dtype.kind == "f" else 0
    if not is_root and exponent not in range(lowest, _HIGHEST_UNROLLED_POWER + 1):
        return elementwise(lowering, node, x, y)

    def element(index: Index) -> Expression:
        factor, one = base.broadcast_element(index), constant(1, dtype)
        if is_root or not exponent:
            return apply("sqrt", factor) if is_root else one
        product = factor = apply("divide", one, factor) if exponent < 0 else factor
        for digit in f"{abs(int(exponent)):b}"[1:]:
            product = apply("multiply", product, product)
            product = apply("multiply", product, factor) if digit == "1" else product
        return product

    return lowering.written(shape, dtype, element, "power")


@rule("scipy.linalg.require_finite", "beyond_doubt")
def _unchanged_if_finite(lowering: Lowering, node: Node, x: LazyView) -> Lowered:
    if not is_lowered("isfinite", x.dtype):
        return None

    def is_bad(index: Index) -> Expression:
        return apply("logical_not", apply("isfinite", x.element(index), dtype=BOOL))

    lowering.raise_if_any(x.shape, is_bad, node.op.kernel, x)
    return x


@rule("complain_if")
def _complain_if(lowering: Lowering, node: Node, flags: LazyView) -> Lowered:
    if issubclass(node.params[0], Warning) or flags.dtype != BOOL:
        return None
    lowering.raise_if_any(flags.shape, flags.element, lambda: node.op.kernel(True, *node.params))
    return flags


@rule("unknown_slope")
def _times_zero(lowering: Lowering, node: Node, x: LazyView) -> Lowered:
    if not is_lowered("multiply", x.dtype):
        return None
    zero = constant(0, x.dtype)
    return lowering.written(*node.types[0], lambda i: apply("multiply", x.element(i), zero))


@rule("keep")
def _keep(lowering: Lowering, node: Node, x: LazyView) -> Lowered:
    return x


@rule("cast", "truncate")
def _cast(lowering: Lowering, node: Node, x: LazyView) -> Lowered:
    return cast(x, node.types[0].dtype)


@rule("_identity", "_stop_gradient", "conjugate", "copy", "positive")
def _unchanged(lowering: Lowering, node: Node, x: LazyView) -> Lowered:
    is_complex = x.dtype.kind == "c" and node.op.name == "conjugate"
    return None if is_complex or x.dtype != node.types[0].dtype else cast(x, x.dtype)


@rule("real", "imag")
def _part(lowering: Lowering, node: Node, x: LazyView) -> Lowered:
    if has_parts(x.dtype):
        return complex_part(x, node.op.name == "imag")
    if node.op.name == "real":
        return _unchanged(lowering, node, x)
    return None if x.dtype.kind == "c" else Filled(x.shape, x.dtype, x.dtype.type(0))


@rule("complex")
def _from_parts(lowering: Lowering, node: Node, real: LazyView, imaginary: LazyView) -> Lowered:
    return lowering.joined(real, imaginary)
