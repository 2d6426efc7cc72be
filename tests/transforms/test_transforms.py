import functools
import itertools
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import scipy.optimize

import tapelib as tl
from tests.support.numerical import assert_close


def rosenbrock(x, steepness=100.0):
    return np.sum(steepness * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


POINT = np.array([0.5, -1.0, 2.0, 0.3])


def test_against_scipys_own_derivatives():
    assert_close(tl.grad(rosenbrock)(POINT), scipy.optimize.rosen_der(POINT))
    assert_close(tl.hessian(rosenbrock)(POINT), scipy.optimize.rosen_hess(POINT))
    v = np.array([1, 0, 2, 1], np.int8)
    assert_close(tl.hvp(rosenbrock)(POINT, v), scipy.optimize.rosen_hess(POINT) @ v)


@pytest.mark.parametrize("method", ["L-BFGS-B", "Newton-CG", "trust-constr"])
def test_scipy_minimize_with_extra_arguments(method):
    curvature = {} if method == "L-BFGS-B" else {"hessp": tl.hvp(rosenbrock)}
    result = scipy.optimize.minimize(
        tl.value_and_grad(rosenbrock), np.zeros(3), (10.0,), method, jac=True, **curvature
    )
    assert_close(result.x, np.ones(3), 1e-3)


def test_plain_arguments_give_plain_results_that_the_caller_owns():
    a, b = np.ones(2), np.ones(2)
    value, (da, db) = tl.value_and_grad(lambda a, b: np.sum(a + b), (0, 1))(a, b)
    da += 1
    assert (type(value), type(db), db.tolist()) == (np.float64, np.ndarray, [1, 1])
    assert isinstance(tl.grad(np.sum)(tl.constant(a)), tl.Tensor)
    cotangent = np.ones(2)
    assert not np.shares_memory(tl.vjp(lambda x: x, a)[1](cotangent)[0], cotangent)


def test_a_gradient_is_never_an_array_that_a_rule_holds():
    held = tl.constant([1.0, 2.0])
    fixed = tl.custom_gradient(lambda x: (np.sum(x), lambda g: held))
    tl.grad(fixed)(np.ones(2))[:] = 0
    assert held.tolist() == [1, 2]


def test_the_function_may_write_to_its_argument():
    def f(x):
        x *= 2
        x[0] = 7
        return np.sum(x * x)

    for x in (np.array([1.0, 2.0]), tl.constant([1.0, 2.0])):
        assert tl.grad(f)(x).tolist() == [0, 16]
        assert x.tolist() == [1, 2]


def test_nests_argnums_and_aux():
    @dataclass
    class Params:
        weight: np.ndarray
        offsets: dict

        def __post_init__(self):
            assert np.all(self.weight > 0)

    def loss(scale, params, *, sign):
        return sign * scale * np.sum(params.weight**2) + params.offsets["a"], {"w": params.weight}

    params = Params(np.array([1.0, 2.0]), {"a": 1.0, "unused": np.ones((1, 2), np.float32)})
    (value, aux), (by_params, by_scale) = tl.value_and_grad(loss, (-1, 0), has_aux=True)(
        3.0, params, sign=-1
    )
    assert (value, by_scale, by_params.weight.tolist()) == (-14, -5, [-6, -12])
    unused = by_params.offsets["unused"]
    assert (unused.tolist(), unused.dtype, type(aux["w"])) == ([[0, 0]], np.float32, np.ndarray)
    assert tl.grad(loss, has_aux=True)(3.0, params, sign=1)[0] == 5


def read_only(values):
    array = np.array(values)
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "convert",
    [
        list,
        tuple,
        pd.Series,
        read_only,
        lambda values: np.repeat(values, 2)[::2],
        lambda values: np.array(values, ">f8"),
        lambda values: np.array(values, object),
        tl.constant,
        tl.Variable,
    ],
)
def test_input_as_people_give_it(convert):
    values = [1.0, 2.0, 3.0]
    gradient = tl.grad(lambda x: np.sum(np.sin(x)) + np.dot(x, x))(convert(values))
    assert_close(gradient, np.cos(values) + np.array([2, 4, 6]))
    data = convert(values)
    assert_close(tl.grad(lambda x: np.sum(data * x + x / data))(np.ones(3)), [2, 2.5, 10 / 3])


