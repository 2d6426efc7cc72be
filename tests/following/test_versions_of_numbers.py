"""`math`, `cmath`, `statistics` and the conversions to a number, in followed code."""

import cmath
import datetime
import json
import math
import statistics
from fractions import Fraction

import numpy as np
import pytest

import tapelib as tl
from tests.support.like_plain_call import check_eagerly, check_hidden
from tests.support.numerical import assert_close

POINT = [0.4, 1.7, -2.3]
OF_INTEGERS = {"comb", "factorial", "gcd", "isqrt", "lcm", "perm"}
NEED_SCIPY = {"erf", "erfc", "gamma", "lgamma"}
OF_ONE = """
    acos asin asinh atan atanh cbrt cos cosh degrees erf erfc exp exp2 expm1 fabs gamma lgamma log
    log10 log1p log2 radians sin sinh sqrt tan tanh
""".split()  # noqa: SIM905
OF_TWO = ["atan2", "copysign", "fmod", "hypot", "nextafter", "remainder"]
OF_ONE_COMPLEX = """
    acos acosh asin asinh atan atanh cos cosh exp log log10 phase sin sinh sqrt tan tanh
""".split()  # noqa: SIM905


def of_one(function):
    return lambda x: function(x[0])


def of_two(function):
    return lambda x: function(x[2], x[1]) + function(x[1], 0.7) + function(3, x[0] + 0.03)


def of_one_complex(function):
    return lambda x: function(x[0] + 1j * x[2]) + function(x[0])


CASES = {
    **{f"math.{name}": of_one(getattr(math, name)) for name in OF_ONE},
    **{f"math.{name}": of_two(getattr(math, name)) for name in OF_TWO},
    **{f"cmath.{name}": of_one_complex(getattr(cmath, name)) for name in OF_ONE_COMPLEX},
    "math.acosh": lambda x: math.acosh(x[1]),
    "math.ceil": lambda x: math.ceil(x[1]) * x[0],
    "math.floor": lambda x: math.floor(x[2]) * x[0],
    "math.trunc": lambda x: math.trunc(x[2]) * x[0],
    "math.dist": lambda x: math.dist(x, [1, 2, x[0]]),
    "math.frexp": lambda x: math.frexp(x[2])[0] * 2 ** math.frexp(x[2])[1] + math.frexp(x[2])[0],
    "math.fsum": lambda x: math.fsum(x) * math.fsum([x[0], 2, Fraction(1, 3)]),
    "math.isclose": lambda x: x[0] * (math.isclose(x[0], 0.4, rel_tol=0.1) + math.isclose(x[1], 2)),
    "math.isfinite": lambda x: x[0] * math.isfinite(x[1]),
    "math.isinf": lambda x: x[0] + math.isinf(x[1]),
    "math.isnan": lambda x: x[0] + math.isnan(x[1]),
    "math.ldexp": lambda x: math.ldexp(x[0], 3),
    "math.modf": lambda x: math.modf(x[2])[0] * math.modf(x[2])[1],
    "math.pow": lambda x: math.pow(x[0], x[1]) + math.pow(x[2], 3) + math.pow(2, x[0]),
    "math.prod": lambda x: math.prod(x) + math.prod([x[0], 2], start=x[1]),
    "math.ulp": lambda x: x[0] * math.ulp(x[2]) * 1e15,
    "cmath.isclose": lambda x: x[0] * cmath.isclose(1j * x[0], 0.4j, abs_tol=0.1),
    "cmath.isfinite": lambda x: x[0] * cmath.isfinite(1j * x[1]),
    "cmath.isinf": lambda x: x[0] + cmath.isinf(1j * x[1]),
    "cmath.isnan": lambda x: x[0] + cmath.isnan(1j * x[1]),
    "cmath.polar": lambda x: cmath.polar(x[0] + 1j * x[1])[0] * cmath.polar(x[2] + 1j * x[1])[1],
    "cmath.rect": lambda x: cmath.rect(x[0], x[1]),
    "a base": lambda x: math.log(x[0], x[1]) + math.log(x[0], 10) + cmath.log(x[2], x[1]),
    "many sides": lambda x: math.hypot(*x, 2) + math.hypot(x[2]),
    "a generator": lambda x: math.fsum(v * v for v in x) + math.prod(v for v in x),
    "points from generators": lambda x: math.dist((v for v in x), iter([0, 1, 2])),
    "a root of a negative number": lambda x: cmath.sqrt(x[2]),
    "the lower side of a cut": lambda x: cmath.sqrt(complex(x[2], -0.0)),
    "float": lambda x: float(x[0]) * float(float(x[1])) ** 2 - 1 / float(x[2]),
    "float of a 0-d array": lambda x: float(np.asarray(x[0])),
    "complex": lambda x: complex(x[0]) * complex(x[1], x[2]) + complex(1, imag=x[0]),
    "complex of complex parts": lambda x: complex(x[0] + 1j * x[1], x[2] - 2j * x[0]),
    "a complex number on the left": lambda x: 1j * float(x[0]) + (2 + 1j) ** float(x[1]),
    "a sum that is complex so far": lambda x: sum([1j, float(x[0])]) + math.prod([2j, float(x[1])]),
    "numbers only": lambda x: math.sin(float(x[0])) * abs(cmath.exp(complex(float(x[1]), 1))),
    "np.float64": lambda x: np.float64(x[0]) * np.float64(float(x[1])) + np.float64([x[2], 1]),
    "np.complex128": lambda x: np.complex128(x[0]) * np.cdouble(x),
    "np.int64": lambda x: np.int64(x[1]) * x[0],
    "statistics.mean": lambda x: statistics.mean(x) * statistics.mean(v * v for v in x),
    "statistics.fmean": lambda x: statistics.fmean(x),
    "statistics.stdev": lambda x: statistics.stdev(x) + statistics.pstdev([x[0], 1.0]),
    "statistics.variance": lambda x: statistics.variance(x) + statistics.pvariance(x, mu=x[0]),
}
if hasattr(math, "sumprod"):
    CASES["math.sumprod"] = lambda x: math.sumprod(x, (v for v in [x[1], 2, 3.0]))
    CASES["complex products"] = lambda x: math.sumprod([1j, 2], [float(x[0]), 1])
