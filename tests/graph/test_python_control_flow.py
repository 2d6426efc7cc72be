"""Python's own branches and loops on traced and batched values: one graph serves every path."""

import contextlib
import itertools
import math
import types

import numpy as np
import pytest

import tapelib as tl
from tests.support.depth import DEEP, some_of
from tests.support.numerical import assert_close

POINTS = np.random.default_rng(0).uniform(-1.5, 1.5, (5, 7))
TABLE = np.arange(7.0) ** 2
PROGRAMS = []


def program(f):
    PROGRAMS.append(f)
    return f


@program
def branches(x):
    if x[0] > 0.5:
        y = x * 2
    elif x[0] > -0.5:
        y = np.sin(x)
    else:
        y = -(x**2)
    return np.sum(y * x)


@program
def early_returns(x):
    if x[0] > 0.5:
        return x[1] ** 2
    x = x[1:]
    if x[0] < -0.5:
        return 0.0
    return np.sum(x**3)


@program
def conditions(x):
    a = x[0] > 0 and x[1] > 0
    b = x[2] < 0 or not x[3] < 0
    c = -1 < x[4] * 2 < 1
    return (x[5] ** 2 if a else x[6] * x[5]) + b * x[0] ** 2 + (c and x[1] * x[2])


@program
def builtins(x):
    extremes = max(x[0], x[1], 0.2) * min(x) + abs(x[2]) * max(x[3] ** 2, 0)
    return extremes + x[int(3 * abs(x[4]))] * math.floor(x[5]) + round(x[6]) * any(x > 1.2)


@program
def sorts_and_python_numbers(x):
    first, second, *rest = x.tolist()
    pairs = [(first, 1.0), (second, 2.0), (x.item(-1), 3.0)]
    pairs.sort(key=lambda pair: abs(pair[0]))
    places = sorted(range(5), key=lambda i: (rest[i] > 0, math.floor(rest[i])), reverse=True)
    return pairs[0][0] * pairs[2][1] + x[places[0]] * x[places[3]] * (x @ x).item()


@program
def items_replaced_in_a_loop(x):
    stocks, flows, time = {"a": x[0], "b": x[1]}, [x[2], 1.0], 0
    if x[3] > 0:
        for name in stocks:
            stocks[name] *= x[4]
        stocks.update(a=stocks["b"] + stocks["a"])
    while time < 2 + x[5]:
        for name, stock in stocks.items():
            stocks[name] = np.sin(stock + sum(flows))
        for place, flow in enumerate(flows):
            flows[place] = flow * max(stocks.values())
        time += 1
    chosen = stocks if x[6] > 0 else {"a": 1.0, "b": x[6]}
    return chosen["a"] * chosen["b"] + sum(flow for flow in flows)


@program
def gets_a_plain_array_in_a_loop_in_a_branch(x):
    a, b = 1.0 * x, np.ones(7)
    if x[0] > 0:
        for _ in range(5):
            a[0] = x[1]
            a = b
    a[1] -= x[2]
    return np.sin(a + 2 * b) @ x


@program
def writes_in_a_loop_to_what_may_be_a_plain_array(x):
    a, b, rounds = 1.0 * x, np.ones(7), 0
    if x[0] > 0:
        a = b
    b[2] = 3.0
    while rounds < 1 + x[1]:
        rounds += 1
        a[0] = a[0] / 2 + x[2]
    b[1] = x[3]
    return np.sin(a + 2 * b) @ x


@program
def hands_an_array_down_a_line(x):
    first, second, source, rounds = 1 * x, 2 * x, 3 * x, 0
    while rounds < 2 + x[0]:
        second, first, rounds = first, source, rounds + 1
    second[0] = x[1]
    return np.sin(source) @ x


@program
def leaves_a_loop_over_pairs(x):
    total = 0.0
    for place, (value, weight) in enumerate([(x[0], 1.0), (x[1], 2.0), (x[2], 3.0)]):
        total += place + weight * value**2
        if total > 1.5:
            break
    return total


@program
def selections_without_a_test(x):
    kept = np.signbit(x - x.mean())
    centre = np.average(np.outer(x, x[:2])[kept], 0, np.exp(x)[kept])
    return np.ptp(x[np.argmax(x[:3]) :]) * centre.sum()


