"""`scan` with checkpoints, against a Python loop, and its schedule, against the formula."""

import itertools
import math
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tapelib as tl
from tapelib.errors import StateError
from tapelib.graph.control.revolve import backward_states


def fewest_advances(steps, slots):
    repeats = next(r for r in itertools.count() if math.comb(slots + r, slots) >= steps)
    return repeats * steps - math.comb(slots + repeats, slots + 1)


@pytest.mark.parametrize("slots", [1, 2, 3, 5, 30])
def test_the_schedule_is_optimal_within_its_slots(slots):
    def advance(state, start, stop):
        assert state == start
        assert len(kept) <= slots
        advances.append(stop - start)
        return stop

    for steps in [*range(1, 40), 500]:
        kept, advances = [(0, 0)], []
        visited = list(backward_states(kept, steps, slots, advance))
        assert visited == [(index, index) for index in reversed(range(steps))]
        assert sum(advances) == fewest_advances(steps, slots)


def test_the_first_pass_is_part_of_the_schedule():
    calls = []

    def step(x, _):
        calls.append(None)
        return 2 * x, None

    assert tl.grad(lambda x: tl.scan(step, x, length=50, checkpoints=4)[0])(1.0) == 2.0**50
    assert len(calls) == fewest_advances(50, 4) + 1 + 50


def test_memory_is_that_of_the_checkpoints():
    def f(x):
        return np.sum(tl.scan(lambda x, _: (np.sin(x), None), x, length=100, checkpoints=5)[0])

    x = np.ones(10_000)
    tracemalloc.start()
    tl.grad(f)(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (5 + 10) * x.nbytes


def python_scan(step, state, xs, checkpoints):
    ys = []
    for x in xs:
        state, y = step(state, x)
        ys.append(y)
    return state, np.stack(ys)


def simulation(scan, checkpoints=None):
    def f(p):
        w = p[:2] * 0.5

        def step(state, x):
            u, v, total, n = state
            u[n % 2] = np.sin(u @ v + x)
            return (u, w if n == 2 else v * np.cos(w), total + u[0] * x, n + 1), u * total

        init = (p[2:4].copy(), np.ones(2), 0, 0)
        (u, v, total, _), ys = scan(step, init, p[4:], checkpoints=checkpoints)
        return u * v + total + np.sum(ys**2, axis=0)

    return f


def total(f):
    return lambda p: np.sum(f(p))


def twice(f):
    def gradients(p):
        pullback = tl.vjp(f, p)[1]
        return [pullback(row)[0] for row in np.eye(2)]

    return gradients


def batch_of(f):
    return lambda p: tl.vmap(f)(np.stack([p, 2 * p]))


TRANSFORMS = {
    "grad": lambda f: tl.grad(total(f)),
    "twice": twice,
    "forward": lambda f: tl.jacobian(f, mode="forward"),
    "reverse": lambda f: tl.jacobian(f, mode="reverse"),
    "hessian": lambda f: tl.hessian(total(f)),
    "grad of grad": lambda f: tl.grad(total(tl.grad(total(f)))),
    "grad of jvp": lambda f: tl.grad(total(lambda p: tl.jvp(f, (p,), (p,))[1])),
    "vmap of grad": lambda f: batch_of(tl.grad(total(f))),
    "grad of vmap": lambda f: tl.grad(total(batch_of(f))),
    "hessian of vmap": lambda f: tl.hessian(total(batch_of(f))),
    "recomputed": lambda f: tl.grad(total(tl.recompute_grad(f))),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("checkpoints", [None, 1, 3])
def test_derivatives_are_those_of_a_python_loop(name, checkpoints):
    transform, p = TRANSFORMS[name], np.linspace(0.1, 0.9, 10)
    expected = transform(simulation(python_scan))(p)
    assert_allclose(transform(simulation(tl.scan, checkpoints))(p), expected, atol=1e-12)


@pytest.mark.parametrize("steps", [1, 2, 4])
def test_nested_scans_and_inputs_that_pass_through(steps):
    def f(w):
        def outer(state, _):
            x, _ = tl.scan(lambda x, _: (x * w, None), state[0], length=3, checkpoints=2)
            return (x, w), w

        (x, last), ys = tl.scan(outer, (1.0, 0.0), length=steps, checkpoints=2)
        return x + last + np.sum(ys)

    assert tl.grad(f)(2.0) == 3 * steps * 2.0 ** (3 * steps - 1) + 1 + steps


def test_variables_and_xs_count_as_they_were():
    w, count, xs = tl.Variable(2.0), tl.Variable(0.0, trainable=False), np.ones(4)

    def step(state, x):
        count.assign_add(1.0)
        return state * w * count * x, None

    with tl.GradientTape(persistent=True) as tape:
        y, _ = tl.scan(step, 1.0, xs, checkpoints=2)
    w.assign(5.0)
    xs[:] = 0
    assert [tape.gradient(y, w).item() for _ in range(2)] == [24 * 4 * 2**3] * 2
    assert count.item() == 4


def test_a_step_may_write_to_a_state_in_fortran_order():
    def step(x, _):
        x[0] *= 2
        return x, None

    slope = tl.grad(lambda x: np.sum(tl.scan(step, x, length=3, checkpoints=2)[0]))
    assert slope(np.ones((2, 2), order="F")).tolist() == [[8, 8], [1, 1]]


def test_under_check_numerics():
    with tl.debug.check_numerics():
        slope = tl.grad(lambda w: tl.scan(lambda x, _: (x * w, None), w, None, 3, 2)[0])(2.0)
    assert slope == 32


def test_a_step_must_repeat_itself():
    def noisy(x):
        def step(x, _):
            return x * np.random.default_rng().random(3), None

        return tl.scan(step, x, length=5, checkpoints=2)[0][0]

    for x in (np.ones(3), np.zeros(3)):
        with pytest.raises(StateError, match="did not repeat itself"):
            tl.grad(noisy)(x)


def test_a_tensor_may_leave_a_step_only_as_a_result():
    def f(x):
        seen = []
        tl.scan(lambda x, _: (2 * x, seen.append(x * x)), x, length=4, checkpoints=2)
        return seen[2] + 1

    with pytest.raises(StateError, match="did not return"):
        tl.grad(f)(1.0)


def test_a_step_may_take_a_gradient_itself():
    def descend(rate):
        def step(x, _):
            return x - rate * tl.grad(lambda y: y * y / 2)(x), None

        return tl.scan(step, 1.0, length=5, checkpoints=2)[0]

    assert_allclose(tl.grad(descend)(0.25), -5 * 0.75**4)
