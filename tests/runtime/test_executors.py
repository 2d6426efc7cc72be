"""Executors and cancellation. The gate of a `Gated` device decides when an op may end."""

import _thread
import signal
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest

import tapelib as tl
from tapelib import runtime
from tapelib.errors import CancelledError, StateError
from tests.support.devices import LONG, Gated, InThread, registered
from tests.support.numerical import assert_close


@pytest.fixture
def device():
    with runtime.Context():
        yield (gated := registered(Gated()))
        gated.gate.set()


@pytest.fixture
def x(device):
    return tl.constant([0.0, 1.0]).to_device(device.name)


def notes(caught):
    return "\n".join(caught.value.__notes__)


def test_errors_of_a_synchronous_executor_raise_at_once_and_do_not_stick(x):
    with runtime.Executor(in_flight_limit=1) as executor:
        with pytest.raises(ZeroDivisionError, match="planted"):
            np.tan(x)
        assert_close(x + 1 + 1, [2, 3])
        executor.wait()


def test_pending_tensors_know_their_types_and_run_in_order(device, x):
    depth = runtime.Reader("/tapelib/async_queue_depth")
    with runtime.Executor(asynchronous=True) as executor:
        y = np.sum(np.outer(np.sin(x), x).astype(np.float32), 0)
        assert (y.shape, y.dtype, y.device) == ((2,), np.float32, x.device)
        assert device.names == [] and depth.read() > 2
        device.gate.set()
        assert_close(y, [0, np.sin(1)], 1e-6)
        executor.wait()
        assert device.names[0] == "sin" and device.names[-1] == "sum_over" and depth.read() == 0
    assert threading.current_thread() not in device.threads


def test_the_contexts_executor_can_be_overridden_in_a_thread():
    with runtime.Context(asynchronous=True):
        device = registered(Gated())
        x = tl.constant(1.0).to_device(device.name)
        y = np.sin(x)
        with runtime.Executor():
            assert tl.constant(2.0) * 2 == 4
        device.gate.set()
    assert device.names == ["sin"] and y.shape == ()


def test_separate_executors_overlap(device, x):
    with runtime.Executor(asynchronous=True):
        y = np.sin(x)
        assert device.reached.wait(LONG)
        with runtime.Executor(asynchronous=True):
            assert_close(x + 1, [1, 2])
            z = y * 2
            device.gate.set()
    assert_close(z, [0, 2 * np.sin(1)])


def test_a_plain_array_may_change_once_it_is_handed_over(device, x):
    small, large, index, t = np.ones(2), np.ones((5000, 2)), np.array([1]), tl.constant(np.zeros(9))
    t[0] = 1
    with runtime.Executor(asynchronous=True):
        np.sin(x)
        results = [x * small, np.sum(x * large), x[index], tl.function(np.add)(x, small), t[0]]
        small[:] = large[:] = index[:] = 0
        with runtime.Executor():
            t[0] = 2
        device.gate.set()
    for found, expected in zip(results, [[0, 1], 5000, [1], [1, 2], 1], strict=True):
        assert_close(found, expected)


def test_the_in_flight_limit_holds_the_next_op_back(device, x):
    executor, issued, trying = runtime.Executor(True, in_flight_limit=2), [], threading.Event()

    def produce():
        with executor:
            issued.extend([np.sin(x), x + 1])
            trying.set()
            x + 2
            return device.gate.is_set()

    producer = InThread(produce)
    assert trying.wait(LONG) and device.reached.wait(LONG)
    device.gate.set()
    assert producer.result()


def test_the_in_flight_limit_bounds_memory_under_a_fast_producer():
    total, size = tl.constant(0.0), 8 * 50_000
    tracemalloc.start()
    try:
        with runtime.Executor(True, in_flight_limit=4):
            for number in range(100):
                total = total + np.sum(np.exp(tl.constant(np.full(50_000, -number))))
        assert tracemalloc.get_traced_memory()[1] < 10 * size
    finally:
        tracemalloc.stop()
    assert_close(total, 50_000 / (1 - np.exp(-1)))


def test_wait_covers_only_the_ops_before_it(device, x):
    with runtime.Executor(True) as executor:
        y = x + 1
        executor.wait()
        assert device.names == ["add"]
        np.sin(y)
        assert device.reached.wait(LONG)
        device.gate.set()


