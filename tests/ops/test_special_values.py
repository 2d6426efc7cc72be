"""Zero wins, the conventions at kinks, and slopes that a careless formula would get wrong."""

import numpy as np
import pytest

import tapelib as tl
from tests.support.numerical import assert_close

inf, nan = np.inf, np.nan


def quietly(f):
    """`f` without the warnings of its own values. A warning from a derivative is still an error."""

    def quiet(x):
        with np.errstate(all="ignore"):
            return f(x)

    return quiet


WITH_HOLES = np.array([[1.0, 2.0], [nan, inf]])

GRADIENTS = {
    "untaken log": (lambda x: np.sum(np.where(x > 0, np.log(x), 0)), [0, -1, 4], [0, 0, 0.25]),
    "untaken division": (lambda x: np.sum(np.where(x != 0, 1 / x, x)), [0, 2], [1, -0.25]),
    "dropped entry": (lambda x: (x * np.array([inf, 3]))[1], [1, 1], [0, 3]),
    "dropped scalar": (lambda x: np.stack([x[0] * nan, x[1]])[1], [1, 1], [0, 1]),
    "dropped row": (lambda x: (WITH_HOLES @ x)[0], [1, 1], [1, 2]),
    "dropped column": (lambda x: (x[None] @ WITH_HOLES.T)[0, 0], [1, 1], [1, 2]),
    "kept infinity": (lambda x: x @ np.array([[inf, nan], [1, 2]]) @ [-1, 0], [1, 1], [-inf, -1]),
    "dropped system": (
        lambda x: np.linalg.solve(np.stack([np.eye(2), WITH_HOLES]), x)[0, 0],
        [1, 1],
        [1, 0],
    ),
    "dropped singular matrix": (
        lambda x: np.linalg.slogdet(x.reshape(2, 1, 1))[1][0],
        [2, 0],
        [0.5, 0],
    ),
    "zero weight on a root": (lambda x: np.sum(np.sqrt(x) * [0, 1]), [0, 4], [0, 0.25]),
    "infinite slope": (lambda x: np.sqrt(x[0]), [0, 1], [inf, 0]),
    "tie in maximum": (lambda x: np.maximum(x[0], x[1]), [1, 1], [0.5, 0.5]),
    "tie in min": (np.min, [1, 2, 1, 1], [1 / 3, 0, 1 / 3, 1 / 3]),
    "nan in fmax": (lambda x: np.sum(np.fmax(x, [nan, 5])), [1, 2], [1, 0]),
    "abs at zero": (lambda x: np.sum(abs(x) + abs(1j * x)), [0, -2], [0, -2]),
    "hypot at zero": (lambda x: np.hypot(*x), [0, 0], [0, 0]),
    "clip at its bounds": (lambda x: np.sum(np.clip(x, 0, 1)), [-1, 0, 1, 2], [0, 0.5, 0.5, 0]),
    "zero base": (lambda x: x[0] ** x[1], [0, 2], [0, 0]),
    "zero exponent": (lambda x: np.sum(x ** np.uint8([0, 1])), [0, 0], [0, 1]),
    "division by a Python zero": (lambda x: x[0] / 0, [1, 1], [inf, 0]),
    "division by integers": (lambda x: np.sum(x / np.array([2, 4])), [1, 1], [0.5, 0.25]),
    "one zero in a product": (np.prod, [2, 0, 3], [0, 6, 0]),
    "steps": (lambda x: np.sum(np.ceil(x) + x // 1 + np.round(x, 1)), [0.22], [0]),
    "large logaddexp": (lambda x: np.logaddexp(*x), [1e18, 1e18], [0.5, 0.5]),
    "logaddexp of nothing": (lambda x: np.logaddexp(*x), [-inf, 1], [0, 1]),
}


@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.parametrize("name", GRADIENTS)
def test_gradient(name, mode):
    f, x, expected = GRADIENTS[name]
    assert_close(tl.jacobian(quietly(f), mode=mode)(np.array(x, float)), expected)


HESSIANS = {
    "cotangent that happens to be zero": (lambda x: np.sin(x[0]) ** 2, [0], [[2]]),
    "slope that happens to be zero": (lambda x: x[0] * x[1], [0, 0], [[0, 1], [1, 0]]),
    "untaken root": (lambda x: np.where(x[0] > 0, np.sqrt(x[0]), x[0] ** 2), [-1], [[2]]),
    "polynomial at zero": (lambda x: np.sum(x[0] ** np.arange(4.0)), [0], [[2]]),
    "two zeros in a product": (np.prod, [0, 3, 0], [[0, 0, 3], [0, 0, 0], [3, 0, 0]]),
    "variance of equal values": (np.var, [1, 1], [[0.5, -0.5], [-0.5, 0.5]]),
}


@pytest.mark.parametrize("inner", ["forward", "reverse"])
@pytest.mark.parametrize("outer", ["forward", "reverse"])
@pytest.mark.parametrize("name", HESSIANS)
def test_hessian(name, outer, inner):
    f, x, expected = HESSIANS[name]
    hessian = tl.jacobian(tl.jacobian(quietly(f), mode=inner), mode=outer)
    assert_close(hessian(np.array(x, float)), expected)


@pytest.mark.parametrize(
    ("f", "x", "slope"),
    [
        (np.tanh, 25.0, 4 * np.exp(-50)),
        (np.expm1, -50.0, np.exp(-50)),
        (np.arcsinh, 1e200, 1e-200),
        (np.arccosh, 1e200, 1e-200),
        (np.arcsin, 1 - 2.0**-50, 2**24.5),
        (lambda x: np.arctan2(x, 1e200), 1e200, 0.5e-200),
        (lambda x: np.hypot(x, 1e200), 1e200, 0.5**0.5),
        (lambda x: 1e200 / x, 1e200, -1e-200),
        (lambda x: np.logaddexp(x, 0), -500.0, np.exp(-500)),
    ],
)
def test_extreme_arguments_keep_their_digits(f, x, slope):
    assert_close(tl.grad(f)(x) / slope, 1)
    assert_close(tl.jvp(f, (x,), (1.0,))[1] / slope, 1)


def test_a_nan_that_counts_is_not_hidden():
    for f in (
        lambda x: np.maximum(x, nan),
        lambda x: np.max(np.stack([x, nan])),
        lambda x: x * nan,
    ):
        assert np.isnan(tl.grad(f)(1.0))


def test_no_warning_comes_from_a_derivative():
    def f(x):
        return np.sum(np.sqrt(x)[1:])

    x = np.array([0.0, 1.0])
    assert_close(tl.hvp(f)(x, [1.0, 1.0]), [0, -0.25])
    assert_close(tl.jvp(f, (x,), (x + 1,))[1], 1)


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_arctan2_is_flat_at_an_infinite_radius(mode):
    slopes = tl.jacobian(lambda x: np.arctan2(x[0], x[1]), mode=mode)(np.array([1.0, np.inf]))
    assert slopes.tolist() == [0, 0]


def test_the_sign_of_an_infinite_complex_number_is_numpys():
    z = np.array([complex(np.inf, 0), complex(2, -np.inf), 3 + 4j, 0])
    np.testing.assert_allclose(np.sign(tl.constant(z)), np.sign(z), rtol=1e-15)
