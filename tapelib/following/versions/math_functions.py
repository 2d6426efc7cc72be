"""`math` and `cmath`, by NumPy's functions on scalars.

Where the values are known, the original is called on them first, and so raises its own errors.
Where they are hidden, ops check for the same errors in each call.
"""

import cmath
import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tapelib.core.numbers import as_number
from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.core.overrides import load
from tapelib.core.tensor import Tensor
from tapelib.following.calls import prepare
from tapelib.following.iteration import iterated
from tapelib.following.operands import DIRECT, binary, special
from tapelib.following.tables import (
    PREPARERS,
    VERSIONS,
    Arguments,
    Keywords,
    Prepared,
    version_of,
)
from tapelib.following.versions.scalars import (
    are_known,
    as_python_number,
    assembled,
    converted,
    plain_call,
    value_of,
)
from tapelib.numpy._dispatch.checks import complain_if
from tapelib.numpy._dispatch.tracked_numbers import is_ordinary, lone_double, tracked_number
from tapelib.ops.arrays.casting import astype
from tapelib.ops.arrays.reductions import exact_sum

Formula = Callable[..., Any]
# By a function: a short cut for a call with one argument, given its `lone_double` too.
_QUICK: dict[Any, Formula] = {}
_HOLDERS = (list, tuple, np.ndarray, Tensor)


def _declare(
    function: Any, formula: Formula, outside: Formula | None = None, overflows: bool = False
) -> None:
    """`outside` says of the arguments whether they are outside the function's domain."""
    kind = complex if function.__module__ == "cmath" and function is not cmath.rect else float

    def checked(operands: list[Array]) -> Any:
        if outside is not None:
            complain_if(outside(*operands), ValueError, "math domain error")
        result = formula(*operands)
        if overflows:
            were_finite = functools.reduce(operator.and_, map(np.isfinite, operands))
            complain_if(np.isinf(result) & were_finite, OverflowError, "math range error")
        return result

    def version(*args: Any) -> Any:
        plain = plain_call(function, args)
        operands = [converted(x, kind) for x in args]
        with np.errstate(all="ignore"):
            result = checked(operands) if plain is None else formula(*operands)
        if type(result) is not tuple:
            return as_python_number(result, plain, args)
        pairs = zip(result, plain or (None, None), strict=True)
        return tuple(as_python_number(part, known, args) for part, known in pairs)

    def quickly(x: Any, tensor: Tensor) -> Any:
        if not is_ordinary(plain := function(tensor._value)):
            return version(x)
        return as_number(formula(tensor)) if x is tensor else tracked_number(plain, formula(tensor))

    VERSIONS[function] = version
    if kind is float:
        _QUICK[function] = quickly


def _special(name: str) -> Formula:
    return lambda x: getattr(load("scipy.special"), name)(x)


def _log(x: Array, *base: Array) -> Array:
    return np.log(x) / np.log(*base) if base else np.log(x)


def _has_no_logarithm(x: Array, *base: Array) -> Array:
    if not base:
        return x <= 0
    complain_if((x > 0) & (base[0] == 1), ZeroDivisionError, "float division by zero")
    return (x <= 0) | (base[0] <= 0)


def _has_no_power(x: Array, y: Array) -> Array:
    is_complex = (x < 0) & np.isfinite(x) & (y != np.floor(y))
    return np.isfinite(y) & (is_complex | ((x == 0) & (y < 0)))


def _has_no_remainder(x: Array, y: Array) -> Array:
    return (np.isinf(x) | (y == 0)) & (x == x) & (y == y)


def _remainder(x: Array, y: Array) -> Array:
    # Both steps are exact. Twice `y` keeps the quotient's parity, which decides a tie.
    rest = np.fmod(x, 2 * y)
    count = np.rint(rest / y)
    return np.where(count == 0, rest, rest - count * y)[()]


def _is_pole_of_gamma(x: Array) -> Array:
    return (x <= 0) & (x == np.floor(x))


def _hypot(*sides: Array) -> Array:
    return functools.reduce(np.hypot, sides) if len(sides) > 1 else abs(sides[0])


for _name in "atan2 atan asinh".split():  # noqa: SIM905
    _declare(getattr(math, _name), getattr(np, "arc" + _name[1:]))
for _name in "cbrt copysign degrees fabs modf radians tanh".split():  # noqa: SIM905
    _declare(getattr(math, _name), getattr(np, _name))
for _name in "cosh exp exp2 expm1 sinh".split():  # noqa: SIM905
    _declare(getattr(math, _name), getattr(np, _name), overflows=True)
for _name in ("cos", "sin", "tan"):
    _declare(getattr(math, _name), getattr(np, _name), np.isinf)
