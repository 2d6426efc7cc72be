"""A result lies in memory as NumPy's does, which decides whether its `ravel` is a view."""

import contextlib

import numpy as np
import pytest

import tapelib as tl
from property_tests.support.op_cases import IS_DEEP, cases, is_inexact
from tapelib.core.storage import layout_of, memory_order
from tapelib.errors import ConversionError
from tapelib.ops.declaring.table import TABLE
from tapelib.plumbing import nest


def orders(result):
    """For each array, its axes of some length from the slowest to the fastest."""
    arrays = [layout_of(y) for y in nest.leaves(result) if is_inexact(y)]
    return [[axis for axis in memory_order(y) if y.shape[axis] > 1] for y in arrays if y.size]


def orders_under(transform, case, order):
    found = []

    def f(*inputs):
        remaining = (np.copy(x, order) if x.ndim else x for x in inputs)
        args, kwargs = nest.map_leaves(lambda x: next(remaining) if is_inexact(x) else x, case.call)
        found.extend(orders(case.function(*args, **kwargs)))
        return 0.0

    transform(f, case.inputs)
    return found


def plainly(f, inputs):
    f(*inputs)


def eagerly(f, inputs):
    f(*map(tl.constant, inputs))


def traced(f, inputs):
    tl.function(f).trace(*inputs)


def batched(f, inputs):
    tl.vmap(f)(*[np.stack([x, x]) for x in inputs])


def others_for(case, number, order):
    """Tracing is slow, so the quick profile gives it one sample."""
    if not case.inputs or (number and not IS_DEEP):
        return []
    return [traced] if order == "F" else [traced, batched] if IS_DEEP else [batched]


NAMES = [name for name in TABLE if name.startswith("numpy.")]


@pytest.mark.parametrize("name", NAMES)
def test_results_are_laid_out_as_numpys(name):
    for number, case in enumerate(cases(name, "float64")):
        for order in "CF" if any(x.ndim > 1 for x in case.inputs) else "C":
            wanted = orders_under(plainly, case, order)
            if all(len(axes) < 2 for axes in wanted):
                continue
            assert orders_under(eagerly, case, order) == wanted, order
            for transform in others_for(case, number, order):
                with contextlib.suppress(ConversionError):
                    assert orders_under(transform, case, order) == wanted, (order, transform)
