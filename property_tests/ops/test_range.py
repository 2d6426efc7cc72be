"""Where a value and its derivative are in range, no rule leaves the range on the way.

Arguments, cotangents and tangents are drawn from the whole range of each dtype, and the slopes are
the textbook's, in mpmath.
"""

import mpmath as mp
import numpy as np
import pytest

import tapelib as tl

SLOPES = {
    "numerator": (np.divide, lambda x, y: 1 / y),
    "denominator": (lambda x, y: y / x, lambda x, y: -y / x**2),
    "reciprocal": (lambda x, y: np.reciprocal(x), lambda x, y: -1 / x**2),
    "x**-1": (lambda x, y: x**-1, lambda x, y: -1 / x**2),
    "x**-2.5": (lambda x, y: abs(x) ** -2.5, lambda x, y: -2.5 * abs(x) ** -2.5 / x),
    "x**array": (lambda x, y: x ** np.full_like(y, -2), lambda x, y: -2 / x**3),
    "x**5": (lambda x, y: x**5, lambda x, y: 5 * x**4),
    "10**x": (lambda x, y: 10**x, lambda x, y: 10**x * mp.log(10)),
    "sqrt": (lambda x, y: np.sqrt(x), lambda x, y: 0.5 / mp.sqrt(x)),
    "cbrt": (lambda x, y: np.cbrt(x), lambda x, y: 1 / (3 * mp.cbrt(x * x))),
    "log10": (lambda x, y: np.log10(x), lambda x, y: 1 / (x * mp.log(10))),
    "expm1": (lambda x, y: np.expm1(x), lambda x, y: mp.exp(x)),
    "tan": (lambda x, y: np.tan(x), lambda x, y: mp.sec(x) ** 2),
    "tanh": (lambda x, y: np.tanh(x), lambda x, y: mp.sech(x) ** 2),
    "arctan": (lambda x, y: np.arctan(x), lambda x, y: 1 / (1 + x * x)),
    "arctan2": (lambda x, y: np.arctan2(x, 3.0), lambda x, y: 3 / (9 + x * x)),
    "arcsinh": (lambda x, y: np.arcsinh(x), lambda x, y: 1 / mp.sqrt(1 + x * x)),
    "arccosh": (lambda x, y: np.arccosh(x), lambda x, y: 1 / mp.sqrt(x * x - 1)),
    "arctanh": (lambda x, y: np.arctanh(x), lambda x, y: 1 / (1 - x * x)),
}


def anywhere(rng, dtype, count=150):
    """Half are spread over all exponents, and half over the arguments that `exp` can take."""
    exponent = np.finfo(dtype).maxexp - 3
    spread = 2 ** rng.uniform(-exponent, exponent, count), rng.uniform(0, exponent, count)
    return (rng.choice([-1, 1], count) * np.choose(rng.integers(2, size=count), spread)).astype(
        dtype
    )


def in_range(number, dtype):
    """With room for the small constants of a slope."""
    info = np.finfo(dtype)
    return 4 * float(info.smallest_normal) < abs(number) < float(info.max) / 4


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("name", SLOPES)
def test_a_derivative_in_range_is_right(name, dtype):
    f, slope = SLOPES[name]
    rng = np.random.default_rng(0)
    x, y, d = (anywhere(rng, dtype) for _ in range(3))

    def both_modes(x, y, d):
        return tl.vjp(lambda x: f(x, y), x)[1](d)[0], tl.jvp(lambda x: f(x, y), (x,), (d,))[1]

    with np.errstate(all="ignore"):
        values = f(x, y)
        results = [*both_modes(x, y, d), *tl.vmap(both_modes)(x, y, d)]
        if dtype is np.float32:
            results += tl.function(both_modes, jit_compile=True)(x, y, d)
    wanted = {
        i: slope(mp.mpf(float(x[i])), mp.mpf(float(y[i]))) * float(d[i])
        for i in range(len(x))
        if in_range(float(values[i]), dtype)
    }
    wanted = {i: float(share) for i, share in wanted.items() if in_range(share, dtype)}
    assert len(wanted) > 10
    for result in results:
        found = np.asarray(result, float)[list(wanted)]
        np.testing.assert_allclose(found, list(wanted.values()), rtol=16 * np.finfo(dtype).eps)


def test_ldexp_by_more_than_the_largest_exponent():
    small = np.float32(2.0**-120)
    assert tl.vjp(lambda x: np.ldexp(x, 140), small)[1](small) == (2.0**20,)
    assert tl.jvp(lambda x: np.ldexp(x, 140), (small,), (small,))[1] == 2.0**20
