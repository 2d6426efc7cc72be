"""A GPU gives the values and derivatives that the host gives, and keeps its arrays to itself."""

import itertools
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tapelib as tl
from property_tests.graph.test_tracing import assert_same, with_derivatives
from property_tests.runtime.test_devices import as_tensor, derivatives
from property_tests.support.budget import share
from property_tests.support.op_cases import IS_DEEP, cases, is_swept, some_cases
from tapelib import runtime
from tapelib.core.overrides import OPS
from tapelib.ops.declaring.registry import REGISTRY
from tapelib.ops.declaring.table import TABLE
from tapelib.testing import strategies as ts
from tests.support.devices import on_host
from tests.support.gpus import cards, copies_to_host, on_gpu, staying_on_the_card  # noqa: F401
from tests.support.numerical import assert_close, directional_derivative, inner, random_like

pytestmark = pytest.mark.usefixtures("cards")


def named(prefix, names):
    return {prefix + name for name in names.split()}


# For real operands, the primitives that use the host in either pass. docs/gpu.md lists the same.
THROUGH_THE_HOST = named(
    "",
    """
    accumulate characteristic_polynomial eig exact_sum i0_derivative ldexp least_squares logaddexp2
    nextafter pseudoinverse roots_of sinc_derivative spacing
    """,
) | named(
    "scipy.linalg.",
    """
    banded_factor exponential exponential_slope logarithm logarithm_slope packed_lu solve_bands
    square_root swap_rows sylvester
    """,
)
SPECIAL_ON_THE_CARD = named(
    "scipy.special.",
    """
    beta betaln cbrt cosm1 digamma_step entr erf erfc erfcinv erfcx erfinv exp10 exp2 expit expm1
    gamma gammaln huber hurwitz_zeta i0 kl_div log1p log_expit log_ndtr ndtr ndtri poch psi
    rel_entr xlogy
    """,
)
# cuSOLVER's vectors need not have LAPACK's signs.
UP_TO_SIGNS = named("", "eigh qr svd") | named("numpy.linalg.", "eigh qr svd")


def turns(name):
    """The quick profile takes every primitive in float64, and a twelfth of the other cases."""
    dtypes = [dtype for dtype in ("float64", "float32", "complex128") if is_swept(name, dtype)]
    turn = zlib.crc32(name.encode()) % 12
    return dtypes if IS_DEEP else {*dtypes[turn:][:1], *dtypes[: name in REGISTRY]}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for name in TABLE if name not in UP_TO_SIGNS for dtype in sorted(turns(name))],
)
def test_every_op_and_its_rules(name, dtype):
    random, copies = np.random.default_rng(0), 0
    for case in some_cases(name, dtype):
        f = with_derivatives(case, random)
        expected, so_far = f(*case.inputs), copies_to_host()
        with tl.device("GPU:0"):
            found = f(*map(as_tensor, case.inputs))
        copies += so_far()
        assert_same(on_host(found), expected, 2e-3 if dtype == "float32" else 1e-9)
    if name in REGISTRY and dtype == "float64":
        is_special = name.startswith("scipy.") and not name.startswith("scipy.linalg.")
        stays = name in SPECIAL_ON_THE_CARD if is_special else name not in THROUGH_THE_HOST
        assert (copies == 0) == stays


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize("name", sorted(UP_TO_SIGNS))
def test_decompositions_and_the_derivatives_of_the_vectors_that_they_give(name, dtype):
    random = np.random.default_rng(0)
    for case in cases(name, dtype):
        xs = case.inputs
        vs = [random_like(x, random) for x in xs]
        us = [random_like(y, random) for y in case(*xs)]
        with staying_on_the_card():
            ys, tangents = tl.jvp(case, on_gpu(xs), tuple(vs))
            gradients = tl.vjp(case, *on_gpu(xs))[1](us)
        ys, tangents, gradients = on_host((ys, tangents, gradients))
        assert_same(list(map(abs, ys)), list(map(abs, case(*xs))), 1e-9)
        slopes = directional_derivative(lambda *xs, f=case: on_host(f(*on_gpu(xs))), xs, vs, 1e-4)
        assert_same(tangents, slopes, 1e-6)
        assert_close(inner(gradients, vs), inner(us, tangents), 1e-9)


