"""`numpy.linalg` where it is hard: singular matrices, repeated values, zeros and deficient rank."""

import itertools

import numpy as np
import pytest

import tapelib as tl
from tapelib.errors import NoRuleError
from tapelib.plumbing import nest
from tests.support.depth import DEEP, some_of
from tests.support.numerical import assert_close, directional_derivative, numerical_gradient

la = np.linalg


def normal(*shape, seed=0, kind=float):
    real, imaginary = np.random.default_rng(seed).normal(size=(2, *shape))
    return real + 1j * imaginary if kind is complex else real


def with_values(values, rows=None, kind=float):
    """A matrix with these singular values. Without `rows` it is Hermitian, and they may be < 0."""
    size = len(values)
    right = la.qr(normal(size, size, seed=1, kind=kind)).Q
    left = right if rows is None else la.qr(normal(rows, size, seed=2, kind=kind)).Q
    return left * values @ right.conj().T


def gradients(f, x):
    return [tl.jacobian(f, mode=mode)(x) for mode in ("forward", "reverse")]


def curvatures(f, x):
    """The second derivative along two fixed directions, in each nesting of the two modes."""
    v, w = normal(*x.shape, seed=3), normal(*x.shape, seed=4)
    slopes = [lambda x: np.sum(tl.grad(f)(x) * v), lambda x: tl.jvp(f, (x,), (v,))[1]]
    by_forward = [tl.jvp(slope, (x,), (w,))[1] for slope in slopes]
    return by_forward + [np.sum(tl.grad(slope)(x) * w) for slope in slopes]


def check_gradient(f, x, tolerance=1e-7):
    for gradient in gradients(f, x):
        assert_close(gradient, numerical_gradient(f, x, 1e-4), tolerance)


def check_two_orders(f, x):
    check_gradient(f, x)
    v, w = normal(*x.shape, seed=3), normal(*x.shape, seed=4)
    [expected] = directional_derivative(
        lambda x: directional_derivative(f, [x], [v])[0], [x], [w], 1e-3
    )
    assert_close(curvatures(f, x), [expected] * 4, 1e-5)


def leibniz(a):
    total = 0
    for columns in itertools.permutations(range(len(a))):
        sign = (-1) ** sum(i > j for i, j in itertools.combinations(columns, 2))
        total = total + sign * np.prod(a[range(len(a)), columns])
    return total


@pytest.mark.parametrize(
    "values", [[3, 2, 1, 0], [3, 2, 0, 0], [3, 0, 0, 0], [0] * 4, [2, 1, 1e-9, 1e-9]]
)
def test_det_is_a_polynomial_at_every_rank(values):
    def derivatives(f):
        found = []
        for order in range(4):
            found.append(tl.grad(f)(a))
            v = normal(4, 4, seed=order)
            if order % 2:
                f = lambda x, f=f, v=v: np.sum(tl.grad(f)(x) * v)  # noqa: E731
            else:
                f = lambda x, f=f, v=v: tl.jvp(f, (x,), (v,))[1]  # noqa: E731
        return found

    a = with_values(values, 4)
    assert_close(derivatives(la.det), derivatives(leibniz), 1e-11)


def test_det_of_a_stack_with_a_singular_and_an_unused_nan_matrix():
    stack = np.array([[[1, 2], [2, 4]], [[1, 2], [3, 4]], [[np.nan, 1], [1, 1]]])
    with np.errstate(invalid="ignore"):
        found = gradients(lambda x: np.sum(la.det(x)[:2]), stack)
    assert_close(found, [[[[4, -2], [-2, 1]], [[4, -3], [-2, 1]], [[0, 0], [0, 0]]]] * 2)


def test_cofactors_survive_a_determinant_that_underflows():
    assert_close(tl.grad(la.det)(1e-200 * np.eye(2)) * 1e200, np.eye(2))


def test_det_of_a_singular_complex_matrix():
    base, direction = with_values([2, 1, 0], 3, complex), normal(3, 3, seed=5, kind=complex)
    check_two_orders(lambda x: np.real(la.det(base + x * direction) * (1 + 2j)), np.zeros((3, 3)))


