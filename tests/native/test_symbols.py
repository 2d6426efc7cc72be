"""Machine code on platforms that lack a function, or have it under another name or signature."""

import ctypes
import re

import llvmlite.binding as llvm
import numpy as np
import pytest
import scipy.special
from scipy.linalg import cython_lapack
from scipy.special import cython_special

import tapelib as tl
from tapelib.native import program
from tapelib.native.linalg import fortran
from tapelib.native.llvm import machine
from tapelib.native.math import special
from tests.support.numerical import assert_close

SYMMETRIC = np.array([[2.0, 1, 0], [1, 3, 1], [0, 1, 5]])


def value_and_report(f, *args):
    compiled = tl.function(f, jit_compile=True)
    return compiled(*args), compiled.trace(*args).report()


def test_a_function_is_found_under_its_windows_name(monkeypatch):
    find, added = llvm.address_of_symbol, {}
    names = {"hypotf": "", "_hypotf": "hypotf"}
    monkeypatch.setattr(llvm, "address_of_symbol", lambda name: find(names.get(name, name)))
    monkeypatch.setattr(llvm, "add_symbol", added.__setitem__)
    value, report = value_and_report(np.hypot, np.float32(3), np.float32(4))
    assert value == 5 and "hypot" in report and "lacks" not in report
    assert added == {"hypotf": find("hypotf")}


@pytest.mark.parametrize(
    ("hidden", "f", "x"),
    [
        ("hypotf", lambda x: np.hypot(x, x), np.float32(3)),
        ("cbrt", np.cbrt, np.arange(20.0)),
        ("floorf", np.floor, np.float32([1.5, -1.5])),
        ("exp", np.linalg.det, SYMMETRIC),
    ],
)
def test_a_graph_that_needs_a_missing_function_runs_through_numpy(hidden, f, x, monkeypatch):
    find = llvm.address_of_symbol
    monkeypatch.setattr(llvm, "address_of_symbol", lambda name: find(name.replace(hidden, "?")))
    value, report = value_and_report(f, x)
    assert_close(value, f(x))
    assert report == f"All through NumPy: this platform lacks the function {hidden}."
    assert "lacks" not in value_and_report(np.negative, x)[1]


def test_a_function_that_scipy_does_not_export(monkeypatch):
    monkeypatch.delitem(cython_special.__pyx_capi__, "gammasgn")
    monkeypatch.setattr(special, "_address", special._address.__wrapped__)
    value, report = value_and_report(scipy.special.gammasgn, np.array([-0.5, 2]))
    assert value.tolist() == [-1, 1] and "lacks the function scipy.special.gammasgn" in report


@pytest.mark.skipif(not llvm.get_process_triple().startswith("x86_64"), reason="emits x86 code")
@pytest.mark.parametrize("triple", ["x86_64-unknown-linux-gnu", "x86_64-pc-windows-msvc"])
def test_all_that_llvm_calls_on_the_oldest_cpu_is_looked_up(triple, monkeypatch):
    def f(x, matrix):
        rounded = np.floor(x) + np.ceil(x) + np.trunc(x) + np.rint(x) + x // 3 + x % 2
        return rounded + np.sqrt(abs(x)) + np.copysign(1, x) + np.sin(x), np.linalg.det(matrix)

    modules = []
    monkeypatch.setattr(machine, "processor", lambda: machine.Processor("x86-64", frozenset()))
    monkeypatch.setattr(program, "MachineCode", lambda m: modules.append(m) or 1 / 0)
    with pytest.raises(ZeroDivisionError, match="zero"):
        tl.function(f, jit_compile=True)(np.ones(4, np.float32), SYMMETRIC)
    llvm.initialize_native_target(), llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(triple).create_target_machine("x86-64")
    assembly = target.emit_assembly(llvm.parse_assembly(str(modules[0])))
    named = set(re.findall(r"(?:callq\t|movabsq\t\$)([A-Za-z_]\w*)\b(?!@)", assembly))
    external = {name for name in named if not re.search(rf"^{name}:", assembly, re.MULTILINE)}
    assert {"floorf", "fmodf", "exp"} <= external <= modules[0].imports | {"__chkstk"}


def exported(signature, address, kept=[]):  # noqa: B006 (a capsule does not own its name)
    kept.append(name := signature.encode())
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    return new(("PyCapsule_New", ctypes.pythonapi))(address, name, None)


@pytest.mark.parametrize("integer", ["int64_t", "unheard_of"])
def test_scipys_lapack_with_other_integers(integer, monkeypatch):
    widths = []

    @ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 11)
    def dsyevd(job, triangle, size, a, stride, values, *_):
        widths.append(ctypes.c_int64.from_address(size).value)
        (ctypes.c_double * 3).from_address(values)[:] = np.linalg.eigvalsh(SYMMETRIC)

    signature = f"void (char *, char *, {integer} *, d *, {integer} *)"
    capsule = exported(signature, ctypes.cast(dsyevd, ctypes.c_void_p))
    monkeypatch.setitem(cython_lapack.__pyx_capi__, "dsyevd", capsule)
    monkeypatch.setattr(fortran, "_in_numpy", lambda name: None)
    value, report = value_and_report(np.linalg.eigvalsh, SYMMETRIC)
    assert_close(value, np.linalg.eigvalsh(SYMMETRIC))
    if integer == "int64_t":
        assert widths == [3] and fortran._in_scipy("dsyevd")[1] == np.int64
    else:
        assert not widths and "lacks the function dsyevd" in report