@program
def guarded_singularity(x):
    total = 0
    for v in x:
        if v > 0:
            total += math.sqrt(v) + math.log(v)
    return total


@program
def guarded_index(x):
    total = 0.0
    for i in range(len(x)):
        if i + 2 < len(x) and x[i + 2] > 0:
            total += x[i] * x[i + 2]
    return total


@program
def writes_under_a_branch(x):
    y, counts = np.zeros(7), np.zeros(2)
    for i in range(7):
        if x[i] > 0:
            y[i] = x[i] ** 2
            counts[0] += 1
        else:
            y[i - 1] -= x[i]
    return y @ y * (1 + counts[0])


@program
def jumps(x):
    total = 0.0
    for i, v in enumerate(x):
        if v < -0.5:
            continue
        if v > 1.2:
            break
        total += v * v * (i + 1)
    else:
        total *= 2
    return total


@program
def return_from_a_nest(x):
    for i in range(7):
        for j in range(i):
            if x[i] * x[j] > 1:
                return x[i] * x[j] ** 2
    return np.sum(x**2)


@program
def jump_in_a_short_loop(x):
    y = 1.0
    for weight in ("a", "bb", "ccc"):
        y = y * x[len(weight)]
        if y > 0:
            break
    return y * y


@program
def newton(x):
    a = 2 + np.sum(x**2)
    root, error = a, 1.0
    while error > 1e-13:
        better = 0.5 * (root + a / root)
        error, root = abs(better - root), better
    return better


@program
def forever(x):
    y, steps = abs(x[0]) + 0.1, 0
    while True:
        y, steps = y * (1.2 + x[1] ** 2), steps + 1
        if y > 30:
            break
    return y / steps


@program
def counting(x):
    y = abs(x[0]) + 0.1
    for n in itertools.count(1):
        y = y * 1.5 + x[1] ** 2 / n
        if y > 30:
            return y


@program
def known_while(x):
    t, y = 0.0, x[0]
    while t < 3:
        y, t = y + 0.01 * np.sin(y * x[1] + t), t + 0.01
    return y


@program
def triangular(x):
    a = np.outer(x, np.cos(x)) + 6 * np.eye(7)
    for k in range(7):
        for i in range(k + 1, 7):
            a[i, k] /= a[k, k]
            for j in range(k + 1, 7):
                a[i][j] -= a[i, k] * a[k][j]
    return np.sum(np.sin(a))


