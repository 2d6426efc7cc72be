"""NumPy's and SciPy's ufuncs on CuPy arrays.

NumPy chooses the dtypes. CuPy's function of the same name does the work only for the kinds of
dtype that are listed here, where its source was found to give NumPy's values.
"""

import functools
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from tapelib.ops.arrays.shapes import along
from tapelib.plumbing import forking
from tapelib.runtime.gpu.memory import Declined, Raw, is_array, is_supported, on_card, promoted

_NUMPY = {
    "biufc": """
        absolute add conjugate equal isfinite isinf isnan matmul multiply negative not_equal
        positive power sign square subtract
    """,
    "biuf": """
        ceil floor floor_divide fmax fmin greater greater_equal less less_equal logical_and
        logical_not logical_or logical_xor maximum minimum remainder trunc
    """,
    "biu": "bitwise_and bitwise_or bitwise_xor invert",
    "fc": "cos cosh divide exp float_power log reciprocal sin sinh sqrt tan tanh",
    # For complex numbers CuPy's log1p is log(1 + z), and so on.
    "f": """
        arccos arccosh arcsin arcsinh arctan arctan2 arctanh cbrt copysign deg2rad degrees exp2
        expm1 fabs fmod frexp heaviside hypot log10 log1p log2 logaddexp modf rad2deg radians rint
        signbit
    """,
}
_KINDS = {getattr(np, name): kinds for kinds, names in _NUMPY.items() for name in names.split()}

# For real numbers. Some of the others exist, but CuPy's i0e overflows and its exprel(nan) is 1.
_SPECIAL = {"psi": "digamma", "_zeta": "zeta"} | {
    name: name
    for name in """
    beta betaln boxcox boxcox1p cbrt cosm1 entr erf erfc erfcinv erfcx erfinv exp10 exp2 expit expm1
    gamma gammainc gammaincc gammaln huber i0 i1 kl_div log1p log_expit log_ndtr ndtr ndtri poch
    rel_entr xlogy
    """.split()  # noqa: SIM905
}


def call(ufunc: np.ufunc, *operands: Raw) -> Any:
    function, dtype, results = _loop(ufunc, *map(_type_of, operands))
    # A scalar travels with the launch, and needs no memory on the card.
    found = function(*[on_card(x, dtype) if is_array(x) else dtype.type(x) for x in operands])
    return found if ufunc.nout > 1 else on_card(found, results[0])


def _type_of(x: Raw) -> Any:
    """A Python number has no dtype, and takes on that of the other operands."""
    return type(x) if type(x) in (int, float, complex) else promoted(x)


@functools.cache
def _loop(ufunc: np.ufunc, *given: Any) -> tuple[Callable[..., Any], np.dtype[Any], Any]:
    """The function to call, the dtype of all its operands, and those of NumPy's results."""
    dtypes = ufunc.resolve_dtypes((*given, *[None] * ufunc.nout))
    dtype, results, name = dtypes[0], dtypes[ufunc.nin :], ufunc.__name__
    if len(set(dtypes[: ufunc.nin])) > 1 or not is_supported(dtype):
        raise Declined
    if dtype.kind in _KINDS.get(ufunc, ""):
        return _CORRECTED.get((name, dtype.kind)) or getattr(cupy, name), dtype, results
    if dtype.kind == "f" and name in _SPECIAL:
        # SciPy computes in double precision whatever the dtype.
        function = _CORRECTED.get((name, "f")) or getattr(_special(), _SPECIAL[name])
        return function, np.dtype(float), results
    raise Declined


def _special() -> Any:
    return forking.import_module("cupyx.scipy.special")


def _integer_power(x: Raw, y: Raw) -> Raw:
    # NumPy raises where CuPy gives 0.
    if (y < 0).any():
        raise Declined
    return cupy.power(x, y)


# CuPy takes floor(x / y), by which 1 // 0.1 is 10 and 1 % 0.1 is 0. Only fmod is exact.


def _remainder(x: Raw, y: Raw) -> Raw:
    rest = cupy.fmod(x, y)
    return cupy.copysign(cupy.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest), y)


def _floor_divide(x: Raw, y: Raw) -> Raw:
    rest, plain = cupy.fmod(x, y), cupy.divide(x, y)
    quotient = cupy.rint((x - rest) / y) - ((rest != 0) & ((rest < 0) != (y < 0)))
    return cupy.where(cupy.equal(y, 0), plain, cupy.copysign(quotient, plain))


