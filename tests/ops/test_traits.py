"""The traits that ops declare are true of their kernels."""

import numpy as np
import pytest

import tapelib.numpy.fft
import tapelib.numpy.linalg  # noqa: F401
from tapelib.ops.declaring.registry import REGISTRY
from tapelib.ops.declaring.rules import Elementwise
from tapelib.ops.declaring.table import TABLE, Draw
from tapelib.plumbing import nest


def runs(op):
    """For each sample, the float operands and the kernel's result."""
    for sample in TABLE[op.name].samples(Draw(0, "float64")):
        arrays = [x for x in nest.leaves(sample.args) if np.asarray(x).dtype.kind == "f"]
        yield arrays, TABLE[op.name].function(*sample.args)


def having(test):
    ops = [op for op in REGISTRY.values() if op.name in TABLE and test(op)]
    assert ops
    return pytest.mark.parametrize("op", ops, ids=lambda op: op.name)


@having(lambda op: "fresh" in op.traits or (type(op) is Elementwise and "view" not in op.traits))
def test_a_fresh_result_shares_no_memory(op):
    for arrays, result in runs(op):
        assert not any(np.shares_memory(x, result) for x in arrays)


@having(lambda op: "moves" in op.traits)
def test_a_move_makes_no_new_numbers(op):
    for arrays, result in runs(op):
        assert np.isin(result, np.concatenate([[0.0], *map(np.ravel, arrays)])).all()


@having(lambda op: "passes NaN" in op.traits or "zero wins" in op.traits)
def test_nan_is_passed_on(op):
    for arrays, _ in runs(op):
        spoilt = np.full(np.shape(arrays[0]), complex(np.nan, np.nan))
        assert np.isnan(op.kernel(spoilt, *arrays[1:])).all()
