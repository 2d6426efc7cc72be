"""A body, compiled and ready to be called."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.graph.backends.numpy_backend import Program
from tapelib.graph.ir.body import Body
from tapelib.native.codegen.driver import ENTRY, write_driver
from tapelib.native.codegen.workspace import Memory
from tapelib.native.llvm.machine import MachineCode, new_module
from tapelib.native.llvm.module import Module
from tapelib.native.llvm.symbols import MissingFunction
from tapelib.native.loop_ir.statements import Statement
from tapelib.native.lowering import control, indexing, linear_algebra, reductions, stack  # noqa: F401
from tapelib.native.lowering.body import lower_program
from tapelib.native.parts.splitting import in_parts
from tapelib.native.report import report_on
from tapelib.native.row_blocks import by_row_blocks
from tapelib.native.worth import gain

# A workspace is kept for the next call, which then meets no page faults, unless it is huge.
_MOST_BYTES_KEPT = 1 << 28
# This kind of function keeps the GIL, and raises the exception that it leaves behind.
_Entry = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object)


def compiled(body: Body, otherwise: Callable[[Body], Program]) -> Program:
    try:
        module = new_module()
        statements = lower_program(module, by_row_blocks(in_parts(body)))
        if gain(statements) >= 0:
            return NativeProgram(body, module, statements)
        reason = f"that is quicker than this would be.\n{report_on(statements)}"
    except MissingFunction as missing:
        reason = f"this platform lacks the function {missing}."
    program: Any = functools.partial(otherwise(body))
    program.report = f"All through NumPy: {reason}"
    return program


class NativeProgram:
    """Takes the body's parameters and gives new arrays. Each call has a workspace to itself."""

    def __init__(self, body: Body, module: Module, statements: list[Statement]) -> None:
        self._dtypes = [node.types[0].dtype for node in body.parameters]
        self._orders: list[Any] = ["C"] * len(self._dtypes)
        self._result_shapes = [like.shape for like in body.output_types]
        self._result_dtypes = [like.dtype for like in body.output_types]
        self._scalars = [place for place, shape in enumerate(self._result_shapes) if not shape]
        self.report = report_on(statements)
        self._plan = write_driver(module, statements, 1 + len(self._dtypes) + len(body.outputs))
        self._code = MachineCode(module)
        self._entry = _Entry(self._code.address(ENTRY))
        self._spare: list[Memory] = []

    def __call__(self, *arguments: Array) -> Sequence[Array]:
        try:
            workspace = self._spare.pop()
        except IndexError:
            workspace = self._plan.new_memory()
        results = list(map(np.empty, self._result_shapes, self._result_dtypes))
        self._entry((workspace, *map(np.asarray, arguments, self._dtypes, self._orders), *results))
        if (1 + len(self._spare)) * workspace.total <= _MOST_BYTES_KEPT:
            self._spare.append(workspace)
        for place in self._scalars:
            results[place] = results[place][()]
        return results