@pytest.mark.parametrize("triangle", "LU")
def test_eigh_ignores_the_triangle_that_it_does_not_read(triangle):
    a = np.array([[2.0, np.nan], [1.0, 2.0]])
    expected = np.array([[0.5, 0], [1, 0.5]])
    if triangle == "U":
        a, expected = a.T, expected.T
    assert_close(gradients(lambda x: la.eigh(x, triangle)[0][1], a), [expected] * 2)
    assert_close(gradients(lambda x: la.eigvalsh(x, triangle)[1], a), [expected] * 2)


@pytest.mark.parametrize("base", [np.diag([2.0, 2, 2, 5]), with_values([0, 0, 1, 3], kind=complex)])
def test_a_simple_eigenpair_is_smooth_beside_a_tie(base):
    def f(x):
        w, v = la.eigh(base + x * (1 + 1j if np.iscomplexobj(base) else 1))
        return abs(v[:, 3] @ [1, 2, 3, 4]) ** 2 + w[3] ** 2

    check_two_orders(f, np.zeros((4, 4)))
    check_two_orders(lambda x: la.eigvalsh(base + x)[3] ** 2, np.zeros((4, 4)))


@pytest.mark.parametrize(
    ("values", "shape"),
    some_of(list(itertools.product([[3, 1, 1], [3, 0, 0]], [(3, 3), (5, 3), (3, 5)])), 2),
)
def test_a_simple_singular_triple_is_smooth_beside_a_tie(values, shape):
    def f(x):
        u, s, vh = la.svd(x)
        return np.sum(s[0] * np.outer(u[:, 0], vh[0]) * normal(*shape))

    a = with_values(values, max(shape))
    check_two_orders(f, a if a.shape == shape else a.T)


def test_a_simple_vector_of_eig_is_right_beside_a_tie():
    def f(x):
        w, v = la.eig(x)
        return np.real(v[:, np.argmax(w.real)] @ [1, 2, 3]) ** 2

    check_gradient(f, np.array([[1.0, 0, 2], [0, 1, 1], [0, 0, 4]]))


SPECTRA = {
    "eigh": lambda x: la.eigh((x + x.T) / 2)[0],
    "eigvalsh": lambda x: la.eigvalsh((x + x.T) / 2),
    "eigvals": la.eigvals,
    "svd": lambda x: la.svd(x)[1],
    "svdvals": la.svdvals,
    "hermitian svd": lambda x: la.svd((x + x.T) / 2, hermitian=True)[1],
}


@pytest.mark.parametrize("name", SPECTRA)
@pytest.mark.parametrize("a", [2 * np.eye(3), with_values([2, 2, 5])])
def test_symmetric_functions_of_tied_values(name, a):
    found = gradients(lambda x: np.real(np.sum(SPECTRA[name](x) ** 3)), a)
    assert_close(found, [3 * a @ a] * 2, 1e-11)


CURVED = {"cubes": lambda w: w**3, "at its minimum": lambda w: (w - 1) ** 2}


# By default the spectra take turns at the two functions.
@pytest.mark.parametrize(
    ("name", "curved"),
    [
        (name, curved)
        for row, name in enumerate(SPECTRA)
        for column, curved in enumerate(CURVED)
        if DEEP or row % 2 == column
    ],
)
def test_curvature_at_a_tie(name, curved):
    check_two_orders(lambda x: np.sum(CURVED[curved](SPECTRA[name](x))).real, np.eye(2))


def test_curvature_at_a_zero_singular_value():
    def f(x):
        return np.sum(la.svdvals(x) ** 2)

    assert_close(tl.hessian(f)(np.diag([2.0, 0])).reshape(4, 4), 2 * np.eye(4))
    assert_close(tl.hessian(f)(np.eye(3, 2) * [2, 0]).reshape(6, 6), 2 * np.eye(6))


@pytest.mark.parametrize("a", [2 * np.eye(3), with_values([2, 2, 5])])
def test_a_matrix_function_by_way_of_tied_vectors(a):
    def by_eigh(x):
        w, v = la.eigh(x)
        return np.sum(v * np.exp(w) @ v.T * normal(3, 3))

    def by_svd(x):
        u, s, vh = la.svd(x)
        return np.sum(u * np.exp(s) @ vh * normal(3, 3))

    check_gradient(by_eigh, a)
    check_gradient(by_svd, a)


