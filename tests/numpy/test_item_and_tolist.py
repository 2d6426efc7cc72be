"""`.item()` and `.tolist()` keep the derivative, and serve for logging all the same."""

import cmath
import copy
import functools
import json
import math
import pickle
import statistics
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.special

import tapelib as tl
from tapelib.errors import ConversionError
from tests.support.numerical import assert_close

NAMES = {"cmath": cmath, "copy": copy, "statistics": statistics, "special": scipy.special}
NAMES["sqrt"] = math.sqrt
X, V = np.array([0.5, 2.0]), np.array([1.0, -3.0])

KEPT = [
    "(x @ x).item()",
    "1.5 * x.item(0) ** 3 - 2 ** x.item(1) / x.item(-1)",
    "abs(-x.item(0)) * (x.item((1,)) % 1.5) + divmod(7, x.item(1) + 1)[1]",
    "sum(v * v for v in x.tolist()) * max(x.tolist())",
    "math.prod(np.outer(x, x).tolist()[1])",
    "np.outer(x, x).item(1) * np.outer(x, x).item(1, 1)",
    "np.sum(x / x.sum().item() * x)",
    "np.sum(np.arange(3.0) * x.item(0) ** 2) * (np.float64(2) * x.item(1))",
    "np.sin(x.item(0)).item() * special.erf(x.item(1))",
    "np.sum(np.linspace(0, x.item(1), 3) ** 3)",
    "np.sum(x * x.tolist())",
    "np.dot(x, x.tolist()) * copy.deepcopy(x.tolist())[0]",
    "abs((1j * x + 1).prod().item() ** 2 + 1) + (x + 2j).prod().item().conjugate().imag",
    "((-x.item(1)) ** 1.5).imag * (x.item(0) * 1j).imag",
    "sum(v**3 for v in x.flat) + (x.astype(object) ** 2).sum()",
    "((x.item(0) * pd.Series([1.0, np.nan, 3.0])) ** 2).mean()",
]


def slopes(f, x, step=1e-4):
    return np.array([(f(x + step * e) - f(x - step * e)) / (2 * step) for e in np.eye(len(x))])


@pytest.mark.parametrize("code", KEPT)
def test_the_derivative_is_kept(code):
    f = eval(f"lambda x: {code}", globals() | NAMES)
    gradient, hessian = slopes(f, X), slopes(functools.partial(slopes, f), X)
    close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5)
    close(np.hstack(tl.value_and_grad(f)(X)), [f(X), *gradient])
    close(tl.jvp(f, (X,), (V,))[1], gradient @ V)
    close(tl.jacobian(f, mode="forward")(X), gradient)
    close(tl.hessian(f)(X), hessian)
    close(tl.hvp(f)(X, V), hessian @ V)
    w = tl.Variable(X)
    with tl.GradientTape() as tape, tl.ForwardAccumulator(w, V) as accumulator:
        y = f(w)
    close(accumulator.jvp(y), gradient @ V)
    close(tape.gradient(y, w), gradient)


def root(v):
    return math.sqrt(v)


def library_norm(x):
    total = (x @ x).item()
    scaled = total
    return math.sqrt(
        scaled,
    )


def filled(x):
    a = np.zeros(2)
    a[0] = x.item(0)
    return a.sum()


def looped(x):
    total = 0.0
    for v in x.tolist():
        total += math.sin(v)
    return total


def unpacked(x):
    a, b = x.tolist()
    return math.atan2(a, 1.0) + b


class Pendulum:
    turn = 1j

    def height(self, angle):
        return math.cos(angle)

    def stored(self, x):
        self.angle = x.item(0)
        return math.cos(self.angle)


def collected(x):
    terms = []
    terms.append(x.item(0))
    return math.fsum(terms)


def keyed(x):
    table = {}
    table["rate"] = x.item(0)
    return math.exp(table["rate"])


def nested(x):
    def inner(scale, v):
        return scale * math.exp(v)

    return inner(x[1], x.item(0))


NAMES["pendulum"] = Pendulum()
LOST = [
    "pendulum.height(x.item(0))",
    "pendulum.stored(x)",
    "(pendulum.turn * x.item(0)).imag",
    "collected(x)",
    "keyed(x)",
    "nested(x)",
    "float(x.item(0))",
    "np.array(x.tolist()).sum()",
    "np.float64(x.item(0))",
    "np.mean(x.tolist())",
    "statistics.mean(x.tolist())",
    "statistics.fmean(x.tolist())",
    "pd.Series(x.tolist()).sum()",
    "pickle.loads(pickle.dumps(x.item(0)))",
    "functools.cache(abs)(x.item(0))",
    "math.sin(x.item(0))",
    "sqrt(2 * x.item(0))",
    "math.fsum(x.tolist())",
    "sum(map(math.exp, x.tolist()))",
    "sum(math.exp(v) for v in x.tolist())",
    "sum([math.exp(v) for v in x.tolist()])",
    "np.exp(2j * np.pi * x.item(0)).real",
    "cmath.exp(x.item(0)).real",
    "cmath.exp((1j * x).item(0)).real",
    "np.array((1j * x).tolist()).imag.sum()",
    "root(x.item(0))",
    "library_norm(x)",
    "filled(x)",
    "looped(x)",
    "unpacked(x)",
]


