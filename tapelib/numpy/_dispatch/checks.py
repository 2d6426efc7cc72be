"""Warnings and errors that depend on the values in an array."""

import warnings

import numpy as np

from tapelib.core.op import Array
from tapelib.ops.declaring.declare import constant_valued
from tapelib.ops.results.basic import same_type
from tapelib.ops.results.params import EXCEPTION, TEXT


def _complain(flags: Array, category: type[Exception], message: str) -> Array:
    if np.any(flags):
        if not issubclass(category, Warning):
            raise category(message)
        warnings.warn(message, category, stacklevel=2)
    return flags


# Warns or raises if any flag is set. As an op, it spares the caller a branch on values.
complain_if = constant_valued(
    _complain,
    1,
    "category",
    "message",
    name="complain_if",
    result=same_type(EXCEPTION, TEXT),
    has_effects=True,
    traits={"checks"},
)

# It has no effect of its own, but keeps the op that gives its operand from being dropped.
keep = constant_valued(
    lambda x: x, 1, name="keep", result=same_type(), has_effects=True, traits={"checks"}
)
