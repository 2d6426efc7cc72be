"""What another thread or task computes from a tracked tensor never passes for a constant."""

import asyncio
import contextlib
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tapelib as tl
from tapelib.core.chain import current
from tapelib.errors import StateError
from tests.support.numerical import assert_close

POINT = np.array([0.5, 1.5])
INCOMPLETE = "another thread or task"


def elsewhere(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def cube_by_writes(x):
    y = x * x
    y[0] *= x[0]
    y[1:] *= x[1:]
    return y


CUBES = [
    lambda x: x * x * x,
    cube_by_writes,
    tl.function(lambda x: x**3),
    tl.vmap(lambda x: x * x * x),
    lambda x: tl.vmap(lambda one: one * x**3)(np.ones(1))[0],
    tl.recompute_grad(lambda x: x**3),
    lambda x: tl.function(lambda one: one * x**3)(1.0),
    tl.primitive(lambda x: x**3, lambda g, out, x: 3 * g * x**2),
    tl.custom_gradient(lambda x: (tl.stop_gradient(x) ** 3, lambda g: 3 * g * x**2)),
    lambda x: tl.scan(lambda y, _: (y * x, ()), x, np.zeros(2))[0],
]


@pytest.mark.parametrize("cube", CUBES)
def test_a_thread_is_recorded_in_both_modes_and_to_second_order(cube):
    x = tl.constant(POINT)
    with tl.GradientTape(persistent=True) as tape, tl.ForwardAccumulator(x, np.ones(2)) as acc:
        tape.watch(x)
        y = x + elsewhere(cube, x)
    assert_close(tape.gradient(y, x), 1 + 3 * POINT**2)
    assert_close(acc.jvp(y), 1 + 3 * POINT**2)
    assert_close(tape.gradient(acc.jvp(y), x), 6 * POINT)


@pytest.mark.parametrize("compiled", [lambda f: f, tl.function])
def test_a_variable_that_only_a_pool_reads_gets_its_gradient(compiled):
    w = tl.Variable(2.0)
    with tl.GradientTape() as tape, ThreadPoolExecutor(3) as pool:
        loss = sum(pool.map(compiled(lambda data: np.sum(w * w * data)), np.eye(4)))
    assert tape.gradient(loss, w) == 16


def test_a_task_that_began_before_the_tape_is_recorded():
    async def serve(requests, answers):
        answers.put_nowait(np.sin(await requests.get()))

    async def main():
        requests, answers, x = asyncio.Queue(), asyncio.Queue(), tl.constant(0.5)
        server = asyncio.create_task(serve(requests, answers))
        with tl.GradientTape() as tape:
            tape.watch(x)
            requests.put_nowait(x)
            y = x + await answers.get()
        await server
        return tape.gradient(y, x)

    assert_close(asyncio.run(main()), 1 + np.cos(0.5))


def own_tape(x):
    with tl.GradientTape() as tape:
        tape.watch(x)
        y = x**3
    return tape.gradient(y, x)


@pytest.mark.parametrize(
    "slope",
    [
        own_tape,
        tl.grad(lambda x: np.sum(x**3)),
        tl.vmap(tl.grad(lambda x: x**3)),
        lambda x: tl.jvp(lambda x: x**3, (x,), (np.ones(2),))[1],
        lambda x: tl.vjp(lambda x: x**3, x)[1](np.ones(2))[0],
        lambda x: np.diag(tl.jacobian(lambda x: x**3, mode="reverse")(x)),
    ],
)
def test_the_derivative_that_a_thread_took_is_refused_only_where_it_counts(slope):
    x, scale = tl.constant(POINT), tl.constant(2.0)
    with tl.GradientTape(persistent=True) as tape, tl.ForwardAccumulator(x, POINT) as acc:
        tape.watch([x, scale])
        found = elsewhere(slope, x)
        y, cut = scale * found + x, tl.stop_gradient(found) * x
    assert_close(tape.gradient(cut, x), 3 * POINT**2)
    assert_close(tape.gradient(y, scale), np.sum(3 * POINT**2))
    for ask in (lambda: tape.gradient(y, x), lambda: tape.jacobian(y, x), lambda: acc.jvp(y)):
        with pytest.raises(StateError, match=INCOMPLETE):
            ask()


def test_work_that_the_recorder_did_not_wait_for_is_refused():
    x = tl.constant(2.0)
    with tl.GradientTape(persistent=True) as tape:
        tape.watch(x)
        started = elsewhere(np.sin, x)
        with tape.stop_recording():
            during_a_pause = elsewhere(np.exp, x)
        paused = x * during_a_pause
    for y in (paused, elsewhere(lambda: started * x)):
        with pytest.raises(StateError, match=INCOMPLETE):
            tape.gradient(y, x)


@pytest.mark.parametrize("cube", CUBES[:4])
def test_a_transform_refuses_a_thread_also_through_vmap_and_function(cube):
    with pytest.raises(StateError, match="copy_context"):
        tl.grad(lambda x: np.sum(x + elsewhere(cube, x)))(POINT)


def test_a_thread_may_log_tracked_tensors():
    w = tl.Variable(POINT)
    with tl.GradientTape() as tape:
        y = w * w
        log = elsewhere(lambda: (float(np.mean(y)), np.asarray(y).tolist(), f"{w[0]:.1f}"))
        assert len(tape.op_tape) == 1
    assert log == (1.25, [0.25, 2.25], "0.5")
    assert_close(tape.gradient(y, w), 2 * POINT)


def test_threads_train_one_variable_while_each_others_tapes_are_open():
    w, all_are_in = tl.Variable(POINT), threading.Barrier(3)

    def step(rate):
        with tl.GradientTape() as tape:
            all_are_in.wait()
            loss = np.sum(rate * w * w)
            all_are_in.wait()
        return tape.gradient(loss, w), float(loss)

    with ThreadPoolExecutor(3) as pool:
        for rate, (gradient, loss) in enumerate(pool.map(step, range(3))):
            assert_close(gradient, 2 * rate * POINT)
            assert loss == 2.5 * rate


def under_vmap(start):
    tl.vmap(lambda x: (start(), x)[1])(POINT)


def under_a_trace(start):
    tl.function(lambda x: (start(), x)[1])(POINT)


def under_a_device(start):
    with tl.runtime.Context(cpu_devices=2), tl.device("CPU:1"):
        start()


@pytest.mark.parametrize("block", [under_vmap, under_a_trace, under_a_device])
def test_a_thread_keeps_nothing_of_the_place_where_it_was_started(block):
    with contextlib.ExitStack() as stack:
        pool, seen = stack.enter_context(ThreadPoolExecutor(1)), []
        handed = lambda: pool.submit(contextvars.copy_context().run, current).result()  # noqa: E731
        block(lambda: seen.append(handed() is current()))
        assert seen == [True]
        assert pool.submit(lambda: current().handlers).result() == ()
        assert pool.submit(lambda: tl.constant(1.0).device).result().endswith("CPU:0")
