import asyncio
import contextvars
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tapelib as tl
from tests.support.numerical import assert_close


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("frequent_switches")
def test_eight_threads_take_nested_derivatives_of_shared_tensors():
    shared, w = tl.constant([0.1, 0.2]), tl.Variable(2.0)
    start = threading.Barrier(8)

    def work(rate):
        start.wait()
        for _ in range(40):
            with tl.GradientTape() as outer, tl.ForwardAccumulator(shared, [1, 1]) as acc:
                with tl.GradientTape() as inner:
                    inner.watch(shared)
                    y = w * np.exp(rate * shared)
                slope = inner.gradient(y, shared)
            growth = np.exp(rate * np.array([0.1, 0.2]))
            assert_close(acc.jvp(slope), 2 * rate**2 * growth)
            assert_close(outer.gradient(acc.jvp(slope), w), rate**2 * growth.sum())
            third = tl.grad(lambda x: tl.hvp(lambda x: np.exp(rate * x))(x, 1.0))
            assert_close(third(0.5), rate**3 * np.exp(rate / 2))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(1, 9)))


def test_interleaved_tasks_take_nested_derivatives():
    x = tl.constant(1.5)

    async def work(power):
        with tl.GradientTape() as outer:
            outer.watch(x)
            await asyncio.sleep(0)
            with tl.ForwardAccumulator(x, 1.0) as acc:
                y = 1.0
                for _ in range(power):
                    y = y * x
                    await asyncio.sleep(0)
            recorded = len(outer.op_tape)
        return outer.gradient(acc.jvp(y), x), recorded

    async def together():
        return await asyncio.gather(*map(work, range(2, 10)))

    for power, (curvature, recorded) in zip(range(2, 10), asyncio.run(together()), strict=True):
        assert_close(curvature, power * (power - 1) * 1.5 ** (power - 2))
        assert recorded == asyncio.run(work(power))[1]


def test_a_task_that_outlives_its_parents_tape_is_not_recorded():
    x = tl.constant(2.0)

    async def child():
        return x * x, tl.grad(np.sin)(0.0)

    async def parent():
        with tl.GradientTape() as tape:
            tape.watch(x)
            task = asyncio.create_task(child())
        square, slope = await task
        return tape.gradient(square, x), type(slope)

    assert asyncio.run(parent()) == (None, np.float64)


@pytest.mark.parametrize("task", [np.sin, float, tl.grad(np.sin), lambda x: 2.0 * x])
def test_a_transforms_tensors_raise_in_a_thread_that_would_not_record(task):
    with ThreadPoolExecutor(1) as pool:
        for derive in (tl.grad, lambda f: lambda x: tl.jvp(f, (x,), (1.0,))):
            with pytest.raises(RuntimeError, match="copy_context"):
                derive(lambda x: pool.submit(task, x).result())(1.0)


@pytest.mark.usefixtures("frequent_switches")
def test_threads_that_are_given_the_context_record():
    def f(x):
        with ThreadPoolExecutor(4) as pool:
            parts = [
                pool.submit(contextvars.copy_context().run, np.power, x, power)
                for power in range(1, 40)
            ]
        return sum(part.result() for part in parts)

    powers = np.arange(1, 40)
    assert_close(tl.hvp(f)(1.0, 1.0), np.sum(powers * (powers - 1)))
