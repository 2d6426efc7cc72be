"""Python's own numbers, identities and errors mean under each transform what they mean plainly."""

import cmath
import collections
import contextlib
import functools
import math
import warnings
from dataclasses import dataclass

import numpy as np
import pytest
from scipy import stats
from scipy.interpolate import CubicSpline

import tapelib as tl
from tapelib.errors import ConversionError, InvalidTypeError
from tests.support.numerical import assert_close, numerical_gradient

POINTS = np.array([[1.0, 0.4], [-0.7, 2.1], [0.3, -1.2]])


def is_positive(v):
    if v > 0:  # noqa: SIM103
        return True
    return False


def halved_until_small(x):
    y, done = abs(x[0]), False
    while done is False:
        y = y / 2
        if y < 0.1:
            done = True
    return y


def add_to(total, term):
    total += term


def through_a_0d_array(x):
    total = np.zeros(())
    for n in range(6):
        add_to(total, x[n % 2] ** 2)
    return total * 1


def through_another_name(x):
    a = b = np.array(x[0] * 1)
    for _ in range(6):
        a *= x[1]
    return b * 1


def in_a_branch(x):
    total = np.ones(())
    if x[0] > 0:
        add_to(total, x[1])
        add_to(total, x[1])
    return total * x[0]


def memoised(x):
    cache = {}
    for v in x:
        cache.setdefault(f"{v:.12g}", np.sin(v))
    return sum(cache[f"{v:.12g}"] for v in x)


def by_the_chosen_array(x):
    half = x / 2
    chosen = half if x[0] > 0 else x
    return (2 if chosen is half else 3) * chosen.sum()


def by_a_0d_array_that_is_replaced(x):
    state, total = np.array(1.0), 0
    for _ in range(7):
        earlier = state
        state += x[0]
        total, state = total + earlier, state / 2
    return total


def by_ranges(x):
    a, b = float(x[0]), float(x[1])
    return a * ((0 < a < 2) + (0 < b < 2) - (a > 0 and b < 0))


def by_an_action(x):
    chances = np.exp(x) / np.exp(x).sum()
    return np.sum(np.log(chances[np.random.default_rng(2).choice(2, 5, p=chances)]))


def in_single_precision(x):
    scale = math.exp(x[1])
    return np.float32(2) * scale if x[0] > 0 else np.float32(3) * scale


