"""`scipy.sparse` and its solvers under their own names."""

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse import csgraph, linalg

import tapelib as tl
from tapelib.errors import NoRuleError
from tests.support.numerical import assert_close, numerical_gradient
from tests.support.stock_scipy import X, check, check_transforms, table

pytestmark = pytest.mark.filterwarnings("ignore:the matrix subclass")

# SuperLU takes no other integers in SciPy 1.16.
ROWS = np.intc([0, 1, 2, 3, 0, 1, 3, 0, 2, 1, 1, 3])
COLUMNS = np.intc([0, 1, 2, 3, 1, 0, 2, 0, 3, 1, 3, 0])
FIXED = sparse.csr_array((X + 2 * np.equal(ROWS, COLUMNS), (ROWS, COLUMNS)))
FACTORS = linalg.splu(FIXED.tocsc())
FORMATS = ("bsr", "coo", "csc", "csr", "dia", "lil")


def coo(x):
    """With repeats."""
    return sparse.coo_array((x + 2 * np.equal(ROWS, COLUMNS), (ROWS, COLUMNS)), shape=(4, 4))


def csr(x):
    return sparse.csr_array(coo(x))


def matrix(x):
    return sparse.csc_matrix((x + 2 * np.equal(ROWS, COLUMNS), (ROWS, COLUMNS)))


def chain(x):
    return sparse.diags([-x[:5], 3 + x[6:] + np.arange(6), -x[:5]], [-1, 0, 1], format="csr")


def dense(*matrices):
    return [m.toarray() for m in matrices]


def by_elements(x):
    k = sparse.lil_matrix((5, 5))
    for n in range(4):
        k[n, n] += x[n]
        k[np.ix_([n, n + 1], [n, n + 1])] += x[n + 4] * np.array([[1, -1], [-1, 1]])
    k[0, :] = 0
    k[0, 0] = 1
    return linalg.spsolve(k.tocsr(), x[7:])


def changed_in_place(x):
    a, b, c = FIXED.copy(), FIXED.copy(), csr(x)
    a.data[:3] = x[:3]
    b.data = b.data * x[:10]
    c *= x[0]
    c.setdiag(x[4:8])
    c[0, 1] = x[3] ** 2
    c += a
    return a @ x[:4], b.T @ x[:4], c.toarray()


def with_a_zero(x):
    """The entry is zero here, but has a derivative."""
    a = sparse.diags(x[:4] - X[:4]).tocsr() + sparse.csr_array(np.outer(x[:4] - X[:4], x[4:8]))
    a.eliminate_zeros()
    return a @ x[8:]


def laplacian(x):
    weights = matrix(x) + matrix(x).T
    return (sparse.diags(np.asarray(weights.sum(axis=1)).ravel()) - weights) @ x[:4]


def matrix_free(x):
    operator = linalg.LinearOperator((4, 4), lambda v: 4 * v + x[:4] * np.roll(v, 1))
    return linalg.gmres(operator, x[4:8], rtol=1e-13)[0]


def preconditioned(x):
    guide = linalg.LinearOperator((4, 4), linalg.spilu(matrix(x)).solve)
    return linalg.bicgstab(matrix(x), x[:4], M=guide, rtol=1e-13)[0]


def modes(x, **options):
    values, vectors = linalg.eigsh(chain(x), 2, v0=np.ones(6), **options)
    return values, vectors**2


def truncated(x):
    u, s, vh = linalg.svds(x.reshape(3, 4) + 1j * x[:4], 1)
    return u * s @ vh


