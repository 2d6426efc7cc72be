"""`einsum` and the other products, against NumPy."""

import numpy as np
import pytest

import tapelib as tl
from tapelib.numpy._linalg.einsum_plan import plan
from tapelib.numpy._ufuncs.gufuncs import with_core_axes
from tests.support.numerical import assert_close, inner


def random_einsum(random):
    sizes = dict(zip("abAB", random.choice([0, 1, 2, 3], 4, p=[0.04, 0.16, 0.4, 0.4]), strict=True))
    terms, arrays = [], []
    for _ in range(random.integers(1, 5)):
        labels = list(random.choice(list(sizes), random.integers(4)))
        own = {label: 1 if random.random() < 0.15 else size for label, size in sizes.items()}
        shape = [own[label] for label in labels]
        if random.random() < 0.3:
            at = random.integers(len(labels) + 1)
            labels.insert(at, "...")
            shape[at:at] = [[], [2], [1], [3, 1], [3, 2]][random.integers(5)]
        terms.append("".join(labels))
        arrays.append(random.normal(size=shape))
    subscripts = ",".join(terms)
    if random.random() < 0.7:
        output = [label for label in sizes if label in subscripts and random.random() < 0.5]
        subscripts += "->" + "".join(random.permutation([*output, "..."]))
    return subscripts, arrays


@pytest.mark.parametrize("seed", range(4))
def test_random_subscripts(seed):
    random = np.random.default_rng(seed)
    for _ in range(100):
        subscripts, arrays = random_einsum(random)
        value, pullback = tl.vjp(lambda *xs, s=subscripts: np.einsum(s, *xs), *arrays)
        assert_close(value, np.einsum(subscripts, *arrays))
        weights = random.normal(size=value.shape)
        for position, gradient in enumerate(pullback(weights)):
            moved = arrays.copy()
            moved[position] = random.normal(size=gradient.shape)
            expected = inner([weights], [np.einsum(subscripts, *moved)])
            assert_close(inner([gradient], [moved[position]]), expected, 1e-10)


def test_a_chain_is_contracted_from_its_vector():
    products = plan("ij,jk,kl,l->i", ((50, 50), (50, 50), (50, 50), (50,)), False).products
    assert [product.shape for product in products] == [(50,)] * 3


@pytest.mark.parametrize(
    "optimize",
    [True, "greedy", ("optimal", 1), ["einsum_path", (0, 2), (0, 1)], ["einsum_path", (0, 1, 2)]],
)
def test_every_form_of_optimize(optimize):
    a = np.arange(9.0).reshape(3, 3)
    assert_close(np.einsum("ij,jk,kl", tl.constant(a), a.T, a, optimize=optimize), a @ a.T @ a)


def test_einsum_path_takes_tracked_tensors():
    def f(x):
        path, _ = np.einsum_path("i,i,i", x, x, x)
        return np.einsum("i,i,i", x, x, x, optimize=path)

    assert_close(tl.grad(f)(np.array([1.0, 2.0])), [3, 12])


def test_a_write_to_a_diagonal_or_a_transpose_reaches_the_array():
    def f(x):
        y = x * 1
        diagonal = np.einsum("ii->i", y)
        diagonal *= x[0]
        np.einsum("ji", y)[0, 1] = 0
        y[1, 1] += 1
        return np.sum(y * [[1, 2], [3, 4]]) + diagonal[1]

    x = np.array([[1.0, 2], [3, 4]])
    for mode in ("forward", "reverse"):
        assert_close(tl.jacobian(f, mode=mode)(x), [[2, 22], [0, 10]])
    assert_close(f(tl.constant(x)), f(x))


def test_a_sum_over_one_element_is_no_view():
    x = tl.constant([[1.0], [2.0]])
    np.einsum("ij->i", x)[0] = 5
    assert_close(x, [[1], [2]])


@pytest.mark.parametrize("dtypes", ["??", "bb", "?f", "fF", "lf"])
@pytest.mark.parametrize("subscripts", ["ij,jk", "ij,ij->i", "ij,kl->i"])
def test_dtypes_are_numpys(dtypes, subscripts):
    a, b = (np.array([[100, 0], [90, 80]]).astype(dtype) for dtype in dtypes)
    got, expected = np.einsum(subscripts, tl.constant(a), b), np.einsum(subscripts, a, b)
    assert got.dtype == expected.dtype
    assert np.array_equal(got, expected)


def test_dtype_order_and_out():
    x = tl.constant([[1.0, 2.0], [3.0, 4.0]])
    assert np.einsum("ij,jk", x, x, dtype="f", casting="same_kind").dtype == np.float32
    with pytest.raises(TypeError, match="cannot cast"):
        np.einsum("ij,jk", x, x, dtype="f")
    assert_close(np.einsum("ij,jk", x, x, order="F").ravel("K"), [7, 15, 10, 22])

    def f(x):
        out = np.zeros_like(x[0])
        assert np.einsum("ij,ij->j", x, x, out=out) is out
        return out[0]

    assert_close(tl.grad(f)(x.numpy()), [[2, 0], [6, 0]])


@pytest.mark.parametrize("subscripts", ["ij,ij", "ii,jk", "i,jk", "ij,jk->z", "ij", "...,jk->j"])
def test_subscripts_that_do_not_fit(subscripts):
    with pytest.raises(ValueError, match=r"operand|subscript"):
        np.einsum(subscripts, tl.constant(np.ones((2, 3))), np.ones((3, 2)))


def test_the_sublist_form():
    a, b = np.arange(12.0).reshape(2, 2, 3), np.arange(3.0)
    got = np.einsum(tl.constant(a), [..., 30, 1], b, [1], [30, ...])
    assert_close(got, (a @ b).T)


@pytest.mark.parametrize(
    ("ufunc", "keywords"),
    [
        (np.vecdot, {"axis": 0}),
        (np.vecdot, {"axis": 1, "keepdims": True}),
        (np.vecdot, {"keepdims": True}),
        (np.vecdot, {"axes": [0, (1,)]}),
        (np.vecdot, {"axes": [0, 1], "keepdims": True}),
        (np.vecdot, {"axes": [0, 1, 0], "keepdims": True}),
        (np.matmul, {"axes": [(0, 1), (2, 0), (1, 0)]}),
        *([(np.matvec, {"axes": [(2, 0), 1, 0]})] if hasattr(np, "matvec") else []),
    ],
)
def test_core_axes_of_generalised_ufuncs(ufunc, keywords):
    a, b = np.random.default_rng(0).normal(size=(2, 3, 3, 3)) * (1 + 2j)
    assert_close(with_core_axes(ufunc, tl.constant(a), b, **keywords), ufunc(a, b, **keywords))


def test_vecdot_does_not_broadcast_the_axis_that_it_sums():
    with pytest.raises(ValueError, match="not aligned"):
        np.vecdot(tl.constant(np.ones((2, 3))), np.ones((2, 1)))


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) >= "2.5.0", reason="NumPy dropped them")
@pytest.mark.parametrize(("b", "expected"), [([3, 4], [4, -3]), ([3, 4, 5], [-1, 2])])
def test_cross_of_vectors_in_the_plane(b, expected):
    with pytest.warns(DeprecationWarning, match="2-dimensional"):
        assert_close(tl.grad(lambda a: np.sum(np.cross(a, b)))(np.array([1.0, 2.0])), expected)
