"""`clip` has NumPy's values, and the derivatives of `maximum` followed by `minimum`."""

import itertools

import numpy as np
import pytest

import tapelib as tl
from tapelib.core.dispatch import apply
from tapelib.ops.declaring.registry import op_named
from tests.support.like_numpy import assert_jacobian, assert_like_numpy
from tests.support.numerical import assert_close

X = np.arange(5.0)
WAYS = {
    "eager": lambda f: f,
    "traced": tl.function,
    "compiled": lambda f: tl.function(f, jit_compile=True),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_bound_takes_half_of_the_slope(way):
    slopes = way(tl.vmap(tl.grad(np.clip, (0, 1, 2))))(X, np.full(5, 1.0), np.full(5, 3.0))
    assert_close(slopes, [[0, 0.5, 1, 0.5, 0], [1, 0.5, 0, 0, 0], [0, 0, 0, 0.5, 1]])


def test_the_two_halves_of_a_line_add_up():
    assert_jacobian(lambda x: np.clip(x, 0, None) + x.clip(max=0), [-1, 0, 1], np.eye(3))
    assert_jacobian(lambda x: np.clip(x, 0, 1) + np.clip(x, 1, 2), [1], [[1]])
    assert_jacobian(lambda x: np.clip(x, x, x), [1], [[1]])


def test_crossed_bounds_give_the_upper_one():
    slopes = tl.grad(lambda *args: np.clip(*args).sum(), (0, 1, 2))(X, 3.0, 1.0)
    assert [slope.tolist() for slope in slopes] == [[0] * 5, 0, 5]


def test_the_op_in_saved_graphs_has_the_same_slopes():
    def slopes(clip):
        points = np.array(list(itertools.product([0.0, 1.0, 2.0], repeat=3))).T
        return tl.grad(lambda *args: clip(*args).sum(), (0, 1, 2))(*points)

    expected = slopes(lambda x, low, high: np.minimum(np.maximum(x, low), high))
    assert_close(slopes(lambda *args: apply(op_named("_clip_between"), *args)), expected)


@pytest.mark.parametrize("dtype", ["?", "u1", "i8", "f2", "f4", "f8", "c16"])
@pytest.mark.parametrize(
    "bounds",
    [(0.1, np.float64(3)), (np.float32(1), 2), (-1, 300), (-1, 2.5), (None, 300), (True, None)],
    ids=str,
)
def test_values_and_dtypes(dtype, bounds):
    assert_like_numpy(lambda x: np.clip(x, *bounds), X.astype(dtype))


def test_nan_in_any_argument_reaches_the_result():
    assert_like_numpy(np.clip, [np.nan, 1, 1, np.inf], [0, np.nan, 0, 0], [2, 2, np.nan, 2])
