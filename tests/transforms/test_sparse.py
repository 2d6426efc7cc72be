"""`sparse_jacobian` and `sparse_hessian`, by example."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import optimize, sparse

import tapelib as tl
from tapelib.errors import ConversionError, InvalidTypeError, InvalidValueError, NoRuleError
from tapelib.transforms.sparse import derivatives, passes
from tests.support.numerical import assert_close, directional_derivative
from tests.support.unfollowed import as_plain

X = np.array([0.5, 1.5, 1.0, 2.5, 2.0, 0.75])


def bratu(u):
    padded = np.pad(u, 1)
    return padded[:-2] - 2 * u + padded[2:] + np.exp(u)


def bratu_jacobian(u):
    ones = np.ones(len(u) - 1)
    return sparse.diags_array([ones, np.exp(u) - 2, ones], offsets=[-1, 0, 1])


def five_point(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]


def with_boundary_rows(u):
    residual = u.copy()
    residual[1:-1, 1:-1] = five_point(u)
    return residual


def arrowhead(x):
    return np.concatenate([np.sum(x**2, keepdims=True), x[0] * x[1:]])


def by_differences(f, x):
    units = np.eye(x.size).reshape(x.size, *x.shape)
    return np.stack([directional_derivative(f, [x], [v])[0].ravel() for v in units], 1)


def stored(matrix):
    return sparse.csr_array((np.ones(matrix.nnz), matrix.indices, matrix.indptr), matrix.shape)


def spy_on(monkeypatch, name):
    """The results of all calls of that function."""
    results, original = [], getattr(derivatives, name)

    def spy(*args):
        results.append(original(*args))
        return results[-1]

    monkeypatch.setattr(derivatives, name, spy)
    return results


@pytest.fixture
def colours(monkeypatch):
    found = spy_on(monkeypatch, "colourings")
    return lambda: sum(part.passes for part in found[-1])


def loop_of_writes(x):
    y = np.zeros_like(x)
    for i in range(1, len(x)):
        y[i] = x[i] * x[i - 1]
    return y


def writes_through_views(x):
    y = x**2
    earlier = np.sin(y)
    y.reshape(2, 3).T[::2] = x[:4].reshape(2, 2)[::-1] ** 3
    return y + earlier[::-1]


def scattered(x):
    y = np.zeros_like(x, shape=3)
    np.add.at(y, [0, 2, 0, 2, 2], x[1:] ** 2)
    return y


def real_part_written(x):
    z = x[:3] * (1 + 2j)
    z.real = x[3:]
    return z


@pytest.mark.parametrize(
    "f",
    [
        bratu,
        arrowhead,
        loop_of_writes,
        writes_through_views,
        scattered,
        real_part_written,
        np.sort,
        np.cumsum,
        np.cumprod,
        np.gradient,
        lambda x: np.diff(x, 2) * np.roll(x, 2)[2:],
        lambda x: np.pad(x, 2, "reflect"),
        lambda x: np.convolve(x, [1, -2, 3], "same"),
        lambda x: np.convolve(x[:2], x[2:]),
        lambda x: np.array([[1.0, 2], [3, 4]]) @ x.reshape(2, 3),
        lambda x: np.einsum("ij,ij->i", x.reshape(3, 2), np.sin(x).reshape(3, 2)),
        lambda x: np.linalg.norm(x.reshape(2, 3), axis=0),
        lambda x: np.linalg.solve([[2.0, 1], [1, 3]], x.reshape(2, 3)),
        lambda x: np.linalg.det(np.concatenate([x, x[:2]]).reshape(2, 2, 2)),
        lambda x: np.lib.stride_tricks.sliding_window_view(x, 3).prod(1),
        lambda x: np.exp(1j * x[::2]),
        lambda x: x[0] ** 2,
        tl.recompute_grad(bratu),
    ],
)
def test_the_pattern_is_exact(f):
    jacobian, expected = tl.sparse_jacobian(f)(X), by_differences(f, X)
    assert type(jacobian) is sparse.csr_array and jacobian.has_canonical_format
    assert_close(jacobian.toarray(), expected, 1e-8)
    assert_close(stored(jacobian).toarray(), abs(expected) > 1e-8)


def test_a_tridiagonal_takes_three_colours(colours):
    u = np.linspace(0, 1, 10_000)
    assert abs(tl.sparse_jacobian(bratu)(u) - bratu_jacobian(u)).max() < 1e-14
    assert colours() == 3


@pytest.mark.parametrize("f", [five_point, with_boundary_rows, lambda u: five_point(np.pad(u, 1))])
@pytest.mark.parametrize("shape", [(3, 3), (4, 17), (17, 4), (20, 21), (30, 30)])
def test_a_five_point_stencil_takes_at_most_seven(f, shape, colours):
    u = np.random.default_rng(0).normal(size=shape)
    assert_close(tl.sparse_jacobian(f)(u) @ u.ravel(), f(u).ravel())
    assert colours() <= 7


@pytest.mark.parametrize(
    ("f", "most"),
    [(arrowhead, 3), (lambda x: x / x[0], 2), (lambda x: np.append(x, np.sum(x / x.sum())), 2)],
)
def test_full_rows_and_columns_take_few_passes(f, most, colours):
    x, v = np.random.default_rng(0).uniform(1, 2, (2, 8000))
    assert_close(tl.sparse_jacobian(f)(x) @ v, directional_derivative(f, [x], [v])[0], 1e-7)
    assert colours() <= most


@pytest.mark.parametrize("f", [np.cumsum, lambda x: x / x.sum(), np.fft.fft])
def test_a_huge_dense_jacobian_is_refused(f):
    with pytest.raises(InvalidValueError, match="limit of 30,000,000 entries"):
        tl.sparse_jacobian(f)(np.ones(20_000))


def test_the_rosenbrock_hessian(colours):
    x, v = np.random.default_rng(0).normal(size=(2, 8000))
    hessian = tl.sparse_hessian(
        lambda x: np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)
    )
    assert_close(hessian(x) @ v, optimize.rosen_hess_prod(x, v), 1e-10)
    assert colours() == 3


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x * x[::-1],
        lambda x: np.where(x > 0, x[::-1], x),
        lambda x: np.maximum(x, 0) + np.clip(x[::-1], 0.1, 9),
        lambda x: 0 * x[::-1] + x,
    ],
)
def test_values_hide_no_entry(f):
    jacobian = tl.sparse_jacobian(f)
    assert jacobian(np.zeros(6)).nnz == 12
    assert_close(jacobian(X).toarray(), by_differences(f, X), 1e-9)


def test_work_is_reused_only_for_the_same_structure(monkeypatch):
    patterns = spy_on(monkeypatch, "pattern_of")
    index = np.array([0, 1])
    jacobian = tl.sparse_jacobian(lambda x, scale: scale * (x[index] if x[0] > 0 else x[1:]))
    assert_close(jacobian(X, 0.0).toarray(), np.zeros((2, 6)))
    assert_close(jacobian(2 * X, scale=3.0).toarray(), 3 * np.eye(2, 6))
    assert len(patterns) == 1
    index[:] = 4, 2
    assert_close(jacobian(X, 1.0).toarray(), np.eye(6)[[4, 2]])
    assert_close(jacobian(-X, 1.0).toarray(), np.eye(6)[1:])
    assert_close(jacobian(-X[:3], 1.0).toarray(), np.eye(3)[1:])
    jacobian(X, 1.0)
    assert len(patterns) == 4
    jacobian(-X[:4], 1.0)
    index[:] = 0, 1
    jacobian(X, 1.0)
    assert len(patterns) == 6, "the oldest structure should have been dropped"


def test_threads_share_a_function():
    jacobian = tl.sparse_jacobian(bratu)
    points = [np.linspace(0, 1, 3 + k % 6) for k in range(18)]
    with ThreadPoolExecutor(3) as pool:
        for found, u in zip(pool.map(jacobian, points), points, strict=True):
            assert_close(found.toarray(), bratu_jacobian(u).toarray())


@pytest.mark.parametrize("given", [False, True])
def test_the_caller_owns_the_result_and_the_arguments(given):
    def f(x):
        x *= 2
        return x

    x, pattern = X.copy(), sparse.eye_array(6, format="csr")
    jacobian = tl.sparse_jacobian(f, sparsity=pattern if given else None)
    for spoilt in (pattern, jacobian(x)):
        spoilt.data[:] = spoilt.indices[:] = spoilt.indptr[:] = 0
    assert_close(jacobian(x).toarray(), 2 * np.eye(6))
    assert_close(x, X)


def test_arguments_and_results_of_every_kind():
    both = tl.sparse_jacobian(lambda t, y: {"a": t * y, "n": np.argmax(y)}, argnums=(0, 1))
    assert_close(both(2.0, [3.0, 4.0] * np.ones(2)).toarray(), [[3, 2, 0], [4, 0, 2], [0, 0, 0]])
    assert_close(tl.sparse_jacobian(lambda x: [x[1], x[1]])([1.0, 2.0]).toarray(), [[0, 1], [0, 1]])
    assert_close(tl.sparse_jacobian(np.ravel)(X.reshape(2, 3).T).toarray(), np.eye(6))
    assert tl.sparse_jacobian(bratu)(X.astype(np.float32)).dtype == np.float32
    assert tl.sparse_jacobian(np.sin)(tl.constant(X)).nnz == 6
    assert tl.sparse_jacobian(np.sin)(np.zeros(0)).shape == (0, 0)
    assert tl.sparse_jacobian(lambda x: np.ones(2))(X).shape == (2, 6)
    assert tl.sparse_hessian(np.sum)(X).nnz == 0
    with pytest.raises(InvalidTypeError, match="real inputs"):
        tl.sparse_hessian(lambda z: abs(z[0]))(X + 1j)
    with pytest.raises(InvalidTypeError, match="integer"):
        tl.sparse_jacobian(bratu)(np.arange(3))
    with pytest.raises(InvalidTypeError, match="scalar"):
        tl.sparse_hessian(bratu)(X)


def test_passes_go_in_chunks(monkeypatch):
    monkeypatch.setattr(passes, "CHUNK_ELEMENTS", 1)
    monkeypatch.setattr(passes, "rows_at_once", lambda *args: 2)
    for f in (bratu, arrowhead):
        assert_close(tl.sparse_jacobian(f)(X).toarray(), by_differences(f, X), 1e-8)


@pytest.mark.parametrize("given", [False, True])
def test_nan_and_inf_stay_in_place(given):
    sparsity = np.ones((3, 4)) if given else None
    jacobian = tl.sparse_jacobian(lambda x: np.diff(np.sqrt(x)), sparsity=sparsity)
    with np.errstate(invalid="ignore"):
        found = jacobian(np.array([0.0, 1.0, -1.0, 4.0])).toarray()
    assert_close(found, [[-np.inf, 0.5, 0, 0], [0, -0.5, np.nan, 0], [0, 0, np.nan, 0.25]])


BAND = abs(np.subtract.outer(range(6), range(6))) <= 1


@pytest.mark.parametrize(
    "kind", [np.asarray, np.ndarray.tolist, sparse.coo_matrix, sparse.csc_array, sparse.dia_array]
)
def test_a_given_pattern(kind):
    matrix = bratu_jacobian(X).toarray()
    jacobian = tl.sparse_jacobian(lambda x: matrix @ x, sparsity=kind(BAND))(X)
    assert jacobian.nnz == 16
    assert_close(jacobian.toarray(), matrix)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_does_not_pass_for_a_missing_entry(dtype):
    def f(x):
        return np.fft.irfft(np.fft.rfft(x))[:-1]

    jacobian = tl.sparse_jacobian(f, sparsity=sparse.eye_array(999, 1000))(np.ones(1000, dtype))
    assert_close(jacobian.data, np.ones(999), 1e-4)


def test_a_pattern_that_does_not_fit():
    for f in (bratu, lambda x: x + 1e-8 * x[0], lambda x: x + np.sqrt(x[0] - X[0])):
        with pytest.raises(InvalidValueError, match="lacks an entry in column 0"):
            tl.sparse_jacobian(f, sparsity=np.eye(6))(X)
    with pytest.raises(InvalidValueError, match="both triangles"):
        tl.sparse_hessian(lambda x: np.sum(np.diff(x) ** 2), sparsity=np.tril(BAND))(X)
    with pytest.raises(tl.errors.InvalidTypeError, match="argnums must be an integer"):
        tl.sparse_jacobian(bratu, BAND)(X)
    with pytest.raises(InvalidValueError, match=r"shape \(5, 6\), but .* \(6, 6\)"):
        tl.sparse_jacobian(bratu, sparsity=BAND[1:])(X)
    for bad in ([1, 0], [[1], [1, 0]], "band"):
        with pytest.raises(tl.errors.TapelibError, match="sparsity must be"):
            tl.sparse_jacobian(bratu, sparsity=bad)


def opaque(g, out, x):
    """A rule that nothing can differentiate."""
    return [as_plain(g) * np.cos(as_plain(x))]


@pytest.mark.parametrize(
    ("rules", "entries"),
    [
        ({"vjp": lambda g, out, x: [g * np.cos(x)]}, 16),
        ({"jvp": lambda t, out, x: t[0] * np.cos(x)}, 16),
        ({"vjp": opaque}, 36),
        ({"jvp": lambda t, out, x: opaque(t[0], out, x)[0]}, 36),
        ({"vjp": lambda g, out, x: [tl.stop_gradient(g) * np.cos(x)]}, 36),
    ],
)
def test_custom_rules_are_dense_unless_they_show_their_pattern(rules, entries):
    sine = tl.primitive(np.sin, **rules)

    def f(x):
        return arrowhead(sine(x))

    jacobian = tl.sparse_jacobian(f)(X)
    assert jacobian.nnz == entries
    assert_close(jacobian.toarray(), by_differences(f, X), 1e-8)


@pytest.mark.parametrize("rules", [{"vjp": opaque}, {"jvp": lambda t, *at: opaque(t[0], *at)[0]}])
def test_a_given_pattern_with_a_rule_for_one_mode(rules):
    sine = tl.primitive(np.sin, **rules)
    expected = by_differences(lambda x: arrowhead(np.sin(x)), X)
    jacobian = tl.sparse_jacobian(lambda x: arrowhead(sine(x)), sparsity=expected.round(6))(X)
    assert_close(jacobian.toarray(), expected, 1e-8)


def test_a_rule_may_branch_on_its_values():
    ordered = tl.primitive(np.sort, vjp=lambda g, out, x: [g[np.argsort(np.argsort(x))]])
    jacobian = tl.sparse_jacobian(ordered)
    for x in (X, -X):
        assert jacobian(x).nnz == 6
        assert_close(jacobian(x).toarray(), np.eye(6)[np.argsort(x)])


def test_a_function_without_rules_raises():
    with pytest.raises(NoRuleError, match="no derivative rule"):
        tl.sparse_jacobian(tl.primitive(np.sin))(X)


def test_all_entries_come_from_one_run_of_a_random_function():
    random = np.random.default_rng(0)
    jacobian = tl.sparse_jacobian(lambda x: random.normal() * arrowhead(x))(X).toarray()
    assert_close(jacobian / jacobian[0, 0], by_differences(arrowhead, X), 1e-9)


def test_a_derivative_or_batch_is_not_dropped():
    def total(x, scale=1.0):
        return tl.sparse_jacobian(lambda x: scale * x**2)(x).sum()

    for attempt in [
        lambda: tl.grad(total)(X),
        lambda: tl.grad(total, 1)(X, 2.0),
        lambda: tl.jvp(total, (X,), (X,)),
        lambda: tl.vmap(total)(X.reshape(2, 3)),
        lambda: tl.vmap(total, (None, 0))(X, X),
    ]:
        with pytest.raises(ConversionError, match="SciPy array"):
            attempt()
    assert_close(tl.grad(lambda x: x[0] * total(tl.stop_gradient(x)))(X)[0], 2 * X.sum())
    assert_close(tl.vmap(lambda a: a * total(X))(X), 2 * X.sum() * X)


@pytest.mark.parametrize("context", [tl.GradientTape, tl.debug.check_numerics])
def test_other_handlers_change_nothing(context):
    with context():
        jacobian = tl.sparse_jacobian(arrowhead)(X)
    assert jacobian.nnz == 16
    assert_close(jacobian.toarray(), by_differences(arrowhead, X), 1e-9)


def test_argnums_comes_second_as_in_jacobian():
    assert_close(tl.sparse_jacobian(np.multiply, 1)(X, 2 * X).toarray(), np.diag(X))
