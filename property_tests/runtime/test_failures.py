"""Failures and cancellations at random moments leave no deadlock, thread or wrong value behind."""

import contextlib
import random
import threading

import numpy as np

import tapelib as tl
from tapelib import runtime
from tapelib.errors import CancelledError
from tests.support.depth import DEEP
from tests.support.devices import InThread, registered
from tests.support.numerical import assert_close

ROUNDS = 1000 if DEEP else 300


class Planted(Exception):
    pass


class Unreliable(runtime.CustomDevice):
    """Each of its hooks first takes the next item of the script, and calls that."""

    script = iter(())

    def step(self):
        next(Unreliable.script, tuple)()

    def copy_on(self, array):
        self.step()
        return array

    def execute(self, operation, inputs):
        self.step()
        return operation(*inputs)


def fail():
    raise Planted


def test_many_rounds():
    before = set(threading.enumerate())
    outcomes = InThread(play).result(5 * 60)
    assert set(threading.enumerate()) <= before
    assert min(outcomes.count(kind) for kind in (None, Planted, CancelledError)) > ROUNDS / 10


def play():
    dice, x, outcomes = random.Random(0), np.array([1.0, 2.0]), []
    with runtime.Context():
        names = [registered(Unreliable(), f"ODD:{number}").name for number in range(2)]
        eager, ahead = runtime.ParallelDevice(names), runtime.ParallelDevice(names, True, 2)
        shards = runtime.data_parallel(lambda w, x: runtime.all_reduce(w * x[0]) * w / 2, eager)
        # Each is 3 w², by another way.
        ways = [
            lambda w: np.sum(tl.constant(x).to_device(names[0]) * w * w),
            lambda w: eager.unpack(runtime.all_reduce(eager.pack(list(x)) * w * w))[1],
            lambda w: ahead.unpack(runtime.all_reduce(ahead.pack(list(x)) * w * w))[1],
            lambda w: shards(w, x),
        ]
        executors = [runtime.Executor(), runtime.Executor(True), runtime.Executor(True, 1)]
        for number in range(ROUNDS):
            f, executor, w = dice.choice(ways), dice.choice(executors), dice.random()
            manager = runtime.CancellationManager()
            faults = dice.choices([fail, manager.start_cancel], k=dice.choice([0, 1, 1, 2]))
            script = [*[tuple] * dice.randrange(16), *faults]
            Unreliable.script = iter(dice.sample(script, len(script)))
            try:
                with executor, manager:
                    found = tl.value_and_grad(f)(w)
                assert_close(found, (3 * w * w, 6 * w))
                outcomes.append(None)
            except (Planted, CancelledError) as error:
                assert faults
                outcomes.append(type(error))
            Unreliable.script = iter(())
            with contextlib.suppress(Planted, CancelledError):
                ahead.wait()
            executor.clear_error()
            if number % 20 == 0:
                with executor:
                    assert_close(tl.grad(f)(w), 6 * w)
    return outcomes
