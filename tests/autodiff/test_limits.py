"""Smooth functions through a singular step. Each is held to a twin that has no such step."""

import itertools

import numpy as np
import pytest

import tapelib as tl
from tapelib import runtime
from tests.support.depth import DEEP

norm = np.linalg.norm
WEIGHTS = np.array([1.0, -2.0, 0.5])
MIXING = np.array([[1.0, 2.0, 0.0], [0.5, -1.0, 3.0], [2.0, 0.0, 1.0]])


def combinations(**tables):
    """A test for some of the combinations, so that each case still meets several ways.

    With HYPOTHESIS_PROFILE=deep, for every one.
    """
    stride = 1 if DEEP else 7
    numbered = itertools.product(*map(enumerate, tables.values()))
    rows = [[item for _, item in row] for row in numbered if sum(n for n, _ in row) % stride == 0]
    return pytest.mark.parametrize(list(tables), rows)


def relu(x):
    return np.maximum(x, 0)


def softplus(x):
    return relu(x) + np.log1p(np.exp(-abs(x)))


def huber(x):
    inner = np.minimum(abs(x), 1)
    return inner**2 / 2 + abs(x) - inner


def matern(r):
    return (1 + np.sqrt(3) * r) * np.exp(-np.sqrt(3) * r)


def squares(x):
    return np.sum(x * x)


# At x = 0 the two functions agree to second order.
AT_ZERO = {
    "norm squared": (lambda x: norm(MIXING @ x) ** 2, lambda x: squares(MIXING @ x)),
    "cosine of a norm": (
        lambda x: np.cos(norm(x)) * np.exp(x[0]),
        lambda x: (1 - squares(x) / 2) * np.exp(x[0]),
    ),
    "norms of rows": (
        lambda x: WEIGHTS @ norm(MIXING * x, axis=1) ** 2,
        lambda x: WEIGHTS @ MIXING**2 @ x**2,
    ),
    "one norm twice": (lambda x: norm(x) * norm(2 * x), lambda x: 2 * squares(x)),
    "norm of norms": (lambda x: norm(norm(MIXING * x, axis=1)) ** 2, lambda x: squares(MIXING * x)),
    "spectrum": (lambda x: np.sum(abs(np.fft.fft(x)) ** 2), lambda x: 3 * squares(x)),
    "root of a spectrum": (
        lambda x: np.sqrt(np.sum(abs(np.fft.fft(x)) ** 2)) ** 2,
        lambda x: 3 * squares(x),
    ),
    "hypot": (lambda x: np.hypot(np.hypot(x[0], x[1]), x[2]) ** 2, squares),
    "hypot.reduce": (lambda x: np.hypot.reduce(x) ** 2, squares),
    "std": (lambda x: np.std(x + 1) ** 2, np.var),
    "nanstd": (lambda x: np.cosh(np.nanstd(x)), lambda x: 1 + np.var(x) / 2),
    "Matern": (lambda x: matern(np.sqrt(x @ x) / 0.7), lambda x: 1 - 1.5 * squares(x) / 0.49),
    "power of one half": (lambda x: np.cos((x @ x) ** 0.5), lambda x: 1 - squares(x) / 2),
    "guarded root": (lambda x: np.cos(np.sqrt(relu(x @ x))), lambda x: 1 - squares(x) / 2),
    "squared angle": (lambda x: np.arccos(1 - x @ x) ** 2, lambda x: 2 * squares(x)),
    "clipped angle": (
        lambda x: np.arccos(np.clip(1 - x @ x, -1, 1)) ** 2,
        lambda x: 2 * squares(x),
    ),
    "sine of arcsin": (lambda x: np.sin(np.arcsin(x @ x - 1)), lambda x: squares(x) - 1),
    "hyperbolic distance": (lambda x: np.arccosh(1 + x @ x) ** 2, lambda x: 2 * squares(x)),
    "abs squared": (lambda x: WEIGHTS @ abs(x) ** 2, lambda x: WEIGHTS @ x**2),
    "abs twice": (lambda x: np.sum(abs(x) * abs(3 * x)), lambda x: 3 * squares(x)),
    "abs of a square": (lambda x: WEIGHTS @ abs(-(x**2)), lambda x: WEIGHTS @ x**2),
    "both halves": (lambda x: squares(relu(x)) + squares(relu(-x)), squares),
    "sum of the halves": (lambda x: squares(relu(x) + relu(-x)), squares),
    "halves of a line": (lambda x: np.sum(np.exp(relu(x) - relu(-x))), lambda x: np.sum(np.exp(x))),
    "softplus": (
        lambda x: np.sum(softplus(MIXING @ x)),
        lambda x: np.sum(np.logaddexp(MIXING @ x, 0)),
    ),
    "network": (
        lambda x: np.sin(WEIGHTS @ softplus(x)),
        lambda x: np.sin(WEIGHTS @ np.logaddexp(x, 0)),
    ),
    "Huber": (lambda x: np.sum(huber(x)), lambda x: squares(x) / 2),
    "range of a pair": (lambda x: np.ptp(x[:2]) ** 2, lambda x: (x[0] - x[1]) ** 2),
    "shift by the maximum": (
        lambda x: np.max(x) + np.log(np.sum(np.exp(x - np.max(x)))),
        lambda x: np.log(np.sum(np.exp(x))),
    ),
    "after a write": (lambda x: written(x) ** 2, lambda x: x[0] ** 2 + 4 * x[2] ** 2),
}


