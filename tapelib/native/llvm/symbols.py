"""Finding the functions that machine code calls. A call of one that is not there would crash."""

import ctypes
import sys
from typing import Any

import llvmlite.binding as llvm


class MissingFunction(Exception):
    """This platform lacks a function, which the text names. The graph must run without LLVM."""


def resolve(name: str) -> None:
    """See to it that LLVM finds a function of the C library. It can once an engine has existed."""
    if not llvm.address_of_symbol(name):
        # Windows has some only with an underscore, such as _hypotf.
        if not (address := llvm.address_of_symbol(f"_{name}")):
            raise MissingFunction(name)
        llvm.add_symbol(name, address)


def address_in(library: ctypes.CDLL, name: str) -> int:
    try:
        return ctypes.cast(library[name], ctypes.c_void_p).value or 0
    except AttributeError:
        raise MissingFunction(name) from None


def python_api(name: str) -> int:
    return address_in(ctypes.pythonapi, name)


def system_function(name: str) -> int:
    return address_in(ctypes.CDLL("kernel32" if sys.platform == "win32" else None), name)


def cython_function(capsule: Any) -> tuple[str, int]:
    """The C signature and the address of a function that Cython exports."""
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    signature = get_name(python_api("PyCapsule_GetName"))(capsule)
    return signature.decode(), get_pointer(python_api("PyCapsule_GetPointer"))(capsule, signature)
