"""`check_numerics`: what it reports, what it lets pass, and that it changes nothing."""

import contextvars
import threading
import weakref

import numpy as np
import pytest

import tapelib as tl
from property_tests.support.op_cases import cases
from tapelib.core.chain import EMPTY, current
from tapelib.debug import check_numerics
from tapelib.debug.calls import UserCall
from tapelib.errors import ConversionError, TapelibError
from tapelib.ops.declaring.table import TABLE
from tapelib.plumbing import nest
from tapelib.scipy import special, stats
from tests.support.unfollowed import as_float

X = np.array([4.0, 0.0])
ONES = np.ones(2)


def report(function, *args):
    with pytest.raises(FloatingPointError) as caught, check_numerics():
        function(*args)
    assert isinstance(caught.value, TapelibError)
    return str(caught.value)


def root(x):
    y = np.sqrt(x)
    return np.sum(y)


def steep(x):
    y = x**1.5
    return np.sum(y)


@pytest.mark.parametrize(
    ("function", "value", "start"),
    [
        (np.log, [1.0, -2.0], "log gave nan in its result at [1]"),
        (lambda x: x**2, [1e200], "power gave inf"),
        (lambda x: 1 / x, [1j, 0j], "divide gave (inf+nanj)"),
        (lambda x: x.var(), [0.0, 1e300], "var gave inf"),
        (lambda x: x.astype(np.float32), [1e300], "astype gave inf"),
        (np.multiply.reduce, [1e200, 1e200], "multiply.reduce gave inf"),
        (lambda x: np.add.at(x, [0, 0], 1e308), [0.0], "add.at gave inf"),
        (lambda x: np.exp(x, out=x), [1e3], "exp gave inf"),
        (np.nanmean, [np.nan], "nanmean would give nan"),
        (np.emath.log, [0.0], "lib.scimath.log gave -inf"),
        (special.gammaln, [0.0], "scipy.special.gammaln gave inf"),
        (stats.expon.logpdf, [-1.0], "scipy.stats.expon.logpdf gave -inf"),
        (tl.primitive(np.log), [0.0], "log gave -inf"),
        (lambda x: np.apply_along_axis(np.log, 0, x), [0.0], "log gave -inf"),
    ],
)
def test_an_untracked_value_is_reported_under_the_name_of_the_call(function, value, start):
    assert report(function, tl.constant(value)).startswith(start)


def test_the_report_gives_the_line_and_the_entries():
    message = report(lambda: tl.constant([[1.0], [7.5]]) / np.array([2, 0], np.float32))
    assert "at [0, 1] (2 of 4 entries)" in message
    assert f'File "{__file__}"' in message
    assert "input 0: float64 (2, 1), entry 1.0" in message
    assert "input 1: float32 (2,), entry 0.0" in message


@pytest.mark.parametrize(
    ("derivative", "words"),
    [
        (lambda: tl.grad(root)(X), "sqrt gave inf in the gradient of its input at [1]"),
        (lambda: tl.jvp(root, (X,), (ONES,)), "sqrt gave inf in the tangent of its result at [1]"),
        (lambda: tl.grad(tl.recompute_grad(root))(X), "sqrt gave inf in the gradient"),
        (lambda: tl.grad(lambda z: root(z).real)(X + 0j), "sqrt gave"),
    ],
)
def test_a_derivative_is_blamed_on_the_forward_line(derivative, words):
    message = report(derivative)
    assert words in message
    assert "y = np.sqrt(x)" in message
    assert "entry 0" in message


def forward(f):
    return lambda x: tl.jvp(f, (x,), (ONES,))[1]


def reverse(f):
    return lambda x: np.sum(tl.grad(f)(x))


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("outer", [forward, reverse])
@pytest.mark.parametrize("inner", [forward, reverse])
def test_second_order_with_the_scope_outside_or_inside(outer, inner, inside):
    second = (
        outer(inner(check_numerics()(steep))) if inside else check_numerics()(outer(inner(steep)))
    )
    assert check_numerics()(inner(steep))(X) == 3.0
    with pytest.raises(FloatingPointError, match=r"(?s)power gave inf.*y = x\*\*1.5"):
        second(X)