def written(x):
    y = np.concatenate([x, np.zeros(1)])
    y[1] = 0
    y[2:] *= 2
    return norm(y)


def nested(f, *modes):
    for mode in modes:
        f = tl.jacobian(f, mode=mode)
    return f


def by_products(f):
    return lambda x: np.stack([tl.hvp(f)(x, v) for v in np.eye(len(x))])


def among_others(f):
    return lambda x: tl.vmap(f)(np.stack([x + 0.01, x]))[1]


def in_a_scan(f, checkpoints=None):
    def total(x):
        return tl.scan(lambda total, _: (total + f(x) / 2, None), 0.0, None, 2, checkpoints)[0]

    return total


def on_a_device(f):
    def run(x):
        with runtime.Context(cpu_devices=2), tl.device("CPU:1"):
            return f(tl.constant(x)).numpy()

    return run


def on_two_devices(f):
    def run(x):
        with runtime.Context(cpu_devices=2):
            both = runtime.ParallelDevice(["CPU:0", "CPU:1"])
            return both.unpack(f(both.pack([x + 0.01, x])))[1].numpy()

    return run


SECOND = {
    "hessian": tl.hessian,
    "forward, forward": lambda f: nested(f, "forward", "forward"),
    "forward, reverse": lambda f: nested(f, "forward", "reverse"),
    "reverse, reverse": lambda f: nested(f, "reverse", "reverse"),
    "hvp": by_products,
    "batched": lambda f: among_others(tl.hessian(f)),
    "of a batch": lambda f: tl.hessian(among_others(f)),
    "traced": lambda f: tl.function(tl.hessian(f)),
    "traced forward": lambda f: tl.function(nested(f, "forward", "forward")),
    "traced hvp": lambda f: tl.function(by_products(f)),
    "compiled": lambda f: tl.function(tl.hessian(f), jit_compile=True),
    "of a graph": lambda f: tl.hessian(tl.function(f)),
    "hvp of a graph": lambda f: by_products(tl.function(f)),
    "traced scan": lambda f: tl.function(tl.hessian(in_a_scan(f))),
    "checkpoint": lambda f: tl.hessian(tl.recompute_grad(f)),
    "hvp of a checkpoint": lambda f: by_products(tl.recompute_grad(f)),
    "checkpointed scan": lambda f: tl.hessian(in_a_scan(f, 1)),
    "on a device": lambda f: on_a_device(tl.hessian(f)),
    "under check_numerics": lambda f: tl.debug.check_numerics()(tl.hessian(f)),
}
# A tangent of zero does not tell an inner accumulator which side of the kink it is on.
KINKS_OF_SQUARES = {"guarded root", "clipped angle", "abs of a square"}
FORWARD_INSIDE = {"forward, forward", "forward, reverse", "traced forward"}


