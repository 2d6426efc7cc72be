"""An exception from a signal's handler reaches the caller, and leaves tapelib usable."""

import gc
import inspect
import sys

import numpy as np
import pytest

import tapelib as tl
from tapelib.core.chain import OPEN, RUNNING, current
from tapelib.ops.declaring.zero_wins import IN_HASTE
from tests.support.numerical import assert_close

X, LARGE = np.array([0.5, 1.0, 1.5]), np.ones((40, 40))
softplus = tl.custom_gradient(lambda x: (np.log1p(np.exp(x)), lambda g: g / (1 + np.exp(-x))))
traced = tl.function(np.cos)


def program(x):
    y = traced(softplus(x)) * np.sum(LARGE * x[0])
    y[1:] += np.linalg.eigh(np.diag(x))[0][:2]
    return np.sum(y * y)


def with_blocks(x):
    with tl.GradientTape() as tape, tl.ForwardAccumulator(x := tl.constant(x), X):
        tape.watch(x[:2])
        with tape.stop_recording():
            x * x
        y = np.sum(x * x)
    return tape.gradient(y, x, unconnected_gradients="zero")


def checkpointed(x):
    step = tl.recompute_grad(lambda state, _: (np.sin(state), ()))
    return np.sum(tl.scan(step, x, np.zeros(2), checkpoints=2)[0])


RUNS = [
    tl.grad(program),
    lambda x: tl.jvp(program, (x,), (x,))[1],
    tl.jacobian(lambda x: np.sin(x) * x[0], mode="forward"),
    lambda x: tl.vmap(tl.grad(lambda x, i: x[i][0] ** 2), (None, 0))(np.diag(x), np.arange(3)),
    tl.grad(checkpointed),
    lambda x: tl.function(lambda x: np.sin(x) * x)(x),
    with_blocks,
]


class Interrupt(BaseException):
    pass


def interrupted(run, moment):
    """Raise at one of the places where Python runs handlers: as a function starts, or C returns."""
    count = 0

    def maybe_raise(frame, event, called):
        nonlocal count
        code = frame.f_code
        # Python gives a `with` block no way to guard the moments between it and its manager, and
        # does not look for signals as it closes a generator.
        is_exempt = (
            (event == "call" and code.co_name == "__exit__")
            or getattr(called, "__name__", "") == "__enter__"
            or code.co_flags & inspect.CO_GENERATOR
        )
        is_ours = "tapelib" in code.co_filename or "weakref" in code.co_filename
        if event in ("call", "c_return") and is_ours and not is_exempt:
            count += 1
            if count == moment:
                raise Interrupt

    try:
        sys.setprofile(maybe_raise)
        run(X)
    except Interrupt:
        return True
    finally:
        sys.setprofile(None)
    assert count < moment, "the exception was swallowed"
    return False


@pytest.mark.usefixtures("no_cycle_collector")
@pytest.mark.parametrize("run", RUNS)
def test_an_interrupt_anywhere_is_raised_and_leaves_nothing_behind(run):
    expected, errors, moment = run(X), np.geterr(), 1
    # The places are thousands, so longer runs try only some.
    step = 1 if run is with_blocks else 13
    gc.collect()
    while interrupted(run, moment):
        assert not any([current().handlers, RUNNING.get(), OPEN, IN_HASTE.get()])
        np.seterr(**errors)
        moment += step
    assert moment > 100
    assert_close(run(X), expected)