def test_only_the_gradient_in_the_scope():
    w = tl.Variable(X)
    with tl.GradientTape(persistent=True) as tape:
        y, spread = root(w), np.std(w * 0)
    message = report(tape.gradient, y, w)
    assert message.startswith("sqrt gave inf")
    assert "line is unknown" in message
    with check_numerics():
        assert tape.gradient(spread, w).tolist() == [0, 0]
    assert tape.gradient(y, w).tolist() == [0.25, np.inf]


def test_ops_outside_the_scope_stay_unchecked():
    w = tl.Variable(X)
    with tl.GradientTape() as tape:
        y = np.sqrt(w)
        with check_numerics():
            z = np.sum(2 * y)
    assert tape.gradient(z, w).tolist() == [0.5, np.inf]


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (lambda x: x * 1e308 + x * 1e308, 1e-9),
        (lambda x: np.sum(x * np.full(2, 1e308)), 1e-9),
        (lambda x: x[1] * 1e308 + x[1] * 1e308, ONES * 1e-9),
        (lambda x: x.astype(float) * 1e100, np.float32(1)),
        (lambda a: np.sum(a @ (ONES * 1e308) + a @ (ONES * 1e308)), np.eye(2) * 1e-9),
    ],
)
def test_overflow_when_finite_shares_are_added(f, x):
    assert report(tl.grad(f), x).startswith("An overflow gave inf")


def test_the_share_of_a_matrix_is_blamed_on_its_product():
    message = report(tl.grad(lambda a: np.sum(a @ (ONES * 1e200)) * 1e200), np.eye(2) * 1e-200)
    assert message.startswith("matmul gave inf in the gradient of input 0")


def test_a_flaw_that_leaves_a_composite_is_blamed_on_it():
    message = report(tl.grad(lambda x: np.average(x, weights=ONES * 1e-300) * 1e100), X)
    assert message.startswith("average gave inf")


def test_custom_rules():
    @tl.custom_gradient
    def bad(x):
        return x + 1, lambda g: g / x

    @tl.custom_gradient
    def safe_root(x):
        return np.sqrt(x), lambda g: np.where(x > 0, g / (2 * np.sqrt(x)), 0)

    message = report(tl.grad(lambda x: np.sum(bad(x))), X)
    assert message.startswith("The custom rule of bad gave inf")
    assert "np.sum(bad(x))" in message
    assert report(forward(bad), X).startswith("bad gave inf in the tangent")
    with check_numerics():
        assert forward(safe_root)(X).tolist() == [0.25, 0]
        assert tl.grad(lambda x: np.sum(safe_root(x)))(X).tolist() == [0.25, 0]


def test_writes_and_assignments_are_refused_and_change_nothing():
    a, w = tl.constant([1, 2], np.float32), tl.Variable([1e308], name="w")
    a[0] = 3
    assert "overflow of float32" in report(a.__setitem__, 0, 1e300)
    assert "already in the value" in report(a.__setitem__, 0, np.nan)
    assert report(a.__itruediv__, 0).startswith("divide gave inf")
    assert "inf in Variable 'w'" in report(w.assign_add, [1e308])
    assert (a.tolist(), w.tolist()) == ([3, 2], [1e308])


def test_a_gradient_through_writes():
    def f(x):
        buffer = np.full_like(x, np.nan)
        buffer[0] = x[0]
        buffer[1:][0] = x[1]
        buffer[:] = np.sqrt(buffer)
        return np.sum(buffer)

    assert "buffer[:] = np.sqrt(buffer)" in report(tl.grad(f), X)


def test_what_comes_from_outside_is_not_blamed_on_the_op():
    gaps = np.array([1.0, np.nan])
    assert report(np.add, tl.constant(X), gaps).startswith("nan was already in input 1 of add")
    assert report(np.mean, tl.constant(gaps)).startswith("nan was already in input 0 of mean")
    assert "already in the tangent of input 0" in report(tl.jvp, np.sin, (X,), (gaps,))
    assert "already in the gradient that sin" in report(lambda: tl.vjp(np.sin, X)[1](gaps))
    assert report(np.log, tl.constant([-1.0, np.nan])).startswith("log gave nan")