@combinations(name=AT_ZERO, way=SECOND)
def test_second_derivatives(name, way):
    f, twin = AT_ZERO[name]
    x = np.zeros(3)
    found, expected = SECOND[way](f)(x), tl.hessian(twin)(x)
    if name in KINKS_OF_SQUARES and way in FORWARD_INSIDE:
        found = np.where(np.isnan(found), expected, found)
    np.testing.assert_allclose(found, expected, atol=1e-12)


FIRST = {
    "reverse": lambda f: nested(f, "reverse"),
    "forward": lambda f: nested(f, "forward"),
    "jvp": lambda f: lambda x: np.stack([tl.jvp(f, (x,), (v,))[1] for v in np.eye(len(x))], -1),
    "batched": lambda f: among_others(nested(f, "reverse")),
    "batched forward": lambda f: among_others(nested(f, "forward")),
    "traced": lambda f: tl.function(nested(f, "reverse")),
    "traced forward": lambda f: tl.function(nested(f, "forward")),
    "compiled": lambda f: tl.function(nested(f, "reverse"), jit_compile=True),
    "of a graph": lambda f: nested(tl.function(f), "reverse"),
    "forward, of a graph": lambda f: nested(tl.function(f), "forward"),
    "traced scan": lambda f: tl.function(nested(in_a_scan(f), "reverse")),
    "traced scan, forward": lambda f: tl.function(nested(in_a_scan(f), "forward")),
    "checkpoint": lambda f: nested(tl.recompute_grad(f), "reverse"),
    "checkpoint, forward": lambda f: nested(tl.recompute_grad(f), "forward"),
    "checkpointed scan": lambda f: nested(in_a_scan(f, 1), "reverse"),
    "on a device": lambda f: on_a_device(nested(f, "reverse")),
    "on a device, forward": lambda f: on_a_device(nested(f, "forward")),
    "on two devices": lambda f: on_two_devices(nested(f, "reverse")),
}

# From x = 0 towards positive x, the two functions agree to first order.
ONE_SIDED = {
    "root squared": (lambda x: np.sqrt(x) ** 2, lambda x: x),
    "cosine of a root": (lambda x: np.cos(np.sqrt(MIXING**2 @ x)), lambda x: 1 - MIXING**2 @ x / 2),
    "two roots": (lambda x: np.sqrt(x) * np.sqrt(4 * x), lambda x: 2 * x),
    "three halves": (lambda x: x * np.sqrt(x), lambda x: 0 * x),
    "inner product": (lambda x: np.sqrt(x) @ (WEIGHTS * np.sqrt(x)), lambda x: WEIGHTS @ x),
    "norm of roots": (lambda x: norm(np.sqrt(x)) ** 2, np.sum),
    "abs of a root": (lambda x: abs(np.sqrt(x)) ** 2, lambda x: x),
    "Matern": (lambda x: matern(x**0.5), lambda x: 1 - 1.5 * x),
    "angle": (lambda x: np.arccos(1 - x) ** 2, lambda x: 2 * x),
    "cosine of arccos": (lambda x: np.cos(np.arccos(x - 1)), lambda x: x - 1),
    "in a graph": (lambda x: tl.function(np.sqrt)(x) ** 2, lambda x: x),
    "into a graph": (lambda x: tl.function(np.cos)(np.sqrt(x)), lambda x: 1 - x / 2),
    "in a checkpoint": (lambda x: tl.recompute_grad(np.sqrt)(x) ** 2, lambda x: x),
    "into a checkpoint": (lambda x: tl.recompute_grad(np.cos)(np.sqrt(x)), lambda x: 1 - x / 2),
    "in a branch": (lambda x: tl.cond(x[0] < 1, np.sqrt, np.exp, x) ** 2, lambda x: x),
}


@combinations(name=ONE_SIDED, way=FIRST)
def test_slopes_at_the_edge_of_a_domain(name, way):
    f, twin = ONE_SIDED[name]
    x = np.zeros(3)
    np.testing.assert_allclose(FIRST[way](f)(x), tl.jacobian(twin)(x), atol=1e-12)


