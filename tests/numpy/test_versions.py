"""What NumPy's versions have added. An older one refuses it, and so must a tensor."""

import numpy as np
import pytest

import tapelib as tl
import tapelib.numpy as tnp
from tests.support.like_numpy import assert_jacobian, assert_like_numpy
from tests.support.numerical import assert_close

X = np.array([[3.0, 1.0, np.nan, 2.0, 3.0, 7.0], [0.5, -4.0, 6.0, 6.0, 1.0, 2.0]])
Mode = np._CopyMode

newest = pytest.mark.skipif(not hasattr(np, "minmax"), reason="needs NumPy 2.6")


def in_place(method, *args, **options):
    return lambda x: (getattr(x, method)(*args, **options), x)[1]


@pytest.mark.parametrize("descending", [True, False])
@pytest.mark.parametrize(
    "make",
    [
        lambda options: lambda x: np.sort(x, 0, **options),
        lambda options: lambda x: np.sort(x, None, stable=True, **options),
        lambda options: lambda x: np.argsort(x, stable=True, **options),
        lambda options: lambda x: np.partition(x, 2, **options),
        lambda options: lambda x: x.argpartition(2, **options),
        lambda options: in_place("sort", **options),
        lambda options: in_place("partition", 1, **options),
    ],
)
def test_descending(make, descending):
    assert_like_numpy(make({"descending": descending}), X)


@newest
@pytest.mark.parametrize(
    ("f", "slope"),
    [
        (lambda x: np.sort(x, descending=True)[1], [0, 0, 1]),
        (lambda x: np.partition(x, 0, descending=True)[0], [0, 1, 0]),
        (lambda x: np.top_k(x, 2)[0] @ [5, 7], [0, 5, 7]),
        (lambda x: x[np.top_k(x, 1, mode="smallest")[1]].sum(), [1, 0, 0]),
        (lambda x: np.subtract(*np.minmax(x)), [1, -1, 0]),
    ],
)
def test_new_selections_differentiate_in_every_way(f, slope):
    x = np.array([1.0, 9.0, 4.0])
    assert_jacobian(f, x, slope)
    gradients = tl.vmap(tl.grad(f))
    for way in (gradients, tl.function(gradients), tl.function(gradients, jit_compile=True)):
        assert_close(way(np.stack([x, x[::-1]])), [slope, slope[::-1]])


@newest
@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.top_k(x, 3),
        lambda x: np.top_k(x, 0, axis=0),
        lambda x: np.top_k(x, 7),
        lambda x: np.minmax(x, 1, initial=(0, 9), where=x > 0),
        lambda x: (np.minmax(x[1:], 0, out=(x[0], x[1])), x),
        lambda x: np.unique(x[1] * (1 + 2j), sorted=False),
    ],
)
def test_new_functions_give_numpys_results(f):
    assert_like_numpy(f, X)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.unique_values(x[1] * (1 + 2j)),
        lambda x: np.concatenate([x.astype(np.float32), 0.1], axis=None),
        lambda x: np.append(x, 0.1),
    ],
)
def test_results_that_the_documentation_leaves_open(f):
    assert_like_numpy(f, X)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1.5, np.nan, np.inf], "f4"),
        ([0.1], "f4"),
        ([1e300], "f4"),
        ([2.0, -3.0], "i1"),
        ([2.5], "i8"),
        ([np.nan], "i8"),
        ([-1], "u8"),
        ([2**53], "f8"),
        ([2**53 + 1], "f8"),
        ([0.5], "c8"),
    ],
    ids=str,
)
def test_a_cast_that_must_keep_the_values(values, dtype):
    assert_like_numpy(lambda x: x.astype(dtype, casting="same_value"), values)


@newest
def test_a_traced_cast_checks_the_values_of_each_call():
    slope = tl.function(tl.grad(lambda x: x.astype("f4", casting="same_value").sum()))
    assert_close(slope(np.array([0.5])), [1])
    with pytest.raises(ValueError, match="values change"):
        slope(np.array([0.1]))


@pytest.mark.parametrize("copy", [*Mode, None, np.False_, 1], ids=str)
@pytest.mark.parametrize(
    "make",
    [
        lambda x, copy: tnp.array(x, copy=copy),
        lambda x, copy: tnp.asarray(x, np.float32, copy=copy),
        lambda x, copy: np.reshape(x, -1, copy=copy),
        lambda x, copy: np.reshape(x.T, -1, copy=copy),
        lambda x, copy: np.nan_to_num(x, copy),
        lambda x, copy: x.astype(float, "C", copy=bool(copy)),
    ],
)
def test_every_spelling_of_copy_aliases_as_in_numpy(make, copy):
    def written_through(x):
        make(x, copy)[...] = 5
        return x

    assert_like_numpy(written_through, X)