if hasattr(math, "fma"):
    CASES["math.fma"] = lambda x: math.fma(x[0], x[1], x[2])


def test_each_function_has_a_case():
    modules = [(module.__name__, vars(module)) for module in (math, cmath)]
    names = {f"{m}.{name}" for m, members in modules for name in members if callable(members[name])}
    assert {name.partition(".")[2] for name in names - CASES.keys()} - {"__loader__"} == OF_INTEGERS


@pytest.mark.filterwarnings("ignore:complex.. argument:DeprecationWarning")
@pytest.mark.parametrize("check", [check_eagerly, check_hidden])
@pytest.mark.parametrize("name", CASES)
def test_a_call_has_the_plain_value_and_its_slope(name, check):
    if name.removeprefix("math.") in NEED_SCIPY:
        pytest.importorskip("scipy")
    check(CASES[name], POINT)


DOMAIN, RANGE = (ValueError, "domain|expected"), (OverflowError, "range")
ERRORS = [
    (math.sqrt, -1.0, DOMAIN),
    (math.log, 0.0, DOMAIN),
    (math.log1p, -1.0, DOMAIN),
    (math.acos, 1.5, DOMAIN),
    (math.atanh, 1.0, DOMAIN),
    (math.sin, math.inf, (ValueError, "domain|expected")),
    (math.exp, 1000.0, RANGE),
    (math.cosh, -1000.0, RANGE),
    (math.floor, math.nan, (ValueError, "NaN")),
    (cmath.log, 0.0, DOMAIN),
    (cmath.exp, 1000.0, RANGE),
    (lambda x: math.log(2, x), 1.0, (ZeroDivisionError, "by zero")),
    (lambda x: math.pow(x, 0.5), -1.0, DOMAIN),
    (lambda x: math.pow(x, -1), 0.0, DOMAIN),
    (lambda x: math.pow(x, 400), 10.0, RANGE),
    (lambda x: math.fmod(1, x), 0.0, DOMAIN),
    (lambda x: math.ldexp(x, 1020), 1e5, RANGE),
    (lambda x: math.fsum([x, x]), 1e308, (OverflowError, "overflow")),
    (lambda x: math.sin(x * np.ones(2)), 1.0, (TypeError, "dimensional|length-1")),
    (lambda x: float(x * np.ones(2)), 1.0, (TypeError, "dimensional|length-1")),
    (lambda x: math.atan2(x, "1"), 1.0, (TypeError, "real number")),
    (lambda x: math.dist([x], [1, 2]), 1.0, (ValueError, "same number")),
    (lambda x: statistics.variance([x]), 1.0, (statistics.StatisticsError, "at least two")),
]