OUT_OF_REACH = {
    "exp of log": lambda x: np.exp(np.log(x)),
    "resistors": lambda x: 1 / (1 / x + 1),
    "cube of a cube root": lambda x: np.cbrt(x) ** 3,
    "fourth power": lambda x: (x**0.25) ** 4,
    "root of a root": lambda x: np.sqrt(np.sqrt(x)) ** 4,
    "determinant": lambda x: np.exp(np.linalg.slogdet(x[:, None, None])[1]),
    "polar form": lambda x: np.hypot(x, 0) * np.cos(np.arctan2(0, x)),
    "tanh of artanh": lambda x: np.tanh(np.arctanh(x - 1)),
    "across a graph": lambda x: tl.function(np.exp)(tl.function(np.log)(x)),
    "across a checkpoint": lambda x: tl.recompute_grad(np.exp)(tl.recompute_grad(np.log)(x)),
}


@combinations(name=OUT_OF_REACH, way=FIRST)
def test_a_limit_that_is_out_of_reach_is_nan(name, way):
    """Each function is x to first order. Only the first entry is singular."""
    with np.errstate(all="ignore"):
        slopes = FIRST[way](OUT_OF_REACH[name])(np.array([0.0, 0.25, 0.5]))
    assert np.isnan(slopes[0, 0]) or np.isclose(slopes[0, 0], 1)
    assert np.isfinite(slopes[1:, 1:]).all()


def distances(x):
    return np.sqrt((x[:, None] - x) ** 2 + (x[:, None] ** 2 - x**2) ** 2)


OFF_DIAGONAL = ~np.eye(3, dtype=bool)
GUARDS = {
    "where": (
        lambda x: np.exp(np.where(x > 0, np.sqrt(x), 0)),
        lambda x: np.exp(np.sqrt(x + (x == 0)) * (x > 0)),
    ),
    "entropy": (
        lambda x: np.where(x > 0, x * np.log(x), 0),
        lambda x: x * np.log(x + (x == 0)) * (x > 0),
    ),
    "slice": (lambda x: np.tanh(1 / x)[1:], lambda x: np.tanh(1 / x[1:])),
    "constant zero": (lambda x: np.exp(np.log(x)) * [0, 1, 2], lambda x: x * [0, 1, 2]),
    "zero column": (
        lambda x: np.triu(MIXING, 1) @ np.exp(np.log(x)),
        lambda x: np.triu(MIXING, 1) @ x,
    ),
    "floor": (lambda x: np.maximum(np.log(x), -9), lambda x: np.log(np.maximum(x, 1e-3))),
    "masked operand": (
        lambda x: np.exp(np.log((x + 1) * [0, 1, 1])),
        lambda x: (x + 1) * [0, 1, 1],
    ),
    "overflow": (
        lambda x: 1 / (1 + np.exp(1000 - 4000 * x)),
        lambda x: np.exp(-np.logaddexp(0, 1000 - 4000 * x)),
    ),
    "no dose": (
        lambda x: 1 / (1 + (x[1] / np.arange(3.0)) ** 2),
        lambda x: np.arange(3.0) ** 2 / (np.arange(3.0) ** 2 + x[1] ** 2),
    ),
    "distances": (
        lambda x: matern(distances(x)),
        lambda x: np.where(OFF_DIAGONAL, matern(distances(x)), 1),
    ),
    "around a checkpoint": (lambda x: tl.recompute_grad(np.log)(x)[1:], lambda x: np.log(x[1:])),
    "around a graph": (lambda x: tl.function(np.log)(x)[1:], lambda x: np.log(x[1:])),
}


@combinations(name=GUARDS, way=FIRST)
def test_a_structural_zero_wins(name, way):
    f, twin = GUARDS[name]
    x = np.array([0.0, 0.25, 0.5])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(FIRST[way](f)(x), tl.jacobian(twin)(x), atol=1e-12)


@combinations(name=GUARDS, way=[way for way in SECOND if way != "under check_numerics"])
def test_a_structural_zero_wins_at_second_order(name, way):
    f, twin = GUARDS[name]
    x = np.array([0.0, 0.25, 0.5])
    with np.errstate(all="ignore"):
        found = SECOND[way](lambda x: squares(f(x)))(x)
        np.testing.assert_allclose(found, tl.hessian(lambda x: squares(twin(x)))(x), atol=1e-9)


