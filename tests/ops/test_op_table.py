"""Every declared op and composite, on the samples of its declaration.

`property_tests/ops/test_op_table.py` holds their derivatives to finite differences.
"""

import numpy as np
import pytest

import tapelib as tl
from property_tests.support.op_cases import cases, table
from tapelib.plumbing import nest
from tests.support.numerical import assert_close, inner, random_like


@pytest.fixture
def random():
    return np.random.default_rng(1)


def directions_for(arrays, random):
    return tuple(random_like(array, random) for array in arrays)


@table("float64", "float32", "complex128", "complex64")
def test_value_and_dtype_are_numpys(name, dtype):
    for case in cases(name, dtype):
        expected = case.whole_result(*case.inputs)
        with tl.GradientTape() as tape:
            tensors = [tl.constant(x).reshape(x.shape) for x in case.inputs]
            tape.watch(tensors)
            actual = case.whole_result(*tensors)
        assert nest.is_leaf(actual) == nest.is_leaf(expected)
        for got, wanted in zip(nest.leaves(actual), nest.leaves(expected), strict=True):
            assert np.asarray(got).dtype == np.asarray(wanted).dtype
            assert_close(got, wanted, 200 * np.finfo(dtype).eps)


@table("float64", "complex128")
def test_reverse_mode_is_the_transpose_of_forward_mode(name, dtype, random):
    for case in cases(name, dtype):
        vs = directions_for(case.inputs, random)
        outputs, pullback = tl.vjp(case, *case.inputs)
        us = list(directions_for(outputs, random))
        gradients = pullback(us)
        assert_close(inner(gradients, vs), inner(us, tl.jvp(case, case.inputs, vs)[1]), 1e-10)
        for gradient, x in zip(gradients, case.inputs, strict=True):
            assert (gradient.shape, gradient.dtype) == (x.shape, x.dtype)


@table("float64", "complex128", turn=1)
def test_each_input_alone_gets_its_share(name, dtype, random):
    """The other inputs are plain arrays here, and the tape keeps only what this rule reads."""
    for case in cases(name, dtype):
        inputs = case.inputs
        if len(inputs) < 2 or case.function(*_copied(case.call[0]), **case.call[1]) is None:
            continue  # A function that writes cannot put a tracked value into a plain array.
        outputs, pullback = tl.vjp(case, *inputs)
        us = list(directions_for(outputs, random))
        for position, gradient in enumerate(pullback(us)):

            def alone(x, before=inputs[:position], after=inputs[position + 1 :], case=case):
                return case(*before, x, *after)

            x, v = inputs[position], random_like(inputs[position], random)
            assert_close(tl.vjp(alone, x)[1](us)[0], gradient, 1e-10)
            assert_close(inner(us, tl.jvp(alone, (x,), (v,))[1]), inner([gradient], [v]), 1e-10)


def _copied(args):
    return nest.map_leaves(lambda x: x.copy() if isinstance(x, np.ndarray) else x, args)


@table("float32", "complex64")
def test_single_precision_stays_single(name, dtype, random):
    for case in cases(name, dtype):
        vs = directions_for(case.inputs, random)
        outputs, tangents = tl.jvp(case, case.inputs, vs)
        us = list(directions_for(outputs, random))
        gradients = tl.vjp(case, *case.inputs)[1](us)
        assert [t.dtype for t in tangents] == [y.dtype for y in outputs]
        assert [g.dtype for g in gradients] == [x.dtype for x in case.inputs]
        scale = 1 + inner(map(np.abs, us), map(np.abs, tangents))
        assert abs(inner(gradients, vs) - inner(us, tangents)) < 1e-4 * scale
