"""Forward and reverse mode nest in any order, as transforms and as explicit recorders."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tapelib as tl
from property_tests.support.budget import share
from tapelib.testing.strategies import programs
from tests.support.numerical import directional_derivative, random_like

# Each takes a scalar function, a point and a direction, and gives the derivative there.


def jvp(f, x, v):
    return tl.jvp(f, (x,), (v,))[1]


def grad(f, x, v):
    return np.sum(tl.grad(f)(x) * v)


def accumulator(f, x, v):
    x = x if isinstance(x, tl.Tensor) else tl.constant(x)
    with tl.ForwardAccumulator(x, v) as acc:
        y = f(x)
    return acc.jvp(y, "zero")


def tape(f, x, v):
    x = x if isinstance(x, tl.Tensor) else tl.constant(x)
    with tl.GradientTape() as recorder:
        recorder.watch(x)
        y = f(x)
    return np.sum(recorder.gradient(y, x, unconnected_gradients="zero") * v)


TRANSFORMS, RECORDERS = [jvp, grad], [accumulator, tape]


def nested(f, modes, directions):
    for mode, v in zip(modes, directions, strict=False):
        f = lambda x, mode=mode, f=f, v=v: mode(f, x, v)  # noqa: E731
    return f


def check_order(order, program, modes):
    """Every nesting is the finite difference of the derivative of one order less."""
    x, random = program.input, np.random.default_rng(0)
    directions = [random_like(x, random) for _ in range(order)]
    lower = nested(program, [grad] * (order - 1), directions)
    [expected] = directional_derivative(lower, [x], directions[-1:], 1e-5)
    tolerance = 1e-6 * (1 + abs(expected) + abs(lower(x)))
    for nesting in itertools.product(*modes):
        actual = nested(program, nesting, directions)(x)
        assert abs(actual - expected) <= tolerance, [mode.__name__ for mode in nesting]


@share(0.3, quick=0.15)
@given(programs(), st.sampled_from([TRANSFORMS, RECORDERS]))
def test_second_derivatives_of_programs(program, modes):
    check_order(2, program, [modes] * 2)


@pytest.mark.parametrize(
    "levels",
    [[[TRANSFORMS]] * 3, [[RECORDERS]] * 3, [[TRANSFORMS, RECORDERS]] * 3],
    ids=["transforms", "recorders", "both"],
)
@share(0.07, quick=0.04)
@given(programs(max_statements=8), st.data())
def test_third_derivatives_of_programs(levels, program, data):
    check_order(3, program, [data.draw(st.sampled_from(level)) for level in levels])


def derivative(mode, f, point):
    # A recorder differentiates by the very tensor that it watches, wherever else that is used.
    # A transform must make such a copy for itself.
    return mode(f, tl.constant(point) if mode in RECORDERS else point, 1.0)


@share(0.1)
@given(
    st.tuples(*[st.integers(1, 4)] * 3),
    st.sampled_from([(0, 1), (1, 0), (1, 1), (0, 0)]),
    st.sampled_from([1, 0, 2]),
    st.floats(0.5, 1.5),
)
def test_closures_do_not_confuse_perturbations(powers, z_powers, y_power, start):
    """d/dx [x d/dy [y d/dz [x^a y^b z^c] at z = x^p y^q] at y = x^r], worked out by hand."""
    (a, b, c), (p, q), r = powers, z_powers, y_power
    of_y = 1 + b + q * (c - 1)
    of_x = 1 + a + p * (c - 1) + r * (of_y - 1)
    expected = c * of_y * of_x * start ** (of_x - 1)

    def third(inner, middle, outer):
        def in_y(x, y):
            # Where it can be, the point is the enclosing function's own argument.
            point = {(0, 0): 1.0, (1, 0): x, (0, 1): y, (1, 1): x * y}[p, q]
            return y * derivative(inner, lambda z: x**a * y**b * z**c, point)

        def in_x(x):
            return x * derivative(middle, lambda y: in_y(x, y), [1.0, x, x * x][r])

        return derivative(outer, in_x, start)

    for nesting in itertools.product(TRANSFORMS + RECORDERS, repeat=3):
        assert float(third(*nesting)) == pytest.approx(expected), [m.__name__ for m in nesting]