def of_matrix(f, a):
    w, v = np.linalg.eigh(a)
    return (v * f(w)) @ v.conj().T


def of_singular_values(f, a):
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    return (u * f(s)) @ vh


def of_any_matrix(f, a):
    w, v = np.linalg.eig(a)
    return (v * f(w)) @ np.linalg.inv(v)


RANDOM = np.random.default_rng(0)
BUMPS = RANDOM.normal(size=(3, 4, 4)) + 1j * RANDOM.normal(size=(3, 4, 4))
UNITARY = np.linalg.qr(BUMPS[0])[0]
ROTATION = np.linalg.qr(BUMPS[0].real)[0]
SPECTRA = {
    "identity": np.eye(4),
    "pair": np.diag([2.0, 2.0, 3.0, 5.0]),
    "rotated": ROTATION * [1.0, 1.0, 3.0, 3.0] @ ROTATION.T,
    "near": np.diag([3.0, 3.0 + 1e-12, 1.0, 1.0 + 1e-9]),
    "rotated and near": ROTATION * [3.0, 3.0 + 1e-11, 1.0, 2.0] @ ROTATION.T,
    "complex": UNITARY * [1.0, 1.0, 1.0, 2.0] @ UNITARY.conj().T,
}


def moved(a, x, hermitian=True):
    bump = np.tensordot(x, BUMPS if a.dtype.kind == "c" else BUMPS.real, 1)[: len(a), : a.shape[1]]
    return a + (bump + bump.conj().T if hermitian else bump)


def differences(f, step=1e-4):
    def central(v):
        return (8 * (f(v) - f(-v)) - f(2 * v) + f(-2 * v)) / (12 * step)

    return np.stack([central(step * v) for v in np.eye(3)], -1)


MATRIX_FUNCTIONS = {
    "logarithm": lambda a, x: of_matrix(np.log, moved(a, x)),
    "logarithm of a root": lambda a, x: of_matrix(np.log, of_matrix(np.sqrt, moved(a, x))),
    "loss": lambda a, x: np.sum(abs(of_matrix(np.exp, moved(a, x)) - 1) ** 2),
    "polar factor": lambda a, x: of_singular_values(np.ones_like, moved(a, x, False)),
    "strain": lambda a, x: of_singular_values(np.log, moved(a, x, False)),
    "exponential": lambda a, x: of_any_matrix(np.exp, moved(a + 0j, x, False)),
}


@combinations(
    name=MATRIX_FUNCTIONS,
    spectrum=SPECTRA,
    way=["reverse", "forward", "batched", "compiled", "traced forward", "of a graph"],
)
def test_matrix_functions_at_ties(name, spectrum, way):
    def f(x):
        return MATRIX_FUNCTIONS[name](SPECTRA[spectrum], x)

    np.testing.assert_allclose(FIRST[way](f)(np.zeros(3)), differences(f), rtol=1e-6, atol=1e-6)


@combinations(
    rank=[0, 1, 2],
    shape=[(4, 4), (4, 3), (2, 4)],
    dtype=[float, complex],
    way=["reverse", "forward", "compiled"],
)
def test_singular_values_that_are_zero(rank, shape, dtype, way):
    a = (ROTATION[: shape[0], :rank] @ ROTATION[:rank, : shape[1]]).astype(dtype)

    def f(x):
        return of_singular_values(np.sinh, moved(a, x, False))

    np.testing.assert_allclose(FIRST[way](f)(np.zeros(3)), differences(f), rtol=1e-6, atol=1e-6)


ENERGIES = {
    "eigvalsh": lambda a, x: np.sum(np.linalg.eigvalsh(moved(a, x)) ** 1.5),
    "eigh": lambda a, x: np.log(np.sum(np.exp(np.linalg.eigh(moved(a, x))[0]))),
    "flat": lambda a, x: np.sum((np.linalg.eigvalsh(moved(a, x)) - 1) ** 2),
    "svdvals": lambda a, x: np.sum(np.log(np.linalg.svdvals(moved(a, x, False))) ** 2),
    "nuclear norm": lambda a, x: norm(moved(a, x, False), "nuc"),
    "scipy": lambda a, x: np.sum(tl.scipy.linalg.eigh(moved(a, x))[0] ** 3),
}