TRACEABLE = (
    lambda x: linalg.svds(sparse.csr_array(x.reshape(4, 3)), 2, return_singular_vectors=False),
    truncated,
    lambda x: (FIXED @ x[:4], x[:4] @ FIXED, FIXED.dot(x.reshape(4, 3)), x.reshape(3, 4) @ FIXED.T),
    lambda x: (sparse.dia_matrix(FIXED) * x[:4], x[:4] * sparse.coo_matrix(FIXED), X[:4] @ coo(x)),
    lambda x: (csr(x) * (1 + 2j)) @ (x[:4] + 1j),
    lambda x: dense(*[coo(x).asformat(name) for name in FORMATS]),
    lambda x: dense(*[matrix(x).asformat(name).T.tocsr() for name in FORMATS]),
    lambda x: (csr(x).data, matrix(x).data, coo(x).data, chain(x).todia().data[1]),
    lambda x: sparse.csr_matrix((x[:4], [0, 2, 1, 1], [0, 2, 4]), shape=(2, 3)) @ x[:3],
    lambda x: dense(sparse.csc_array(x.reshape(3, 4)), sparse.csr_matrix(csr(x), dtype=complex)),
    lambda x: dense(sparse.diags([x[0], -2.0, 1.0], [-1, 0, 2], (4, 5)), sparse.diags_array(x)),
    lambda x: dense(
        sparse.spdiags(x.reshape(2, 6), [0, 1], 6, 6),
        sparse.dia_array((x.reshape(3, 4), [0, -1, 2]), (4, 4)),
    ),
    lambda x: dense(sparse.kron(coo(x), FIXED[:2]), sparse.kron(np.eye(2), matrix(x), "csr")),
    lambda x: dense(sparse.kronsum(csr(x), chain(x)), sparse.kron(x[None, :2], sparse.eye(2))),
    lambda x: dense(sparse.bmat([[matrix(x), x[:4, None]], [FIXED[:1], None]], format="csc")),
    lambda x: dense(sparse.hstack([csr(x), FIXED]), sparse.vstack([matrix(x), np.ones((1, 4))])),
    lambda x: dense(sparse.block_diag([coo(x), [[x[0]]], FIXED]), sparse.triu(coo(x), 1)),
    lambda x: dense(coo(x) + FIXED.T, FIXED - matrix(x), sum([csr(x), csr(x**2).T]), -coo(x)),
    lambda x: dense(x[0] * FIXED, FIXED * x[1], csr(x) / x[2], 2 * matrix(x), sparse.eye(3) * x[0]),
    lambda x: dense(csr(x) @ coo(x), matrix(x) * FIXED, FIXED.T @ sparse.diags(x[:4]) @ FIXED),
    lambda x: dense(csr(x) * csr(x).T, matrix(x).multiply(FIXED), FIXED.multiply(x[:4, None])),
    lambda x: dense(
        abs(csr(x) * -2), coo(x).power(3), csr(x).sin(), matrix(x) ** 2, (csr(x) * 1j).conj()
    ),
    lambda x: (csr(x) + x[:4], np.eye(4) - csr(x), np.asarray(matrix(x) + np.eye(4))),
    lambda x: dense(
        csr(x)[1:, ::2], csr(x)[[0, 0, 3]][:, [1, 0]], matrix(x)[np.ix_([1, 3], [0, 3])]
    ),
    lambda x: (
        csr(x)[1, 1],
        csr(x)[2, 0],
        csr(x)[[0, 1], [1, 1]],
        matrix(x).diagonal(1),
        coo(x).trace(),
    ),
    lambda x: (coo(x).sum(), csr(x).sum(0), csr(x).mean(axis=1), matrix(x).sum(axis=0).A1),
    lambda x: (np.asarray(matrix(x).todense() * matrix(x).todense()), csr(x).todense()),
    lambda x: dense(coo(x).reshape(2, 8), csr(x).copy().astype(complex)),
    lambda x: linalg.norm(csr(x)),
    by_elements,
    changed_in_place,
    with_a_zero,
    laplacian,
    lambda x: (linalg.spsolve(csr(x), x[:4]), linalg.spsolve(matrix(x), x.reshape(4, 3))),
    lambda x: (
        linalg.spsolve(FIXED, x[:4] + 1j),
        linalg.spsolve(csr(x) * 1j + FIXED, [1, 0, 0, 2]),
    ),
    lambda x: [linalg.splu(matrix(x) * (1 + 1j)).solve(x[:4], trans) for trans in "NTH"],
    lambda x: (
        linalg.factorized(matrix(x))(x[:4]),
        FACTORS.solve(x[:4]),
        FACTORS.solve(x[4:8], "T"),
    ),
    lambda x: linalg.spsolve_triangular(sparse.tril(csr(x), format="csr"), x[:4]),
    lambda x: linalg.cg(chain(x), x[:6], x0=x[6:], rtol=1e-13)[0],
    lambda x: linalg.cg(chain(x).toarray(), x[:6], M=sparse.diags(1 / x[:6]), rtol=1e-13)[0],
    lambda x: linalg.gmres(coo(x) * (1 + 1j), x[:4], rtol=1e-13)[0],
    matrix_free,
    lambda x: [csgraph.laplacian(csr(x), True).toarray(), csgraph.laplacian(np.outer(x, x), True)],
    modes,
    lambda x: modes(x, M=sparse.diags(x[:6]).tocsc(), sigma=0.0),
    lambda x: linalg.eigsh(chain(x), 3, which="SA", return_eigenvectors=False),
    lambda x: linalg.expm_multiply(-csr(x) / 4, x[:4]),
    lambda x: linalg.expm_multiply(0.2j * csr(x), x[:8].reshape(4, 2), 0, x[0], 3, True),
)


