"""The function that runs a program. Scalar code is written into it, and the rest is calls.

It takes a tuple of arrays: the workspace, the arguments and the results. If a statement in Python
raises, it returns at once, and ctypes finds the exception.
"""

import collections
from collections.abc import Callable, Sequence

import numpy as np

from tapelib.native.codegen.callbacks import callback
from tapelib.native.codegen.evaluation import Evaluation
from tapelib.native.codegen.kernels import call_kernel
from tapelib.native.codegen.workspace import CACHE_LINE, Workspace
from tapelib.native.llvm.code import Code, Local
from tapelib.native.llvm.module import Module
from tapelib.native.llvm.symbols import python_api
from tapelib.native.llvm.value import BOOL, I32, I64, POINTER, DType, Value
from tapelib.native.loop_ir import statements as ir
from tapelib.native.loop_ir.expressions import Affine, Buffer
from tapelib.native.loop_ir.loop_order import VectorLoop
from tapelib.native.loop_ir.statements import Statement
from tapelib.native.loop_ir.views import Strided

ENTRY = "run"
_U64 = np.dtype(np.uint64)

# LLVM takes more than linear time for one function, so long blocks are cut into pieces.
_MOST_INSTRUCTIONS = 1000
_LARGEST_ON_STACK = 32
# Less takes a few microseconds, and to get the GIL back from another thread may take thousands.
_LEAST_WORK_WITHOUT_GIL = 1 << 15
# About a tenth of a second of scalar code.
_WORK_BETWEEN_SIGNALS = 1 << 27
# A statement that does less is not counted by itself, but only with the rounds of a loop around it.
_LEAST_WORK_TO_COUNT = _WORK_BETWEEN_SIGNALS >> 7

# Python handles signals, such as Ctrl-C, in any callback, and each looks for a cancellation.
_LOOK_FOR_SIGNALS = ir.PythonCall("signals", tuple, ())


def write_driver(module: Module, statements: list[Statement], array_count: int) -> Workspace:
    """Returns the plan of the workspace, which begins with a word for each array.

    Its own word counts the work since the last look for signals. The others point to the data.
    """
    plan = Workspace(statements, 8 * array_count)
    may_be_endless = any(type(s) is ir.While for s in ir.all_statements(statements))
    is_long = may_be_endless or sum(s.work for s in statements) >= _LEAST_WORK_WITHOUT_GIL
    statements = _in_pieces(statements)
    main = _DriverFunction(module, plan, _on_stack(statements)).written(statements)

    code = Code(module)
    arrays = code.parameter(POINTER)

    def data(position: Value) -> Value:
        array = code.call(python_api("PyTuple_GetItem"), [arrays, position], POINTER)
        # In NumPy's ABI this pointer comes straight after the header that all objects have.
        return code.load(array.at(object.__basicsize__), POINTER)

    workspace = data(code.constant(0, I64))
    code.store(workspace, code.constant(0, I64))
    with code.loop(1, array_count) as position:
        code.store(workspace.at(position, POINTER), data(position))
    state = code.call(python_api("PyEval_SaveThread"), [], POINTER) if is_long else None
    code.call(main, [workspace, arrays], I32)
    if state is not None:
        code.call(python_api("PyEval_RestoreThread"), [state])
    code.finish(0, ENTRY)
    return plan


class _Piece(Statement):
    def __init__(self, statements: list[Statement]) -> None:
        self.blocks = [statements]


def _length(statement: Statement) -> int:
    if type(statement) is ir.LoopNest:
        return len(statement.expressions) + len(statement.stores)
    inner = statement.blocks if isinstance(statement, ir.Compound) else ()
    # Of a loop's or a branch's buffers, only the control is its own business.
    own = 8 if inner else 8 + len(statement.reads) + len(statement.writes)
    return own + sum(_length(s) for block in inner for s in block)


