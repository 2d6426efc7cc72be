"""Comparisons and other ufuncs with boolean or integer results, and choosing by a condition."""

import operator

import numpy as np

from tapelib.ops.declaring.declare import OpFunction, constant_valued, linear
from tapelib.ops.declaring.table import call
from tapelib.ops.results.basic import each_element

for _ufunc, _kernel in (
    (np.less, operator.lt),
    (np.less_equal, operator.le),
    (np.greater, operator.gt),
    (np.greater_equal, operator.ge),
    (np.equal, operator.eq),
    (np.not_equal, operator.ne),
):
    constant_valued(_ufunc, 2, kernel=_kernel)

for _name in """
    isfinite isinf isnan signbit logical_and logical_or logical_xor logical_not bitwise_and
    bitwise_or bitwise_xor bitwise_count invert left_shift right_shift gcd lcm
""".split():  # noqa: SIM905
    constant_valued(getattr(np, _name), getattr(np, _name).nin)

where: OpFunction = linear(
    "select",
    np.where,
    "condition, x, y",
    transpose=(
        None,
        lambda g, condition: where(condition, g, 0),
        lambda g, condition: where(condition, 0, g),
    ),
    result=each_element(),
    samples=lambda draw: [
        call(draw.mask(2, 3), draw(2, 3), draw(3)),
        call(draw.mask(2, 1), 1.5, draw(3)),
    ],
    traits={"moves", "fresh", "gives array"},
)
