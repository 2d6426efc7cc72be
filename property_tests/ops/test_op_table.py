"""Every declared op and composite has the derivatives that finite differences find."""

import warnings

import numpy as np
import pytest
from hypothesis import settings

from property_tests.support.op_cases import IS_DEEP, cases, has_turn, table
from tapelib.ops.declaring.registry import REGISTRY
from tapelib.ops.declaring.rules import General
from tapelib.ops.declaring.table import Draw
from tapelib.testing import InconclusiveWarning, check_grads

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


@pytest.mark.parametrize("uses", [2, 70], ids=lambda uses: f"matmul-{uses}")
def test_a_matrix_that_multiplies_many_vectors(uses):
    """The walk collects those shares, and sums them in another way than a single one."""
    draw = Draw(0, complex)

    def f(a, vectors):
        return [a @ x if number % 2 else x @ a for number, x in enumerate(vectors)]

    check_grads(f, (draw(3, 3), draw(uses, 3)), order=1)
