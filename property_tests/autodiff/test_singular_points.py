"""At zeros, ties and bounds, a smooth program's derivatives are right, NaN or refused.

A program is drawn together with its twin, in which each singular block is spelt smoothly. A block
gets its argument less the value that this has at the point, so that it sits on its singularity.
"""

import numpy as np
from hypothesis import event, given
from hypothesis import strategies as st

import tapelib as tl
from property_tests.support.budget import share
from tapelib.errors import TapelibError

la = np.linalg
POINT = np.array([0.0, 0.5, -0.25])
MIXING = np.array([[1.0, 0.5, 0.0], [0.25, -1.0, 0.75], [0.5, 0.0, 1.0]])


def relu(z):
    return np.maximum(z, 0)


def squares(z):
    return np.sum(z * z) + np.zeros(3)


def symmetric(z):
    return np.stack([z, z[[1, 2, 0]], z[[2, 0, 1]]]) / 2


def by_eigh(z):
    w, v = la.eigh(np.eye(3) + symmetric(z))
    return (v * w**2 @ v.T)[0]


def by_svd(z):
    u, s, vh = la.svd(np.diag([2.0, 2.0, 0.0]) + MIXING * z)
    return (u * s @ vh)[1]


def masked_entropy(z):
    p = z * z * [0, 1, 1] + [0, 1, 1]
    return np.where(p > 0, p * np.log(p), 0)


BLOCKS = {
    "abs squared": (lambda z: abs(z) ** 2, lambda z: z * z),
    "abs times abs": (lambda z: abs(z) * abs(2 * z), lambda z: 2 * z * z),
    "cosine of abs": (lambda z: np.cos(abs(z)), np.cos),
    "abs of a square": (lambda z: abs(z * z), lambda z: z * z),
    "complex abs": (lambda z: abs(z + 1j * z[::-1]) ** 2, lambda z: z * z + z[::-1] ** 2),
    "two ramps": (lambda z: relu(z) - relu(-z), lambda z: z),
    "squared ramps": (lambda z: relu(z) ** 2 + np.minimum(z, 0) ** 2, lambda z: z * z),
    "clipped halves": (lambda z: np.clip(z, 0, 9) + np.clip(z, -9, 0), lambda z: z),
    "larger times smaller": (
        lambda z: np.maximum(z, z[::-1]) * np.minimum(z, z[::-1]),
        lambda z: z * z[::-1],
    ),
    "softplus": (lambda z: relu(z) + np.log1p(np.exp(-abs(z))), lambda z: np.logaddexp(z, 0)),
    "extremes of a pair": (lambda z: np.max(z[1:]) * np.min(z[1:]) + z, lambda z: z[1] * z[2] + z),
    "sorted": (lambda z: squares(np.sort(z)), squares),
    "norm": (lambda z: la.norm(z) ** 2 + np.zeros(3), squares),
    "hypot": (lambda z: np.hypot(z, z[0]) ** 2, lambda z: z * z + z[0] ** 2),
    "std": (lambda z: np.std(z) ** 2 + z, lambda z: np.var(z) + z),
    "root": (lambda z: np.cos(np.sqrt(z * z)), np.cos),
    "guarded root": (lambda z: np.sqrt(relu(squares(z))) ** 2, squares),
    "angle": (lambda z: np.cos(np.arccos(np.clip(np.cos(z), -1, 1))), np.cos),
    "logarithm": (lambda z: np.exp(np.log(z * z)), lambda z: z * z),
    "cube root": (lambda z: np.cbrt(z) ** 3, lambda z: z),
    "reciprocals": (lambda z: 1 / (1 / z + 0.1), lambda z: z / (1 + 0.1 * z)),
    "guard": (masked_entropy, lambda z: (z * z + 1) * np.log(z * z + 1) * [0, 1, 1]),
    "eigenvalues": (
        lambda z: squares(la.eigvalsh(symmetric(z))),
        lambda z: squares(symmetric(z)),
    ),
    "singular values": (lambda z: squares(la.svdvals(MIXING * z)), lambda z: squares(MIXING * z)),
    "eigh": (by_eigh, lambda z: la.matrix_power(np.eye(3) + symmetric(z), 2)[0]),
    "svd": (by_svd, lambda z: (np.diag([2.0, 2.0, 0.0]) + MIXING * z)[1]),
}
SMOOTH = {
    "sin": np.sin,
    "mixed": lambda u: MIXING @ u,
    "square": lambda u: u * u,
    "rolled": lambda u: np.roll(u, 1),
    "masked": lambda u: u * [1, 0, 1],
    "part of a solution": lambda u: la.solve(4 * np.eye(3) + MIXING * np.sin(u), u)[0] + u,
    "last product": lambda u: np.cumprod(1 + np.sin(u))[-1] + u,
    "normalised": lambda u: u / (2 + np.cos(np.sum(u))),
}
JOINS = {"+": np.add, "-": np.subtract, "*": np.multiply}