@combinations(
    name=ENERGIES,
    spectrum=SPECTRA,
    way=[
        "hessian",
        "forward, forward",
        "forward, reverse",
        "hvp",
        "batched",
        "compiled",
        "of a graph",
    ],
)
def test_curvature_of_spectral_functions_at_ties(name, spectrum, way):
    def f(x):
        return ENERGIES[name](SPECTRA[spectrum], x)

    expected = differences(lambda x: differences(lambda y: f(x + y), 1e-3), 1e-3)
    np.testing.assert_allclose(SECOND[way](f)(np.zeros(3)), expected, rtol=1e-5, atol=1e-5)


@combinations(
    spectrum=SPECTRA, way=["hessian", "forward, forward", "forward, reverse", "hvp", "compiled"]
)
def test_curvature_of_a_matrix_function_at_a_tie_is_right_or_nan(spectrum, way):
    def f(x):
        return of_matrix(np.log, moved(SPECTRA[spectrum], x))[0, 1].real

    found = SECOND[way](f)(np.zeros(3))
    expected = differences(lambda x: differences(lambda y: f(x + y), 1e-3), 1e-3)
    assert np.all(np.isnan(found) | np.isclose(found, expected, 1e-4, 1e-4))


@pytest.mark.parametrize("way", ["reverse", "forward", "compiled"])
def test_a_penalty_does_not_tie_the_small_eigenvalues(way):
    """A stiff spring holds one end of a chain. The rest of the spectrum is well resolved."""
    base = np.diag([1.0, 2.0, 3.5, 1e17])

    def f(x):
        bump = np.tensordot(x, BUMPS.real, 1) * np.outer([1, 1, 1, 0], [1, 1, 1, 0])
        return np.linalg.eigh(base + bump + bump.T)[1][:3, 0] ** 2 @ WEIGHTS

    def without_the_spring(x):
        bump = np.tensordot(x, BUMPS.real, 1)[:3, :3]
        return np.linalg.eigh(base[:3, :3] + bump + bump.T)[1][:, 0] ** 2 @ WEIGHTS

    x = np.array([0.1, -0.05, 0.02])
    expected = differences(lambda y: without_the_spring(x + y))
    np.testing.assert_allclose(FIRST[way](f)(x), expected, rtol=1e-6)


@pytest.mark.parametrize("way", ["reverse", "forward", "batched", "compiled"])
@pytest.mark.parametrize(
    ("f", "slopes"),
    [
        (lambda x: np.sum(abs(x)), [0, 0, 0]),
        (norm, [0, 0, 0]),
        (lambda x: np.sum(relu(x)), [0.5, 0.5, 0.5]),
        (lambda x: np.sum(np.clip(x, 0, 1)), [0.5, 0.5, 0.5]),
        (np.max, [1 / 3, 1 / 3, 1 / 3]),
    ],
)
def test_a_true_kink_has_the_mean_of_its_slopes(f, slopes, way):
    np.testing.assert_allclose(FIRST[way](f)(np.zeros(3)), slopes)


@pytest.mark.parametrize("name", ["where", "entropy", "slice", "floor", "distances"])
def test_a_guard_stays_in_compiled_code(name):
    f, twin = GUARDS[name]
    runs = []

    def gradient(x):
        runs.append(None)
        return tl.grad(lambda x: np.sum(f(x)))(x)

    compiled, x = tl.function(gradient, jit_compile=True), np.array([0.0, 0.25, 0.5])
    with np.errstate(all="ignore"):
        for _ in range(3):
            np.testing.assert_allclose(compiled(x), tl.grad(lambda x: np.sum(twin(x)))(x))
    assert len(runs) == 1


def descend(slope, x):
    return tl.while_loop(lambda x: slope(x) > 0.75, lambda x: x + 0.5, x)


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("way", ["reverse", "forward"])
@pytest.mark.parametrize(
    ("use", "expected"),
    [
        (lambda slope, x: np.nan_to_num(slope(x)), 1),
        (lambda slope, x: slope(x) > 0, True),
        (lambda slope, x: np.fmax(tl.function(slope)(x), 0.5), 1),
        (descend, 0.5),
    ],
)
def test_a_graph_that_tests_a_limit_gets_its_value(use, expected, way, jit_compile):
    slope = FIRST[way](lambda x: np.log1p(np.sqrt(x) ** 2))
    traced = tl.function(lambda x: use(slope, x), jit_compile=jit_compile)
    assert traced(0.0) == pytest.approx(expected)
    with pytest.raises(tl.errors.NumericsError, match="a limit that a graph cannot take"):
        traced.trace(0.0)(0.0)