def _in_pieces(statements: list[Statement]) -> list[Statement]:
    pieces: list[list[Statement]] = [[]]
    length = 0
    for statement in statements:
        if isinstance(statement, ir.Compound):
            statement.blocks = [_in_pieces(block) for block in statement.blocks]
        if length > _MOST_INSTRUCTIONS:
            pieces.append([])
            length = 0
        pieces[-1].append(statement)
        length += _length(statement)
    return statements if len(pieces) == 1 else _in_pieces(list(map(_Piece, pieces)))


def _on_stack(statements: list[Statement]) -> set[Buffer]:
    """The small buffers that only one function uses. LLVM keeps them in registers if it can."""
    # None stands for Python, which finds its arrays in the workspace.
    users: dict[Buffer, set[int | None]] = collections.defaultdict(set)

    def note(block: list[Statement], function: int) -> None:
        for statement in block:
            in_python = isinstance(statement, (ir.PythonCall, ir.RoutineCall))
            control = statement.control.buffers if isinstance(statement, ir.Compound) else None
            for buffer in control or statement.uses:
                users[buffer] |= {function, None} if in_python else {function}
            if isinstance(statement, ir.RaiseIf | ir.CheckedPlace):
                for buffer in statement.raising.reads:
                    users[buffer].add(None)
            for inner in statement.blocks:
                note(inner, id(statement) if type(statement) is _Piece else function)

    note(statements, 0)
    return {b for b in users if b.size <= _LARGEST_ON_STACK and len(users[b]) == 1}


