"""Every declared op and composite has the derivatives that finite differences find."""

import warnings

import numpy as np
import pytest
from hypothesis import settings

import tapelib as tl
from property_tests.support.op_cases import IS_DEEP, cases, has_turn, table
from tapelib.core.op import OUT
from tapelib.ops.declaring.registry import REGISTRY
from tapelib.ops.declaring.rules import General
from tapelib.ops.declaring.table import TABLE, Draw
from tapelib.testing import InconclusiveWarning, check_grads
from tests.support.numerical import assert_close, numerical_gradient

# The quick profile has time for the declared samples alone. The deep one draws new ones too.
NEW_SEEDS = settings().max_examples // 1000


def check(name, dtype, seed):
    # A linear or general op gets the second order on all its samples. In the quick
    # profile an elementwise op gets it on two, and a composite, which has no rules, on one or none.
    has_own_rules = isinstance(REGISTRY.get(name), General)
    some = 2 if name in REGISTRY else has_turn(name, 0)
    for number, case in enumerate(cases(name, dtype, seed)):
        if case.inputs and case(*case.inputs):
            check_grads(case, case.inputs, 2 if IS_DEEP or has_own_rules or number < some else 1)


@table("float64", "complex128")
def test_derivatives_match_finite_differences(name, dtype):
    # Here a doubt is an error too: a sample that sits on a kink would test nothing.
    check(name, dtype, 0)
    for seed in np.random.default_rng().integers(1 << 30, size=NEW_SEEDS):
        print(f"seed {seed}")
        with warnings.catch_warnings(action="ignore", category=InconclusiveWarning):
            check(name, dtype, int(seed))


def reads_its_output(op):
    return isinstance(op, General) and any(OUT in op.reads(n) for n in range(len(op.vjps)))


@pytest.mark.parametrize(
    "name", [name for name in TABLE if IS_DEEP or reads_its_output(REGISTRY.get(name))]
)
def test_curvature_of_one_entry_after_a_singular_step(name):
    """There the walk cuts off what the function does not use, and a rule may still need that."""
    case = cases(name, "float64")[0]
    if not (case.inputs and case(*case.inputs) and case(*case.inputs)[-1].size):
        return

    def f(t, square):
        scale = 1 + t[0] + square(t[1])
        y = case(*[x * scale + t[0] * x * np.cos(3 * x) for x in case.inputs])[-1]
        return np.real(np.ravel(y)[y.size // 2] * (1 + 0.3j)) ** 2

    def slope(t, square=lambda a: abs(a) ** 2):
        return tl.grad(f)(t, square) @ [1, 0.2]

    expected = numerical_gradient(lambda t: slope(t, np.square), np.zeros(2), 1e-5)
    assert_close(tl.grad(slope)(np.zeros(2)), expected, 1e-4 * (1 + np.max(np.abs(expected))))


@pytest.mark.parametrize("uses", [2, 70], ids=lambda uses: f"matmul-{uses}")
def test_a_matrix_that_multiplies_many_vectors(uses):
    """The walk collects those shares, and sums them in another way than a single one."""
    draw = Draw(0, complex)

    def f(a, vectors):
        return [a @ x if number % 2 else x @ a for number, x in enumerate(vectors)]

    check_grads(f, (draw(3, 3), draw(uses, 3)), order=1)