@pytest.mark.parametrize("values", [[2.0, 2, 2], [2.0, 2, 5]])
@pytest.mark.parametrize("weights", [normal(3, 3), np.diag([1, 0], 1)])
def test_a_matrix_function_by_way_of_eig_at_a_tie(values, weights):
    def f(x):
        w, v = la.eig(x)
        return np.sum(v * np.exp(w) @ la.inv(v) * weights)

    w = np.array(values)
    gaps = np.where(w[:, None] == w, np.inf, w[:, None] - w)
    slopes = (np.exp(w[:, None]) - np.exp(w)) / gaps + np.isinf(gaps) * np.exp(w)
    assert_close(gradients(f, np.diag(values)), [weights * slopes] * 2)


@pytest.mark.parametrize("decompose", [la.eigh, la.eig, lambda x: la.svd(x)[1:]])
def test_a_tied_vector_by_itself_has_no_derivative(decompose):
    for gradient in gradients(lambda x: decompose(x)[1][0, 1].real, np.eye(2)):
        assert np.isnan(gradient[0, 1] + gradient[1, 0])


def test_a_defective_matrix_gives_nan():
    found = gradients(lambda x: np.sum(la.eigvals(x) ** 2), np.array([[1.0, 1], [0, 1]]))
    assert np.isnan(found).all()


def test_phase_invariant_uses_are_right_where_the_pivot_is_zero():
    base = np.diag([1, 2, 4 + 0j])

    def f(x):
        a = base + x * (1 + 2j)
        vectors = [la.eigh(a)[1][:, 1], la.svd(a)[0][:, 1], la.svd(a)[2][1]]
        return sum(abs(v @ [1, 2j, 3]) ** 2 for v in vectors)

    check_two_orders(f, np.zeros((3, 3)))


def test_the_null_vector_of_a_singular_or_a_wide_matrix():
    for a in (with_values([3, 1, 0], 3), normal(2, 3)):
        check_two_orders(lambda x: (la.svd(x)[2][-1] @ [1, 2, 3]) ** 2, a)


def test_several_vectors_that_only_complete_a_basis_have_no_derivative():
    for gradient in gradients(lambda x: la.svd(x)[0][0, -1], normal(4, 2)):
        assert np.isnan(gradient).all()


@pytest.mark.parametrize("scale", [1e-170, 1e170])
def test_singular_vectors_of_a_very_small_or_large_matrix(scale):
    def f(x):
        u, _, vh = la.svd(x, full_matrices=False)
        return (u @ vh)[0, 1]

    a = normal(3, 2)
    assert_close(np.multiply(gradients(f, a * scale), scale), [numerical_gradient(f, a)] * 2, 1e-8)


def test_qr_is_right_in_the_columns_before_a_dependent_one():
    a = normal(4, 3)
    a[:, 1] = 2 * a[:, 0]
    check_gradient(lambda x: la.qr(x).Q[:, 0] @ [1, 2, 3, 4] + la.qr(x, "r")[0, 2], a)
    for gradient in gradients(lambda x: la.qr(x).Q[0, 1], a):
        assert np.isnan(gradient[:, :2]).all()


def test_the_first_columns_of_a_complete_qr_that_skips_a_reflection():
    check_gradient(lambda x: (la.qr(x, "complete").Q[:, 1] @ [1, 2, 3]) ** 2, np.eye(3, 2))


def test_raw_qr_is_refused():
    with pytest.raises(NoRuleError, match="raw"):
        tl.grad(lambda x: np.sum(la.qr(x, "raw")[0]))(normal(2, 2))


@pytest.mark.parametrize("rcond", [None, 1e-6])
def test_pinv_and_lstsq_at_equal_singular_values(rcond):
    def f(x):
        return la.pinv(x, rcond)[0, 1] + la.lstsq(x, [1.0, 2, 3], rcond)[0][0]

    check_two_orders(f, np.eye(3, 2))


def test_pinv_and_lstsq_along_matrices_of_deficient_rank():
    def f(x):
        a = x[:4] @ x[4:].T
        solution, _, _, s = la.lstsq(a, x[:4, 0] + np.arange(4), 1e-13)
        return la.pinv(a, 1e-13)[0, 1] + solution[1] + s[0]

    check_two_orders(f, normal(7, 2))


@pytest.mark.parametrize("values", [[2, 2, 0.5, 0.5], [2, 1, 0, 0]])
def test_pinv_that_drops_values_follows_them_to_second_order(values):
    check_two_orders(lambda x: np.sum(la.pinv(x, 0.4) * normal(4, 5)), with_values(values, 5))


