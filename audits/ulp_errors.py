"""Measures the largest errors of the native back end's vector functions, in ulps.

    PYTHONPATH=. python audits/ulp_errors.py [rounds] [names...]

A round is 220,000 arguments, or three times as many pairs: of every size, near the places where
an algorithm changes its course, and zeros of both signs, inf and NaN. Each is measured on this
processor, and as if it had no AVX-512, and no fused multiply-add either. The reference for float64
is np.longdouble, which must be wider, and for the error functions mpmath on fewer arguments.
"""

import sys
from unittest import mock

import mpmath
import numpy as np

from tapelib.native.llvm import machine
from tapelib.native.llvm.value import F32, F64
from tests.support import native_elements as elements


def by_mpmath(function):
    def one(x):
        with mpmath.workdps(25):
            return np.longdouble(
                x
                if x != x or (x == 0 and not function(0))
                else str(function(float(np.clip(x, -40, 40))))
            )

    return np.vectorize(one, [np.longdouble]), None


SLOW = {"scipy.special.erf": by_mpmath(mpmath.erf), "scipy.special.erfc": by_mpmath(mpmath.erfc)}


def main(rounds, names):
    processors = elements.PROCESSORS.values()
    print(f"{'':24}float64, then float32:", ", ".join(elements.PROCESSORS))
    for name in names:
        row, rng = [], np.random.default_rng(0)
        for dtype in (F64, F32):
            count, runs = len(elements.operands_for(name, rng, dtype, 1)), []
            for cpu in processors:
                case = (name, (dtype,) * count, cpu.vector_bytes // dtype.itemsize)
                with mock.patch.object(machine, "processor", return_value=cpu):
                    runs.append(elements.compiled([case])[case])
            worst = np.zeros(len(runs))
            for _ in range(rounds):
                operands = elements.operands_for(name, rng, dtype, 50 if name in SLOW else 20_000)
                exact = elements.exact(name, operands)
                worst = np.maximum(worst, [elements.ulps(r(*operands), exact).max() for r in runs])
            row += [f"{error:7.2f}" for error in worst]
        print(f"{name:24}", *row, flush=True)


if __name__ == "__main__":
    elements.REFERENCES.update(SLOW)
    main(int(sys.argv[1]) if sys.argv[1:] else 50, sys.argv[2:] or elements.REFERENCES)