def test_the_context_waits_for_all_executors(device, x):
    with runtime.Executor(True):
        np.sin(x)
        with runtime.Executor(True):
            np.tan(x)
            device.gate.set()
            with pytest.raises(ZeroDivisionError, match="planted"):
                runtime.Context.current().wait()
            assert device.names == ["sin"]
            runtime.Context.current().clear_error()
            runtime.Context.current().wait()


def test_a_failure_discards_what_is_queued_and_sticks_until_cleared(device, x):
    w = tl.Variable([1.0, 1.0])
    with runtime.Executor(asynchronous=True) as executor:
        earlier = np.sin(x)
        failed = np.tan(x)
        discarded = x + 1
        w.assign_add([5.0, 5.0])
        device.gate.set()
        for report in (executor.wait, failed.numpy, discarded.numpy, lambda: x + 2, executor.wait):
            with pytest.raises(ZeroDivisionError, match="planted") as caught:
                report()
            assert "failed = np.tan(x)" in notes(caught)
        executor.clear_error()
        assert_close(earlier + w, [1, 1 + np.sin(1)])
        with pytest.raises(ZeroDivisionError, match="planted"):
            discarded.numpy()
    assert "add" not in device.names[:-1]


def test_the_end_of_a_block_raises_an_error_that_nobody_has_seen():
    with pytest.raises(np.linalg.LinAlgError) as caught, runtime.Executor(True):
        np.linalg.inv(tl.constant(np.zeros((2, 2))))
    assert "np.linalg.inv" in notes(caught)


def test_shapes_that_do_not_fit_fail_like_any_op():
    with runtime.Executor(True) as executor:
        tl.constant([1.0, 2.0]) + np.ones(3)
        with pytest.raises(ValueError, match="broadcast"):
            executor.wait()


def test_closing_drains_and_ends_the_thread(device, x):
    executor = runtime.Executor(True)
    with executor:
        x + 1
    assert device.names == ["add"] and not device.threads[0].is_alive()
    executor.close()
    with pytest.raises(StateError, match="closed"), executor:
        pass


def test_tapes_writes_and_compiled_functions_do_not_wait(device, x):
    cube = tl.function(lambda x: x**3, jit_compile=True)
    with runtime.Executor(True):
        u = np.sin(x) + 1
        with tl.GradientTape() as tape, tl.ForwardAccumulator(u, np.ones(2)) as accumulator:
            tape.watch(u)
            y = cube(u).copy()
            y[0] *= 2
        gradient, tangent = tape.gradient(y, u), accumulator.jvp(y)
        assert device.names == []
        device.gate.set()
    assert_close([gradient.numpy(), tangent.numpy()], [[6, 3 * (1 + np.sin(1)) ** 2]] * 2)


def test_errstate_reaches_the_op():
    with pytest.raises(FloatingPointError), runtime.Executor(True), np.errstate(divide="raise"):
        1 / tl.constant([0.0])


def test_ctrl_c_interrupts_a_wait_and_abandons_the_queue(device, x):
    keyboard = threading.Thread(
        target=lambda: (
            device.reached.wait(LONG)
            and signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        )
    )
    with pytest.raises(KeyboardInterrupt), runtime.Executor(True):
        y = np.sin(x) + 1
        keyboard.start()
    keyboard.join()
    with pytest.raises(CancelledError, match="was cancelled"):
        y.numpy()


@pytest.mark.parametrize("reads", [False, True])
def test_a_ctrl_c_that_does_not_wake_the_thread_still_ends_its_wait(device, x, reads):
    # This only sets Python's flag, as all signals do on Windows.
    keyboard = threading.Timer(0.05, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt), runtime.Executor(True):
        y = np.sin(x)
        assert device.reached.wait(LONG)
        keyboard.start()
        if reads:
            y.numpy()
    with pytest.raises(CancelledError, match="cancelled"):
        y.numpy()


@pytest.mark.parametrize("jit_compile", [False, True])
def test_ctrl_c_ends_a_loop_and_the_executor_goes_on(jit_compile):
    started, executor = threading.Event(), runtime.Executor(True)
    endless = tl.function(lambda x: tl.while_loop(lambda y: y > 0, np.cos, x), jit_compile)

    class Announcing(runtime.CustomDevice):
        def execute(self, operation, inputs):
            started.set()
            return operation(*inputs)

    with runtime.Context():
        x = tl.constant(1.0).to_device(runtime.register_device(Announcing(), "LOUD:0"))
        with pytest.raises(KeyboardInterrupt), executor:
            endless(x)
            assert started.wait(LONG)
            raise KeyboardInterrupt
        with executor:
            assert InThread((x + 1).item).result() == 2


