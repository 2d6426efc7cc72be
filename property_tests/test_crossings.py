"""Any stack of features is right, or is one of the few that say why they cannot be."""

import functools
import itertools
import math

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

import tapelib as tl
from property_tests.support import stock_layers  # noqa: F401
from property_tests.support.budget import share
from property_tests.support.crossing_layers import LAYERS, K, World, meaning_of, stacked
from tapelib import runtime
from tapelib.errors import TapelibError
from tapelib.testing import strategies as ts
from tests.support.devices import Boxes, on_host

PARALLEL, SHARDED = {"parallel", "asynchronous_parallel"}, {"data_parallel", "all_reduce"}
PLACES = {"another_cpu", "custom_device", *PARALLEL, *SHARDED}
TRACED = {"function", "function_with_closure", "beside_function", "compiled"}
STATEMENTS = {"python_if", "python_while"}
SOLVERS = {"ode", "root", "integral", "sparse_system"}
NEEDING_VALUES = {"classes_and_math", "loops_and_branches", "spline"}
CALLBACKS = {"primitive_with_vjp", "primitive_with_jvp", "implicit_root", *SOLVERS}

# One of the first layers around one of the second may raise an error with these words.
REFUSALS = [
    ({"saved"}, CALLBACKS, "a file holds no code"),
    ({"saved"}, CALLBACKS, "has no graph"),
    ({"saved", *STATEMENTS}, PARALLEL | SHARDED, "cannot be part of a graph"),
    ({"saved", *TRACED, *STATEMENTS}, {"saved"}, "Create it before the first call"),
    # Each load makes new Variables.
    ({"checkpoints", "recompute_grad"}, {"saved"}, "did not repeat itself"),
    ({"cond", "while_loop", *STATEMENTS}, {"assignment"}, "and assign after vmap"),
    (PARALLEL, PARALLEL, "pack takes ordinary tensors"),
    (PARALLEL, PLACES, "Take one with device.unpack"),
    (PLACES, PARALLEL, "Take one with device.unpack"),
    (PARALLEL, PLACES, "involves two custom devices"),
    (PLACES, PARALLEL, "involves two custom devices"),
]


def nests(names, outside, inside):
    return any(a in outside and b in inside for a, b in itertools.combinations(names, 2))


def order_of(names):
    return sum(LAYERS[name].differentiates for name in names)


def can_be_checked(names):
    # To data_parallel a parallel tensor is the shards, and a shared variable's gradient is a sum.
    means_more = nests(names, PARALLEL, {*SHARDED, "tape_of_variable", "beside_grad"})
    # Plain Python and SciPy need one value. For them there is data_parallel.
    means_more |= nests(names, PARALLEL, {*STATEMENTS, *SOLVERS, *NEEDING_VALUES})
    calls = math.prod(LAYERS[name].calls for name in names)
    # Differences of a fourth order would be mostly rounding.
    return order_of(names) <= 3 and calls <= 250 and not means_more


def is_allowed(names, error):
    traced = [place for place, name in enumerate(names) if name in TRACED]
    if "Take one with device.unpack" in str(error) and any(
        PARALLEL & {*names[:place]} and "assignment" in names[place:] for place in traced
    ):
        return True
    return any(words in str(error) and nests(names, *pair) for *pair, words in REFUSALS)


def local_devices():
    return runtime.register_device(Boxes(), "BOX:0"), ["CPU:1", "CPU:2"]


def check(names, program, on_tensors, devices=local_devices):
    x, w = program.input, np.float64(0.7)
    with runtime.Context(cpu_devices=3):
        world = World(tl.Variable(K), tl.Variable(0.0), *devices(), functools.cache(tl.function))
        f, given = stacked(names, program, world), tl.constant if on_tensors else np.copy
        try:
            if not {"function", "compiled"}.isdisjoint(names):
                f(given(np.cos(x)), given(-w)[()])
            found = on_host(f(given(x), given(w)[()]))
        except TapelibError as error:
            if is_allowed(names, error):
                return
            raise
    step, tolerance = [(0, 1e-12), (1e-4, 1e-9), (5e-4, 1e-7), (2e-3, 1e-6)][order_of(names)]
    tolerance = max(tolerance, 1e-8) if "ode" in names else tolerance
    expected = meaning_of(names, program, step)(x, w, K)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if not (error := np.max(np.abs(found - expected))) <= tolerance:
        # Next to a tie, or where the function is steep, the differences disagree among themselves.
        for other in (2 * step, step / 8):
            again = meaning_of(names, program, other)(x, w, K)
            assume(not np.max(np.abs(again - expected)) > error / (10 if other > step else 2))
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


stacks = st.lists(st.sampled_from(list(LAYERS)), min_size=2, max_size=6).filter(can_be_checked)
programs = ts.programs(st.sampled_from([(3,), (2, 2), (1,)]), branches=False, max_statements=4)


@share(1, quick=0.6)
@given(stacks, programs, st.booleans())
def test_stacks_of_features(names, program, on_tensors):
    check(names, program, on_tensors)


@share(0.02, quick=0.04)
@given(programs)
def test_tapes_of_other_threads_do_not_make_a_checkpoint_differ(program):
    check(["tape", "data_parallel", "checkpoints", "asynchronous", "tape"], program, False)
