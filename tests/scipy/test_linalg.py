"""`tapelib.scipy.linalg`: which entries are read, degenerate matrices, stacks, cost and errors."""

import tracemalloc

import numpy as np
import pytest
import scipy.linalg

import tapelib as tl
from tapelib.errors import NoRuleError
from tapelib.scipy import linalg
from tests.support.numerical import assert_close
from tests.support.scipy_checks import assert_gradient

A = np.array([[5.0, 1.0, -0.7], [0.3, 4.0, 0.9], [1.2, -0.4, 6.0]])
B = np.array([1.0, -2.0, 0.5])
WEIGHTS = np.arange(9.0).reshape(3, 3) - 3


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize(
    "structure",
    [
        "gen",
        "sym",
        "her",
        "pos",
        "diagonal",
        "tridiagonal",
        "banded",
        "lower triangular",
        "upper triangular",
    ],
)
def test_solve_differentiates_the_entries_that_scipy_reads(structure, lower, transposed):
    def f(a):
        return B**2 @ linalg.solve(a, B, lower, assume_a=structure, transposed=transposed)

    assert_close(f(tl.constant(A)), f(A))
    assert_gradient(f, A)


def test_a_matrix_that_happens_to_be_diagonal_has_slopes_everywhere():
    a = np.diag([1.0, 2.0, 4.0])
    assert_gradient(
        lambda a: np.sum(linalg.solve(a, B)), a, -np.outer(1 / a.diagonal(), B / a.diagonal())
    )


@pytest.mark.parametrize("trans", [0, 1])
def test_solving_by_lu_with_row_exchanges(trans):
    assert_gradient(lambda a: B @ linalg.lu_solve(linalg.lu_factor(a), B, trans), A[[1, 2, 0]])


def test_factors_from_scipy_serve_a_tracked_right_side():
    expected = np.linalg.solve((A @ A.T).T, np.ones(3))
    lu, cholesky = scipy.linalg.lu_factor(A @ A.T), scipy.linalg.cho_factor(A @ A.T)
    assert_gradient(lambda b: np.sum(linalg.lu_solve(lu, b)), B, expected)
    assert_gradient(lambda b: np.sum(linalg.cho_solve(cholesky, b)), B, expected)


def test_stacks_give_what_their_matrices_give_alone():
    stack = np.stack([A, A[::-1] + 7 * np.eye(3), A.T])
    for f in (
        lambda a: linalg.lu_solve(linalg.lu_factor(a), B),
        lambda a: linalg.cho_solve(linalg.cho_factor(a), B),
        lambda a: linalg.solve_triangular(a, B),
        lambda a: linalg.solve_banded((1, 1), a, B),
    ):
        assert_close(f(tl.constant(stack)), [f(a) for a in stack])


def test_entries_that_are_not_read_may_hold_anything():
    a = np.where(np.tri(3), A, np.nan)

    def f(a):
        return np.sum(linalg.solve_triangular(a, B, lower=True, check_finite=False))

    assert_gradient(f, a, tl.grad(lambda a: np.sum(np.linalg.solve(np.tril(a), B)))(A))


def test_a_spoilt_system_that_is_dropped_does_no_harm():
    def f(x):
        stack = np.stack([x * A, x * np.full((3, 3), np.nan)])
        return np.sum(linalg.solve_triangular(stack, B, check_finite=False)[0])

    assert_gradient(f, 1.0, -np.sum(scipy.linalg.solve_triangular(A, B)))


def test_banded_derivatives_never_form_the_matrix():
    size = 5000
    bands = np.array([[-1.0], [3.0], [-1.0]]) * np.ones(size)
    tracemalloc.start()
    try:
        tl.hvp(lambda ab: np.sum(linalg.solve_banded((1, 1), ab, np.ones(size))))(bands, bands)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 100 * bands.nbytes


@pytest.mark.parametrize(
    "a", [np.eye(3), 2 * np.eye(3) + np.eye(3, k=1)], ids=["tied", "defective"]
)
@pytest.mark.parametrize("name", ["expm", "sqrtm"])
def test_matrix_functions_need_no_distinct_eigenvalues(name, a):
    assert_gradient(lambda a: np.sum(WEIGHTS * getattr(linalg, name)(a).real), a, tolerance=1e-6)


def test_expm_at_zero_has_its_series():
    def slope(f):
        return lambda t: tl.jvp(f, (t,), (1.0,))[1]

    third = slope(slope(slope(lambda t: linalg.expm(t * A))))
    assert_close(third(0.0), A @ A @ A)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_the_size_of_a_tangent_does_not_affect_expm(scale):
    _, tangent = tl.jvp(linalg.expm, (A,), (scale * A,))
    assert_close(tangent / scale, A @ scipy.linalg.expm(A))