class _DriverFunction:
    """It takes the workspace and the tuple of arrays, and returns 1 if there is an exception."""

    def __init__(self, module: Module, plan: Workspace, on_stack: set[Buffer]) -> None:
        self.code, self.plan, self.on_stack = Code(module), plan, on_stack
        self.workspace, self.arrays = self.code.parameter(POINTER), self.code.parameter(POINTER)
        self._pointers: dict[Buffer, Value] = {}

    def written(self, statements: Sequence[Statement]) -> str:
        self._run(statements)
        return self.code.finish(0)

    def _base(self, buffer: Buffer, offset: Affine, dtype: DType) -> tuple[Value, Affine]:
        code = self.code
        if buffer.constant is not None:
            return code.constant(code.module.address_of(buffer.constant), POINTER), offset
        if buffer.grows:
            return code.load(self.workspace.at(self.plan.offsets[buffer]), POINTER), offset
        if buffer.given is None and buffer not in self.on_stack:
            return self.workspace.at(self.plan.offsets[buffer]), offset
        if buffer not in self._pointers:
            if buffer.given is None:
                self._pointers[buffer] = code.stack(f"[{buffer.size} x i8], align 8")
            else:
                with code.at_start():
                    self._pointers[buffer] = code.load(self.workspace.at(8 * buffer.given), POINTER)
        return self._pointers[buffer], offset

    def _here(self) -> Evaluation:
        return Evaluation(self.code, self._base)

    def _address(self, view: Strided) -> Value:
        return self._here().address(view.buffer, view.offset, view.dtype)[0]

    def _read(self, scalar: Strided) -> Value:
        return self.code.load(self._address(scalar), scalar.dtype)

    def _run(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            self._write(statement)
            if statement.work >= _LEAST_WORK_TO_COUNT:
                self._count(self.code.constant(min(statement.work, _WORK_BETWEEN_SIGNALS), I64))

    def _write(self, statement: Statement) -> None:
        code = self.code
        match statement:
            case VectorLoop():
                call_kernel(self._here(), statement)
            case ir.LoopNest():
                here = self._here()
                here.run(statement, statement.expressions, here.store)
            case ir.PythonCall():
                self._call_python(statement)
            case ir.RaiseIf():
                with code.when(self._read(statement.flag), rare=True):
                    self._call_python(statement.raising)
            case ir.CheckedPlace():
                self._check(statement)
            case ir.MakeRoom():
                offset = self.plan.offsets[statement.stack]
                words = code.load(self.workspace.at(offset + 8), I64)
                with code.when(self._read(statement.words) > words, rare=True):
                    self._call(lambda memory, *_: memory.grow(offset, statement.size))
            case ir.Prefetch():
                start = self._address(statement.start)
                # For reading, to be kept in all caches but the nearest, and of data.
                how = [code.constant(number, I32) for number in (0, 2, 1)]
                with code.loop(0, statement.size, CACHE_LINE) as line:
                    code.call("@llvm.prefetch", [start.at(line), *how])
            case ir.RoutineCall():
                views = [*statement.instead.operands, *statement.instead.results]
                scratch, _ = self._base(statement.scratch, Affine(0), I64)
                arguments = [*map(self._address, views), scratch]
                status = code.call(statement.routine.function, arguments, I32)
                with code.when(status.differs_from(0), rare=True):
                    self._call_python(statement.instead)
            case ir.Branch():
                flag = self._read(statement.control)
                for condition, block in zip((flag, ~flag), statement.blocks, strict=True):
                    with code.when(condition):
                        self._run(block)
            case ir.For():
                with code.loop(0, statement.count) as number:
                    code.store(self._address(statement.control), number)
                    self._run(statement.blocks[0])
                    self._look_for_signals(statement, number, statement.count)
            case ir.While():
                rounds = Local(code.constant(0, I64))
                with code.forever() as go_on_if:
                    number = rounds.get()
                    self._run(statement.blocks[0])
                    go_on_if(self._read(statement.control))
                    self._run(statement.blocks[1])
                    self._look_for_signals(statement, number, 1 << 62)
                    rounds.set(number + 1)
                self._count(number * statement.work_of_round)
            case _Piece():
                piece = _DriverFunction(code.module, self.plan, self.on_stack)
                function = piece.written(statement.blocks[0])
                code.fail_if(code.call(function, [self.workspace, self.arrays], I32).to(BOOL))

    def _check(self, statement: ir.CheckedPlace) -> None:
        code, index, place = self.code, self._read(statement.index), self._address(statement.place)
        code.store(place, index)
        # Taken as unsigned, a negative index is too large as well.
        with code.when(index.to(_U64) >= statement.length, rare=True):
            code.store(place, from_end := index + statement.length)
            with code.when(from_end.to(_U64) >= statement.length, rare=True):
                code.store(self._address(statement.raising.operands[0]), index)
                self._call_python(statement.raising)
                code.return_(code.constant(1, I32))

    def _count(self, work: Value) -> None:
        """Many statements, each too short to look for signals, may be long together."""
        total = self.code.load(self.workspace, I64) + work
        self.code.store(self.workspace, total)
        with self.code.when(total >= _WORK_BETWEEN_SIGNALS, rare=True):
            self.code.store(self.workspace, self.code.constant(0, I64))
            self._call_python(_LOOK_FOR_SIGNALS)

    def _look_for_signals(self, statement: ir.For | ir.While, number: Value, count: int) -> None:
        """Within a loop, the number of the round stands in for the count, and costs no store."""
        rounds = 1 << (_WORK_BETWEEN_SIGNALS // statement.work_of_round).bit_length()
        if count >= rounds:
            with self.code.when(((number + 1) & (rounds - 1)).equals(0), rare=True):
                self._call_python(_LOOK_FOR_SIGNALS)

    def _call_python(self, statement: ir.PythonCall) -> None:
        self._call(callback(statement, self.plan.offsets))

    def _call(self, function: Callable[..., None]) -> None:
        """A function of the workspace and the other arrays."""
        code = self.code
        code.module.kept.append(function)
        result = code.outlined(_call_with_gil, code.constant(id(function), POINTER), self.arrays)
        code.fail_if(result.equals(0))


def _call_with_gil(function: Value, arguments: Value) -> Value:
    """Calls a Python function with a tuple, and gives null if that raised."""
    code = function.code
    state = code.call(python_api("PyGILState_Ensure"), [], I32)
    result = code.call(python_api("PyObject_CallObject"), [function, arguments], POINTER)
    code.call(python_api("Py_DecRef"), [result])
    code.call(python_api("PyGILState_Release"), [state])
    return result
