"""Every declared op and composite, on the samples of its declaration."""

from typing import NamedTuple

import numpy as np
import pytest

import tapelib as tl
from tapelib import nest
from tapelib.core.overrides import FUNCTIONS
from tapelib.ops.table import TABLE, Draw
from tapelib.scipy import linalg, special, stats  # noqa: F401
from tests.numerical import assert_close, directional_derivative, inner, random_like


def is_inexact(leaf):
    return isinstance(leaf, (np.ndarray, np.generic, tl.Tensor)) and leaf.dtype.kind in "fc"


class Case(NamedTuple):
    """One sample call, as a function of its float and complex arrays."""

    function: object
    call: tuple

    @property
    def inputs(self):
        return tuple(leaf for leaf in nest.leaves(self.call) if is_inexact(leaf))

    def whole_result(self, *inputs):
        # Copies, because the function may be one that writes to its arguments.
        remaining = (x.copy() for x in inputs)
        args, kwargs = nest.map_leaves(lambda x: next(remaining) if is_inexact(x) else x, self.call)
        result = self.function(*args, **kwargs)
        return args[0] if result is None else result

    def __call__(self, *inputs):
        return [leaf for leaf in nest.leaves(self.whole_result(*inputs)) if is_inexact(leaf)]


def reaching_tensors(function):
    """NumPy's own function for plain arrays, and tapelib's wherever in the call a tensor is."""

    def call(*args, **kwargs):
        tensors = [leaf for leaf in nest.leaves((args, kwargs)) if isinstance(leaf, tl.Tensor)]
        if tensors and function in FUNCTIONS:
            return tensors[0].__array_function__(function, (), args, kwargs)
        return function(*args, **kwargs)

    return call


# Where releases of NumPy or SciPy differ in something that their documentation leaves open.
SPECIFIED_PART = {
    "numpy.linalg.cond": np.real,
    "scipy.linalg.cho_factor": lambda result: (np.tril if result[1] else np.triu)(result[0]),
}


def cases(name, dtype):
    declared = TABLE[name]
    whole, part = reaching_tensors(declared.function), SPECIFIED_PART.get(name, lambda y: y)

    def function(*args, **kwargs):
        return part(whole(*args, **kwargs))

    found = [Case(function, tuple(call)) for call in declared.samples(Draw(0, dtype))]
    assert found, "a declaration needs at least one sample"
    return found


def table(*dtypes):
    return pytest.mark.parametrize(
        ("name", "dtype"),
        [
            (name, dtype)
            for name, declared in TABLE.items()
            for dtype in dtypes
            if not (declared.real_only and dtype.startswith("complex"))
        ],
    )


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
def test_forward_mode_matches_finite_differences(name, dtype, random):
    for case in cases(name, dtype):
        directions = directions_for(case.inputs, random)
        _, tangents = tl.jvp(case, case.inputs, directions)
        expected = directional_derivative(case, case.inputs, directions, 1e-4)
        for tangent, wanted in zip(tangents, expected, strict=True):
            assert_close(tangent, wanted, 1e-8)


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


@table("float64", "complex128")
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


@table("float64", "complex128")
def test_second_derivatives_in_every_nesting(name, dtype, random):
    for case in cases(name, dtype):
        xs = case.inputs
        us, vs, ws = (directions_for(arrays, random) for arrays in (case(*xs), xs, xs))

        def loss(*xs, case=case, us=us):
            # Not linear in the outputs, so that cotangents depend on the inputs too.
            return inner(us, [y + 0.1 * y * y for y in case(*xs)]) + np.float64(0)

        def slope_by_reverse(*xs, loss=loss, vs=vs):
            return inner(tl.grad(lambda xs: loss(*xs))(xs), vs)

        def slope_by_forward(*xs, loss=loss, vs=vs):
            return tl.jvp(loss, xs, vs)[1]

        [expected] = directional_derivative(slope_by_reverse, xs, ws, 1e-4)
        for slope in (slope_by_reverse, slope_by_forward):
            assert_close(tl.jvp(slope, xs, ws)[1], expected, 1e-7)
            assert_close(inner(tl.grad(lambda xs, f=slope: f(*xs))(xs), ws), expected, 1e-7)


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