@program
def index_as_a_number(x):
    total, weights = 0.0, [0.5, 1.5, 2.5, 3.5, 4.5, 5.5, 6.5]
    for i in reversed(range(7)):
        total += TABLE[i] * weights[i] * x[i] * (i * 0.1) + x[-1 - i // 2] ** 2 * (i % 3 == 0)
    return total


@program
def bound_from_the_data(x):
    total = 1.0
    for i in range(np.argmax(x), -1, -2):
        total *= x[i] + 2
    return total


@program
def zipped(x):
    total = 0
    for n, (a, b, c) in enumerate(zip(x, x[1:], TABLE, strict=False), 3):
        total = total + n * a * b**2 * c
    for i, j in itertools.product(range(3), range(4)):
        total += x[i] * x[i + j]
    return total


@program
def swapped(x):
    first = 1 * x
    u, v = first, np.zeros(7)
    for _ in range(5 + (x[0] > 0)):
        for i in range(1, 6):
            v[i] = np.sin(u[i - 1] * u[i + 1]) + u[i]
        u, v = v, u
    u[1] = 3.0
    return u @ u + v @ TABLE + first @ x


@program
def aliases_survive(x):
    a = 1 * x
    b, view = a, a[2:]
    for i in range(5):
        a[i] += b[i + 1] * view[i]
    return b @ b


@program
def an_alias_on_one_path(x):
    a, b = 1 * x, 2 * x
    c = a if x[0] > 0 else b
    c[1] = x[2] ** 2
    a[3] = x[4] ** 3
    return a @ a + np.sum(b**3) + c @ TABLE


@program
def the_previous_array(x):
    u = old = 1 * x
    for i in range(6):
        old = u
        if x[i] > 0:
            u = np.sin(u)
        u[i] += old[i - 1]
    return u @ old


@program
def rows(x):
    a = np.zeros((7, 2))
    for row, v in zip(a, x, strict=True):
        row[0] = v**2
        row[1] = row[0] * v
    return np.sum(a @ [1.0, 2.0])


@program
def appended(x):
    ts, ys, y = [0.0], [x[:2]], x[:2]
    for i in range(20):
        y = y + 0.1 * np.sin(y[::-1] * x[2])
        ts.append(0.1 * (i + 1))
        ys.append(y)
    return np.array(ts) @ np.stack(ys)[:, 0] + ys[-1][1] * ts[3] + np.vstack(ys).sum() + len(ys)


@program
def appended_tuples(x):
    found = []
    for i in range(7):
        found.append((i, x[i] ** 2))
    return sum(i * y for i, y in found)


@program
def attributes_and_items(x):
    body, state = types.SimpleNamespace(position=x[0], steps=0), {"speed": 0.0}
    for v in x:
        state["speed"] += 0.1 * v * body.position
        if v > 0:
            body.position, body.steps = body.position + state["speed"], body.steps + 1
    return body.position**2 * (1 + body.steps)


@program
def closure(x):
    total = 0.0

    def add(v):
        nonlocal total
        if v > 0:
            total += v * v

    for v in x:
        add(v * total + v)
    return total + x[0]


@program
def first_round_differs(x):
    previous, total = None, 0
    for v in x:
        if previous is not None:
            total = total + previous * x
        previous = v
    return total @ x


@program
def count_that_is_needed_later(x):
    count, total = 0, 0.0
    for i in range(7):
        count, total = count + i % 2, total + x[i] ** 2
    return total * np.sum(np.ones(count) * x[:count])


@program
def checked(x):
    assert x[0] < 100, "too large"
    with contextlib.nullcontext():
        for v in x:
            if v < -100:
                raise ValueError(f"{v} is too small")
    if x[1] < 100:
        y = x[1] ** 2
    else:
        raise KeyError
    return y


@program
def gradient_in_a_loop(x):
    for _ in range(10):
        x = x - 0.1 * tl.grad(branches)(x)
    return x @ x


@program
def factorised_by_slices(x):
    a = np.outer(x, np.cos(x)) + 6 * np.eye(7)
    for i in range(7):
        for j in range(i):
            a[i, j] = (a[i, j] - a[i, :j] @ a[:j, j]) / a[j, j]
        a[i, i:] -= a[i, :i] @ a[:i, i:]
    return np.sum(np.sin(a))


@program
def eliminated_with_pivots(x):
    a = np.cos(np.outer(x, np.arange(1, 8))) + np.diag(x)
    for k in range(6):
        p = k + np.argmax(np.abs(a[k:, k]))
        a[[k, p]] = a[[p, k]]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k] / a[k, k], a[k, k + 1 :])
    return np.sum(np.diag(a) ** 2)


@program
def growing_slices(x):
    y = 1 * x
    for k in range(1, 7):
        y[:k] += 0.3 * y[k] * np.flip(y[:k])
        v = x[k:] * 2
        v[0] += np.linalg.norm(v) + len(v)
        y[k] = np.dot(v, y[-1 : k - 1 : -1]) / 9 + y[:k].mean() + np.max(x[::2][:k] ** 2)
    return y @ y


@program
def windows(x):
    y = np.zeros(7)
    for i in range(5):
        window = y[i : i + 3]
        window += np.convolve(x[i : i + 3], [1.0, 2.0], "same") ** 2
        y[i + 1] *= 0.5
        y[i] += window[1] + np.sum(x[i : i + 4] * np.arange(len(x[i : i + 4])))
    return y @ x


POINTERS, COLUMNS = np.array([0, 2, 2, 5, 6, 7]), np.array([0, 3, 1, 2, 6, 4, 4])


@program
def compressed_rows(x):
    y = np.zeros(7)
    for i in range(5):
        row = slice(POINTERS[i], POINTERS[i + 1])
        y[i] += x[row] @ np.sin(x[COLUMNS[row]])
        y[COLUMNS[row]] -= x[row] ** 2
    return y @ y


@program
def slice_from_the_data(x):
    k = np.argmax(x)
    total = np.sum(x[k + 1 :] ** 2) + np.sum(x[k - 2 : k + 2] * np.ones(len(x[k - 2 : k + 2])))
    for v in x[:k]:
        total += v**3
    return total


