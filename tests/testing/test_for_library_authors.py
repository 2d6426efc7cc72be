"""Black boxes as libraries really have them, and the check of the transforms."""

import itertools

import numpy as np
import pytest
from hypothesis import strategies as st
from scipy import sparse
from scipy.integrate import solve_ivp

import tapelib as tl
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.testing import check_function, check_grads, check_transforms

RATES = (np.array([1.1, 0.7]),)
COVARIANCE = np.array([[2.0, 0.5, 0.1], [0.5, 3.0, -1.0], [0.1, -1.0, 4.0]])


def solved(method, rtol):
    def logistic(t, y, rate, capacity):
        return rate * y * (1 - y / capacity)

    return lambda p: solve_ivp(logistic, (0, 3), [0.1], method, args=p, rtol=rtol, atol=1e-12).y[
        0, -1
    ]


def exact_slopes(p):
    rate, capacity = p
    decay = np.exp(-3 * rate)
    divisor = 1 + (10 * capacity - 1) * decay
    return np.array([3 * capacity * (divisor - 1), divisor - 10 * capacity * decay]) / divisor**2


@pytest.mark.parametrize("method", ["RK45", "LSODA", "BDF"])
def test_the_noise_of_a_solver_is_allowed_for_and_hides_no_fault(method):
    check_grads(solved(method, 1e-6), RATES, grad=exact_slopes)
    with pytest.raises(AssertionError, match=r"(?s)by args\[0\]\[0\].*pass rtol="):
        check_grads(solved(method, 1e-6), RATES, grad=lambda p: exact_slopes(p) * [1.01, 1])


@pytest.mark.parametrize(
    ("f", "wrong"),
    [
        (np.sin, lambda x: 1.00001 * np.cos(x)),
        (lambda x: np.sin(200 * x), lambda x: 200.1 * np.cos(200 * x)),
        (lambda x: abs(x - 1.04), lambda x: -1.0005),
    ],
)
def test_a_function_without_noise_gets_no_such_allowance(f, wrong):
    with pytest.raises(AssertionError, match="Wrong derivative"):
        check_grads(f, (1.0,), grad=wrong)


def test_a_stated_tolerance():
    rough = solved("RK23", 3e-3)
    with pytest.raises(AssertionError, match="Wrong derivative"):
        check_grads(rough, RATES, grad=exact_slopes)
    check_grads(rough, RATES, grad=exact_slopes, rtol=0.05)
    with pytest.raises(AssertionError, match="Wrong derivative"):
        check_grads(rough, RATES, grad=lambda p: exact_slopes(p) * [1, 1.5], rtol=0.05)
    nearly = tl.primitive(np.sin, vjp=lambda g, out, x: [1.001 * g * np.cos(x)])
    check_function(nearly, st.floats(0.2, 1.2), rtol=0.01)
    with pytest.raises(InvalidValueError, match="rtol"):
        check_grads(np.sin, (1.0,), rtol=-1)


def log_determinant(a):
    return 2 * np.sum(np.log(np.diag(np.linalg.cholesky(a))))


def test_the_textbook_gradient_by_a_symmetric_matrix():
    check_grads(log_determinant, (COVARIANCE,), grad=np.linalg.inv)
    with pytest.raises(AssertionError, match="Wrong derivative"):
        check_grads(log_determinant, (COVARIANCE,), grad=lambda a: 2 * np.linalg.inv(a))


@pytest.mark.parametrize("point", [COVARIANCE, np.zeros((3, 3))])
@pytest.mark.parametrize("part", [np.asarray, np.tril])
def test_a_matrix_that_only_happens_to_be_symmetric_hides_no_transpose(point, part):
    weights = part(np.arange(9.0).reshape(3, 3))
    with pytest.raises(AssertionError, match="Wrong derivative"):
        check_grads(lambda a: np.sum(weights * a), (point,), grad=lambda a: weights.T)