@table(*TRACEABLE, preconditioned)
def test_value_and_derivatives(program):
    check(program)


@table(*TRACEABLE)
def test_traced_and_batched(program):
    check_transforms(program)


def test_a_tracked_matrix_is_scipys_own():
    def f(x):
        a, b = matrix(x) @ matrix(x), csr(x) + FIXED
        assert (type(a), type(b), b.shape, b.nnz) == (
            sparse.csc_matrix,
            sparse.csr_array,
            (4, 4),
            10,
        )
        return a.sum()

    assert_close(tl.grad(f)(X), numerical_gradient(f, X), 1e-9)


def test_machine_code():
    def f(x):
        return np.sum(linalg.spsolve(csr(x), FIXED @ x[:4]) ** 2)

    assert_close(tl.function(tl.grad(f), jit_compile=True)(X), numerical_gradient(f, X), 1e-8)


def test_the_backward_pass_and_a_loop_reuse_the_factors(monkeypatch):
    calls, splu = [], linalg.splu
    tl.grad(lambda x: linalg.spsolve(csr(x), x[:4])[0])(X)
    monkeypatch.setattr(linalg, "splu", lambda *a, **k: calls.append(1) or splu(*a, **k))

    def f(x):
        u = x[:4]
        for _ in range(5):
            u = linalg.spsolve(csr(x), u)
        return u @ u

    tl.grad(f)(X)
    assert len(calls) == 1


def test_a_matrix_that_changes_after_its_product():
    def f(x):
        a = FIXED.copy()
        y = a @ x[:4]
        a.data[:], a.indices[:] = 0, 0
        return y @ y

    assert_close(tl.grad(f)(X), numerical_gradient(f, X), 1e-9)


def test_a_sparse_jacobian_sees_through_products():
    n = 20_000
    difference = sparse.diags([-1.0, 1.0], [0, 1], (n - 1, n), "csr")

    def f(u):
        return (difference.T @ sparse.diags(1 + u[1:] ** 2) @ difference) @ u

    u, v = np.random.default_rng(0).normal(size=(2, n))
    found = tl.sparse_jacobian(f)(u)
    assert found.nnz == 3 * n - 2
    assert_close(found @ v, (f(u + 1e-5 * v) - f(u - 1e-5 * v)) / 2e-5, 1e-6)


def test_eigenvalues_that_repeat():
    def modes(p):
        return linalg.eigsh(sparse.diags(p * np.array([1.0, 2, 2, 9, 9, 9])), 3, which="SA")

    assert_close(tl.jvp(lambda p: modes(p)[0], (1.0,), (1.0,))[1], [1, 2, 2], 1e-9)
    assert_close(tl.grad(lambda p: modes(p)[0].sum() + modes(p)[1][0, 0] ** 2)(1.0), 5, 1e-9)
    assert np.isnan(tl.grad(lambda p: modes(p)[1][:, 1].sum())(1.0))


def test_a_solve_that_did_not_converge_has_no_derivative():
    with pytest.raises(ValueError, match="cg did not converge"):
        tl.grad(lambda x: linalg.cg(chain(x), x[:6], maxiter=1)[0].sum())(X)


@pytest.mark.parametrize(
    ("f", "name"),
    [
        (lambda x: linalg.lsqr(csr(x), x[:4])[0].sum(), "lsqr"),
        (lambda x: linalg.spilu(matrix(x)).solve(X[:4]).sum(), "spilu"),
        (lambda x: np.sum(x[:4, None] * matrix(x).sum(axis=0)), r"np\.matrix"),
    ],
)
def test_what_has_no_rule_is_named(f, name):
    with pytest.raises((NoRuleError, tl.errors.ConversionError), match=name):
        tl.grad(f)(X)
