"""Polynomials as vectors of coefficients, highest power first."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.core.keys import Key
from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.core.overrides import OPERATIONS
from tapelib.errors import InvalidTypeError, InvalidValueError, NoRuleError
from tapelib.numpy._dispatch.arguments import as_floats, flattened, in_dtype
from tapelib.numpy._dispatch.declare import composite, holds_tracked, unsupported
from tapelib.ops.arrays import cumulative, shapes
from tapelib.ops.declaring.declare import general
from tapelib.ops.declaring.rules import Formula, conjugate
from tapelib.ops.declaring.table import NONZERO, POSITIVE, Draw, Sample, call
from tapelib.ops.declaring.zero_wins import over
from tapelib.ops.linalg.matmul import product
from tapelib.ops.results.basic import by_values
from tapelib.ops.results.matrices import coefficients_of_matrix


def _operand(value: Any) -> Array:
    """`as_array`, where a poly1d would make NumPy return one, which cannot hold a tensor."""
    if isinstance(value, np.poly1d):
        unsupported("a poly1d (pass its .coeffs)")
    return as_array(value)


def _coefficients(p: Any) -> Array:
    p = _operand(p)
    return p if p.ndim else flattened(p)


@composite(
    np.polyval,
    samples=lambda draw: [call(draw(3), draw(2, 2)), call(draw(3, 2), draw()), call([], draw(2))],
    asks_layout=True,
)
def polyval(p: Any, x: Any) -> Array:
    x = _operand(x)
    total = np.zeros(x.shape, x.dtype)
    for coefficient in as_array(p):
        total = total * x + coefficient
    return total


@composite(
    np.vander,
    samples=lambda draw: [
        call(draw(3)),
        call(draw(2), 4, True),
        call(draw(2), 0),
        call(draw(2), 1),
    ],
)
def vander(x: Any, N: Any = None, increasing: bool = False) -> Array:
    x = as_array(x)
    if x.ndim != 1:
        raise InvalidValueError(f"x must be a vector, but has shape {x.shape}.")
    x = in_dtype(x, np.promote_types(x.dtype, int))
    is_first = np.ones(len(x) if N is None else N, bool)
    is_first[1:] = False
    powers = cumulative.accumulate(np.multiply, np.where(is_first, 1, x[:, None]), 1)
    return powers if increasing else shapes.copy(powers[:, ::-1], "C")


def _pair_samples(draw: Draw) -> list[Sample]:
    return [call(draw(a), draw(b, domain=NONZERO)) for a, b in [(4, 2), (2, 3), (3, 1)]]


def _equally_long(a1: Any, a2: Any) -> list[Array]:
    pair = [_coefficients(a1), _coefficients(a2)]
    length = max(map(len, pair))
    return [
        p if len(p) == length else np.concatenate([np.zeros(length - len(p), p.dtype), p])
        for p in pair
    ]


@composite(np.polyadd, samples=_pair_samples)
def polyadd(a1: Any, a2: Any) -> Array:
    return np.add(*_equally_long(a1, a2))


@composite(np.polysub, samples=_pair_samples)
def polysub(a1: Any, a2: Any) -> Array:
    return np.subtract(*_equally_long(a1, a2))


def _trimmed(p: Array, vanishes: Array, advice: str) -> Array:
    """`p` without the leading coefficients that vanish, down to one coefficient."""
    count = min(np.flatnonzero(~vanishes), default=len(p) - 1)
    if count > 0 and holds_tracked(p):
        raise NoRuleError(
            "A tracked polynomial has a leading coefficient of zero here. NumPy drops such a "
            f"coefficient, and its derivative would be lost with it. {advice}"
        )
    return p[count:]


@composite(np.polymul, samples=lambda draw: [*_pair_samples(draw), call([0, 1, 2], draw(2))])
def polymul(a1: Any, a2: Any) -> Array:
    advice = "Use np.convolve, which gives the same product and keeps its leading zeros."
    first, second = (_trimmed(p, p == 0, advice) for p in map(_coefficients, (a1, a2)))
    return np.convolve(first, second)


def _division_samples(draw: Draw) -> list[Sample]:
    # Dividing by a leading 1 is exact. NumPy would keep what rounding leaves of a cancelled term.
    return [call(u, np.append(v.dtype.type(1), v[1:])) for (u, v), _ in _pair_samples(draw)]


@composite(np.polydiv, samples=_division_samples)
def polydiv(u: Any, v: Any) -> tuple[Array, Array]:
    u, v = as_floats(_coefficients(u)), as_floats(_coefficients(v))
    rest = in_dtype(u, np.promote_types(u.dtype, v.dtype))
    quotient = []
    while len(rest) >= len(v):
        quotient.append(rest[0] / v[0])
        rest = np.concatenate([rest[1 : len(v)] - quotient[-1] * v[1:], rest[len(v) :]])
    zero = np.zeros(1, rest.dtype)
    advice = (
        "It is the remainder of np.polydiv. For the quotient alone, add 1 to u[1 - len(v)] "
        "first, which changes only that coefficient."
    )
    remainder = _trimmed(rest, abs(rest) <= 1e-8, advice).copy() if len(rest) else zero.copy()
    return np.stack(quotient) if quotient else zero, remainder


def _order(m: Any) -> int:
    if int(m) < 0:
        raise InvalidValueError(f"The order m must not be negative, but is {m}.")
    return int(m)


@composite(np.polyder, samples=lambda draw: [call(draw(4)), call(draw(4), 2), call(draw(2), 3)])
def polyder(p: Any, m: Any = 1) -> Array:
    p = _operand(p)
    for _ in range(_order(m)):
        p = p[:-1] * np.arange(len(p) - 1, 0, -1)
    return p


@composite(
    np.polyint,
    samples=lambda draw: [call(draw(3)), call(draw(2), 2, draw()), call(draw(2), 2, draw(3))],
)
def polyint(p: Any, m: Any = 1, k: Any = None) -> Array:
    p, m = _operand(p), _order(m)
    constants = flattened(as_array(0.0 if k is None else k))
    if len(constants) == 1 and m > 1:
        constants = constants * np.ones(m)
    if len(constants) < m:
        raise InvalidValueError(f"k must be one constant, or one for each of {m} integrations.")
    for step in range(m):
        p = np.concatenate([p / np.arange(len(p), 0, -1), constants[step : step + 1]])
    return p


def _in_complex_if_given(function: Formula) -> Formula:
    """A kernel that keeps a complex operand's dtype, and so the whole of its derivative."""

    def kernel(x: Array) -> Array:
        result = function(x)
        return result.astype(np.result_type(result, 1j)) if x.dtype.kind == "c" else result

    return kernel