@pytest.mark.parametrize(("function", "x", "error"), ERRORS)
@pytest.mark.parametrize(
    "call",
    [
        lambda f, x: f(x),
        lambda f, x: tl.vjp(f, x),
        lambda f, x: tl.vmap(f)(np.array([0.5, x])),
        lambda f, x: tl.function(f)(np.float64(x)),
    ],
    ids=["plain", "vjp", "vmap", "function"],
)
@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning")
def test_the_errors_are_those_of_the_plain_call(function, x, error, call):
    with pytest.raises(error[0], match=error[1]):
        call(lambda x: function(x), x)


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (lambda x: math.fsum([1e100, x, -1e100]), 0.1),
        (lambda x: math.remainder(x, 2.0), 5.0),
        (lambda x: math.remainder(x, 2.0), 7.0),
        (lambda x: math.remainder(x, 0.1), 1e17),
        (lambda x: math.remainder(x, math.inf), 3.0),
        (lambda x: math.exp(x), -1000.0),
        (lambda x: math.exp(x), math.inf),
        (lambda x: math.pow(x, math.inf), -0.5),
        (lambda x: math.hypot(x, 1e200, 1e200), 1.0),
        *[(lambda x: math.fma(x, x, -x * x), 0.1)] * hasattr(math, "fma"),
    ],
)
def test_values_that_a_plain_formula_would_miss(f, x):
    assert tl.vjp(f, x)[0] == pytest.approx(f(x), rel=1e-15, abs=0)
    assert tl.vmap(f)(np.array([x]))[0] == pytest.approx(f(x), rel=1e-15, abs=0)


def test_single_precision_is_widened_first():
    x = np.float32(0.1)
    value, slope = tl.value_and_grad(lambda x: math.exp(x))(x)
    assert_close(value, math.exp(x), 1e-15)
    assert slope.dtype == np.float32


@pytest.mark.parametrize("convert", [float, math.sin])
def test_in_a_trace_the_number_takes_on_the_dtype_that_it_meets(convert):
    def f(x):
        return convert(x[0]) * x

    x = np.ones(2, np.float32)
    assert tl.function(f)(x).dtype == f(x).dtype == np.float32


def test_a_traced_number_has_an_infinite_slope_without_pythons_error():
    with np.errstate(divide="ignore"):
        assert tl.function(tl.grad(lambda x: float(x) ** 0.5))(0.0) == np.inf


def test_numbers_can_be_logged():
    history = []

    def loss(x):
        history.append([float(x), math.sqrt(float(x)), math.fsum([float(x), 1]), math.isnan(x)])
        return x * x

    assert tl.grad(loss)(4.0) == 8.0
    assert json.dumps(history) == "[[4.0, 2.0, 5.0, false]]"


def test_a_float_keeps_pythons_arithmetic():
    with pytest.raises(ZeroDivisionError, match="by zero"):
        tl.grad(lambda x: 1 / float(x))(0.0)
    assert tl.vjp(lambda x: float(x) * 1e300, 1e300)[0] == math.inf
    assert_close(tl.jvp(lambda x: float(x) ** 0.5, (-4.0,), (1.0,))[1], -0.25j)


def test_second_derivatives():
    def f(x):
        return math.sin(float(x)) * float(x)

    assert_close(tl.grad(tl.grad(f))(0.7), 2 * math.cos(0.7) - 0.7 * math.sin(0.7))


class Angle:
    def __init__(self, radians):
        self.radians = radians

    def __float__(self):
        return float(self.radians)

    def __rmul__(self, factor):
        return Angle(math.fabs(factor) * self.radians)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: math.sin(Angle(x[0])) + math.cos(Angle(float(x[1]))),
        lambda x: float(x[0] * Angle(x[1])) + float(np.float64(2) * Angle(x[2])),
        lambda x: np.arange(float(x[0]), 5, float(x[1])),
        lambda x: np.vectorize(math.sin)([float(x[0]), 1.0]),
        lambda x: Fraction(1, 3) * float(x[0]) + divmod(7.0, float(x[1]))[1],
    ],
)
def test_numbers_among_other_objects(f):
    check_eagerly(f, POINT)


@pytest.mark.parametrize(
    "solve",
    [
        lambda scipy, a: scipy.integrate.tanhsinh(lambda t: a * t, 0, 1).integral,
        lambda scipy, a: scipy.optimize.fmin_slsqp(
            lambda x: (x[0] - math.sin(a)) ** 2, [0], iprint=0
        )[0],
        lambda scipy, a: scipy.optimize.brute(lambda x, b: (x[0] - b) ** 2, [(0, 3)], (a,))[0],
        lambda scipy, a: scipy.optimize.isotonic_regression([1.0, a]).x[0],
    ],
)
def test_a_solver_cannot_read_a_number_unnoticed(solve):
    scipy = pytest.importorskip("scipy")
    with pytest.raises(tl.errors.ConversionError, match="has no rule"):
        tl.grad(lambda a: solve(scipy, float(a)))(2.0)


def test_a_solver_may_run_beside_numbers_that_are_logged():
    optimize, history = pytest.importorskip("scipy.optimize"), []

    def f(a):
        history.append(float(a))
        return a * optimize.brentq(lambda x: x * x - 4 * len(history), 0, 3)

    assert_close(tl.grad(f)(3.0), 2.0, 1e-9)


def test_a_duration_cannot_read_a_number_unnoticed():
    with pytest.raises(TypeError, match="Tensor"):
        tl.grad(lambda a: datetime.timedelta(seconds=float(a)).total_seconds())(2.0)
