"""Python's branches and loops in a graph: their errors, and what is unrolled or refused."""

import functools
import signal
import sys
import threading
import warnings

import numpy as np
import pytest

import tapelib as tl
from tapelib import monitoring
from tapelib.errors import ConversionError
from tapelib.graph import RetracingWarning
from tests.support.numerical import assert_close

X = np.linspace(-1, 2, 8)


@pytest.fixture(params=["numpy", "llvm"])
def back_end(request):
    return request.param


class TooSmall(ValueError):
    def __init__(self, value, limit):
        super().__init__(f"{value} is below {limit}")


def checked(x):
    for v in x:
        if v < -5:
            raise TooSmall(v, -5)
    assert x[0] < 5, "too large"
    return np.sum(x)


class TestErrors:
    def test_they_are_the_plain_calls(self, back_end):
        f, traces = tl.function(checked, back_end=back_end), monitoring.Reader("/tapelib/traces")
        assert f(X) == f(X) == np.sum(X)
        with pytest.raises(TooSmall, match=r"-10\.0 is below -5"):
            f(10 * X)
        with pytest.raises(AssertionError, match="too large"):
            f(X + 9)
        assert traces.read() == 1

    def test_a_handler_gets_only_those_of_its_own_call(self, back_end):
        def f(x):
            try:
                return checked(x)
            except TooSmall:
                return np.float64(0)

        traced = tl.function(f, back_end=back_end)
        assert [traced(X), traced(10 * X), traced(X)] == [np.sum(X), 0, np.sum(X)]
        assert_close(tl.vmap(f)(np.stack([X, 2 * X])), [np.sum(X), 2 * np.sum(X)])
        with pytest.raises(ValueError, match="is below"):
            tl.vmap(f)(np.stack([X, 10 * X]))

    @pytest.mark.parametrize("shift", [3, -12])
    @pytest.mark.parametrize("writes", [False, True])
    def test_an_index_out_of_range(self, back_end, shift, writes):
        def f(x, k):
            y = 1 * x
            for i in range(6):
                y[i + k * writes] = x[i + k * (not writes)] ** 2
            return np.sum(y)

        for g in (f, tl.grad(f)):
            graph = tl.function(g, back_end=back_end).trace(X, np.int64(0))
            with pytest.raises(IndexError, match="out of bounds"):
                graph(X, np.int64(shift))
            assert_close(graph(X, np.int64(-8)), g(X, 0))

    def test_an_index_beyond_a_slice_or_lengths_that_differ(self, back_end):
        beyond = tl.function(lambda x, k: x[:k][3], back_end=back_end)
        unequal = tl.function(lambda x, k: np.sum(x[:k] * x[k:]), back_end=back_end)
        assert beyond(X, np.int64(4)) == X[3]
        assert_close(unequal(X, np.int64(4)), X[:4] @ X[4:])
        with pytest.raises(IndexError, match="out of bounds"):
            beyond(X, np.int64(3))
        with pytest.raises(ValueError, match="broadcast"):
            unequal(X, np.int64(3))
        assert_close(unequal(X, np.int64(1)), X[0] * np.sum(X[1:]))

    @pytest.mark.filterwarnings("ignore::tapelib.graph.RetracingWarning")
    def test_a_handler_that_the_first_call_needs_is_not_that_of_the_next(self, back_end):
        def f(edge):
            try:
                return 1.0 * np.digitize(0.2, [0, edge, 1])
            except ValueError:
                return 7.0

        assert list(map(tl.function(f, back_end=back_end), [2.0, 0.5, 0.1])) == [7, 1, 2]

    def test_a_variable_that_only_one_path_binds(self, back_end):
        def f(x):
            if x > 0:
                y = 2 * x
            return y

        traced = tl.function(f, back_end=back_end)
        assert traced(1.0) == 2
        with pytest.raises(UnboundLocalError):
            traced(-1.0)

    def test_pythons_integers_do_not_wrap_round(self, back_end):
        def f(x):
            n = 1
            for _ in range(70):
                n, x = 2 * n, x + 1 / n
            return x

        assert tl.function(f, back_end=back_end)(0.0) == f(0.0)


def changes_shape(x):
    for _ in range(6):
        x = x[1:] * x[:-1]
    return np.sum(x)


def chooses_functions(x):
    for i in range(6):
        x = (np.sin, np.cos)[i % 2](x)
    return np.sum(x)


def goes_through_a_dict(x):
    for n in dict.fromkeys(range(6)):
        x = np.sin(x + n)
    return np.sum(x)