def _real_if(z: Array, looks_real: Callable[[], Any]) -> Array:
    """Where NumPy would drop an imaginary part of zero, it stays if it has a derivative."""
    return z.real.copy() if z.dtype.kind == "c" and OPERATIONS.is_real(z, looks_real) else z


def _slopes_at_roots(p: Array, roots: Array) -> Array:
    return polyval(polyder(p), roots)


# From p(root) = 0. Unlike the eigenvalues that NumPy finds them as, this also covers the zero
# coefficients that it strips first.
_roots = general(
    "roots_of",
    _in_complex_if_given(np.roots),
    "p",
    vjp=lambda g, p, out: product(
        over(-g, _slopes_at_roots(p, out), True), conjugate(vander(out, len(p)))
    ),
    jvp=lambda t, p, out: over(-product(vander(out, len(p)), t), _slopes_at_roots(p, out)),
    result=by_values("biufc"),
    batch=None,
    samples=lambda draw: [call(draw(length, domain=POSITIVE)) for length in (2, 3, 4)],
)


@composite(np.roots, samples=lambda draw: [call(draw(3, domain=NONZERO)), call([1, -4, draw()])])
def roots(p: Any) -> Array:
    p = as_array(p)
    result = _roots(p if p.ndim else flattened(p))
    # If all the roots are zero, NumPy gives them as floats.
    return _real_if(result, lambda: not np.any(result)) if p.dtype.kind == "c" else result


