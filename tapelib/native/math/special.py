"""The functions of `scipy.special`: the common ones for vectors, and the rest through SciPy's C."""

import functools
import math

import numpy as np

from tapelib.native.llvm.symbols import MissingFunction, cython_function
from tapelib.native.llvm.value import F64, I32, Value
from tapelib.native.math.arithmetic import copysign, is_nan, smaller, where
from tapelib.native.math.exponentials import exp_of_sum
from tapelib.native.math.floats import exact_product, fma, polynomial
from tapelib.native.math.libm import Function, for_vectors, lane_by_lane
from tapelib.native.math.logarithms import log, log1p
from tapelib.plumbing import forking


def _tail(x: Value) -> Value:
    """erfc |x|."""
    a = smaller(28, abs(x))
    u = a / (a + 4)
    square, lost = exact_product(a, a)
    ratio = fma(u, polynomial("erfc", u - 0.5), 1) / fma(a, 2, 1)
    return ratio * exp_of_sum(-square, -lost)


@for_vectors("erf", needs_fma=True)
def erf(x: Value) -> Value:
    return copysign(where(abs(x) < 1, fma(x, polynomial("erf", x * x), x), 1 - _tail(x)), x)


@for_vectors("erfc", needs_fma=True)
def erfc(x: Value) -> Value:
    tail = _tail(x)
    return where(x < 0, 2 - tail, tail)


def ndtr(x: Value) -> Value:
    return 0.5 * erfc(x * -math.sqrt(0.5))


def logit(x: Value) -> Value:
    # The odds are close to 1 in the middle, where their logarithm would lose digits.
    return where(x < 0.3, log(x / (1 - x)), log1p(fma(x, 2, -1) / (1 - x)))


def weighted(logarithm: Function) -> Function:
    """`x * logarithm(y)`, which is 0 where `x` is, unless `y` is NaN."""
    return lambda x, y: where(x.equals(0) & ~is_nan(y), 0, x * logarithm(y))


def entr(x: Value) -> Value:
    return where(x < 0, -np.inf, where(x.equals(0), 0, -x * log(x)))


def from_scipy(name: str) -> Function:
    """The function of doubles that SciPy's ufunc runs. It needs no GIL."""

    def call(*operands: Value) -> Value:
        code = operands[0].code
        # Cython adds a flag, which means nothing for a function outside a class.
        arguments = [*(x.to(F64) for x in operands), code.constant(0, I32)]
        return code.call(_address(name, len(operands)), arguments, F64).to(operands[0].dtype)

    return lane_by_lane(call)


@functools.cache
def _address(name: str, count: int) -> int:
    capsules = forking.import_module("scipy.special.cython_special").__pyx_capi__
    wanted = f"double ({'double, ' * count}int __pyx_skip_dispatch)"
    # A function of several types has a capsule for each, such as __pyx_fuse_1psi.
    for key, capsule in capsules.items():
        if key.removeprefix("__pyx_fuse").lstrip("_0123456789") == name:
            signature, address = cython_function(capsule)
            if signature == wanted:
                return address
    raise MissingFunction(f"scipy.special.{name}")
