"""Elementwise functions that are not ufuncs, `numpy.emath` among them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.operands import as_array, as_tensor, is_inexact
from tapelib.core.overrides import OPERATIONS
from tapelib.numpy._dispatch.arguments import copy_mode, in_dtype
from tapelib.numpy._dispatch.declare import composite, write
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.table import NONZERO, POSITIVE, REALS, UNIT, Domain, broadcasting, call
from tapelib.ops.elementwise import series


@composite(np.sinc, samples=broadcasting(REALS))
def sinc(x: Any) -> Array:
    return series.sinc(as_array(x), 0)


@composite(np.i0, samples=broadcasting(REALS), real_only=True)
def i0(x: Any) -> Array:
    return series.i0(as_array(x), 0)


@composite(np.fix, samples=broadcasting(Domain(1.1, 1.9, signed=True)), real_only=True)
def fix(x: Any, out: Any = None) -> Array:
    return np.trunc(as_array(x))


def _made_finite(x: Array, nan: Any, posinf: Any, neginf: Any) -> Array:
    limits = np.finfo(x.dtype)
    result = x
    for flags, value in (
        (np.isnan(x), nan),
        (x == np.inf, limits.max if posinf is None else posinf),
        (x == -np.inf, limits.min if neginf is None else neginf),
    ):
        result = np.where(flags, in_dtype(as_array(value), x.dtype), result)
    return result


@composite(
    np.nan_to_num,
    samples=lambda draw: [
        call(draw()),
        call([draw(), np.nan, np.inf, -np.inf], True, draw.real(), draw.real(), -3),
    ],
)
def nan_to_num(
    x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Array:
    x = as_array(x)
    in_place = not copy_mode(copy) and x.ndim
    if x.dtype.kind == "f" and not in_place:
        return _made_finite(x, nan, posinf, neginf)[()]
    result = x if in_place else shapes.copy(as_tensor(x), "K")
    if is_inexact(x):
        for part in (result.real, result.imag) if x.dtype.kind == "c" else (result,):
            write(part, ..., _made_finite(part, nan, posinf, neginf))
    return result if result.ndim else result[()]


@composite(np.real_if_close, samples=lambda draw: [call(draw(3)), call(draw(3), 0.9)])
def real_if_close(a: Any, tol: Any = 100) -> Array:
    a = as_array(a)
    if a.dtype.kind != "c":
        return a
    eps = np.finfo(a.dtype).eps
    limit = tol * eps if tol > 1 else tol

    def is_close() -> Array:
        return np.all(abs(a.imag) < limit)

    # A wide band is a region where the function is flat. A narrow one stands for zero, and a
    # value that only passes through it stays complex, as it is on either side.
    is_real = is_close() if limit > np.sqrt(eps) else OPERATIONS.is_real(a, is_close)
    return a.real if is_real else a


def _complex_if(x: Any, is_outside: Callable[[Array], Array]) -> Array:
    """`x`, in NumPy's choice of complex dtype if any entry is outside the real domain."""
    x = as_array(x)
    if x.dtype.kind == "c" or not np.any(is_outside(x)):
        return x
    return in_dtype(x, np.complex64 if x.dtype.char in "fbBhH" else np.complex128)


def _is_negative(x: Array) -> Array:
    return x < 0


def _declare_extended(name: str, is_outside: Callable[[Array], Array], *domains: Domain) -> None:
    ufunc = getattr(np, name)

    @composite(
        getattr(np.emath, name),
        samples=lambda draw: [call(draw(4, domain=domain)) for domain in domains],
    )
    def extended(x: Any) -> Array:
        return ufunc(_complex_if(x, is_outside))


for _name in ("sqrt", "log", "log2", "log10"):
    _declare_extended(_name, _is_negative, POSITIVE, Domain(-3, -0.3))
for _name in ("arccos", "arcsin", "arctanh"):
    _declare_extended(_name, lambda x: abs(x) > 1, UNIT, Domain(1.3, 3), Domain(-3, -1.3))


@composite(np.emath.logn, samples=lambda draw: [call(3, draw(4, domain=NONZERO))])
def logn(n: Any, x: Any) -> Array:
    return np.log(_complex_if(x, _is_negative)) / np.log(_complex_if(n, _is_negative))


@composite(np.emath.power, samples=lambda draw: [call(draw(4, domain=NONZERO), draw(4))])
def power(x: Any, p: Any) -> Array:
    p = as_array(p)
    p = p * 1.0 if not is_inexact(p) and np.any(p < 0) else p
    return np.power(_complex_if(x, _is_negative), p)
