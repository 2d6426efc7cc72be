"""Comparing a call on tracked tensors with the same call on plain arrays."""

import warnings

import numpy as np
import pytest

import tapelib as tl
from tapelib.plumbing import nest
from tests.support.numerical import assert_close


def assert_like_numpy(function, *arrays):
    """The same containers, dtypes, values and kinds of warning, or else the same kind of error."""
    arrays = [np.asarray(array) for array in arrays]

    def on_tensors():
        with tl.GradientTape() as tape:
            tensors = [tl.constant(array) for array in arrays]
            tape.watch([tensor for tensor in tensors if tensor.dtype.kind in "fc"])
            return function(*tensors)

    with warnings.catch_warnings(record=True) as numpys_warnings:
        warnings.simplefilter("always")
        try:
            expected = function(*(array.copy() for array in arrays))
        except (ValueError, TypeError, IndexError, ZeroDivisionError, RuntimeError) as error:
            kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            with pytest.raises(kind):
                on_tensors()
            return
    with warnings.catch_warnings(record=True) as our_warnings:
        warnings.simplefilter("always")
        actual = on_tensors()
    assert {w.category for w in our_warnings} == {w.category for w in numpys_warnings}
    if isinstance(expected, (tuple, list)):
        assert type(actual) is type(expected)
    for got, wanted in zip(nest.leaves(actual), nest.leaves(expected), strict=True):
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert got.dtype == wanted.dtype
        assert_close(got, wanted, 100 * np.finfo(got.dtype).eps if got.dtype.kind in "fc" else 0)


def assert_jacobian(function, x, expected, tolerance=1e-12):
    for mode in ("forward", "reverse"):
        assert_close(tl.jacobian(function, mode=mode)(np.array(x, float)), expected, tolerance)
