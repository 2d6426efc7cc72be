"""A large solve under a tape factorises once."""

import numpy as np
import pytest

import tapelib as tl
from tapelib.ops.linalg import factors

RANDOM = np.random.default_rng(0)
A, CHANGE = RANDOM.normal(size=(2, 70, 70)) + 20 * np.eye(70)
B = RANDOM.normal(size=70)


def loss(a, b=B):
    return np.sum(np.abs(np.linalg.solve(a, b)) ** 2) / 2


def exact_gradient(a, b=B):
    x = np.linalg.solve(a, b)
    return -np.outer(np.linalg.solve(a.conj().T, x), x.conj())


@pytest.mark.skipif(not factors.numpys_lapack("dgetrf"), reason="NumPy has another LAPACK")
@pytest.mark.parametrize("a", [A, A.T, A + 1j * CHANGE])
def test_the_backward_pass_factorises_nothing(a, monkeypatch):
    wanted, calls, call = exact_gradient(a), [], factors._call
    monkeypatch.setattr(factors, "IN_USE", {})
    monkeypatch.setattr(factors, "_call", lambda *args: calls.append(args[0]) or call(*args))
    np.testing.assert_allclose(tl.grad(loss)(a), wanted, rtol=1e-9)
    assert calls == ["getrf", "getrs", "getrs"]


@pytest.mark.parametrize("b", [B * (1 + 2j), B.astype(np.float32), np.arange(70)])
def test_right_sides_of_other_dtypes(b):
    np.testing.assert_allclose(tl.grad(loss)(A, b), exact_gradient(A, b).real, rtol=1e-9)


def test_a_singular_matrix_raises_as_in_numpy():
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        tl.grad(loss)(np.ones((70, 70)))


def test_a_pullback_that_is_batched_traced_or_differentiated_later():
    x, pullback = tl.vjp(lambda a: np.linalg.solve(a, B), A)
    wanted = [-np.outer(np.linalg.solve(A.T, g), x) for g in CHANGE[:2]]
    np.testing.assert_allclose(tl.vmap(pullback)(CHANGE[:2])[0], wanted, rtol=1e-9)
    np.testing.assert_allclose(tl.function(pullback)(CHANGE[0])[0], wanted[0], rtol=1e-9)
    np.testing.assert_allclose(tl.jvp(pullback, (B,), (CHANGE[0],))[1][0], wanted[0], rtol=1e-9)


def test_a_second_derivative_on_one_tape():
    a = tl.constant(A)
    with tl.GradientTape(persistent=True) as tape:
        tape.watch(a)
        along = np.sum(tape.gradient(loss(a), a) * CHANGE)
    wanted = (exact_gradient(A + 1e-5 * CHANGE) - exact_gradient(A - 1e-5 * CHANGE)) / 2e-5
    np.testing.assert_allclose(tape.gradient(along, a).numpy(), wanted, rtol=1e-5, atol=1e-12)


def test_recomputation_gives_the_same():
    def looped(a):
        return (
            tl.scan(lambda total, _: (total + loss(a), None), 0.0, length=4, checkpoints=2)[0] / 4
        )

    for f in (tl.recompute_grad(loss), looped):
        np.testing.assert_allclose(tl.grad(f)(A), exact_gradient(A), rtol=1e-9)