_declare(math.acos, np.arccos, lambda x: abs(x) > 1)
_declare(math.asin, np.arcsin, lambda x: abs(x) > 1)
_declare(math.acosh, np.arccosh, lambda x: x < 1)
_declare(math.atanh, np.arctanh, lambda x: abs(x) >= 1)
_declare(math.sqrt, np.sqrt, lambda x: x < 0)
_declare(math.log, _log, _has_no_logarithm)
_declare(math.log2, np.log2, _has_no_logarithm)
_declare(math.log10, np.log10, _has_no_logarithm)
_declare(math.log1p, np.log1p, lambda x: x <= -1)
_declare(math.pow, np.power, _has_no_power, overflows=True)
_declare(math.fmod, np.fmod, _has_no_remainder)
_declare(math.remainder, _remainder, _has_no_remainder)
_declare(math.hypot, _hypot)
_declare(math.erf, _special("erf"))
_declare(math.erfc, _special("erfc"))
_declare(math.gamma, _special("gamma"), _is_pole_of_gamma, overflows=True)
_declare(math.lgamma, _special("gammaln"), lambda x: _is_pole_of_gamma(x) & np.isfinite(x), True)
_declare(math.ulp, lambda x: np.where(np.isinf(x), np.inf, np.spacing(abs(x)))[()])
if hasattr(math, "fma"):
    _declare(math.fma, lambda x, y, z: _fused(x, y, z), overflows=True)


def _halves(x: Array) -> tuple[Array, Array]:
    """Two floats of at most 26 bits that add up to `x`, so that their products are exact."""
    exponent = np.frexp(x)[1] - 26
    high = np.ldexp(np.rint(np.ldexp(x, -exponent)), exponent)
    return high, x - high


def _fused(x: Array, y: Array, z: Array) -> Array:
    terms = np.stack([z, *(a * b for a in _halves(x) for b in _halves(y))])
    is_finite = np.isfinite(rounded := x * y + z)
    return np.where(is_finite, exact_sum(np.where(is_finite, terms, 0), (0,)), rounded)[()]


def _is_zero_or_bad_base(z: Array, *base: Array) -> Array:
    return (z == 0) | (base[0] == 0) | (base[0] == 1) if base else z == 0


for _name in "acos acosh asin asinh".split():  # noqa: SIM905
    _declare(getattr(cmath, _name), getattr(np, "arc" + _name[1:]))
for _name in ("cos", "sin", "tan"):
    _declare(getattr(cmath, _name), getattr(np, _name), lambda z: np.isinf(z.real), True)
for _name in ("cosh", "exp", "sinh", "tanh"):
    _declare(getattr(cmath, _name), getattr(np, _name), lambda z: np.isinf(z.imag), True)
_declare(cmath.atan, np.arctan, lambda z: (z == 1j) | (z == -1j))
_declare(cmath.atanh, np.arctanh, lambda z: (z == 1) | (z == -1))
_declare(cmath.log, _log, _is_zero_or_bad_base)
_declare(cmath.log10, np.log10, _is_zero_or_bad_base)
_declare(cmath.sqrt, np.sqrt)
_declare(cmath.phase, np.angle)
_declare(cmath.polar, lambda z: (abs(z), np.angle(z)))
_declare(
    cmath.rect,
    lambda r, angle: assembled(r * np.cos(angle), r * np.sin(angle)),
    lambda r, angle: np.isinf(angle) & (abs(r) > 0),
)


def _declare_without_slope(function: Any, formula: Formula) -> None:
    """For one that gives a bool or an int, which stays Python's own if the values are known."""
    kind = complex if function.__module__ == "cmath" else float

    def version(*args: Any, **tolerances: Any) -> Any:
        if are_known([*args, *tolerances.values()]):
            seen = [x._peek() if isinstance(x, Tensor) else value_of(x) for x in args]
            return function(*seen, **{name: value_of(x) for name, x in tolerances.items()})
        plain_call(function, args, **{name: value_of(x) for name, x in tolerances.items()})
        with np.errstate(all="ignore"):
            result = formula(*[converted(x, kind) for x in args], **tolerances)
        return as_python_number(result, None, args)

    VERSIONS[function] = version


