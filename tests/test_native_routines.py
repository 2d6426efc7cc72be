"""The native routines for products and factorisations, called directly and compared with NumPy."""

import ctypes

import numpy as np
import pytest

pytest.importorskip("llvmlite")

from tapelib.native import products  # noqa: E402
from tapelib.native.code import Code  # noqa: E402
from tapelib.native.machine import MachineCode, new_module  # noqa: E402
from tapelib.native.module import Module  # noqa: E402
from tapelib.native.routine import ROUTINES, Layout  # noqa: E402
from tapelib.native.value import I32, POINTER  # noqa: E402
from tapelib.ops.inference import ArrayType  # noqa: E402

GUARD, MARGIN = 0xFF, 256


class Compiled:
    """A routine for operands that lie like these, and results like those."""

    def __init__(self, name, operands, results, params=(), vector_bytes=None):
        module = Module(vector_bytes) if vector_bytes else new_module()
        layouts = [
            Layout(x.shape, tuple(step // x.itemsize for step in x.strides), x.dtype)
            for x in operands
        ]
        self.types = [ArrayType(np.shape(x), x.dtype) for x in results]
        self.routine = ROUTINES[name](module, layouts, self.types, params)
        if self.routine:
            code = Code(module, I32)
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


@pytest.mark.parametrize(
    "case",
    [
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
    ],
    ids=str,
)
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