PROGRAMS = {
    "a chosen array": by_the_chosen_array,
    "0-d, replaced": by_a_0d_array_that_is_replaced,
    "ranges": by_ranges,
    "an action": by_an_action,
    "cmath": lambda x: x[1] * ((cmath.exp(1j * x[0]).real > 0) + (cmath.exp(x[0]).real > 0)),
    "math": lambda x: x[0] * ((math.sin(x[0]) > 0) + (math.cos(x[1]) > 0)),
    "sign": lambda x: x[1] * ((2 * math.sin(x[0]) > 0) - (-math.sin(x[0]) > 0)),
    "NumPy's bools": lambda x: x[0] * ((np.sin(x[0]) > 0) + (math.cos(x[1]) > 0)),
    "returned bools": lambda x: x[0] * (is_positive(x[0]) + is_positive(x[1])),
    "allclose": lambda x: x[0] * (np.allclose(x[0], 1, atol=0.01) + np.allclose(x, x)),
    "is True": lambda x: x[0] * (2 if (math.sin(x[1]) > 0) is True else 3),
    "is not True": lambda x: x[0] * (2 if (x[1] > 0) is not True else 3),
    "is np.True_": lambda x: x[0] * (2 if (x[1] > 0) is np.True_ else 3),
    "is False": halved_until_small,
    "0-d": through_a_0d_array,
    "0-d, twice": through_another_name,
    "0-d, in a branch": in_a_branch,
    "text as a key": memoised,
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("transform", [tl.follow, tl.function, tl.vmap])
def test_value_and_gradient(name, transform):
    f = PROGRAMS[name]
    for g, plain in ((f, f), (tl.grad(f), functools.partial(numerical_gradient, f))):
        fast = transform(g)
        found = fast(POINTS) if transform is tl.vmap else list(map(fast, POINTS))
        assert_close(found, list(map(plain, POINTS)), 1e-7)


class TestNumbers:
    @pytest.mark.parametrize("wrap", [tl.follow, tl.function])
    def test_arguments_that_are_floats_count_their_comparisons(self, wrap):
        def f(a, b):
            c = -(a**2) / b
            c += 1
            return a * b * ((a > 0) + (c < 0) - (b == 0))

        assert wrap(tl.value_and_grad(f, (0, 1)))(2.0, 3.0) == (12, (6, 4))
        assert tl.jvp(f, (2.0, 3.0), (1.0, 0.0)) == (12, 6)
        assert tl.hessian(lambda a: f(a, 3.0) * a)(2.0) == 12

    def test_arguments_that_are_numpys_do_not(self):
        assert tl.grad(lambda a: a * ((a > 0) + (a > 1)))(np.float64(2)) == 1

    def test_a_flag_is_matched_or_refused(self):
        def f(a):
            match a > 0:
                case True:
                    return a * a
                case False:
                    return -a
            return 0 * a

        assert [tl.grad(f)(a) for a in (3.0, -3.0, np.float64(3))] == [6, -1, 0]
        with pytest.raises(ConversionError, match="branch"):
            tl.function(f)(3.0)

    def test_a_batched_float_keeps_single_precision(self):
        def f(x):
            return x * math.exp(x[0])

        x = POINTS.astype(np.float32)
        np.testing.assert_allclose(tl.vmap(f)(x), np.array(list(map(f, x))), 1e-6, strict=True)

    @pytest.mark.parametrize("wrap", [tl.vmap, lambda f: tl.function(tl.vmap(f))])
    def test_one_that_is_narrowed_in_a_branch_keeps_its_derivative(self, wrap):
        found = wrap(tl.grad(in_single_precision))(POINTS)
        assert_close(found[:, 1], [2, 3, 2] * np.exp(POINTS[:, 1]), 1e-6)

    @pytest.mark.parametrize(
        "f",
        [
            lambda x: sum(v for vs in [list(x)] for top in [max(vs)] for v in vs if v is not top),
            lambda x: x[0] * (2 if f"{x[0]:.0f}" == "1" else 3),
            lambda x: x[0] * len(f"{x[0]:.0f}"),
            lambda x: x[0] * (2 if str(x[0]).startswith("-") else 3),
        ],
    )
    def test_what_only_the_plain_call_can_tell(self, f):
        assert_close(list(map(tl.function(f), POINTS)), list(map(f, POINTS)))
        with pytest.raises(ConversionError):
            tl.vmap(f)(POINTS)

    def test_a_batched_int_does_not_wrap_round(self):
        assert_close(tl.vmap(lambda x: 1 / 10 ** round(x))(np.array([2.0, 3])), [0.01, 0.001])
        with pytest.raises(OverflowError):
            tl.vmap(lambda x: 1 / 10 ** round(x))(np.array([2.0, 19]))

    def test_text_of_a_traced_value_is_that_of_each_call(self):
        f = tl.function(lambda x: f"{x:.1f}")
        assert [f(1.0), f(2.0)] == ["1.0", "2.0"]


def or_zero(attempt, error):
    def f(x):
        try:
            return attempt(x)
        except error:
            return 0.0

    return f


def root_or_zero(x):
    with contextlib.suppress(ValueError):
        return math.sqrt(x)
    return 0.0


class TestErrorsOfSomeExamples:
    @pytest.mark.parametrize(
        ("f", "error"),
        [
            (or_zero(math.log, ValueError), ValueError),
            (or_zero(lambda x: np.linalg.cholesky(x * np.eye(2))[0, 0], ValueError), ValueError),
            (or_zero(lambda x: POINTS[int(1 - 3 * x), 0], IndexError), IndexError),
            (or_zero(lambda x: 1 / (float(x) + 1), ArithmeticError), ZeroDivisionError),
            (or_zero(tl.primitive(lambda x: math.log(x)), ValueError), ValueError),
            (root_or_zero, ValueError),
        ],
    )
    def test_no_handler_takes_one_for_all(self, f, error):
        with pytest.raises(error):
            tl.vmap(f)(np.array([0.5, -1.0]))
        with pytest.raises(error):
            tl.vmap(tl.vmap(f))(np.array([[-1.0, -1.0], [-1.0, 0.5]]))

    @pytest.mark.parametrize("attempt", [math.log, lambda x: np.ones(2) @ (x * np.ones(3))])
    def test_one_that_all_have_is_handled(self, attempt):
        assert_close(tl.vmap(or_zero(attempt, ValueError))(-np.ones(2)), [0, 0])

    def test_a_warning_that_is_caught(self):
        with warnings.catch_warnings(action="error"):
            assert list(map(tl.function(or_zero(np.log, RuntimeWarning)), (np.e, -1.0))) == [1, 0]

    def test_a_graph_suppresses_what_the_function_does(self):
        assert list(map(tl.function(root_or_zero), (4.0, -1.0))) == [2, 0]


@dataclass(eq=False)
class Body:
    mass: float


class TestArgumentsThatAreReachedTwice:
    def test_by_identity(self):
        bodies = [Body(1.0), Body(2.0)]
        weights = {bodies[0]: 5.0}
        others = tl.function(lambda a: sum(b.mass for b in bodies if b is not a))
        weighted = tl.function(lambda a: a.mass * weights.get(a, 0.0))
        given = (Body(1.0), *bodies)
        assert list(map(others, given)) == [3, 2, 1]
        assert list(map(weighted, given)) == [0, 5, 0]

    def test_by_id(self):
        a, b = np.ones(1), np.ones(1)
        rates = {id(a): 0.5}
        assert list(map(tl.function(lambda p: p * rates.get(id(p), 1.0)), (b, a))) == [1, 0.5]

    def test_in_their_order(self):
        recent = collections.OrderedDict(a=1.0, b=2.0)
        tl.function(lambda d: d.move_to_end("a"))(recent)
        assert list(recent.items()) == [("b", 2), ("a", 1)]

    def test_arrays(self):
        f, x = tl.function(lambda a, b: a + b if a is b else a - b), np.ones(1)
        assert [f(x, x.copy()), f(x, x.copy()), f(x, x)] == [0, 0, 2]

    def test_by_a_write(self):
        state = {"v": 1.0}

        @tl.function
        def step(first, second):
            first["v"] = first["v"] + 1
            return state["v"] + second["v"]

        twice = {"v": 5.0}
        assert [step({"v": 1.0}, twice), step(twice, twice), step(state, twice)] == [6, 7, 8]


class Params(dict):
    def __init__(self, **items):
        super().__init__(**items)
        vars(self).update(items)


class Layers(list):
    def __init__(self, items, scale=1):
        super().__init__(items)
        self.scale = scale


class Slotted:
    __slots__ = ("derived",)


def model_with(derive, base=object):
    @dataclass
    class Model(base):
        y: np.ndarray

        def __post_init__(self):
            self.derived = derive(self)

        def total(self):
            return self.y @ self.y

    return Model(np.array([0.5, -1.0, 2.0]))


class TestAttributesThatAreNoLeaves:
    @pytest.mark.parametrize(
        "model",
        [
            model_with(lambda self: CubicSpline([0, 1, 2], self.y)),
            model_with(lambda self: stats.norm(self.y)),
            model_with(lambda self: lambda: self.y.sum()),
            model_with(lambda self: self.y.sum(), Slotted),
            Layers([2.0], 5.0),
        ],
    )
    def test_floats_in_them_are_refused(self, model):
        for call in (tl.grad(lambda _: 1.0), tl.nest.flatten):
            with pytest.raises(InvalidTypeError, match="would be lost"):
                call(model)

    @pytest.mark.parametrize("other", [np.tanh, is_positive, np.random.default_rng(0), "name"])
    def test_others_are_kept(self, other):
        found = tl.grad(lambda m: m.total())(model_with(lambda _: other))
        assert_close(found.y, [1, -2, 4])
        assert found.derived is other

    def test_a_method_is_that_of_the_copy(self):
        assert_close(tl.grad(lambda m: m.derived())(model_with(lambda m: m.total)).y, [1, -2, 4])

    def test_those_that_mirror_items(self):
        assert tl.grad(lambda p: p.s**2)(Params(s=2.0)) == {"s": 4}
        assert list(map(tl.function(lambda p: p.s**2), (Params(s=2.0), Params(s=3.0)))) == [4, 9]

    def test_a_list_keeps_them(self):
        def f(p):
            return p[0] * p.scale

        assert tl.grad(f)(Layers([2.0], 5)) == [5]
        assert list(map(tl.function(f), (Layers([2.0], 5.0), Layers([2.0], 3.0)))) == [10, 6]

    def test_a_graph_reads_them(self):
        model, f = model_with(lambda self: 2 * self.y), tl.function(lambda m: m.derived @ m.y)
        assert f(model) == 10.5
        model.derived[:] = 1
        assert f(model) == 1.5

    def test_a_dict_that_answers_for_any_attribute(self):
        config = type("Config", (dict,), {"__getattr__": dict.__getitem__})(k=2.0)
        assert tl.function(lambda x: x * config.k)(3.0) == 6