def _is_close(a: Array, b: Array, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Array:
    complain_if(np.minimum(rel_tol, abs_tol) < 0, ValueError, "tolerances must be non-negative")
    gap = abs(a - b)
    allowed = np.maximum(rel_tol * np.maximum(abs(a), abs(b)), abs_tol)
    return (a == b) | ((gap <= allowed) & np.isfinite(gap))


def _to_integer(rounding: np.ufunc, x: Array) -> Array:
    complain_if(np.isnan(x), ValueError, "cannot convert float NaN to integer")
    complain_if(abs(x) >= 2.0**63, OverflowError, "This float is too large for an int64.")
    return astype(rounding(x), np.int64)


for _module in (math, cmath):
    _declare_without_slope(_module.isclose, _is_close)
    for _name in ("isfinite", "isinf", "isnan"):
        _declare_without_slope(getattr(_module, _name), getattr(np, _name))
for _name in ("ceil", "floor", "trunc"):
    _declare_without_slope(getattr(math, _name), functools.partial(_to_integer, getattr(np, _name)))


@version_of(math.frexp)
def _frexp(x: Any, /) -> tuple[Any, Any]:
    mantissa, exponent = plain_call(math.frexp, [x]) or (None, None)
    parts = np.frexp(converted(x, float))
    if exponent is None:
        exponent = as_python_number(astype(parts[1], np.int64), None, [x])
    return as_python_number(parts[0], mantissa, [x]), exponent


@version_of(math.ldexp)
def _ldexp(x: Any, i: Any, /) -> Any:
    # Unlike the plain call, this takes a tensor of integers: it may stand for a Python int.
    whole = value_of(i).item() if isinstance(i, Tensor) and i.dtype.kind in "iu" else i
    plain, operand = plain_call(math.ldexp, [x, whole]), converted(x, float)
    with np.errstate(all="ignore"):
        result = np.ldexp(operand, i if isinstance(i, Tensor) else max(-9999, min(i, 9999)))
    if plain is None or not are_known([i]):
        complain_if(np.isinf(result) & np.isfinite(operand), OverflowError, "math range error")
    return as_python_number(result, plain, [x, i])


@version_of(math.nextafter)
def _nextafter(x: Any, y: Any, /, **options: Any) -> Any:
    plain = plain_call(math.nextafter, [x, y], **options)
    result, goal, steps = converted(x, float), converted(y, float), options.get("steps")
    with np.errstate(all="ignore"):
        for _ in range(1 if steps is None else steps):
            result = np.nextafter(result, goal)
    return as_python_number(result, plain, [x, y])


def vector_of(numbers: Iterable[Any]) -> tuple[Array, list[Any]]:
    """The floats that `math` would read from an iterable, and the items that hold them."""
    if isinstance(numbers, Tensor) and numbers.ndim == 1 and numbers.dtype.kind != "c":
        return astype(numbers, float), [numbers]
    items = list(numbers)
    for item in items:
        plain_call(math.fabs, [item])
    return as_array([converted(item, float) for item in items]), items


def from_vectors(result: Array, *items: list[Any]) -> Any:
    """The number that was computed from these results of `vector_of`."""
    is_known = isinstance(result, Tensor) and are_known([result])
    plain = value_of(result).item() if is_known else None
    return as_python_number(result, plain, [x for given in items for x in given])


@version_of(math.fsum)
def _fsum(numbers: Iterable[Any], /) -> Any:
    vector, items = vector_of(numbers)
    return from_vectors(exact_sum(vector, (0,)), items)


@version_of(math.dist)
def _dist(p: Iterable[Any], q: Iterable[Any], /) -> Any:
    (first, some), (second, others) = vector_of(p), vector_of(q)
    math.dist(np.zeros(len(first)), np.zeros(len(second)))
    return from_vectors(_hypot(*(first - second)) if len(first) else np.float64(0), some, others)


@version_of(math.prod)
def _prod(factors: Iterable[Any], /, *, start: Any = 1) -> Any:
    return functools.reduce(functools.partial(binary, "mul"), factors, start)


def _sumprod(p: Iterable[Any], q: Iterable[Any], /) -> Any:
    products = [binary("mul", x, y) for x, y in zip(p, q, strict=True)]
    if any(np.iscomplexobj(x) or np.ndim(x) for x in map(value_of, products)):
        return functools.reduce(functools.partial(binary, "add"), products, 0)
    return _fsum(products)


def _as_number(x: Any, module: str) -> Any:
    if module == "cmath" and special(x, "__complex__"):
        return prepare(complex, (x,), {})()
    return prepare(float, (x,), {})() if special(x, "__float__") else x


def _with_objects_converted(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    """An object that has a `__float__` may hold a tensor, as an angle with its unit does."""
    if len(args) == 1 and function in _QUICK and (tensor := lone_double(args[0])) is not None:
        return functools.partial(_QUICK[function], args[0], tensor, **kwargs)
    if DIRECT.issuperset(map(type, args)):
        return None
    numbers = tuple(_as_number(x, function.__module__) for x in args)
    return None if all(map(operator.is_, numbers, args)) else prepare(function, numbers, kwargs)


def with_items_read(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    """Nobody can tell whether a derivative is at stake in a generator before it has run."""
    is_lazy = [isinstance(x, Iterable) and not isinstance(x, _HOLDERS) for x in args]
    if not any(is_lazy):
        return None
    read = [list(iterated(x)) if lazy else x for x, lazy in zip(args, is_lazy, strict=True)]
    return prepare(function, tuple(read), kwargs)


if hasattr(math, "sumprod"):
    VERSIONS[math.sumprod] = _sumprod

_OF_ITERABLES = (math.dist, math.fsum, math.prod, getattr(math, "sumprod", None))
for _function in filter(callable, [*vars(math).values(), *vars(cmath).values()]):
    if _function in VERSIONS and _function not in (math.ceil, math.floor, math.trunc):
        PREPARERS[_function] = (
            with_items_read if _function in _OF_ITERABLES else _with_objects_converted
        )