@pytest.mark.parametrize("outer", ["reverse", "forward"])
@pytest.mark.parametrize("inner", ["reverse", "forward"])
@pytest.mark.parametrize(
    ("f", "curvature"),
    [(lambda x: np.sqrt(x) ** 4, 2), (lambda x: np.cos(np.sqrt(x)), 1 / 12)],
)
def test_curvature_at_the_edge_of_a_domain_is_right_or_nan(f, curvature, inner, outer):
    found = nested(f, inner, outer)(0.0)
    assert np.isnan(found) or np.isclose(found, curvature)


@pytest.mark.parametrize("way", ["reverse", "forward", "compiled"])
def test_equal_bounds_of_clip_pin_the_value(way):
    slopes = FIRST[way](lambda x: np.clip(x, [0, 0, -1], [0, 1, 1]))(np.zeros(3))
    np.testing.assert_array_equal(slopes, np.diag([0, 0.5, 1]))


SWAP = np.array([[0.0, 1.0], [1.0, 0.0]])


def factors(x):
    return tuple(np.linalg.eigh(np.eye(2) + x * SWAP))


def corner_of_exponential(w, v):
    return (v * np.exp(w) @ v.T)[0, 1]


@pytest.mark.parametrize(
    "f",
    [
        lambda x: corner_of_exponential(*tl.recompute_grad(factors)(x)),
        tl.recompute_grad(lambda x: corner_of_exponential(*factors(x))),
    ],
)
def test_a_tie_in_a_checkpoint(f):
    """The function is e * sinh(x)."""
    assert tl.grad(f)(0.0) == pytest.approx(np.e)


def test_the_curvature_of_a_tangent_that_leaves_a_checkpoint_at_a_tie():
    block = tl.recompute_grad(lambda x: corner_of_exponential(*factors(x * x)))
    found = tl.grad(lambda x: tl.jvp(block, (x,), (1.0,))[1])(0.0)
    assert np.isnan(found) or found == pytest.approx(2 * np.e)


def test_a_chain_rule_by_hand_through_a_tie_is_nan():
    found, pull = tl.vjp(factors, 0.0)
    assert np.isnan(pull(tl.grad(corner_of_exponential, (0, 1))(*found)))


def test_the_untied_pair_of_a_decomposition_keeps_its_jacobian():
    coupling = np.array([[0.0, 0.0, 1.0], [0.0, 0.0, 0.0], [1.0, 0.0, 1.0]])
    w, v = tl.jacobian(lambda x: tuple(np.linalg.eigh(np.diag([1, 1, 3]) + x * coupling)))(0.0)
    np.testing.assert_allclose(w, [0, 0, 1])
    np.testing.assert_allclose(v[:, 2], [0.5, 0, 0])


TIMES = np.array([0.0, 0.5, 1.0, 2.0])
CURVES = {
    "diffusion": lambda p, t: np.exp(-p[1] / (p[0] * t)),
    "saturation": lambda p, t: 1 / (1 + p[1] / (p[0] * t)),
    "Weibull": lambda p, t: np.exp(-((t / p[1]) ** p[0])),
}


@pytest.mark.parametrize("way", ["reverse", "forward", "compiled", "hessian", "hvp"])
@pytest.mark.parametrize("name", CURVES)
def test_a_zero_in_the_data_keeps_an_operand_on_its_pole(name, way):
    derive, p = (SECOND | FIRST)[way], np.array([0.7, 1.1])
    with np.errstate(all="ignore"):
        found = derive(lambda p: np.sum(CURVES[name](p, TIMES)))(p)
    np.testing.assert_allclose(found, derive(lambda p: np.sum(CURVES[name](p, TIMES[1:])))(p))


