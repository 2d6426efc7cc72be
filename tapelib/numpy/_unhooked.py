"""Whether the calling code hands a tracked float to something that reads it without a hook.

JSON needs a true float, and CPython reads the bits of a true float directly: in the functions of
`math`, and in `1j * v`. Nothing runs at that moment that could notice, so the code is read
beforehand. It is followed through variables and into functions that it calls by a global name.
"""

import dis
import math
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from tapelib.core.frames import is_the_users

# These are constant between their jumps, or do call a hook.
_HARMLESS = {"ceil", "floor", "isclose", "isfinite", "isinf", "isnan", "prod", "sumprod", "trunc"}
_READERS = {id(f) for name, f in vars(math).items() if callable(f) and name not in _HARMLESS}


class _Span(NamedTuple):
    """A part of the source, from one line and column to another."""

    start: tuple[int, int]
    end: tuple[int, int]

    def holds(self, other: "_Span") -> bool:
        return self.start <= other.start and other.end <= self.end


class _Step(NamedTuple):
    """An instruction, with the variables that it uses and the expression that it evaluates."""

    opname: str
    argument: Any
    loads: tuple[str, ...]
    stores: tuple[str, ...]
    span: _Span


class _Flow(NamedTuple):
    """The expressions and the variables whose values may end up in such a reader."""

    spans: list[_Span]
    names: set[str]


_FLOWS: weakref.WeakKeyDictionary[CodeType, _Flow] = weakref.WeakKeyDictionary()


def reaches_unhooked_reader(frame: FrameType | None) -> bool:
    """For the value that `frame` is about to return, up to the transform that called for it."""
    while frame and not is_the_users(frame.f_code):
        frame = frame.f_back
    while frame and is_the_users(frame.f_code):
        if spans := _flow(frame.f_code, frame.f_globals).spans:
            here = _span(*list(frame.f_code.co_positions())[frame.f_lasti // 2])
            if any(span.holds(here) for span in spans):
                return True
        frame = frame.f_back
    return False


def _flow(code: CodeType, known: dict[str, Any]) -> _Flow:
    if code not in _FLOWS:
        # A function that calls itself finds this one.
        _FLOWS[code] = _Flow([], set())
        steps = list(_steps(code))
        spans, names = list(_read_expressions(steps, known)), set[str]()
        # The list grows, as each expression leads to those that were assigned to its variables.
        for span in spans:
            new = {name for step in steps if span.holds(step.span) for name in step.loads} - names
            spans += _assignments(steps, new)
            names |= new
        _FLOWS[code] = _Flow(spans, names)
    return _FLOWS[code]


def _span(line: Any, end_line: Any, column: Any, end_column: Any) -> _Span:
    return _Span((line or 0, column or 0), (end_line or 0, end_column or 0))


def _steps(code: CodeType) -> Iterator[_Step]:
    """With those of its comprehensions and lambdas."""
    for step in dis.get_instructions(code):
        names: tuple[str, ...] = ()
        if any(kind in step.opname for kind in ("_FAST", "_DEREF", "_NAME", "_GLOBAL")):
            # One instruction may use two variables. It then stores before it loads.
            names = step.argval if type(step.argval) is tuple else (step.argval,)
        stored = step.opname.count("STORE")
        span = _span(*step.positions or [None] * 4)
        yield _Step(step.opname, step.argval, names[stored:], names[:stored], span)
        if isinstance(step.argval, CodeType) and step.argval.co_name.startswith("<"):
            yield from _steps(step.argval)


def _read_expressions(steps: list[_Step], known: dict[str, Any]) -> Iterator[_Span]:
    value: Any = None
    for position, step in enumerate(steps):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and type(value) is ModuleType:
            value = vars(value).get(step.argument)
        elif step.loads:
            # A function may import the module itself.
            value = math if step.loads[-1] == "math" else known.get(step.loads[-1])
        else:
            value = step.argument if step.opname == "LOAD_CONST" else None
        around = (later for later in steps[position:] if later.span.holds(step.span))
        if type(value) is complex:
            # With the float on the left, its own operator would come first.
            operations = (later.span for later in around if later.opname == "BINARY_OP")
            yield from (span for span in operations if span.start == step.span.start)
        elif id(value) in _READERS or (
            type(value) is FunctionType and is_the_users(value.__code__)
        ):
            call = next((later.span for later in around if later.opname.startswith("CALL")), None)
            yield from _read_arguments(value, step.span, call, steps) if call else ()


def _read_arguments(function: Any, name: _Span, call: _Span, steps: list[_Step]) -> list[_Span]:
    if id(function) in _READERS:
        return [call]
    code = function.__code__
    read = _flow(code, function.__globals__).names
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    if read.isdisjoint(parameters):
        return []
    inside = [step for step in steps if call.holds(step.span)]
    parts = {step.span for step in inside if name.end <= step.span.start}
    arguments = sorted(a for a in parts if not any(b != a and b.holds(a) for b in parts))
    by_position = not any("KW" in step.opname or step.opname.endswith("_EX") for step in inside)
    if not (by_position and name.start == call.start):
        return [call]
    return [
        span for span, parameter in zip(arguments, parameters, strict=False) if parameter in read
    ]


def _assignments(steps: list[_Step], names: set[str]) -> Iterator[_Span]:
    """The lines that store to these variables."""
    value = steps[0]
    for step in steps:
        if not step.opname.startswith(("STORE", "UNPACK")):
            value = step
        elif not names.isdisjoint(step.stores):
            # A loop's instruction may span its whole body.
            last = value.span.start if value.opname == "FOR_ITER" else value.span.end
            yield _Span((step.span.start[0], 0), (max(last[0], step.span.end[0]) + 1, 0))