def appends_what_it_writes_to(x):
    y, found = 1 * x, []
    for i in range(6):
        y[i] *= 2
        found.append(y)
    return np.sum(found)


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (changes_shape, "shape"),
        (chooses_functions, "integer"),
        (goes_through_a_dict, "dict"),
        (appends_what_it_writes_to, "appends an array"),
    ],
)
def test_a_loop_that_cannot_be_rolled_is_unrolled_and_reported(f, reason):
    graph = tl.function(f, jit_compile=True).trace(X)
    assert_close(graph(X), f(X))
    [note] = [line for line in graph.report().splitlines() if line.startswith("Unrolled")]
    assert reason in note
    assert int(note.split("line ")[1].split(",")[0]) - f.__code__.co_firstlineno in (1, 2)


def test_a_loop_on_known_values_gives_plain_results():
    def f(x):
        table, names = np.zeros(8), []
        for i in range(len(x)):
            table[i] = i**2
            names.append(f"n{i}")
        return x @ np.frombuffer(table.tobytes()) * len(names[-1])

    assert_close(tl.function(f)(X), f(X))


def two_shapes(x):
    y = x if x[0] > 0 else x[1:]
    return np.sum(y)


def text(x):
    name = "a"
    if x[0] > 0:
        name = "bb"
    return x[len(name)]


def recursive(x):
    return x[0] if x[0] > 1 else recursive(x + 1)


def grows_a_list(x):
    found = []
    for v in x:
        if v > 0:
            found.append(v)
    return len(found) * x


def chooses_a_list(x):
    positive, negative = [], []
    (positive if x[0] > 0 else negative).append(1)
    return len(positive) * x[0]


def writes_through_either_view(x):
    y = 1 * x
    part = y[:4] if x[0] > 0 else y[4:]
    part[0] = 0
    return y


def yields(x):
    def positive():
        for v in x:
            if v > 0:
                yield v

    return sum(positive())


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (two_shapes, r"shape \(8,\) or .* shape \(7,\)"),
        (text, "`name`"),
        (recursive, "recursion"),
        (grows_a_list, "appends to a list"),
        (writes_through_either_view, "view"),
        (yields, "yield"),
        (lambda x: x[x > 0], "needs the length"),
    ],
)
def test_what_cannot_be_a_graph_raises_with_the_line(f, message):
    with pytest.raises(ConversionError, match=message) as caught:
        tl.function(f)(X)
    assert __file__ in str(caught.value)
    assert tl.function(np.sum)(X) == np.sum(X)


def test_a_history_that_nobody_reads_and_one_that_the_caller_does():
    def f(x, history=None):
        history = [] if history is None else history.items
        while x > 1:
            x = x / 2
            history.append(x)
        return x

    class History:
        def __init__(self):
            self.items = []

    assert tl.function(f).trace(0.0)(12.0) == 0.75
    traced, history = tl.function(f), History()
    with warnings.catch_warnings(action="ignore", category=RetracingWarning):
        traced(4.0, history), traced(3.0, history)
    assert history.items == [2, 1, 1.5, 0.75]


def test_the_graph_is_as_small_for_a_million_steps_as_for_ten():
    def decay(rate, steps):
        y = 1.0
        for i in range(steps):
            y -= rate * y / steps if i % 2 else 0.0
        return y

    f = tl.function(tl.value_and_grad(decay), jit_compile=True)
    assert len(f.trace(1.0, 10).nodes) == len(f.trace(1.0, 10**6).nodes)
    assert_close(f(1.0, 10**6), [np.exp(-0.5), -0.5 * np.exp(-0.5)], 1e-6)