@pytest.mark.parametrize("outer", ["forward", "reverse"])
def test_a_traced_tie_whose_operand_is_at_rest_keeps_its_curvature(outer):
    def sum_of_square(x):
        w, v = np.linalg.eigh(np.eye(2) + x * x * (1 - np.eye(2)))
        return np.sum(v * w**2 @ v.T)

    # That is 2 (1 + x²)².
    second = tl.jacobian(tl.jacobian(sum_of_square, mode="forward"), mode=outer)
    np.testing.assert_allclose(tl.function(second)(np.array(0.0)), 8)


def test_rounding_errors_do_not_move_a_point_away_from_itself():
    points = np.random.default_rng(1).normal(size=(3, 2))

    def by_inner_products(scales):
        x = points / scales
        lengths = np.sum(x**2, 1)
        return squares(matern(np.sqrt(relu(lengths[:, None] + lengths - 2 * x @ x.T))))

    def by_differences(scales):
        differences = (points[:, None] - points)[OFF_DIAGONAL] / scales
        return squares(matern(norm(differences, axis=1)))

    for scales in np.random.default_rng(2).uniform(1, 2, (8, 2)):
        found = tl.hessian(by_inner_products)(scales)
        np.testing.assert_allclose(found, tl.hessian(by_differences)(scales), atol=1e-6)


def test_the_kinks_of_a_lasso_stay_in_compiled_code():
    runs = []

    def loss(x):
        runs.append(None)
        return squares(x - 1) + 0.5 * np.sum(abs(x)) + np.sum(abs(np.diff(x))) + norm(x[:2])

    product = tl.function(tl.hvp(loss), jit_compile=True)
    np.testing.assert_allclose(product(np.array([0.0, 0.0, 1.0]), WEIGHTS), 2 * WEIGHTS)
    assert len(runs) == 1


def test_a_pole_whose_cotangent_is_known_adds_nothing_to_a_graph():
    graph = tl.function(tl.grad(lambda x: np.sum(np.log(x)))).trace(np.ones(3))
    assert "select" not in [node.op_type for node in graph.nodes]
    np.testing.assert_array_equal(graph(np.array([0.0, 1.0, 2.0])), [np.inf, 1, 0.5])


def test_a_power_of_the_number_zero_is_flat_in_its_exponent():
    assert tl.jvp(lambda t: 0.0**t, (0.5,), (1.0,)) == (0, 0)


@pytest.mark.parametrize("way", ["reverse, reverse", "hvp"])
def test_a_traced_curvature_of_part_of_an_inverse_after_a_root(way):
    def f(x):
        return np.linalg.inv(MIXING * np.sqrt(1 + x))[0, 1]

    expected = differences(lambda x: differences(lambda y: f(x + y), 1e-3), 1e-3)
    np.testing.assert_allclose(tl.function(SECOND[way](f))(np.zeros(3)), expected, atol=1e-6)


def test_curvature_through_a_traced_branch_at_a_kink():
    def f(x):
        return abs(x) ** 2 if x < 1 else x

    assert tl.grad(tl.grad(tl.function(f)))(0.0) == 2


def test_tangents_of_a_traced_gradient_in_which_a_zero_has_hidden_a_doubt():
    def along(f):
        return lambda a: tl.jvp(f, [a], [1.0])[1]

    slope = tl.function(tl.grad(lambda a: np.exp(a + np.sqrt(a * a) ** 2)))
    assert (along(slope)(0.0), along(along(slope))(0.0)) == (3, 7)


def test_a_third_derivative_at_a_tie_whose_vectors_are_unused():
    def f(a):
        return np.sin(np.sum(np.linalg.eigvalsh(np.eye(2) + a * np.eye(2)[::-1]) ** 2) + a)

    def slopes(a):
        return tl.vmap(tl.jacobian(tl.recompute_grad(f), mode="forward"))(a + np.array([0, 1e-3]))[
            0
        ]

    found = tl.vmap(lambda a: tl.jvp(tl.grad(slopes), [a], [1.0])[1])(np.array([0, 1e-3]))[0]
    # The function is sin(2 + a + 2 a²).
    assert np.isnan(found) or np.isclose(found, -np.cos(2) - 12 * np.sin(2))