@pytest.mark.parametrize("code", LOST)
def test_a_plain_number_that_may_reach_the_result_is_refused(code):
    alone, beside = (
        eval(f"lambda x: {code}", globals() | NAMES),
        eval(f"lambda x: x[0] * {code}", globals() | NAMES),
    )
    w = tl.Variable(X)
    with tl.GradientTape() as tape, tl.ForwardAccumulator(w, V) as accumulator:
        y = beside(w)
    for run in (
        lambda: tl.grad(alone)(X),
        lambda: tl.grad(beside)(X),
        lambda: tl.grad(tl.recompute_grad(beside))(X),
        lambda: tl.jvp(beside, (X,), (V,)),
        lambda: tl.hessian(beside)(X),
        lambda: tape.gradient(y, w),
        lambda: accumulator.jvp(y),
    ):
        with pytest.raises(ConversionError, match=r"\.item\(\) or \.tolist\(\)"):
            run()


def report(x, v):
    return [
        json.dumps({"loss": v, "x": x.tolist(), "mean": v / 2, "root": np.sqrt(v)}),
        "%f %s %r" % (v, v, v),  # noqa: UP031
        f"{v} {v:.2e} {x.tolist()} {(1j * x).item(0)}",
        (round(v, 2), round(v), int(v), v < 5, v == v, math.isnan(v), bool(np.isfinite(v))),
        (isinstance(v, float), isinstance((1j * x).item(0), complex), np.isscalar(v)),
    ]


def test_logging_in_the_middle_of_a_function():
    lines = []

    def f(x):
        loss = x @ x
        lines.append(report(x, loss.item()))
        return loss**2 * math.log(math.e)

    f(X)
    assert_close(tl.grad(f)(X), 4 * (X @ X) * X)
    assert_close(tl.hessian(f)(X), 4 * (X @ X) * np.eye(2) + 8 * np.outer(X, X))
    assert lines[0] == lines[1] == lines[2]


def test_any_use_is_harmless_once_the_result_exists():
    log = []

    def f(x):
        loss = np.sum(x**3)
        log.append([float(loss.item()), math.exp(loss.item()), np.mean(x.tolist())])
        return loss

    f(X)
    assert_close(tl.grad(f)(X), 3 * X**2)
    assert_close(tl.hessian(f)(X), np.diag(6 * X))
    assert_close(tl.hvp(f)(X, V), 6 * X * V)
    assert_close(tl.grad(lambda x: (f(x), math.sqrt(x.item(0))), has_aux=True)(X)[0], 3 * X**2)
    assert log == [log[0]] * 5


def test_a_history_is_plain_afterwards_and_keeps_nothing_alive():
    history, saved = [], []

    def f(x):
        y = np.exp(x)
        saved.append(weakref.ref(y._value))
        history.extend([y.sum().item(), *(2 * x).tolist(), (1j * x).item(0)])
        return y.sum(), history[0]

    _, aux = tl.grad(f, has_aux=True)(X)
    wanted = [np.exp(X).sum().item(), 1.0, 4.0, 0.5j]
    assert saved[0]() is None
    assert type(aux) is type(history[0] * 2) is type(float(history[0])) is float
    assert [type(v) for v in pickle.loads(pickle.dumps(history))] == list(map(type, wanted))
    assert history == wanted and np.array(history).tolist() == wanted
    assert pd.DataFrame({"loss": history[:3]}).loss.dtype == float
    assert type(np.ones(2) * history[0]) is np.ndarray
    assert_close(tl.grad(lambda x: x * math.sin(history[0]))(1.0), math.sin(wanted[0]))


def test_a_number_from_an_earlier_tape_is_a_constant():
    w = tl.Variable(3.0)
    with tl.GradientTape(persistent=True) as first:
        before = w.item()
    with tl.GradientTape() as second:
        y = w * before
        with second.stop_recording():
            paused = w.item()
        y = y * paused
    assert (first.gradient(before, w), second.gradient(y, w)) == (1, 9)


def test_arithmetic_is_pythons():
    def f(x):
        v = x.item(0)
        with pytest.raises(ZeroDivisionError, match="division"):
            v / 0
        assert (x / v).dtype == np.float32
        return (v + 1e-10) - v

    x = X.astype(np.float32)
    assert tl.value_and_grad(f)(x)[0] == f(x)


def cube(v):
    return v**3


@pytest.mark.parametrize(
    "wrapped",
    [
        tl.function(cube),
        tl.recompute_grad(cube),
        tl.primitive(lambda v: math.pow(v, 3), vjp=lambda g, out, v: [3 * g * v**2]),
        tl.custom_gradient(lambda v: (math.pow(v.item(), 3), lambda g: 3 * g * v**2)),
        lambda v: tl.grad(lambda u: u**4 / 4)(v),
        lambda v: tl.vmap(lambda u: u * v**3)(np.ones(1))[0],
        lambda v: tl.function(lambda u: u * v**3)(1.0),
        lambda v: tl.scan(lambda total, _: (total * v, None), v, np.zeros(2))[0],
        lambda v: tl.constant([v]).item() ** 3,
    ],
)
def test_a_number_goes_into_the_other_transforms(wrapped):
    def f(x):
        return wrapped(x.item(1))

    assert_close(tl.grad(f)(X), [0, 12])
    assert_close(tl.jvp(f, (X,), (V,))[1], -36)


def test_a_number_that_another_thread_takes():
    w = tl.Variable(3.0)
    with tl.GradientTape() as tape, ThreadPoolExecutor(1) as pool:
        square = w * w
        y = w * pool.submit(square.item).result()
    assert tape.gradient(y, w) == 27


def test_a_trace_that_takes_numbers_from_a_tensor_around_it():
    def f(x):
        first = x[0]
        return tl.function(lambda u: u * first.item() * sum(x.tolist()))(2.0)

    assert_close(tl.grad(f)(X), [6, 1])