def masked_write(x):
    y = x.copy()
    y[0] = -np.inf
    return np.exp(y)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: special.logsumexp(np.where(x > 0, x, -np.inf)),
        lambda x: special.logsumexp(x, b=[1, 0]),
        lambda x: np.nanmean(np.where(x > 0, x, np.nan)[::-1]),
        lambda x: np.nanmax(x),
        lambda x: np.max(x, initial=-np.inf, where=[True, False]),
        lambda x: np.clip(x, -np.inf, np.inf),
        lambda x: np.linalg.norm(x * 0),
        lambda x: np.linalg.norm(x, 3),
        lambda x: np.std(x * 0),
        lambda x: np.divide(1, x, out=np.zeros_like(x), where=x != 0),
        lambda x: stats.expon.pdf(x - 1),
        np.sinc,
        masked_write,
    ],
)
def test_infinities_that_stay_inside_pass_and_results_are_the_same(f):
    def total(x):
        return np.sum(f(x))

    for derivative in (tl.grad(total), forward(total)):
        expected, actual = derivative(X), check_numerics()(derivative)(X)
        assert type(actual) is type(expected)
        np.testing.assert_array_equal(actual, expected)


def test_an_infinite_slope_that_meets_a_zero_in_its_own_rule_passes():
    def guarded(x):
        return np.sum(np.where(x > 0, np.sqrt(x), 0))

    with check_numerics():
        assert tl.grad(guarded)(X).tolist() == [0.25, 0]
        assert tl.hessian(guarded)(X).tolist() == [[-1 / 32, 0], [0, 0]]
        assert tl.jvp(root, (X,), (np.array([1.0, 0.0]),)) == (2, 0.25)


def test_no_declared_function_trips_it():
    for name in TABLE:
        case = cases(name, "float64")[0]
        with check_numerics():
            outputs, pullback = tl.vjp(case, *case.inputs)
            gradients = pullback(outputs)
        assert all(isinstance(g, (np.ndarray, np.generic)) for g in nest.leaves(gradients)), name


def test_conversions_are_as_before():
    with check_numerics():
        assert float(tl.constant(2.0) * 2) == 4
        assert tl.grad(float)(2.0) == 1
        with pytest.raises(ConversionError, match="to a Python number"):
            tl.grad(as_float)(2.0)


def test_the_scope_nests_leaves_nothing_and_belongs_to_its_context():
    bad, results, settings = tl.constant(np.nan), [], np.geterr()
    with check_numerics():
        report(np.sin, bad)
        with pytest.raises(FloatingPointError, match="nan was already in input 0 of sin"):
            np.sin(bad)
        inherited = contextvars.copy_context()
        thread = threading.Thread(
            target=contextvars.Context().run, args=(lambda: results.append(bad + 1),)
        )
        thread.start()
        thread.join()
    assert np.isnan(results[0]) and np.isnan(inherited.run(np.sum, bad + 1))
    assert current() is EMPTY and np.geterr() == settings
    with tl.GradientTape() as tape:
        with check_numerics():
            pass
        assert current().handlers == (tape._tape,) == (current().entrance,)
        assert current().monitor is None


def test_lines_go_with_the_values(no_cycle_collector, monkeypatch):
    alive = weakref.WeakSet()

    class Counted(UserCall):
        def __init__(self, *args):
            super().__init__(*args)
            alive.add(self)

    monkeypatch.setattr("tapelib.debug.monitor.UserCall", Counted)
    w = tl.Variable(np.ones(2000))
    with check_numerics(), tl.GradientTape():
        y = w + 1
        unsaved = weakref.ref(y._value)
        y = np.sum(y + 1)
        assert (len(alive), unsaved()) == (3, None)
        del y
        assert not alive