def test_a_rule_that_holds_only_for_symmetric_changes_is_explained():
    f = tl.primitive(log_determinant, vjp=lambda g, out, a: [g * np.linalg.inv(a)])
    with pytest.raises(AssertionError, match=r"keep args\[0\] symmetric.*counts twice"):
        check_grads(f, (COVARIANCE,), order=1)


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.coo_matrix, sparse.dia_array])
def test_a_sparse_jacobian_too_large_to_be_dense(kind):
    def jacobian(x, sign=1):
        return kind(
            sparse.diags_array([x[1:], sign * x[:-1]], offsets=[0, 1], shape=(len(x) - 1, len(x)))
        )

    x = np.linspace(1, 2, 100_000)
    check_grads(lambda x: x[1:] * x[:-1], (x,), grad=jacobian)
    with pytest.raises(AssertionError, match="Wrong derivative"):
        check_grads(lambda x: x[1:] * x[:-1], (x[:9],), grad=lambda x: jacobian(x, -1))


def test_a_jacobian_as_a_list_of_rows():
    def f(p):
        return np.array([p[0] * p[1], p[0]])

    check_grads(f, ([3.0, 2.0],), grad=lambda p: [[p[1], p[0]], [1, 0]])
    with pytest.raises(AssertionError, match="Wrong derivative"):
        check_grads(f, ([3.0, 2.0],), grad=lambda p: [[p[1], 1], [p[0], 0]])


def test_arguments_keep_their_labels():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"y": [1.0, 2.0]})
    check_grads(lambda a, d: a * d.y.sum(), (1.0, frame), grad=lambda a, d: d.y.sum())
    check_transforms(lambda s: s["a"] ** 2, (pd.Series({"a": 1.0}),))


def test_transforms_of_a_buffer_a_draw_and_a_sum_that_cancels():
    buffer, random = np.zeros(2), np.random.default_rng(0)
    check_transforms(lambda x: np.square(x, out=buffer), RATES, "function")
    check_transforms(lambda x, rng: x + rng.normal(size=2), (*RATES, random))
    check_transforms(lambda x: np.sum(x - x.mean()), (random.normal(size=1000),))


def test_a_function_that_returns_its_gradient_too():
    check_grads(lambda x, a: (a * x @ x, 2 * a * x), (np.arange(3.0), 2.0), grad=True)
    with pytest.raises(AssertionError, match="Wrong derivative"):
        check_grads(lambda x: (x @ x, x), (np.arange(3.0),), grad=True)
    with pytest.raises(InvalidTypeError, match=r"must return \(value, gradient\)"):
        check_grads(lambda x: x @ x, (np.arange(2.0),), grad=True)


def test_transforms_of_a_function_with_branches_writes_and_other_arguments():
    def f(params, u, steps, name):
        for _ in range(steps):
            if u[0] > 0:
                u[1:] += params["rate"] * u[:-1]
        return {name: u.sum(), "place": np.argmax(u)}

    check_transforms(f, ({"rate": 0.5}, np.ones(4, np.float32), 3, "total"))
    check_transforms(tl.grad(log_determinant), (COVARIANCE,))


@pytest.mark.parametrize("name", ["function", "jit_compile", "vmap"])
def test_a_function_that_is_another_under_a_transform(name):
    calls = itertools.count()
    drifting = tl.primitive(lambda x: x + next(calls), vjp=lambda g, out, x: [g])
    with pytest.raises(
        AssertionError, match=rf"Under {name}, at the given arguments, output, at \[0\]"
    ):
        check_transforms(drifting, (np.ones(2),), [name])


def test_a_refusal_says_which_transform_it_came_from():
    with pytest.raises(TypeError) as caught:
        check_transforms(lambda x: x[x > 1], (np.arange(3.0),), ["vmap"])
    assert "under vmap. The plain call works" in caught.value.__notes__[-1]
    with pytest.raises(InvalidValueError, match="transforms must be"):
        check_transforms(np.sin, (1.0,), ["jit"])
