"""Functions whose derivatives of every order come from a power series: `sinc` and `i0`.

Each op takes the order as a param, and its rule is the same op with the next order.
"""

import math
from collections.abc import Callable

import numpy as np

from tapelib.core.op import Array
from tapelib.ops.declaring.declare import OpFunction, general
from tapelib.ops.declaring.table import Domain, call
from tapelib.ops.declaring.zero_wins import times
from tapelib.ops.results.basic import each_element
from tapelib.ops.results.params import DERIVATIVE_ORDER


def _with_derivatives(
    function: Callable[[Array], Array], derivative: Callable[[Array, int], Array], real_only: bool
) -> OpFunction:
    def kernel(x: Array, order: int) -> Array:
        if not order:
            return function(x)
        wide = np.asarray(x, np.promote_types(x.dtype, np.float64))
        return derivative(wide, order).astype(x.dtype)[()]

    op: OpFunction = general(
        f"{function.__name__}_derivative",
        kernel,
        "x; order",
        vjp=lambda g, x, order: times(g, op(x, order + 1), True),
        jvp=lambda t, x, order: times(t, op(x, order + 1)),
        result=each_element(DERIVATIVE_ORDER),
        samples=lambda draw: [call(draw(4, domain=Domain(-1.2, 1.2)), n) for n in range(3)],
        real_only=real_only,
    )
    return op


def _sinc_derivative(x: Array, order: int) -> Array:
    y = np.pi * x
    # Differentiating y f = sin y gives each derivative from the one before. That multiplies the
    # error by order / y, so closer to zero the series takes over.
    near = abs(y) < order
    far = np.where(near, order, y)
    sine, cosine = np.sin(far), np.cos(far)
    result = sine / far
    for n in range(1, order + 1):
        sine, cosine = cosine, -sine
        result = (sine - n * result) / far
    coefficients = [
        (1, 0, -1, 0)[(power + order) % 4] / (math.factorial(power) * (power + order + 1))
        for power in range(20 + 4 * order)
    ]
    result = np.asarray(result)
    result[near] = np.polyval(coefficients[::-1], np.asarray(y)[near])
    return np.pi**order * result


# Beyond this, i0 and all its derivatives overflow.
_I0_LIMIT = 720


def _i0_derivative(x: Array, order: int) -> Array:
    """The sum of (x / 2)**2k / k!², differentiated term by term. All terms have the same sign."""
    x = np.clip(x, -_I0_LIMIT, _I0_LIMIT)
    first = (order + 1) // 2
    total = term = math.comb(2 * first, first) / 4**first * x ** (2 * first - order)
    # The terms peak at k = x / 2, and have died out ten times sqrt(x) / 2 further on.
    largest = np.fmax.reduce(abs(x), None, initial=0)
    square = x * x
    for k in range(first + 1, first + int(largest / 2 + 5 * math.sqrt(largest)) + 8):
        power = 2 * k - order
        term = term * (square * ((2 * k - 1) / (2 * k * power * (power - 1))))
        total = total + term
    return total


sinc = _with_derivatives(np.sinc, _sinc_derivative, real_only=False)
i0 = _with_derivatives(np.i0, _i0_derivative, real_only=True)