def test_a_list_used_as_an_array_gets_a_hint():
    with pytest.raises(TypeError) as caught:
        tl.grad(lambda x: np.sum(x**2))([1.0, 2.0])
    assert "np.array(values" in caught.value.__notes__[0]


def test_empty_input_and_constant_output():
    assert tl.grad(np.sum)(np.empty((0, 2))).shape == (0, 2)
    assert tl.value_and_grad(lambda x: 3)(1.0) == (3, 0)
    assert tl.jvp(lambda x: 3.0, (1.0,), (1.0,)) == (3, 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tl.grad(np.sin)(np.ones(2)), r"shape \(2,\).*tl\.jacobian"),
        (lambda: tl.grad(lambda x: (x, x))(1.0), "has_aux=True"),
        (lambda: tl.grad(np.sin, has_aux=True)(1.0), "must return a pair"),
        (lambda: tl.grad(lambda x: None)(1.0), "returned None"),
        (lambda: tl.grad(lambda x: 1j * x)(1.0), "real scalar"),
        (lambda: tl.grad(np.sin)(1), "integer.*Pass floats"),
        (lambda: tl.grad(np.sum)({"n": np.arange(2)}), r"input\['n'\].*int64"),
        (lambda: tl.grad(np.sum)(["1.0"]), r"input\[0\].*Expected numbers"),
        (lambda: tl.grad(lambda x: x)(x=1.0), "by position"),
        (lambda: tl.jvp(np.sin, np.ones(2), np.ones(2)), r"\(x,\), \(v,\)"),
        (lambda: tl.jacobian(np.sin)(1j), "real inputs"),
        (lambda: tl.hessian(abs)(1j), "real inputs"),
        (lambda: tl.grad(lambda x: np.sum(x * np.ma.array([1.0])))(1.0), "MaskedArray"),
    ],
)
def test_type_errors_say_what_to_do(call, message):
    with pytest.raises(tl.errors.InvalidTypeError, match=message):
        call()
    assert tl.grad(np.sin)(0.0) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tl.jvp(np.sin, (np.ones(2),), (np.ones(3),)), r"tangents\[0\] has shape"),
        (lambda: tl.jvp(np.add, (1.0, 1.0), (1.0,)), "tuple of 2"),
        (lambda: tl.vjp(np.sin, np.ones(2))[1](np.ones(3)), "cotangent has shape"),
        (lambda: tl.hvp(np.sum)(np.ones(2), np.ones(3)), "shape"),
        (lambda: tl.grad(np.add, (0, -2))(1.0, 1.0), "twice"),
        (lambda: tl.jacobian(np.sin, mode="backward"), "'reverse'"),
    ],
)
def test_value_errors_say_what_to_do(call, message):
    with pytest.raises(tl.errors.InvalidValueError, match=message):
        call()


def reverse(f):
    return tl.grad(f)


def forward(f):
    return lambda x: tl.jvp(f, (x,), (1.0,))[1]


@pytest.mark.parametrize("modes", list(itertools.product([forward, reverse], repeat=4)))
def test_every_nesting_to_fourth_order_through_complex_values(modes):
    def f(x):
        return np.real(np.exp((1 + 2j) * x)) + np.log(x)

    for derive in modes:
        f = derive(f)
    assert_close(f(0.7), np.real((1 + 2j) ** 4 * np.exp((1 + 2j) * 0.7)) - 6 / 0.7**4)


