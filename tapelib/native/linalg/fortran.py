"""Calls of BLAS and LAPACK, and how their threads are kept out of each other's way.

NumPy's and SciPy's wheels each bring an OpenBLAS, whose workers spin long after a call and whose
callers wait for every worker. With both awake, a factorisation can take ten times as long. Their
numbers of threads belong to the whole process, and so are not ours to change. Instead:

- Products, solves and Cholesky factors run on our own pool, which waits for no absent worker.
- What is left goes to NumPy's OpenBLAS, which the code around a compiled function uses too.
- SciPy's pointers serve where that cannot be found. Mostly the two then share one library.
"""

import ctypes
import re

import numpy as np

from tapelib.native.llvm.code import Code
from tapelib.native.llvm.symbols import MissingFunction, cython_function
from tapelib.native.llvm.value import F32, F64, I32, I64, POINTER, DType, Value
from tapelib.ops.linalg.factors import numpys_lapack
from tapelib.plumbing import forking

PREFIXES: dict[DType, str] = {F32: "s", F64: "d", np.dtype("c8"): "c", np.dtype("c16"): "z"}
# Lengths and strides may be 32-bit integers there.
LONGEST = 2**31 - 1

# SciPy may be built with integers of either width, which shows in the signature of each function.
_INTEGERS: dict[str, DType] = {"int *": I32, "int64_t *": I64}


def _in_numpy(name: str) -> tuple[int, DType] | None:
    """The function's address, and the dtype of its integers."""
    function = numpys_lapack(name)
    return function and (ctypes.cast(function, ctypes.c_void_p).value or 0, I64)


def _in_scipy(name: str) -> tuple[int, DType]:
    # The import takes longer than most graphs take to compile, and starts SciPy's threads.
    with forking.importing():
        from scipy.linalg import cython_blas, cython_lapack

    if capsule := cython_blas.__pyx_capi__.get(name) or cython_lapack.__pyx_capi__.get(name):
        signature, address = cython_function(capsule)
        for parameter in re.split(r"[(),] ?", signature):
            if parameter in _INTEGERS:
                return address, _INTEGERS[parameter]
    raise MissingFunction(name)


def call(code: Code, name: str, dtype: DType, *arguments: Value | str | int | float) -> None:
    """Fortran takes everything by address. A Python float stands for a number of `dtype`."""
    name = PREFIXES[dtype] + name
    address, integer = _in_numpy(name) or _in_scipy(name)
    places = []
    for argument in arguments:
        if not isinstance(argument, Value):
            kind = {str: np.dtype("S1"), int: integer, float: dtype}[type(argument)]
            argument = code.constant(code.module.address_of(np.array(argument, kind)), POINTER)
        places.append(argument)
    code.call(address, places)


def lapack(code: Code, name: str, dtype: DType, *arguments: Value | str | int | float) -> None:
    """Return 1 from the routine if LAPACK reports a failure."""
    # It starts as zero, since LAPACK may write only half of it.
    info = code.stack("i64")
    code.store(info, code.constant(0, I64))
    call(code, name, dtype, *arguments, info)
    code.fail_if(code.load(info, I64).differs_from(0))