expressions = st.recursive(
    st.just(("x",)),
    lambda inner: (
        st.tuples(st.sampled_from(list(BLOCKS)), inner)
        | st.tuples(st.sampled_from([*BLOCKS, *SMOOTH, *SMOOTH, *SMOOTH]), inner)
        | st.tuples(st.sampled_from(list(JOINS)), inner, inner)
    ),
    max_leaves=4,
)
programs = st.tuples(st.sampled_from(list(BLOCKS)), expressions).flatmap(
    lambda block: st.sampled_from([block, ("sin", block), ("*", block, ("x",))])
)


def function_of(expression, twin):
    name, *rest = expression
    parts = [function_of(part, twin) for part in rest]
    if name == "x":
        return lambda x: x
    if name not in BLOCKS:
        return lambda x: {**SMOOTH, **JOINS}[name](*[part(x) for part in parts])

    def block(x):
        u = parts[0](x)
        return BLOCKS[name][twin](u - (parts[0](POINT) if twin else tl.stop_gradient(u)))

    return block


def differences(f, step=2e-3):
    def slopes(x):
        def central(v):
            return (8 * (f(x + v) - f(x - v)) - f(x + 2 * v) + f(x - 2 * v)) / (12 * step)

        return np.stack([central(step * v) for v in np.eye(3)], -1)

    return slopes


AROUND = {
    "eager": lambda f: f,
    "batched": lambda f: lambda x: tl.vmap(f)(np.stack([x, x]))[1],
    "traced": tl.function,
}


def in_a_branch(f):
    return tl.function(lambda x: f(x) if x[1] > 0 else 2 * f(x))


def in_a_loop(f):
    def halves(x):
        total, count = f(x) / 2, 0
        while count < x[1]:
            total, count = total + f(x) / 2, count + 1
        return total

    return tl.function(halves)


INSIDE = {
    "plain": lambda f: f,
    "a graph": tl.function,
    "a checkpoint": tl.recompute_grad,
    "a branch": in_a_branch,
    "a loop": in_a_loop,
}
layers = st.tuples(
    st.sampled_from(["plain"] * 5 + list(INSIDE)), st.sampled_from(["reverse", "forward"])
)


@share(0.6, quick=0.3)
@given(
    programs,
    st.lists(layers, min_size=1, max_size=2),
    st.sampled_from(["eager", "eager", *AROUND]),
)
def test_derivatives_are_right_or_nan_or_refused(program, layers, around):
    found, expected = function_of(program, False), function_of(program, True)
    for inside, mode in layers:
        found, expected = tl.jacobian(INSIDE[inside](found), mode=mode), differences(expected)
    try:
        with np.errstate(all="ignore"):
            values = AROUND[around](found)(POINT)
    except TapelibError:
        event("refused")
        return
    event("some NaN" if np.isnan(values).any() else "right")
    assert np.all(np.isnan(values) | np.isclose(values, expected(POINT), 1e-4, 1e-4))