@program
def masks(x):
    a, m = np.abs(x) * (x > 0), x > 0
    a[m] = a[m] ** -1.5
    a[x < 0] += np.sin(x[x < 0])
    pairs = np.outer(x, [1.0, 2.0])
    spread = pairs[m].sum(axis=0) @ np.max(pairs[x < 1.4] * x[x < 1.4][:, None], axis=0)
    return a @ x + x[m].mean() * x[~m].std() + spread + len(x[m]) * x[m][-1]


@program
def masks_of_one_number(x):
    out, first = np.zeros(()), x[0]
    out[first > 0] = first[first > 0] ** 3
    return out * np.sum(x[first > 0]) + np.sum(x[first <= 0] ** 2)


@program
def comprehensions(x):
    low = np.zeros((7, 7))
    for i in range(7):
        for j in range(i + 1):
            low[i, j] = x[i] * x[j] - 0.1 * sum(low[i, k] * low[j, k] for k in range(j))
    pairs = sum(x[i] * v for i, v in enumerate(x[::-1]) if v > 0 for _ in range(i))
    return np.array([row @ x * n for n, row in enumerate(low)]) @ x + pairs


@program
def reading_the_end_of_a_list(x):
    ys = [x[:2], x[2:4]]
    for _ in range(20):
        ys.append(np.sin(ys[-1] * x[4]) + 0.5 * ys[-2])
    return np.sum(np.array(ys) ** 2)


@program
def seeded_noise(x):
    random, y = np.random.default_rng(0), x[:2]
    for _ in range(30):
        y = y - 0.1 * y * x[random.integers(7)] + random.normal(0, x[2] ** 2, 2) * random.random()
    return y @ y * random.random()


def differences(f, x):
    return np.array([(f(x + step) - f(x - step)) / 2e-6 for step in 1e-6 * np.eye(len(x))])


def assert_near(found, wanted):
    np.testing.assert_allclose(found, wanted, 1e-5, 1e-6)


@pytest.mark.parametrize("back_end", ["numpy", "llvm"])
@pytest.mark.parametrize("f", PROGRAMS)
def test_one_graph_gives_the_value_and_the_gradient_on_every_path(f, back_end):
    graph = tl.function(tl.value_and_grad(f), back_end=back_end).trace(POINTS[0])
    for x in POINTS:
        value, gradient = graph(x)
        assert_close(value, f(x))
        assert_near(gradient, differences(f, x))
    if back_end == "llvm":
        assert "nrolled" not in graph.report()


# Each of these takes seconds to compile.
SLOW = set() if DEEP else {eliminated_with_pivots, compressed_rows, growing_slices}


@pytest.mark.parametrize("f", some_of([f for f in PROGRAMS if f not in SLOW], 2))
def test_second_derivatives_in_both_modes(f):
    direction = np.cos(np.arange(7))

    def both(x):
        forward = tl.jvp(tl.grad(f), [x], [direction])[1]
        return forward, tl.grad(lambda x: tl.grad(f)(x) @ direction)(x)

    graph = tl.function(both, jit_compile=True).trace(POINTS[0])
    for x in POINTS[:3]:
        wanted = (tl.grad(f)(x + 1e-6 * direction) - tl.grad(f)(x - 1e-6 * direction)) / 2e-6
        assert_near(graph(x), [wanted, wanted])


@pytest.mark.parametrize("wrap", [lambda f: f, tl.function], ids=["eager", "traced"])
@pytest.mark.parametrize("f", PROGRAMS)
def test_each_example_takes_its_own_path(f, wrap):
    values, gradients = wrap(tl.vmap(tl.value_and_grad(f)))(POINTS)
    assert_close(values, list(map(f, POINTS)))
    assert_near(gradients, [differences(f, x) for x in POINTS])


@pytest.mark.parametrize("f", PROGRAMS)
def test_a_saved_graph_takes_every_path_too(f, tmp_path):
    graph = tl.function(tl.value_and_grad(f), jit_compile=f not in SLOW).trace(POINTS[0])
    graph.save(tmp_path / "graph")
    loaded = tl.graph.load(tmp_path / "graph")
    for x in POINTS[1:3]:
        value, gradient = loaded(x)
        assert_close(value, f(x))
        assert_near(gradient, differences(f, x))