def _adjugate_terms(a: Array, out: Array) -> Array:
    """Row k holds the slopes of coefficient k in the entries of `a`.

    They are the coefficients of the adjugate of `z - a`, a polynomial in `a` that stays smooth
    where eigenvalues coincide.
    """
    identity = np.eye(len(a), dtype=a.dtype)
    terms = [np.zeros(a.shape, a.dtype)]
    for coefficient in out[:-1]:
        terms.append(terms[-1] @ a.T - coefficient * identity)
    return shapes.reshape(shapes.stack(*terms, 0), (len(terms), a.size))


def _pull_characteristic(g: Array, a: Array, out: Array, like: Key) -> Array:
    return shapes.reshape(product(g, conjugate(_adjugate_terms(a, out))), like.shape)


_characteristic = general(
    "characteristic_polynomial",
    _in_complex_if_given(np.poly),
    "a",
    vjp=_pull_characteristic,
    jvp=lambda t, a, out: product(_adjugate_terms(a, out), flattened(t)),
    result=by_values("c", coefficients_of_matrix),
    samples=lambda draw: [call(draw(3, 3))],
)


@composite(np.poly, samples=lambda draw: [call(draw(3)), call(draw(2, 2))])
def poly(seq_of_zeros: Any) -> Any:
    zeros = as_array(seq_of_zeros)
    if zeros.ndim > 1:
        result = _characteristic(zeros)
        return _real_if(result, lambda: not np.any(result.imag))
    zeros = in_dtype(flattened(zeros), np.mintypecode(zeros.dtype.char))
    if not len(zeros):
        return 1.0
    result = one = np.ones(1, zeros.dtype)
    for place in range(len(zeros)):
        result = np.convolve(result, np.concatenate([one, -zeros[place : place + 1]]))
    return _real_if(result, lambda: np.array_equal(np.sort(zeros), np.sort(zeros.conj())))


def _check_fit(x: Array, y: Array, deg: Any, w: Array | None) -> None:
    if deg < 0:
        raise InvalidValueError(f"The degree must not be negative, but is {deg}.")
    if x.ndim != 1 or not x.size or y.ndim not in (1, 2) or len(y) != len(x):
        raise InvalidTypeError(
            "polyfit needs a non-empty vector x, and a vector or matrix y of the same length, but "
            f"got the shapes {x.shape} and {y.shape}."
        )
    if w is not None and w.shape != x.shape:
        raise InvalidTypeError(f"The weights must have shape {x.shape}, not {w.shape}.")


@composite(
    np.polyfit,
    samples=lambda draw: [
        call(draw(5), draw(5), 2),
        call(draw(5), draw(5, 2), 1, w=draw.real(5, domain=POSITIVE), cov=True),
        call(draw(4), draw(4), 1, 1e-6, True),
        call(draw(4), draw(4), 1, cov="unscaled"),
    ],
)
def polyfit(
    x: Any, y: Any, deg: Any, rcond: Any = None, full: bool = False, w: Any = None, cov: Any = False
) -> Any:
    x, y, count = as_floats(x), as_floats(y), int(deg) + 1
    w = None if w is None else as_array(w)
    _check_fit(x, y, deg, w)
    if rcond is None:
        rcond = len(x) * np.finfo(x.dtype).eps
    design, per_row = vander(x, count), (-1,) + (1,) * (y.ndim - 1)
    if w is not None:
        design, y = design * w[:, None], in_dtype(y * shapes.reshape(w, per_row), y.dtype)
    # Columns of equal length keep the problem as well conditioned as it can be.
    lengths = np.sqrt(np.sum(design * design, 0))
    design = design / lengths
    scaled, residuals, rank, singular_values = np.linalg.lstsq(design, y, rcond)
    fit = scaled / shapes.reshape(lengths, per_row)
    if full:
        return fit, residuals, rank, singular_values, rcond
    if rank != count:
        warnings.warn("Polyfit may be poorly conditioned", np.exceptions.RankWarning, stacklevel=2)
    if not cov:
        return fit
    covariance = np.linalg.inv(design.T @ design) / np.outer(lengths, lengths)
    covariance = covariance if y.ndim == 1 else covariance[:, :, None]
    if cov == "unscaled":
        return fit, covariance
    if len(x) <= count:
        raise InvalidValueError(
            f"Scaling the covariance takes more than {count} points. Pass cov='unscaled'."
        )
    return fit, covariance * (residuals / (len(x) - count))