@pytest.mark.parametrize(
    "a", [normal(4, 2), np.ones((4, 2)), normal(4, 5), np.eye(4, 2, dtype=int)]
)
@pytest.mark.parametrize("b", [normal(4), normal(4, 2).astype(np.float32)])
def test_all_four_results_of_lstsq(a, b):
    for got, expected in zip(la.lstsq(tl.constant(a), b), la.lstsq(a, b), strict=True):
        assert_close(got, expected, 1e-12)
        assert got.dtype == expected.dtype


@pytest.mark.parametrize(
    ("shape", "ord"),
    [((3,), ord) for ord in (None, 0, 1, 2, 3, 0.5, np.inf, -np.inf)]
    + [((2, 3), ord) for ord in (None, "fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)],
)
def test_every_norm_is_flat_at_zero(shape, ord):
    assert_close(gradients(lambda x: la.norm(x, ord), np.zeros(shape)), np.zeros((2, *shape)))


def test_a_zero_row_among_others_and_a_zero_entry():
    x = np.array([[3.0, 4], [0, 0], [0, -2]])
    found = gradients(lambda x: np.sum(la.norm(x, axis=1)), x)
    assert_close(found, [[[0.6, 0.8], [0, 0], [0, -1]]] * 2)
    check_two_orders(lambda x: la.norm(x, 4), np.array([0.0, 1, -2]))


def test_the_order_of_a_vector_norm_has_a_derivative():
    for ord in (1.0, 2.0, 2.5):
        check_gradient(lambda p: la.norm(tl.constant([0.0, 3, -4]), p), np.array(ord))


def test_the_spectral_norm_splits_a_tie_evenly():
    assert_close(gradients(lambda x: la.norm(x, 2), np.eye(2)), [np.eye(2) / 2] * 2)


@pytest.mark.parametrize("p", [None, 1, "fro"])
def test_cond_of_a_singular_matrix_is_infinite_and_spoils_no_other(p):
    stack = np.array([[[1.0, 0], [0, 0]], [[0, 0], [0, 0]], [[1, 2], [3, 5]]])
    assert_close(la.cond(tl.constant(stack), p), la.cond(stack, p))
    expected = numerical_gradient(lambda x: la.cond(x, p), stack[2], 1e-5)
    for gradient in gradients(lambda x: la.cond(x, p)[2], stack):
        assert_close(gradient, [np.zeros((2, 2)), np.zeros((2, 2)), expected], 1e-7)
    for gradient in gradients(lambda x: la.cond(x, p), stack[0]):
        assert not np.isfinite(gradient).all()


SQUARE = [la.det, la.eig, la.eigh, la.eigvalsh, la.qr, la.svd, la.svdvals, la.pinv, la.norm]


@pytest.mark.parametrize("f", SQUARE)
@pytest.mark.parametrize("shape", [(0, 0), (0, 2, 2)])
def test_empty_matrices_and_stacks(f, shape):
    x = np.zeros(shape)
    outputs, pullback = tl.vjp(f, x)
    assert pullback(outputs)[0].shape == shape
    tangents = nest.leaves(tl.jvp(f, (x,), (x,))[1])
    assert [t.shape for t in tangents] == [y.shape for y in nest.leaves(f(x))]


@pytest.mark.parametrize("f", [*SQUARE, la.cond, lambda a: la.matrix_power(a, 3)])
def test_integer_matrices_act_as_in_numpy(f):
    a = np.array([[2, 1], [1, 3]])
    for got, expected in zip(*map(nest.leaves, (f(tl.constant(a)), f(a))), strict=True):
        assert_close(got, expected)
        assert got.dtype == expected.dtype


@pytest.mark.parametrize("f", [*SQUARE[:-1], la.cond, lambda a: la.matrix_power(a, 2)])
def test_a_vector_is_numpys_error(f):
    with pytest.raises(la.LinAlgError):
        f(tl.constant([1.0, 2.0]))


def test_dot_of_stacks_pairs_each_matrix_with_each():
    a, b = normal(2, 2, 3), normal(4, 3, 2, seed=1)
    value, tangent = tl.jvp(lambda a: np.dot(a, b), (a,), (a**2,))
    assert_close(value, np.einsum("ijk,lkm->ijlm", a, b))
    assert_close(tangent, np.einsum("ijk,lkm->ijlm", a**2, b))