@pytest.mark.parametrize("outer", [forward, reverse])
@pytest.mark.parametrize("inner", [forward, reverse])
def test_nested_derivatives_are_not_confused(outer, inner):
    assert outer(lambda x: x * inner(lambda y: x + y)(x))(3.0) == 1
    assert outer(lambda x: x * inner(lambda y: x * y)(2.0))(3.0) == 6


modes = pytest.mark.parametrize("mode", ["auto", "forward", "reverse"])


@modes
def test_jacobian_of_nests(mode):
    def f(x, scale, power):
        return {"scaled": scale * x**power, "total": np.sum(x), "count": 2}

    x = np.float32([[1, 2]])
    blocks = tl.jacobian(f, (0, 1), mode)(x, 3.0, power=2)
    assert_close(blocks["scaled"][0], np.diag([6, 12]).reshape(1, 2, 1, 2))
    assert_close(blocks["scaled"][1], x**2)
    assert_close(blocks["total"][0], [[1, 1]])
    assert (blocks["total"][1], blocks["count"][1]) == (0, 0)
    assert (blocks["scaled"][0].dtype, blocks["scaled"][1].dtype) == (np.float32, np.float64)


@modes
def test_jacobian_of_a_complex_output(mode):
    x = np.array([0.5, 1.0])
    assert_close(tl.jacobian(lambda x: np.exp(2j * x), mode=mode)(x), np.diag(2j * np.exp(2j * x)))


@modes
def test_jacobian_with_empty_arrays(mode):
    assert tl.jacobian(lambda x: x[:0], mode=mode)(np.ones(2)).shape == (0, 2)
    assert tl.jacobian(lambda x: np.sum(x) + np.ones(3), mode=mode)(np.ones(0)).shape == (3, 0)


@modes
def test_jacobian_is_differentiable(mode):
    divergence = tl.grad(lambda x: np.trace(tl.jacobian(lambda y: y**3, mode=mode)(x)))
    assert_close(divergence(POINT), 6 * POINT)


def test_hessian_of_a_complex_output_and_of_two_arguments():
    assert_close(tl.hessian(lambda x: np.exp(2j * x))(0.5), -4 * np.exp(1j))
    assert tl.hessian(lambda x, y: x * x * y, (0, 1))(3.0, 5.0) == ((10, 6), (6, 0))


def test_the_columns_of_a_jacobian_come_from_one_function(monkeypatch):
    random = np.random.default_rng(0)

    def noisy(x):
        return np.sum(x) * random.normal(size=3)

    def assert_alike(mode):
        jacobian = tl.jacobian(noisy, mode=mode)(np.ones(2))
        assert_close(jacobian[:, 0], jacobian[:, 1])

    assert_alike("forward")
    monkeypatch.setattr("tapelib.transforms.columns.CHUNK_ELEMENTS", 1)
    assert_alike("auto")
    assert_alike("forward")


def test_a_pullback_can_be_called_again_and_differentiated():
    y, pullback = tl.vjp(lambda a, b: {"product": a * b}, 2.0, 3.0)
    assert y == {"product": 6}
    assert pullback({"product": 1.0}) == (3, 2)
    assert tl.grad(lambda g: pullback({"product": g})[0] ** 2)(1.0) == 18


def test_what_a_container_derived_from_its_leaves_is_never_stale():
    @dataclass
    class Cached:
        log_scale: float
        scale = functools.cached_property(lambda self: np.exp(self.log_scale))

    @dataclass
    class Derived:
        log_scale: float

        def __post_init__(self):
            self.scale = np.exp(self.log_scale)

    class Attributes(dict):
        def __init__(self, **items):
            super().__init__(items)
            self.__dict__ = self

    gradient, cached = tl.grad(lambda p: 2 * p.scale), Cached(0.0)
    assert (cached.scale, gradient(cached).log_scale) == (1, 2)
    assert gradient(Attributes(scale=1.0)).scale == 2
    with pytest.raises(TypeError, match="Make it a property"):
        gradient(Derived(0.0))