def test_python_exits_while_an_op_is_stuck():
    program = """
import threading, numpy as np, tapelib as tl
class Stuck(tl.runtime.CustomDevice):
    def execute(self, operation, inputs):
        threading.Event().wait()
tl.runtime.Executor(True).__enter__()
print(np.sin(tl.constant(1.0).to_device(tl.runtime.register_device(Stuck(), "STUCK:0"))).shape)
"""
    assert subprocess.check_output([sys.executable, "-c", program], timeout=LONG).strip() == b"()"


# Cancellation


def test_cancelling_is_permanent_and_calls_each_callback_and_child_once():
    manager, calls = runtime.CancellationManager(), []
    child = runtime.CancellationManager(manager)
    kept, dropped = manager.new_token(), manager.new_token()
    assert manager.register_callback(kept, lambda: calls.append("kept"))
    assert manager.register_callback(dropped, lambda: calls.append("dropped"))
    assert child.register_callback(child.new_token(), lambda: calls.append("child"))
    assert manager.deregister_callback(dropped) and not manager.is_cancelled
    manager.start_cancel()
    manager.start_cancel()
    assert not manager.register_callback(manager.new_token(), lambda: calls.append("late"))
    assert calls == ["kept", "child"]
    assert child.is_cancelled and runtime.CancellationManager(manager).is_cancelled


def test_a_child_does_not_cancel_its_parent():
    parent = runtime.CancellationManager()
    runtime.CancellationManager(parent).start_cancel()
    assert not parent.is_cancelled


def test_deregistering_waits_for_a_running_callback_and_trying_does_not():
    manager, running, release, log = (
        runtime.CancellationManager(),
        *[threading.Event() for _ in "ab"],
        [],
    )
    token = manager.new_token()

    def callback():
        assert not manager.deregister_callback(token)
        running.set()
        release.wait(LONG)
        log.append("ended")

    manager.register_callback(token, callback)
    canceller = InThread(manager.start_cancel)
    assert running.wait(LONG) and not manager.try_deregister_callback(token) and not log
    waiter = InThread(lambda: (manager.deregister_callback(token), list(log)))
    release.set()
    assert waiter.result() == (False, ["ended"])
    canceller.result()


def test_queued_ops_fail_as_cancelled_while_an_earlier_one_still_runs(device, x):
    manager = runtime.CancellationManager()
    with runtime.Executor(True) as executor:
        running = np.sin(x)
        with manager:
            queued = x + 1
        manager.start_cancel()
        with pytest.raises(CancelledError, match="was cancelled") as caught:
            queued.numpy()
        assert "queued = x + 1" in notes(caught)
        device.gate.set()
        with pytest.raises(CancelledError, match="was cancelled"):
            executor.wait()
        executor.clear_error()
        assert_close(running * 1, [0, np.sin(1)])
    assert "add" not in device.names


@pytest.mark.parametrize("blocked_in", ["a read", "the limit", "wait"])
def test_a_blocked_thread_fails_as_cancelled(device, x, blocked_in):
    manager = runtime.CancellationManager()
    with runtime.Executor(True, in_flight_limit=1) as executor:
        y = np.sin(x)
        canceller = InThread(lambda: device.reached.wait(LONG) and manager.start_cancel())
        with manager, pytest.raises(CancelledError, match="was cancelled"):
            {"a read": y.numpy, "the limit": lambda: x + 1, "wait": executor.wait}[blocked_in]()
        canceller.result()
        device.gate.set()


@pytest.mark.parametrize("jit_compile", [False, True])
def test_an_endless_traced_loop_is_cancelled(jit_compile):
    class Announcing(runtime.CustomDevice):
        def execute(self, operation, inputs):
            started.set()
            return operation(*inputs)

    f = tl.function(lambda x: tl.while_loop(lambda x: x > 0, np.sqrt, x), jit_compile)
    started, manager = threading.Event(), runtime.CancellationManager()
    canceller = InThread(lambda: started.wait(LONG) and manager.start_cancel())
    with runtime.Context(), tl.device(registered(Announcing()).name):
        with manager, pytest.raises(CancelledError, match="was cancelled"):
            f(2.0)
        assert f(0.0) == 0
    canceller.result()
