"""The native routines, called directly: they take any strides, and stay within their memory."""

import ctypes

import numpy as np
import pytest

from tapelib.native.linalg import decompositions, factorisations, fortran, products  # noqa: F401
from tapelib.native.linalg.routine import ROUTINES, StridedType
from tapelib.native.llvm.code import Code
from tapelib.native.llvm.machine import MachineCode, new_module
from tapelib.native.llvm.module import Module
from tapelib.native.llvm.value import I32, POINTER
from tapelib.ops.results.inference import ArrayType
from tests.support.depth import some_of

GUARD, MARGIN = 0xFF, 256


class Compiled:
    """A routine for operands that lie like these, and results like those."""

    def __init__(self, name, operands, results, params=(), vector_bytes=None):
        module = Module(vector_bytes) if vector_bytes else new_module()
        layouts = [
            StridedType(x.shape, tuple(step // x.itemsize for step in x.strides), x.dtype)
            for x in operands
        ]
        self.types = [ArrayType(np.shape(x), x.dtype) for x in results]
        self.routine = ROUTINES[name](module, layouts, self.types, params)
        if self.routine:
            code = Code(module)
            pointers = [code.parameter(POINTER) for _ in range(len(operands) + len(results) + 1)]
            code.finish(code.call(self.routine.function, pointers, I32), "main")
            self.code = MachineCode(module)
            signature = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * len(pointers))
            self.function = signature(self.code.address("main"))

    def __call__(self, *operands):
        """The results, or None if the routine leaves them to NumPy. They start out as NaN."""
        sizes = [int(np.prod(shape)) * dtype.itemsize for shape, dtype in self.types]
        sizes.append(self.routine.scratch_bytes)
        blocks = [np.full(size + 2 * MARGIN, GUARD, np.uint8) for size in sizes]
        before = [x.copy() for x in operands]
        places = [x.ctypes.data for x in operands] + [x.ctypes.data + MARGIN for x in blocks]
        status = self.function(*places)
        for block in blocks:
            assert (block[:MARGIN] == GUARD).all()
            assert (block[-MARGIN:] == GUARD).all()
        for x, old in zip(operands, before, strict=True):
            np.testing.assert_array_equal(x, old)
        results = [
            block[MARGIN:-MARGIN].view(dtype).reshape(shape)
            for block, (shape, dtype) in zip(blocks, self.types, strict=False)
        ]
        return None if status else results


def laid_out(x, how):
    """The same numbers with other strides, among NaNs that spoil whatever reads them."""
    if how == "broadcast":
        return np.broadcast_to(x[..., :1], x.shape)
    if how == "transposed" and x.ndim > 1:
        return laid_out(x.mT, "sliced").mT
    step = {"spaced": 2, "reversed": -1}.get(how, 1)
    margin = 0 if how == "plain" else 1
    whole = np.full([abs(step) * n + 2 * margin for n in x.shape], np.nan, x.dtype)
    view = whole[(slice(margin, -margin or None),) * x.ndim][(slice(None, None, step),) * x.ndim]
    view[...] = x
    return view


def whole_numbers(shape, dtype, seed):
    """Their products and sums are exact, in whatever order they are taken."""
    real, imaginary = np.random.default_rng(seed).integers(-4, 5, (2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def check_product(left, right, how_left, how_right, dtype, vector_bytes=None):
    a = laid_out(whole_numbers(left, dtype, 0), how_left)
    b = laid_out(whole_numbers(right, dtype, 1), how_right)
    expected = a @ b
    product = Compiled("times_matrix", [a, b], [expected], vector_bytes=vector_bytes)
    np.testing.assert_array_equal(product(a, b)[0], expected)
    for operand in (a, b):
        for corner in (0, -1) if operand.flags.writeable else ():
            index = (corner,) * operand.ndim
            kept, operand[index] = operand[index], np.nan
            assert product(a, b) is None
            operand[index] = kept
    return product.routine.description


PRODUCTS = [
    ((1,), (1,), "plain", "plain", "f8"),
    ((2,), (2,), "sliced", "sliced", "f8"),
    ((203,), (203,), "reversed", "sliced", "f4"),
    ((70_001,), (70_001,), "sliced", "sliced", "f8"),
    ((32, 32), (32,), "plain", "plain", "f8"),
    ((32,), (32, 32), "plain", "plain", "f8"),
    ((19, 21), (21,), "sliced", "broadcast", "f4"),
    ((7, 3), (3,), "sliced", "spaced", "f8"),
    ((19, 21), (21,), "spaced", "sliced", "f8"),
    ((37,), (37, 3), "reversed", "sliced", "f4"),
    ((1001, 100), (100,), "sliced", "sliced", "f8"),
    ((1001,), (1001, 100), "sliced", "sliced", "f8"),
    ((5, 20_000), (20_000,), "sliced", "sliced", "f4"),
    ((3,), (3, 30_001), "sliced", "sliced", "f4", 32),
    ((32, 50), (50, 32), "transposed", "plain", "f8"),
    ((13, 11), (11, 37), "reversed", "transposed", "f8"),
    ((13, 11), (11, 37), "broadcast", "spaced", "f4", 16),
    ((3, 3), (3, 3), "sliced", "transposed", "f8"),
    ((4, 1, 2, 3), (5, 3, 7), "reversed", "sliced", "f4"),
    ((6,), (2, 6, 5), "sliced", "transposed", "f8"),
    ((3, 4, 5), (1, 1, 5, 2), "plain", "plain", "f8"),
    ((3, 4, 5), (5,), "sliced", "plain", "f8"),
    ((999, 5, 4), (999, 4, 6), "sliced", "transposed", "f8"),
    ((75, 75), (75, 75), "sliced", "sliced", "f8"),
    ((50, 301), (301, 49), "transposed", "transposed", "f8"),
    ((401, 130), (130, 90), "reversed", "spaced", "f4"),
    ((61, 130), (130, 107), "broadcast", "transposed", "f4"),
    ((9, 60, 70), (9, 70, 71), "sliced", "sliced", "f8"),
    ((50, 131), (131, 45), "sliced", "transposed", "f8", 32),
    ((5, 4), (2, 4, 3), "transposed", "reversed", "c16"),
    ((4,), (4, 3), "spaced", "sliced", "c8"),
]


@pytest.mark.parametrize("case", some_of(PRODUCTS, 3), ids=str)
def test_products_are_exact_and_report_nan(case):
    check_product(*case)


def test_huge_products_go_to_blas(monkeypatch):
    monkeypatch.setattr(products, "_HUGE", 1)
    assert check_product((64, 65), (65, 66), "broadcast", "transposed", "f8") == "BLAS dgemm"


@pytest.mark.parametrize("size", [5, 67])
def test_infinities_are_not_mistaken_for_nan(size):
    a, b = np.ones((size, size)), np.ones((size, size))
    a[-1, -1], b[:, 0] = np.inf, -1
    expected = np.full((size, size), float(size))
    expected[-1] = np.inf
    expected[:, 0] *= -1
    np.testing.assert_array_equal(Compiled("times_matrix", [a, b], [a])(a, b)[0], expected)


def test_matmul_keeps_its_nan():
    a = np.array([[0.0, 1.0], [1.0, 1.0]])
    x = np.array([np.inf, 1.0])
    np.testing.assert_array_equal(Compiled("matmul", [a, x], [x])(a, x)[0], [np.nan, np.inf])


def matrices(shape, dtype="f8"):
    """Well conditioned, but only with their rows exchanged."""
    noise = np.random.default_rng(2).normal(size=shape) / np.sqrt(shape[-1])
    return (noise + 4 * np.roll(np.eye(*shape[-2:]), 1, 0)).astype(dtype)


def covariances(shape, dtype="f8"):
    a = matrices(shape)
    return (a @ a.mT).astype(dtype)


def check(name, reference, *operands, params=(), vector_bytes=None):
    expected = reference(*operands)
    expected = expected if isinstance(expected, tuple) else [expected]
    routine = Compiled(name, operands, expected, params, vector_bytes)
    for result, wanted in zip(routine(*operands), expected, strict=True):
        tolerance = 500 * np.finfo(wanted.dtype).eps * np.max(abs(wanted))
        np.testing.assert_allclose(result, wanted, rtol=0, atol=tolerance)
    return routine


COVARIANCES = [
    ((300, 11, 11), "reversed", "f4"),
    ((1, 1), "plain", "f8"),
    ((101, 101), "transposed", "f8"),
]


@pytest.mark.parametrize(("shape", "how", "dtype"), some_of(COVARIANCES, 3))
def test_cholesky_reads_the_lower_triangle_and_its_factor_is_inverted(shape, how, dtype):
    a = laid_out(np.where(np.tri(shape[-1], dtype=bool), covariances(shape, dtype), np.nan), how)
    cholesky = check("cholesky", np.linalg.cholesky, a)
    factor = laid_out(cholesky(a)[0], how)
    inverse = check("lower_inverse", np.linalg.inv, factor)
    assert not np.triu(factor, 1).any()
    assert not np.triu(inverse(factor)[0], 1).any()
    for spoilt in (0, np.nan):
        a[(-1,) * a.ndim] = factor[(-1,) * a.ndim] = spoilt
        assert cholesky(a) is None
        assert inverse(factor) is None


SYSTEMS = [
    ((2, 1, 3, 3), (4, 3, 2), "spaced", "f4", None),
    ((1, 1), (1, 1), "plain", "f8", None),
    ((19, 19), (19, 9), "transposed", "f8", 16),
    ((90, 90), (90, 1), "sliced", "f8", None),
    ((70, 70), (2, 70, 67), "reversed", "f8", None),
]


@pytest.mark.parametrize(("left", "right", "how", "dtype", "vector_bytes"), some_of(SYSTEMS, 5))
def test_solve(left, right, how, dtype, vector_bytes):
    a, b = laid_out(matrices(left, dtype), how), laid_out(whole_numbers(right, dtype, 0), how)
    solve = check("times_inverse", np.linalg.solve, a, b, vector_bytes=vector_bytes)
    for triangle in (np.tril, np.triu):
        a[...] = triangle(covariances(left))
        np.testing.assert_allclose(a @ solve(a, b)[0] - b, 0, atol=1e3 * np.finfo(dtype).eps)
    a[..., 0] = 0
    assert solve(a, b) is None


INVERTIBLE = [np.array([[0, 2], [3, 1]]), matrices((3, 6, 6), "f4"), matrices((66, 66))]


@pytest.mark.parametrize("a", some_of(INVERTIBLE, 3))
def test_inverse_and_determinants(a):
    check("inverse", np.linalg.inv, a)
    check("slogdet", np.linalg.slogdet, a)
    check("det", np.linalg.det, a)


def test_lu_exchanges_rows_between_blocks():
    a = np.random.default_rng(3).normal(size=(131, 131))
    np.testing.assert_allclose(Compiled("inverse", [a], [a])(a)[0] @ a, np.eye(131), atol=1e-10)


DECOMPOSITIONS = [
    ("eigh", np.linalg.eigh, (2, 5, 5), "f8", ("U",)),
    ("eigvalsh", np.linalg.eigvalsh, (5, 5), "f4", ("L",)),
    ("qr", np.linalg.qr, (2, 5, 3), "f8", ("complete",)),
    ("qr", np.linalg.qr, (5, 3), "f4", ("reduced",)),
    ("qr", np.linalg.qr, (3, 5), "f8", ("reduced",)),
    ("svd", np.linalg.svd, (2, 3, 5), "f8", (True,)),
    ("svd", np.linalg.svd, (9, 3), "f4", (False,)),
    ("singular_values", np.linalg.svdvals, (2, 4, 3), "f8", ()),
]


@pytest.mark.parametrize(
    ("name", "reference", "shape", "dtype", "params"), some_of(DECOMPOSITIONS, 3)
)
def test_decompositions_have_numpys_signs(name, reference, shape, dtype, params):
    a = laid_out(matrices(shape, dtype), "reversed")
    routine = check(name, lambda a: reference(a, *params), a, params=params)
    a[..., 1, 1] = np.inf
    assert routine(a) is None


def test_scipys_lapack_serves_where_numpys_is_not_found(monkeypatch):
    monkeypatch.setattr(fortran, "_in_numpy", lambda name: None)
    check("eigh", np.linalg.eigh, matrices((5, 5)), params=("L",))


def test_numpy_decides_where_rounding_may_hide_a_zero_pivot():
    a = np.arange(1, 10).reshape(3, 3) / 10
    inverse, cholesky = Compiled("inverse", [a], [a]), Compiled("cholesky", [a], [a])
    assert inverse(a) is None
    assert cholesky(a @ a.T) is None
    scales = np.diag([1e-100, 1, 1e100])
    np.testing.assert_allclose(inverse(scales)[0], np.diag([1e100, 1, 1e-100]))
    np.testing.assert_allclose(cholesky(scales)[0], np.sqrt(scales))


@pytest.mark.parametrize(
    ("size", "lower", "unit"), some_of([(5, True, True), (77, False, False)], 2)
)
def test_solve_triangle_reads_one_triangle(size, lower, unit):
    read = np.tri(size, k=-unit, dtype=bool)
    read = read if lower else read.T
    a = np.where(read, covariances((size, size)) / 16, np.nan)
    clean = np.where(read, a, unit * np.eye(size))
    b, params = whole_numbers((size, 3), "f4", 0), (lower, unit, False)
    name = "scipy.linalg.solve_triangle"
    check(name, lambda a, b: np.linalg.solve(clean, b), a, b, params=params)


def test_other_dtypes_are_declined():
    for name, dtype in [("matmul", "i8"), ("matmul", "f2"), ("solve", "c16")]:
        a = np.eye(2, dtype=dtype)
        assert Compiled(name, [a, a], [a]).routine is None
