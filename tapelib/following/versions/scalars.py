"""`float`, `complex` and NumPy's scalar types, and what all versions that give a number share."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapelib.core.chain import current
from tapelib.core.conversions import DIFFERENTIATING_RULE
from tapelib.core.numbers import as_number
from tapelib.core.op import Array
from tapelib.core.opaque import Opaque, is_hidden, is_python_number, revealed
from tapelib.core.operands import INEXACT, SCALARS, as_array, holds_tensor
from tapelib.core.overrides import FUNCTIONS
from tapelib.core.tensor import Tensor, new_tensor, wrap
from tapelib.following.tables import VERSIONS, version_of
from tapelib.numpy._dispatch.tracked_numbers import (
    TrackedComplex,
    TrackedFloat,
    lone_double,
    tensor_or_plain,
    tracked_number,
)
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.casting import astype
from tapelib.ops.elementwise import arithmetic

TRACKED_NUMBERS = (TrackedFloat, TrackedComplex)


def are_known(values: Sequence[Any]) -> bool:
    """Whether the elements can be read. A trace hides even those of a tensor from outside."""
    return current().tracer is None and not any(
        isinstance(x, Tensor) and is_hidden(x._value) for x in values
    )


def value_of(x: Any) -> Any:
    """What the plain call would have in the place of `x`, with ones for hidden elements."""
    if type(x) in TRACKED_NUMBERS:
        return x._plain
    if not isinstance(x, Tensor):
        return x
    value = x._read()._value
    if not is_hidden(value):
        return revealed(value)
    ones = np.ones(value.shape, value.dtype)
    return ones.item() if is_python_number(value) else ones[()] if value.scalar else ones


def plain_call(function: Callable[..., Any], args: Sequence[Any], **kwargs: Any) -> Any:
    """Raise as the plain call does. Its result counts only if the values `are_known`."""
    values = map(value_of, args)
    if are_known(args):
        return function(*values, **kwargs)
    with contextlib.suppress(ValueError, ArithmeticError):
        function(*values, **kwargs)
    return None


def converted(x: Any, kind: type) -> Array:
    """`kind(x)` for `float` or `complex`, as a NumPy scalar or a tensor that stands for one."""
    x = tensor_or_plain(x)
    if not isinstance(x, Tensor):
        return np.asarray(kind(x))[()]
    x = as_array(x)
    if x.ndim:
        x = shapes.reshape(x, ())
    if kind is float and x.dtype.kind == "c":
        x = arithmetic.real(x)
    return x if x.dtype == kind else astype(x, kind)


def as_python_number(result: Array, plain: Any, args: Sequence[Any]) -> Any:
    """What a call gives for the Python number `plain`. Without a Tensor in `args`, a number."""
    if not isinstance(result, Tensor):
        return result.item()
    value = result._value
    if isinstance(value, Opaque) and value.hidden:
        return wrap(value.as_python_number(), result._key)
    if plain is None or any(isinstance(x, Tensor) for x in args):
        return as_number(result)
    return tracked_number(plain, result) if result.dtype.kind in INEXACT else plain


def assembled(real: Array, imaginary: Array) -> Array:
    """`real + 1j * imaginary` would lose the sign of a zero, and so the side of a branch cut."""
    z = new_tensor(np.zeros(1, complex))
    z.real, z.imag = real, imaginary
    return z[0]


def _number(tensor: Array) -> Any:
    if not isinstance(tensor, Tensor):
        return tensor.item()
    if are_known([tensor]):
        # Nobody would notice if a rule that is being differentiated lost the number's derivative.
        return tensor[()] if DIFFERENTIATING_RULE.get() else tensor.item()
    # A trace takes in a tensor from outside here.
    return as_python_number(shapes.identity(tensor)[()], None, ())


@version_of(float)
def _float(x: Any, /) -> Any:
    if type(x) is TrackedFloat and type(x._plain) is float:
        return x
    if type(x) is Tensor and lone_double(x) is not None:
        return _number(x)
    plain = plain_call(float, [x])
    return _number(converted(x, float)) if holds_tensor(x) else plain


@version_of(complex)
def _complex(*args: Any, **kwargs: Any) -> Any:
    named = {name: value_of(x) for name, x in kwargs.items()}
    plain_call(complex, args, **named)
    parts = dict(zip(("real", "imag"), args, strict=False)) | kwargs
    first, second = (converted(parts.get(name, 0), complex) for name in ("real", "imag"))
    if "imag" not in parts:
        return _number(first)
    real, imaginary = first.real, second.real
    if np.iscomplexobj(value_of(parts["imag"])):
        real = real - second.imag
    if np.iscomplexobj(value_of(parts.get("real"))):
        imaginary = imaginary + first.imag
    return _number(assembled(real, imaginary))


def _scalar_type(kind: type) -> Callable[..., Any]:
    def convert(x: Any, /, *imaginary: Any) -> Any:
        if imaginary:
            plain_call(kind, [x, *imaginary])
            x = _complex(x, *imaginary)
        array = FUNCTIONS[np.asarray](tensor_or_plain(x), kind)
        if array.ndim or not isinstance(array, Tensor):
            return array if array.ndim else array[()]
        scalar = array[()]
        if kind is np.float64 and type(x) is TrackedFloat and are_known([scalar]):
            return tracked_number(np.float64(x._plain), scalar)
        return scalar

    return convert


VERSIONS.update({kind: _scalar_type(kind) for kind in SCALARS if issubclass(kind, np.generic)})
