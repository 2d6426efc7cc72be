"""What Python's built-in functions do to its own numbers, and no NumPy function does."""

import numpy as np

from tapelib.core.op import Array
from tapelib.core.overrides import OPERATIONS
from tapelib.ops.declaring.declare import constant_valued


def _round_number(x: Array, digits: Array) -> Array:
    """Python rounds the exact value: `round(0.15, 1)` is 0.1, and `np.round(0.15, 1)` is 0.2."""
    return np.vectorize(round, [np.result_type(x)])(np.asarray(x), np.asarray(digits))[()]


def _modular_power(x: Array, y: Array, modulus: Array) -> Array:
    return np.vectorize(pow, [np.int64])(*map(np.asarray, (x, y, modulus)))[()]


OPERATIONS.round_number = constant_valued(_round_number, 2)
OPERATIONS.modular_power = constant_valued(_modular_power, 3)