EDGES = {
    "f": [0.0, -0.0, 0.1, 0.5, 1, -1, -2.5, 3, 1e-9, np.inf, -np.inf, np.nan],
    "i": [0, 1, -1, 2, -7, 100],
    "u": [0, 1, 2, 200],
    "b": [False, True],
    "c": [1, -1, 2j, 1e-9 + 1e-9j, -0.5 - 3j],
}


def outcome(function, *operands):
    try:
        with np.errstate(all="ignore"):
            return on_host(function(*operands))
    except (TypeError, ValueError, OverflowError) as error:
        return type(error)


@pytest.mark.parametrize(
    "ufunc",
    [ufunc for ufunc in OPS if getattr(np, ufunc.__name__, None) is ufunc and not ufunc.signature],
    ids=lambda ufunc: ufunc.__name__,
)
def test_numpys_ufuncs_at_their_edges_in_mixed_dtypes(ufunc):
    arrays = [np.array(EDGES[np.dtype(code).kind], code) for code in "dfl" + "bB?D" * IS_DEEP]
    seconds = [[x[:, None] for x in arrays] + [3, 0.1, -1]] * (ufunc.nin - 1)
    for operands in itertools.product(arrays, *seconds):
        placed = [on_gpu(x) if np.ndim(x) else x for x in operands]
        found, expected = outcome(ufunc, *placed), outcome(ufunc, *operands)
        if isinstance(expected, type):
            assert issubclass(found, expected)
        elif expected.dtype.kind in "biu":
            np.testing.assert_array_equal(found, expected, strict=True)
        else:
            if expected.dtype.kind == "c":
                # Which part of such a result is inf and which NaN differs even among CPUs.
                found, expected = (np.where(np.isfinite(y), y, np.nan) for y in (found, expected))
            info = np.finfo(expected.dtype)
            np.testing.assert_allclose(found, expected, info.eps**0.75, info.tiny, strict=True)


@share(0.2)
@given(st.data(), st.sampled_from([(5,), (3, 4), (2, 3, 2)]), st.booleans())
def test_reading_writing_and_adding_by_any_index(data, shape, index_is_on_the_card):
    index = data.draw(ts.indices(shape))
    x = np.arange(np.prod(shape), dtype=float).reshape(shape)

    def f(x, index):
        part, written, added = x[index], x.copy(), x.copy()
        value = np.sin(part + np.arange(part.size).reshape(part.shape))
        written[index] = value
        np.add.at(added, index, value)
        return np.sum(written**2 * x + np.cos(added))

    parts = index if isinstance(index, tuple) else (index,)
    if index_is_on_the_card:
        parts = tuple(on_gpu(part) if isinstance(part, np.ndarray) else part for part in parts)
    with staying_on_the_card():
        found = derivatives(lambda x: f(x, parts), on_gpu(x))
    assert_same(on_host(found), derivatives(lambda x: f(x, index), x))


@share(0.06)
@given(ts.programs(), st.booleans())
def test_programs(program, asynchronous):
    x = program.input
    expected = program.variables(x.copy("K")), derivatives(program, x)
    with runtime.Context(1, "explicit", asynchronous), tl.device("GPU:0"):
        found = program.variables(as_tensor(x)), derivatives(program, as_tensor(x))
        assert_same(on_host(found), expected, 1e-8)


@share(0.06)
@given(ts.programs(branches=False, complex_values=False), st.booleans())
def test_programs_stay_on_the_card_traced_or_not(program, traced):
    x = program.input
    with staying_on_the_card():
        found = derivatives(tl.function(program) if traced else program, as_tensor(x))
    assert_same(on_host(found), derivatives(program, x), 1e-8)
