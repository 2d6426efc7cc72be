"""The function that runs a program's steps. Scalar code is written into it, and the rest is calls.

It takes a tuple of arrays: the workspace, the arguments and the results. If a step in Python
raises, it returns at once, and ctypes finds the exception.
"""

from collections.abc import Iterator, Sequence

from tapelib.native.codegen.callbacks import callback
from tapelib.native.codegen.evaluation import Evaluation
from tapelib.native.codegen.kernels import call_kernel
from tapelib.native.codegen.workspace import Plan
from tapelib.native.llvm.code import Code
from tapelib.native.llvm.module import Module
from tapelib.native.llvm.symbols import in_python
from tapelib.native.llvm.value import I32, I64, POINTER, DType, Value
from tapelib.native.loop_ir.expressions import Affine, Buffer
from tapelib.native.loop_ir.loop_order import Kernel
from tapelib.native.loop_ir.statements import (
    Branch,
    Call,
    Check,
    InPython,
    Loop,
    Nesting,
    Repeat,
    Step,
    While,
    all_steps,
)
from tapelib.native.loop_ir.views import Strided

ENTRY = "run"

# LLVM takes more than linear time for one function, so long lists of steps are cut into pieces.
_MOST_INSTRUCTIONS = 1000
_LARGEST_ON_STACK = 32
# Less takes a few microseconds, and to get the GIL back from another thread may take thousands.
_LEAST_WORK_WITHOUT_GIL = 1 << 15
# About a tenth of a second of scalar code.
_WORK_BETWEEN_SIGNALS = 1 << 27
# A step that does less is not counted by itself, but only with the rounds of a loop around it.
_LEAST_WORK_TO_COUNT = _WORK_BETWEEN_SIGNALS >> 7

# Python handles signals, such as Ctrl-C, in any callback, and each looks for a cancellation.
_LOOK_FOR_SIGNALS = InPython("signals", tuple, ())


def write_driver(module: Module, steps: list[Step], array_count: int) -> int:
    """Returns the size of the workspace, which begins with a word for each array.

    Its own word counts the work since the last look for signals. The others point to the data.
    """
    plan = Plan(steps, 8 * array_count)
    is_long = sum(step.work for step in steps) >= _LEAST_WORK_WITHOUT_GIL or any(
        type(step) is While for step in all_steps(steps)
    )
    steps = _in_pieces(steps)
    main = _Function(module, plan, _on_stack(steps)).written(steps)

    code = Code(module, I32)
    arrays = code.parameter(POINTER)

    def data(position: Value) -> Value:
        array = code.call(in_python("PyTuple_GetItem"), [arrays, position], POINTER)
        # In NumPy's ABI this pointer comes straight after the header that all objects have.
        return code.load(array.at(object.__basicsize__), POINTER)

    workspace = data(code.constant(0, I64))
    code.store(workspace, code.constant(0, I64))
    with code.loop(1, array_count) as position:
        code.store(workspace.at(position, POINTER), data(position))
    state = code.call(in_python("PyEval_SaveThread"), [], POINTER) if is_long else None
    code.call(main, [workspace, arrays], I32)
    if state is not None:
        code.call(in_python("PyEval_RestoreThread"), [state])
    code.finish(0, ENTRY)
    return plan.size


class _Piece(Step):
    def __init__(self, steps: list[Step]) -> None:
        self.blocks = [steps]


def _length(step: Step) -> int:
    if type(step) is Loop:
        return len(step.expressions) + len(step.stores)
    inner = step.blocks if isinstance(step, Nesting) else ()
    return (
        8 + len(step.reads) + len(step.writes) + sum(_length(s) for steps in inner for s in steps)
    )


def _in_pieces(steps: list[Step]) -> list[Step]:
    pieces: list[list[Step]] = [[]]
    length = 0
    for step in steps:
        if isinstance(step, Nesting):
            step.blocks = [_in_pieces(block) for block in step.blocks]
        if length > _MOST_INSTRUCTIONS:
            pieces.append([])
            length = 0
        pieces[-1].append(step)
        length += _length(step)
    return steps if len(pieces) == 1 else _in_pieces(list(map(_Piece, pieces)))


def _on_stack(steps: list[Step]) -> set[Buffer]:
    """The small buffers that only one function uses. LLVM keeps them in registers if it can."""

    def uses(steps: Sequence[Step], function: Step | None) -> Iterator[tuple[Buffer, Step | None]]:
        for step in steps:
            buffers = step.scalars if isinstance(step, Nesting) else step.reads | step.writes
            yield from ((buffer, function) for buffer in buffers)
            for block in step.blocks:
                yield from uses(block, step if type(step) is _Piece else function)

    users: dict[Buffer, Step | None] = {}
    shared = {
        buffer for buffer, user in uses(steps, None) if users.setdefault(buffer, user) is not user
    }
    for step in all_steps(steps):
        if type(step) in (InPython, Check, Call):
            shared |= step.reads | step.writes
    return {buffer for buffer in users if buffer.size <= _LARGEST_ON_STACK} - shared


