"""Calls of SciPy's BLAS and LAPACK."""

import ctypes

import numpy as np
from scipy.linalg import cython_blas, cython_lapack

from tapelib.native.code import Code
from tapelib.native.value import F32, F64, I32, POINTER, DType, Value

PREFIXES: dict[DType, str] = {F32: "s", F64: "d", np.dtype("c8"): "c", np.dtype("c16"): "z"}
# Lengths and strides are 32-bit integers there.
LONGEST = 2**31 - 1

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def call(code: Code, name: str, dtype: DType, *arguments: Value | str | int | float) -> None:
    """Fortran takes everything by address. A Python float stands for a number of `dtype`."""
    name = PREFIXES[dtype] + name
    capsule = cython_blas.__pyx_capi__.get(name) or cython_lapack.__pyx_capi__[name]
    places = []
    for argument in arguments:
        if not isinstance(argument, Value):
            kind = {str: np.dtype("S1"), int: I32, float: dtype}[type(argument)]
            argument = code.constant(code.module.address_of(np.array(argument, kind)), POINTER)
        places.append(argument)
    code.call(_capsule_pointer(capsule, _capsule_name(capsule)), places)


def lapack(code: Code, name: str, dtype: DType, *arguments: Value | str | int | float) -> None:
    """Return 1 from the routine if LAPACK reports a failure."""
    info = code.stack("i32")
    call(code, name, dtype, *arguments, info)
    with code.when(code.load(info, I32).differs_from(0), rare=True):
        code.give(1)
