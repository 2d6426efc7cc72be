"""What takes the place of a node with complex operands or results.

A rule gives the node's results, with two parts for each complex one, or None to keep the node.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapelib.core.op import Array, Op
from tapelib.core.operands import PYTHON_SCALARS
from tapelib.core.storage import Window
from tapelib.graph.ir.body import Node
from tapelib.native.llvm.value import DType, has_parts
from tapelib.native.math.complex_functions import COMPLEX_FUNCTIONS
from tapelib.native.parts.forms import Forms, from_parts, of_part
from tapelib.ops.declaring.registry import op_named

Results = Sequence[int] | None
Rule = Callable[[Forms, Node], Results]
RULES: dict[str, Rule] = {}

# NumPy too multiplies out the whole powers below this.
_LEAST_POWER_BY_LOGARITHM = 100
# In a matrix product, so few terms are not worth a call of BLAS.
_SHORT_PRODUCT = 4
# A real matrix of twice the size stands in for a complex one, at twice the arithmetic.
_LARGEST_AS_REAL_MATRIX = 48


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def enter(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(" ".join(names).split(), rule))
        return rule

    return enter


def _common_dtype(forms: Forms, values: Sequence[int]) -> DType:
    """A Python number adapts to the other operands."""
    known = [forms.constants.get(value) for value in values]
    pairs = zip(known, forms.types_of(values), strict=True)
    return np.result_type(*[x if type(x) in PYTHON_SCALARS else like.dtype for x, like in pairs])


# Ops that are the same op on each part


def _on_each_part(forms: Forms, node: Node, places: Sequence[int], params: Any) -> Results:
    """`places` are those of the operands that hold numbers, and not indices or conditions."""
    if not has_parts(dtype := node.types[0].dtype):
        return None
    operands = [
        forms.parts(value, dtype) if place in places else [forms.whole(value)] * 2
        for place, value in enumerate(node.inputs)
    ]
    types = list(map(of_part, node.types))
    results = [forms.add(node.op, inputs, params, types) for inputs in zip(*operands, strict=True)]
    return [value for pair in zip(*results, strict=True) for value in pair]


@_rule(
    "add subtract negative positive copy keep _identity _stop_gradient concatenate stack unstack",
    "transpose broadcast_to spread reshape roll diagonal sliding_windows sum_over long_sum",
    "cumsum_along beyond_doubt scipy.linalg.require_finite",
)
def _additive(forms: Forms, node: Node) -> Results:
    return _on_each_part(forms, node, range(len(node.inputs)), node.params)


@_rule("select")
def _select(forms: Forms, node: Node) -> Results:
    return _on_each_part(forms, node, (1, 2), ())


@_rule("getitem setitem additem")
def _indexing(forms: Forms, node: Node) -> Results:
    window, *others = node.params
    count = 1 if node.op.name == "getitem" else 2
    dtype = forms.types[node.inputs[count - 1]].dtype
    if window is not None:
        if window.dtype != dtype or any(
            n % dtype.itemsize for n in (window.offset, *window.strides)
        ):
            return None
        strides = tuple(stride // 2 for stride in window.strides)
        window = Window(window.shape, np.finfo(dtype).dtype, window.offset // 2, strides)
    return _on_each_part(forms, node, range(count), (window, *others))


@_rule("push pop")
def _stack(forms: Forms, node: Node) -> Results:
    return forms.add(node.op, forms.flat(node.inputs), node.params, forms.flat_types(node.types))


# Ops that pick, compare or measure the parts


@_rule("cast")
def _cast(forms: Forms, node: Node) -> Results:
    dtype = node.types[0].dtype
    return forms.parts(node.inputs[0], dtype) if has_parts(dtype) else None


def _of_parts(formula: Callable[..., Sequence[int]]) -> Rule:
    def rule(forms: Forms, node: Node) -> Results:
        if not has_parts(dtype := _common_dtype(forms, node.inputs)):
            return None
        return formula(forms.apply, *[x for v in node.inputs for x in forms.parts(v, dtype)])

    return rule


def _both(test: str, join: str) -> Rule:
    return _of_parts(lambda do, *parts: [do(join, do(test, *parts[::2]), do(test, *parts[1::2]))])


RULES |= {
    "real": _of_parts(lambda do, x, y: [x]),
    "imag": _of_parts(lambda do, x, y: [y]),
    "conjugate": _of_parts(lambda do, x, y: [x, do("negative", y)]),
    "absolute": _of_parts(lambda do, x, y: [do("hypot", x, y)]),
    "angle": _of_parts(lambda do, x, y: [do("arctan2", y, x)]),
    "equal": _both("equal", "logical_and"),
    "not_equal": _both("not_equal", "logical_or"),
    "isnan": _both("isnan", "logical_or"),
    "isinf": _both("isinf", "logical_or"),
    "isfinite": _both("isfinite", "logical_and"),
}


@_rule("euclidean_length")
def _length(forms: Forms, node: Node) -> Results:
    x, y = (forms.apply("_squared", part) for part in forms.parts(node.inputs[0]))
    squares = forms.apply("sum_over", forms.apply("add", x, y), params=node.params)
    return [forms.apply("sqrt", squares)]


# Functions


@functools.cache
def _part_of(name: str, part: str) -> Op:
    def kernel(*parts: Array) -> Array:
        wholes = map(from_parts, parts[::2], parts[1::2])
        return getattr(op_named(name).kernel(*wholes), part)

    return Op(f"{name}.{part}", kernel)


def _function_of(forms: Forms, node: Node, name: str, operands: Sequence[int]) -> Results:
    [like] = node.types
    if not has_parts(like.dtype):
        return None
    parts = [x for value in operands for x in forms.parts(value, like.dtype)]
    return [forms.add(_part_of(name, p), parts, (), [of_part(like)])[0] for p in ("real", "imag")]


@_rule(*COMPLEX_FUNCTIONS)
def _function(forms: Forms, node: Node) -> Results:
    return _function_of(forms, node, node.op.name, node.inputs)


@_rule("_sine_for_slopes _cosine_for_slopes")
def _wave(forms: Forms, node: Node) -> Results:
    return _function_of(forms, node, node.op.name[1:4], node.inputs)


@_rule("square _squared")
def _square(forms: Forms, node: Node) -> Results:
    return _function_of(forms, node, "multiply", node.inputs * 2)


@_rule("unknown_slope")
def _times_zero(forms: Forms, node: Node) -> Results:
    return _function_of(forms, node, "multiply", [*node.inputs, forms.constant(0)])


@_rule("power")
def _power(forms: Forms, node: Node) -> Results:
    (base, power), [like] = node.inputs, node.types
    exponent = forms.constants.get(power, np.nan)
    if forms.types[power].shape or forms.types[base] != like:
        return _function(forms, node)
    if exponent == 0.5:
        return _function_of(forms, node, "sqrt", [base])
    if exponent.imag or exponent.real == 0 or abs(exponent) not in range(_LEAST_POWER_BY_LOGARITHM):
        return _function(forms, node)
    product = base
    for digit in f"{int(abs(exponent)):b}"[1:]:
        product = forms.in_turn("multiply", product, product)
        product = forms.in_turn("multiply", product, base) if digit == "1" else product
    return forms.parts(forms.in_turn("reciprocal", product) if exponent.real < 0 else product)


# Products and transforms


def _reshaped(forms: Forms, value: int, shape: Sequence[int]) -> int:
    return forms.in_turn("reshape", value, params=(tuple(shape),))


def _as_dtype(forms: Forms, value: int, dtype: DType) -> int:
    is_same = forms.types[value].dtype == dtype
    return forms.whole(value if is_same else forms.in_turn("cast", value, params=(dtype,)))


@_rule("matmul times_matrix")
def _matrix_product(forms: Forms, node: Node) -> Results:
    (x, y), [like] = node.inputs, node.types
    left, right = forms.types[x].shape, forms.types[y].shape
    if not has_parts(like.dtype):
        return None
    if left[-1] > _SHORT_PRODUCT and like.shape:
        if forms.is_complex(x) and forms.is_complex(y):
            return _on_wholes(forms, node, like.dtype)
        return _bilinear(forms, node)
    if len(right) > 1:
        x = _reshaped(forms, x, (*left, 1))
        y = _reshaped(forms, y, (*right[:-2], 1, *right[-2:])) if len(left) > 1 else y
    terms = forms.in_turn("times" if node.op.name == "times_matrix" else "multiply", x, y)
    axis = len(forms.types[terms].shape) - 1 - (len(right) > 1)
    return forms.parts(forms.in_turn("sum_over", terms, params=((axis,),)))


@_rule("scipy.sparse.product scipy.sparse.sampled_product convolution times_filter")
def _bilinear(forms: Forms, node: Node) -> Results:
    [like] = node.types
    if not has_parts(like.dtype):
        return None
    x, y = (forms.parts(v, like.dtype)[: 1 + forms.is_complex(v)] for v in node.inputs)
    products = [forms.add(node.op, [a, b], node.params, [of_part(like)])[0] for a in x for b in y]
    if len(products) < 4:
        return products
    return [forms.apply("subtract", *products[::3]), forms.apply("add", *products[1:3])]


def _on_wholes(forms: Forms, node: Node, dtype: DType) -> Results:
    """For a routine that wants its operands in this dtype."""
    forms.keep(node._replace(inputs=tuple([_as_dtype(forms, v, dtype) for v in node.inputs])))
    return forms.flat(node.outputs)


@_rule("fft ifft rfft irfft")
def _transform(forms: Forms, node: Node) -> Results:
    real = np.finfo(node.types[0].dtype).dtype
    if real.itemsize not in (4, 8):
        return None
    return _on_wholes(forms, node, real if node.op.name == "rfft" else np.result_type(real, 1j))


@_rule("scipy.linalg.exponential scipy.linalg.exponential_slope")
def _matrix_function(forms: Forms, node: Node) -> Results:
    """The matrices [[x, -y], [y, x]] add and multiply as x + iy do."""
    [like] = node.types
    if (size := like.shape[-1]) > _LARGEST_AS_REAL_MATRIX or not has_parts(like.dtype):
        return None

    def joined(first: int, second: int, axis: int) -> int:
        axis += len(forms.types[first].shape)
        return forms.apply("concatenate", first, second, params=(axis, (0, size, 2 * size)))

    blocks = [
        joined(joined(x, forms.apply("negative", y), -1), joined(y, x, -1), -2)
        for x, y in (forms.parts(value, like.dtype) for value in node.inputs)
    ]
    result = forms.apply(node.op.name, *blocks)
    return [
        forms.apply("getitem", result, params=(None, (..., rows, slice(size)), True))
        for rows in (slice(size), slice(size, None))
    ]