def test_the_square_root_of_a_real_matrix_may_be_complex():
    assert_gradient(lambda x: np.trace(linalg.sqrtm(x * np.diag([-4.0, 9.0]))).imag, 1.0, 1.0)


@pytest.mark.parametrize("b", [None, A @ A.T], ids=["standard", "generalised"])
@pytest.mark.parametrize("lower", [False, True])
def test_eigenvectors_have_scipys_signs(b, lower):
    for a in np.random.default_rng(0).normal(size=(5, 3, 3)):
        vectors = linalg.eigh(tl.constant(a), b, lower=lower)[1]
        assert_close(vectors, scipy.linalg.eigh(a, b, lower=lower)[1], 1e-10)


def test_integer_and_empty_systems():
    a = tl.constant([[2, 0], [1, 4]])
    assert_close(linalg.solve_triangular(a, [1, 1], lower=True), [0.5, 0.125])
    assert_close(linalg.lu_solve(linalg.lu_factor(a), [1, 1]), [0.5, 0.125])
    assert_gradient(lambda a: np.sum(linalg.solve_triangular(a, np.ones((3, 0)))), A, 0 * A)


def test_overwriting_is_only_a_permission():
    a, b = tl.constant(A), tl.constant(B)
    linalg.solve(a, b, overwrite_a=True, overwrite_b=True)
    assert_close(a, A)
    assert_close(b, B)


@pytest.mark.parametrize(
    ("f", "error"),
    [
        (lambda a: linalg.solve(a * np.nan, B), ValueError),
        (lambda a: linalg.solve(a, B[:2]), ValueError),
        (lambda a: linalg.solve(a, B, assume_a="nice"), ValueError),
        (lambda a: linalg.solve(-a, B, assume_a="pos"), np.linalg.LinAlgError),
        (lambda a: linalg.solve_triangular(0 * a, B), np.linalg.LinAlgError),
        (lambda a: linalg.solve_banded((1, 2), a, B), ValueError),
        (lambda a: linalg.cholesky(a[:2]), ValueError),
        (lambda a: linalg.expm(a[:2]), np.linalg.LinAlgError),
    ],
)
def test_bad_input_raises_what_scipy_raises(f, error):
    for a in (A, tl.constant(A)):
        with pytest.raises(error):
            f(a)


def test_lu_of_a_rectangle_is_refused_only_if_tracked():
    assert_close(linalg.lu_factor(tl.constant(A[:2]))[0], scipy.linalg.lu_factor(A[:2])[0])
    with pytest.raises(NoRuleError, match="not square"):
        tl.vjp(lambda a: linalg.lu_factor(a)[0], A[:2])


@pytest.mark.parametrize("pivots", [[0, 2], [-1, 1]])
def test_lu_solve_refuses_pivots_that_are_not_rows(pivots):
    with pytest.raises(ValueError, match="pivots"):
        linalg.lu_solve((np.eye(2), np.array(pivots)), tl.constant([1.0, 2.0]))


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [("f8", 1e200), ("f8", 1e-200), ("f8", 3e307), ("f4", 1e30), ("f4", 1e-30), ("c16", 1e250)],
)
def test_the_norm_of_a_vector_whose_squares_are_out_of_range(dtype, scale):
    direction = np.array([0.6, 0.8j if dtype == "c16" else -0.8], dtype)
    x, both = direction * scale, tl.value_and_grad(linalg.norm)
    for way in (both, tl.function(both, jit_compile=True)):
        value, gradient = way(x)
        assert_close(value / scale, 1, 1e-6)
        assert_close(gradient, direction, 1e-6)
    assert_close(tl.jvp(linalg.norm, (x,), (direction,))[1], 1, 1e-6)
    assert_close(tl.grad(lambda x: np.log(linalg.norm(x)))(x) * scale, direction, 1e-6)


@pytest.mark.parametrize("scale", [1e200, 1e-200])
def test_the_curvature_of_such_a_norm(scale):
    u = np.array([0.6, 0.8])
    assert_close(tl.hessian(linalg.norm)(u * scale) * scale, np.eye(2) - np.outer(u, u))


def test_each_example_of_a_norm_has_a_scale_of_its_own():
    scales = np.array([0, 1e-300, 1, 1e300, np.inf])
    lengths = tl.vmap(lambda x: linalg.norm(x, check_finite=False))(np.outer(scales, [3, 4]))
    np.testing.assert_allclose(lengths, 5 * scales, rtol=1e-15)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("a", [A, np.stack([A, A.T])], ids=["matrix", "stack"])
def test_cho_factor_fills_the_other_triangle_as_scipy_does(a, lower, overwrite):
    def factor(a):
        return linalg.cho_factor(a.copy("K"), lower, overwrite)

    for got, wanted in zip(factor(tl.constant(a)), factor(a), strict=True):
        assert_close(got, wanted)
    assert_gradient(lambda a: np.sum(factor(a)[0] * WEIGHTS), a)
