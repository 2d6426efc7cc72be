"""The convolution of two vectors.

The result is the part `start:stop` of the full convolution, and always includes the part where the
vectors overlap completely. The transpose of such a part is another.
"""

import numpy as np

from tapelib.core.keys import Key
from tapelib.core.op import Array
from tapelib.ops.declaring.declare import OpFunction, general
from tapelib.ops.declaring.rules import Formula, conjugate
from tapelib.ops.declaring.table import call
from tapelib.ops.declaring.zero_wins import has_nan, sum_of_products
from tapelib.ops.results.basic import convolved


def _share(g: Array, other: Array, start: int, like: Key) -> Array:
    first = len(other) - 1 - start
    return _product(g, conjugate(other)[::-1], first, first + like.shape[0])


def _declare(name: str, kernel: Formula) -> OpFunction:
    return general(
        name,
        kernel,
        "x, y; start, stop",
        vjp=(
            lambda g, y, start, like: _share(g, y, start, like),
            lambda g, x, start, like: _share(g, x, start, like),
        ),
        jvp=(
            lambda t, y, start, stop: _product(t, y, start, stop),
            lambda t, x, start, stop: _product(x, t, start, stop),
        ),
        result=convolved(numpys_modes=kernel is _in_numpys_modes),
        reach="convolution",
        samples=lambda draw: [call(draw(3), draw(5), cut, 7 - cut) for cut in range(3)],
    )


def _in_numpys_modes(x: Array, y: Array, start: int, stop: int) -> Array:
    if stop - start == len(x) + len(y) - 1:
        return np.convolve(x, y, "full")
    return np.convolve(x, y, "same" if stop - start == max(len(x), len(y)) else "valid")


def _overlapping(x: Array, y: Array) -> Array:
    return np.convolve(x, y, "valid")


def _where_zero_wins(x: Array, y: Array, start: int, stop: int) -> Array:
    # Slicing the full convolution would cost n² for the few taps of a filter on n samples.
    short, long = sorted((x, y), key=len)
    padded = np.zeros(stop - start + len(short) - 1, long.dtype, like=long)
    padded[len(short) - 1 - start :][: len(long)] = long
    result = _overlapping(padded, short)
    return sum_of_products(_overlapping, padded, short) if has_nan(result) else result


# Takes only the parts that NumPy has a mode for.
convolve = _declare("convolution", _in_numpys_modes)
_product = _declare("times_filter", _where_zero_wins)