class _Function:
    """It takes the workspace and the tuple of arrays, and returns 1 if there is an exception."""

    def __init__(self, module: Module, plan: Plan, on_stack: set[Buffer]) -> None:
        self.code, self.plan, self.on_stack = Code(module, I32), plan, on_stack
        self.workspace, self.arrays = self.code.parameter(POINTER), self.code.parameter(POINTER)
        self._pointers: dict[Buffer, Value] = {}

    def written(self, steps: Sequence[Step]) -> str:
        self._run(steps)
        return self.code.finish(0)

    def _base(self, buffer: Buffer, offset: Affine, dtype: DType) -> tuple[Value, Affine]:
        code = self.code
        if buffer.constant is not None:
            return code.constant(code.module.address_of(buffer.constant), POINTER), offset
        if buffer.given is None and buffer not in self.on_stack:
            return self.workspace.at(self.plan.offsets[buffer]), offset
        if buffer not in self._pointers:
            with code.at_start():
                self._pointers[buffer] = (
                    code.value(f"alloca [{buffer.size} x i8], align 8", POINTER)
                    if buffer.given is None
                    else code.load(self.workspace.at(8 * buffer.given), POINTER)
                )
        return self._pointers[buffer], offset

    def _here(self) -> Evaluation:
        return Evaluation(self.code, self._base)

    def _address(self, view: Strided) -> Value:
        return self._here().address(view.buffer, view.offset, view.dtype)[0]

    def _read(self, scalar: Strided) -> Value:
        return self.code.load(self._address(scalar), scalar.dtype)

    def _run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            self._step(step)
            if step.work >= _LEAST_WORK_TO_COUNT:
                self._count(self.code.constant(min(step.work, _WORK_BETWEEN_SIGNALS), I64))

    def _step(self, step: Step) -> None:
        code = self.code
        match step:
            case Kernel():
                call_kernel(self._here(), step)
            case Loop():
                here = self._here()
                here.run(step, step.expressions, here.store)
            case InPython():
                self._call_python(step)
            case Check():
                with code.when(self._read(step.flag), rare=True):
                    self._call_python(step.complaint)
            case Call():
                views = [*step.instead.operands, *step.instead.results]
                scratch, _ = self._base(step.scratch, Affine(0), I64)
                status = code.call(
                    step.routine.function, [*map(self._address, views), scratch], I32
                )
                with code.when(status.differs_from(0), rare=True):
                    self._call_python(step.instead)
            case Branch():
                flag = self._read(step.flag)
                for condition, block in zip((flag, ~flag), step.blocks, strict=True):
                    with code.when(condition):
                        self._run(block)
            case Repeat():
                with code.loop(0, step.count) as number:
                    code.store(self._address(step.counter), number)
                    self._run(step.blocks[0])
                    self._look_for_signals(step, number, step.count)
            case While():
                with code.loop(0, 1 << 62) as number:
                    self._run(step.blocks[0])
                    code.branch(self._read(step.flag), body := code.label(), after := code.label())
                    code.begin(body)
                    self._run(step.blocks[1])
                    self._look_for_signals(step, number, 1 << 62)
                code.jump(after)
                code.begin(after)
                self._count(number * step.work_of_round)
            case _Piece():
                piece = _Function(code.module, self.plan, self.on_stack).written(step.blocks[0])
                self._return_if(
                    code.call(piece, [self.workspace, self.arrays], I32).differs_from(0)
                )

    def _count(self, work: Value) -> None:
        """Many steps, each too short to look for signals, may be long together."""
        total = self.code.load(self.workspace, I64) + work
        self.code.store(self.workspace, total)
        with self.code.when(total >= _WORK_BETWEEN_SIGNALS, rare=True):
            self.code.store(self.workspace, self.code.constant(0, I64))
            self._call_python(_LOOK_FOR_SIGNALS)

    def _look_for_signals(self, step: Repeat | While, number: Value, count: int) -> None:
        """Within a loop, the number of the round stands in for the count, and costs no store."""
        rounds = 1 << (_WORK_BETWEEN_SIGNALS // step.work_of_round).bit_length()
        if count >= rounds:
            with self.code.when(((number + 1) & (rounds - 1)).equals(0), rare=True):
                self._call_python(_LOOK_FOR_SIGNALS)

    def _call_python(self, step: InPython) -> None:
        module = self.code.module
        if "call_python" not in module.cache:
            module.cache["call_python"] = _python_caller(module)
        module.kept.append(function := callback(step, self.plan.offsets))
        arguments = [self.code.constant(id(function), POINTER), self.arrays]
        self._return_if(self.code.call(module.cache["call_python"], arguments, POINTER).equals(0))

    def _return_if(self, failed: Value) -> None:
        with self.code.when(failed, rare=True):
            self.code.give(1)


def _python_caller(module: Module) -> str:
    """A function that calls a Python function with a tuple, and gives null if that raised."""
    code = Code(module, POINTER)
    function, arguments = code.parameter(POINTER), code.parameter(POINTER)
    state = code.call(in_python("PyGILState_Ensure"), [], I32)
    result = code.call(in_python("PyObject_CallObject"), [function, arguments], POINTER)
    code.call(in_python("Py_DecRef"), [result])
    code.call(in_python("PyGILState_Release"), [state])
    return code.finish(result)
