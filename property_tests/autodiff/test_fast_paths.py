"""The fast paths give exactly what the general ones give."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from tapelib.autodiff.accumulator import Accumulator
from tapelib.autodiff.forward.fast_accumulator import FastAccumulator
from tapelib.autodiff.reverse.backward import backward
from tapelib.autodiff.reverse.fast_tape import FastTape
from tapelib.autodiff.tape import Tape
from tapelib.autodiff.walk import Walk
from tapelib.core.operands import as_tensor
from tapelib.core.overrides import OPS
from tapelib.core.storage import ensure_key
from tapelib.core.tensor import Tensor

UFUNCS = sorted(
    (ufunc for ufunc, op in OPS.items() if op.differentiable and getattr(np, op.name, 0) is ufunc),
    key=lambda ufunc: ufunc.__name__,
)


@st.composite
def operands(draw):
    dtype = draw(st.sampled_from(["float64", "float32", "complex128", "int64"]))
    elements = st.sampled_from([0, 1, -2, 3] + ([] if dtype == "int64" else [0.5, np.inf, np.nan]))
    value = draw(hnp.arrays(dtype, st.sampled_from([(), (2,), (2, 1), (2, 2)]), elements=elements))
    role = draw(st.sampled_from(["watched", "watched", "constant", "plain", "number", "view"]))
    return (value.item(0) if role == "number" else value[()]), role


@st.composite
def calls(draw):
    ufunc = draw(st.sampled_from(UFUNCS))
    return ufunc, [draw(operands()) for _ in range(ufunc.nin)]


def run(recorder, watch, ufunc, described):
    """The op's result under `recorder` or the type of its error, and the keys that are watched."""
    arguments, keys = [], []
    for value, role in described:
        argument = value if role in ("plain", "number") else as_tensor(value)
        if role in ("watched", "view"):
            argument = argument[...] if role == "view" else argument
            keys.append(ensure_key(argument))
            watch(keys[-1])
        arguments.append(argument)
    recorder.enter()
    try:
        with np.errstate(all="ignore"):
            return ufunc(*arguments), keys
    except (TypeError, ValueError) as error:
        return type(error), keys
    finally:
        recorder.exit()


def ones(like):
    return as_tensor(np.ones(like.shape, like.dtype))


def plain(results):
    return [(r.numpy(), r.dtype) if isinstance(r, Tensor) else r for r in results]


@given(calls())
def test_tape(call):
    def outcome(tape, walk):
        out, keys = run(tape, tape.watch, *call)
        if getattr(out, "_key", None) is None:
            return plain([out])
        return plain([out, *walk(tape.entries(), [(out._key, ones(out))], keys)])

    def step_by_step(entries, seeds, sources):
        return Walk(sources, default_zeros=True).gradients(entries, seeds)

    np.testing.assert_equal(outcome(FastTape(), backward), outcome(Tape(), step_by_step))


@given(calls())
def test_accumulator(call):
    def outcome(accumulator):
        out, _ = run(accumulator, lambda key: accumulator.watch(key, ones(key)), *call)
        return plain([out, accumulator.tangent(getattr(out, "_key", None))])

    for has_duals in (False, True):
        np.testing.assert_equal(outcome(FastAccumulator(has_duals)), outcome(Accumulator()))