def _complex_divide(x: Raw, y: Raw) -> Raw:
    """By Smith's method, as in NumPy. CuPy scales by the size of `y`, and gets NaN if that is zero,
    infinite or out of range.
    """
    x, y = on_card(x), on_card(y)
    is_flat = abs(y.real) >= abs(y.imag)
    larger, smaller = cupy.where(is_flat, y.real, y.imag), cupy.where(is_flat, y.imag, y.real)
    ratio = smaller / larger
    scale = 1 / (larger + smaller * ratio)
    real = cupy.where(is_flat, x.real + x.imag * ratio, x.real * ratio + x.imag)
    imag = cupy.where(is_flat, x.imag - x.real * ratio, x.imag * ratio - x.real)
    quotient, by_zero = cupy.empty(real.shape, x.dtype), y == 0
    quotient.real[...] = cupy.where(by_zero, x.real / abs(larger), real * scale)
    quotient.imag[...] = cupy.where(by_zero, x.imag / abs(larger), imag * scale)
    return quotient


def _complex_reciprocal(x: Raw) -> Raw:
    # That of 0 depends on the version of NumPy.
    with np.errstate(all="ignore"):
        of_zero = np.reciprocal(x.dtype.type(0))
    return cupy.where(x == 0, of_zero, _complex_divide(x.dtype.type(1), x))


def _relative_entropy(x: Raw, y: Raw) -> Raw:
    """CuPy takes x log(x / y), which cancels if they are close and overflows if they are not."""
    ratio, apart = cupy.divide(x, y), cupy.log(x) - cupy.log(y)
    in_range = (ratio > np.finfo(float).tiny) & cupy.isfinite(ratio)
    logarithm = cupy.where(in_range, cupy.log(ratio), apart)
    logarithm = cupy.where((ratio > 0.5) & (ratio < 2), cupy.log1p((x - y) / y), logarithm)
    at_the_edges = _special().rel_entr(x, y)
    return cupy.where(cupy.minimum(x, y) > 0, logarithm * x, at_the_edges)


_CORRECTED: dict[tuple[str, str], Callable[..., Raw]] = {
    ("divide", "c"): _complex_divide,
    ("reciprocal", "c"): _complex_reciprocal,
    # Before version 14, CuPy rounds an integer by way of a float, and loses its last bits.
    **{(name, kind): lambda x: x.copy() for name in ("ceil", "floor", "trunc") for kind in "biu"},
    ("rel_entr", "f"): _relative_entropy,
    ("power", "i"): _integer_power,
    ("remainder", "f"): _remainder,
    ("floor_divide", "f"): _floor_divide,
}

_REDUCTIONS = {
    np.add: "sum",
    np.multiply: "prod",
    np.maximum: "max",
    np.minimum: "min",
    np.logical_and: "all",
    np.logical_or: "any",
}


def reduce(
    ufunc: np.ufunc, x: Raw, axis: Any, *, keepdims: bool = False, initial: Any = None
) -> Raw:
    if x.dtype.kind not in _KINDS.get(ufunc, "") or ufunc not in _REDUCTIONS:
        raise Declined
    if axis == ():
        x, axis, keepdims = x[None], 0, False
    found = getattr(x, _REDUCTIONS[ufunc])(axis=axis, keepdims=keepdims)
    return found if initial is None else call(ufunc, found, initial)


_ASSOCIATIVE = (np.maximum, np.minimum, np.fmax, np.fmin, np.logical_or, np.hypot, np.logaddexp)


def accumulate(ufunc: np.ufunc, x: Raw, axis: int) -> Raw:
    if ufunc is np.add or ufunc is np.multiply:
        return x.cumsum(axis) if ufunc is np.add else x.cumprod(axis)
    if ufunc not in _ASSOCIATIVE:
        raise Declined
    # CuPy has no other scans. Each round doubles the number of entries that a result covers.
    result, axis, covered = x.copy(), axis % x.ndim, 1
    while covered < x.shape[axis]:
        later = along(axis, slice(covered, None))
        result[later] = call(ufunc, result[along(axis, slice(-covered))], result[later])
        covered *= 2
    return result


METHODS: dict[str, Callable[..., Any]] = {
    "__call__": call,
    "reduce": reduce,
    "accumulate": accumulate,
}
