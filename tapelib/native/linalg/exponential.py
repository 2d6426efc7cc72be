"""The routines for the matrix exponential and its derivative, by scaling and squaring.

The derivative comes from the same steps on pairs of a matrix and its tangent.
"""

import itertools
import math
from collections.abc import Sequence

from tapelib.native.linalg.elimination import ONE_BLOCK, zeros
from tapelib.native.linalg.factorisations import routine
from tapelib.native.linalg.large_products import multiply
from tapelib.native.linalg.matrices import Matrix, Scratch, copy, lanes_within
from tapelib.native.linalg.small_products import by_tiles
from tapelib.native.llvm.code import Code, Local
from tapelib.native.llvm.value import F64, I64, Value

# For a norm up to 1, the terms of Taylor's series beyond these change neither result.
_POWERS, _GROUPS = 4, 5
# Each squaring may double the error. SciPy chooses their number with more care, and takes the rest.
_MOST_SQUARINGS = 9

# A matrix from `zeros`, and maybe its tangent.
Pair = Sequence[Matrix]


@routine("scaling and squaring", "scipy.linalg.exponential", "scipy.linalg.exponential_slope")
def _exponential(code: Code, scratch: Scratch, *matrices: Matrix) -> None:
    *operands, out = matrices
    size = out.rows
    *powers, total, spare, (term, *_) = [
        [zeros(code, scratch, size, size) for _ in operands] for _ in range(_POWERS + 3)
    ]
    for operand, target in zip(operands, powers[0], strict=True):
        copy(code, operand, target)
    squarings, scale = _halvings(code, powers[0][0])
    _combine(code, powers[0], [(scale, powers[0])])
    for lower, power in itertools.pairwise(powers):
        _multiply(code, lower, powers[0], power, term)

    # Horner's rule in the highest power, with polynomials in the lower ones as its coefficients.
    for group in reversed(range(_GROUPS)):
        factors = [1 / math.factorial(group * _POWERS + n) for n in range(_POWERS)]
        if group < _GROUPS - 1:
            _multiply(code, total, powers[-1], spare, term)
        _combine(code, total, [(1.0, spare), *zip(factors[1:], powers, strict=False)])
        with code.loop(0, size) as n:
            total[0].set(n, n, total[0].get(n, n) + factors[0])
    with code.loop(0, squarings):
        _multiply(code, total, total, spare, term)
        _combine(code, total, [(1.0, spare)])
    copy(code, total[-1], out)


def _halvings(code: Code, a: Matrix) -> tuple[Value, Value]:
    """How many bring the largest sum of a row's magnitudes below 1, and their product."""
    count, scale = Local(code.constant(0, I64)), Local(code.constant(1, F64))
    with code.loop(0, a.rows) as row:
        norm = Local(code.constant(0, F64))
        with code.loop(0, a.columns) as column:
            norm.set(norm.get() + abs(a.get(row, column)))
        code.fail_if(~(norm.get() < 2**_MOST_SQUARINGS))
        with code.forever() as go_on_if:
            go_on_if(norm.get() * scale.get() > 1)
            count.set(count.get() + 1)
            scale.set(scale.get() * 0.5)
    return count.get(), scale.get()


def _combine(code: Code, out: Pair, terms: Sequence[tuple[Value | float, Pair]]) -> None:
    for place, target in enumerate(out):
        lanes = lanes_within(code, F64, target.down & -target.down)
        with code.loop(0, target.rows * target.down, lanes) as n:
            first, *others = (pair[place].get(0, n, lanes) * factor for factor, pair in terms)
            target.set(0, n, sum(others, first))


def _multiply(code: Code, x: Pair, y: Pair, out: Pair, term: Matrix) -> None:
    code.outlined(_product, x[0], y[0], out[0])
    if len(out) > 1:
        code.outlined(_product, x[0], y[1], out[1])
        code.outlined(_product, x[1], y[0], term)
        _combine(code, out[1:], [(1.0, out[1:]), (1.0, [term])])


def _product(x: Matrix, y: Matrix, out: Matrix) -> Value:
    code = out.start.code
    (by_tiles if out.rows <= ONE_BLOCK else multiply)(code, x, y, out)
    return code.constant(0, I64)
