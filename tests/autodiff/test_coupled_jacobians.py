"""The diagonal blocks of a Jacobian are right also where the rows or components meet."""

import numpy as np
import pytest

import tapelib as tl
from tapelib import runtime
from tapelib.autodiff.reverse import jacobians
from tests.support.numerical import assert_close, directional_derivative

ROWS = np.random.default_rng(0).uniform(0.5, 1.5, (4, 4))
WEIGHTS = np.random.default_rng(1).normal(size=(4, 4))


def softmax(x, axis):
    return np.exp(x) / np.sum(np.exp(x), axis, keepdims=True)


def by_columns(x):
    y = np.zeros_like(x)
    y[:, 0] = x[:, 1] * x[:, 2]
    y[..., 1:] = np.sin(x[:, :-1])
    return y


def with_first_row(x):
    y = x * x
    y[:] += x[0]
    return y


def opaque(f):
    return tl.custom_gradient(lambda x: (f(x), lambda g: tl.vjp(f, x)[1](g)[0]))


APART = [
    lambda x: np.tanh(x @ WEIGHTS) @ WEIGHTS[:, :3],
    lambda x: (WEIGHTS @ x.T).T * x,
    lambda x: softmax(x, 1),
    lambda x: np.einsum("bi,bj,jk->bik", x, x, WEIGHTS),
    lambda x: np.cumsum(x.reshape(-1, 2) ** 2, 1).reshape(len(x), 4),
    lambda x: np.stack([np.concatenate([x, x * x], 1)] * 2, 1),
    lambda x: np.linalg.inv(x.reshape(-1, 2, 2) + 3 * np.eye(2)),
    lambda x: tl.vmap(lambda row: np.outer(row, row))(x) * 1j,
    by_columns,
    lambda x: x[:, [0, 0, 3]] ** 2,
]
APART_UNDECLARED = [
    opaque(np.sin),
    tl.function(lambda x: softmax(x, 1)),
    lambda x: x[np.arange(len(x)), :3] ** 2,
]
COUPLED = [
    lambda x: (x - x.mean(0)) / x.std(0),
    lambda x: softmax(x, 0),
    lambda x: x * x.T,
    lambda x: x @ x,
    lambda x: WEIGHTS @ x**2,
    lambda x: x * x[::-1],
    lambda x: x * np.roll(x, 1, 0),
    lambda x: x * x[:, 0],
    lambda x: x * np.cumsum(x, 0),
    lambda x: x * x.reshape(2, 8).T.reshape(4, 4),
    lambda x: np.stack(list(x.T * x)),
    lambda x: np.linalg.inv(x + 3 * np.eye(4)),
    lambda x: np.fft.fft(x * x, axis=0),
    with_first_row,
    opaque(lambda x: x * x[[0, 1, 2, 2]]),
    tl.function(lambda x: x - x.mean(0)),
]


def batch_jacobian(f, x):
    with tl.GradientTape() as tape:
        tape.watch(x := tl.constant(x))
        y = f(x)
    return tape.batch_jacobian(y, x)


def numerical_blocks(f, x):
    units = np.eye(x.size).reshape(*x.shape, *x.shape)
    slopes = [[directional_derivative(f, [x], [v])[0] for v in row] for row in units]
    return np.stack([np.stack([slope[i] for slope in row], -1) for i, row in enumerate(slopes)])


@pytest.mark.parametrize("f", [*APART, *APART_UNDECLARED, *COUPLED])
def test_batch_jacobian_gives_the_diagonal_blocks(f):
    expected = numerical_blocks(f, ROWS)
    assert_close(batch_jacobian(f, ROWS), expected, 1e-6)
    assert_close(tl.function(lambda x: batch_jacobian(f, x))(ROWS), expected, 1e-6)
    assert_close(tl.vmap(lambda x: batch_jacobian(f, x))(ROWS[None])[0], expected, 1e-6)


@pytest.mark.parametrize("mixed", [lambda x: np.mean(x, 0), lambda x: x[[0, 0, 0, 0]]])
def test_the_blocks_are_differentiable_where_the_coupling_is_zero_for_now(mixed):
    def total(w):
        return np.sum(batch_jacobian(lambda x: x + w * mixed(x), ROWS))

    assert_close(tl.grad(total)(0.0), 4.0)


def test_coupled_rows_go_in_chunks(monkeypatch):
    monkeypatch.setattr(jacobians, "CHUNK_ELEMENTS", 500)
    for f in (COUPLED[0], COUPLED[-1]):
        assert_close(batch_jacobian(f, ROWS), numerical_blocks(f, ROWS), 1e-6)


@pytest.mark.parametrize(
    ("f", "around"),
    [
        *[(f, around) for f in APART for around in ("plain", "traced")],
        *[(f, around) for f in APART_UNDECLARED for around in ("plain", "batched")],
    ],
)
def test_rows_that_keep_apart_share_their_seeds(f, around, monkeypatch):
    asked, blocks = [], jacobians._blocks
    monkeypatch.setattr(jacobians, "_blocks", lambda *args: asked.append(args[3]) or blocks(*args))
    run, x = lambda x: batch_jacobian(f, x), np.tile(ROWS, (5, 1))
    if around == "batched":
        run, x = tl.vmap(run), np.stack([x, x + 1])
    (tl.function(run) if around == "traced" else run)(x)
    assert asked == ["together"]


@pytest.fixture
def both():
    with runtime.Context(cpu_devices=2):
        yield runtime.ParallelDevice(["CPU:0", "CPU:1"])


def scaled_by_total(x):
    return x * runtime.all_reduce(x * x)


def tape_jacobian(f):
    def derivative(x):
        with tl.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        return tape.jacobian(y, x)

    return derivative


@pytest.mark.parametrize(
    "jacobian",
    [tl.jacobian, lambda f: tl.jacobian(f, mode="forward"), tape_jacobian],
)
@pytest.mark.parametrize("f", [scaled_by_total, tl.recompute_grad(scaled_by_total)])
def test_each_components_jacobian_is_by_its_own_part(both, jacobian, f):
    parts = ROWS[:2, :2]
    found = both.unpack(jacobian(f)(both.pack(list(parts))))
    assert_close(found, [np.diag(np.sum(parts**2, 0) + 2 * part**2) for part in parts])


def test_each_components_hessian_is_by_its_own_part(both):
    parts = ROWS[:2, :2]
    found = both.unpack(tl.hessian(lambda x: np.sum(scaled_by_total(x)))(both.pack(list(parts))))
    assert_close(found, [np.diag(6 * part) for part in parts])