def test_each_call_draws_for_all_its_rounds_in_the_plain_order(back_end):
    def walk(random, x):
        for _ in range(9):
            x = x * random.uniform(0.5, 1.5) + random.normal(size=8)
        return x

    ours, theirs = np.random.default_rng(0), np.random.default_rng(0)
    traced = tl.function(walk, back_end=back_end)
    assert_close([traced(ours, X), traced(ours, X)], [walk(theirs, X), walk(theirs, X)])


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a signal from a thread")
def test_ctrl_c_stops_a_nest():
    def endless(x):
        for i in range(10**6):
            for j in range(i):
                for k in range(j % 5):
                    x = x * 0.5 + k
        return x

    graph = tl.function(endless, jit_compile=True).trace(0.0)
    graph.report()
    main = threading.main_thread().ident
    timer = threading.Timer(0.05, signal.pthread_kill, (main, signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        timer.start()
        with pytest.raises(KeyboardInterrupt):
            graph(0.0)
    finally:
        timer.join()
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("transform", [tl.function, tl.vmap])
@pytest.mark.parametrize("factor", [1, 2])
def test_writes_do_not_hide_that_one_path_has_reordered_a_list(transform, factor):
    def f(x):
        first, second = pair = [x[0], x[1]]
        if x[2] > 0:
            pair.reverse()
            pair[0], pair[1] = first if factor == 1 else factor * first, second
        return pair[0] - pair[1]

    with pytest.raises(ConversionError, match="changes a list in more than its items"):
        transform(f)(np.eye(3) if transform is tl.vmap else X)


def test_a_sort_with_nan_is_pythons(back_end):
    traced = tl.function(lambda x: sorted(x)[0], back_end=back_end)
    assert [traced(np.array([3.0, x, 1.0])) for x in (2, np.nan)] == [1, sorted([3, np.nan, 1])[0]]


def test_a_polynomial_object_with_and_without_a_leading_zero(back_end):
    def f(coefficients):
        polynomial = np.poly1d(coefficients)
        return polynomial(2.0), 1.0 * polynomial.order

    traced = tl.function(f, back_end=back_end)
    assert traced(np.array([1.0, 2, 3])) == (11, 2)
    assert traced(np.array([0.0, 2, 3])) == (7, 1)


def rebound_on_one_path(x):
    chosen = defaults = {"rate": x[0]}
    if x[1] > 0:
        chosen = {"rate": x[2]}
    defaults["rate"] *= 2
    return chosen["rate"]


def swapped_buffers(x):
    first = now = [x[0]]
    spare = [0.0]
    while now[0] < 4:
        spare[0] = now[0] + 1 + abs(x[1])
        now, spare = spare, now
    return first[0]


def asks_which_list(x):
    first = chosen = [x[0]]
    if x[1] > 0:
        chosen = [x[2]]
    return x[0] * (chosen is first)


def changes_and_restores(x):
    first, second = [x[1]], [x[2]]
    chosen = first if x[0] > 0 else second
    chosen.append(x[0])
    total = sum(first)
    chosen.pop()
    return total


def writes_to_a_plain_array(x):
    plain = np.ones(2)
    chosen = plain if x[0] > 0 else x[:2] * 2
    plain.fill(5)
    return chosen[0]


def asks_which_array(x):
    first = 2 * x
    return x[0] * np.shares_memory(first if x[0] > 0 else 3 * x, first)


def asks_which_type(x):
    return x[1] if isinstance(max(0, x[0]), int) else x[2]


def asks_whether_complex(x):
    return x[1] if np.iscomplexobj(1j if x[0] > 0 else 1.0) else x[2]


@pytest.mark.filterwarnings("ignore::tapelib.graph.RetracingWarning")
@pytest.mark.parametrize(
    "f",
    [
        *(rebound_on_one_path, swapped_buffers, chooses_a_list, changes_and_restores),
        writes_to_a_plain_array,
        *(asks_which_list, asks_which_array, asks_which_type, asks_whether_complex),
    ],
)
def test_what_depends_on_which_object_the_data_chose_needs_python(f):
    points, traced = np.array([[1.0, 2, 3], [-0.5, -1, 7]]), tl.function(f)
    assert list(map(traced, points)) == list(map(f, points))
    with pytest.raises(ConversionError, match=r"another name|chosen|may or may not"):
        tl.vmap(f)(points)


def test_a_loop_that_swaps_its_callers_lists_is_unrolled():
    def advance(now, spare, step):
        for _ in range(6):
            spare[0] = now[0] + step
            now, spare = spare, now

    def f(x):
        state = [x[0]]
        advance(state, [0.0], x[7])
        return state[0]

    assert tl.function(f).trace(X)(X) == -1 + 6 * 2


def test_a_comprehension_does_not_read_the_loops_variable_of_its_name():
    def f(x):
        routes = [{"flow": x[0]}, {"flow": x[1]}]
        while routes[0]["flow"] < 3:
            for route in routes:
                route["flow"] += 1
        return sum(route["flow"] for route in routes)

    assert tl.vmap(f)(np.array([[0.0, 1], [4, 5]])).tolist() == [7, 9]


@pytest.mark.parametrize("wrap", [lambda f: f, tl.function])
def test_a_cache_keeps_nothing_that_a_branch_has_traced(wrap):
    def f(x):
        rate = functools.cache(lambda k: k * x[1])
        first = rate(2) if x[0] > 0 else 0.0
        return first + rate(2)

    assert wrap(tl.vmap(tl.grad(f)))(np.array([[1.0, 3], [-1, 3]])).tolist() == [[0, 4], [0, 2]]


CALLS = 0


@pytest.mark.filterwarnings("ignore::tapelib.graph.RetracingWarning")
def test_a_count_goes_on_past_a_branch_that_might_have_advanced_it(monkeypatch):
    def f(x, is_counted=False):
        global CALLS
        CALLS += 1
        if x > 0:
            x = 2 * x
            if is_counted:
                CALLS += 1
        return x

    monkeypatch.setitem(globals(), "CALLS", 0)
    traced = tl.function(f)
    for _ in range(3):
        traced(1.0)
    assert CALLS == 3
