"""Whether the calling code hands a tracked float to something that reads it without a hook.

JSON needs a true float, and CPython reads the bits of a true float directly: in the functions of
`math`, and in `1j * v`. Nothing runs at that moment that could notice, so the code is read
beforehand. The float is followed through variables, attributes and lists, and into the functions
and methods that are known by then.
"""

import contextlib
import dis
import inspect
import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from tapelib.plumbing.frames import NOT_THE_USERS, is_followed, is_the_users

# These are constant between their jumps, or do call a hook.
_HARMLESS = {"ceil", "floor", "isclose", "isfinite", "isinf", "isnan", "prod", "sumprod", "trunc"}
_READERS = {id(f) for name, f in vars(math).items() if callable(f) and name not in _HARMLESS}
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


class _Span(NamedTuple):
    """A part of the source, from one line and column to another."""

    start: tuple[int, int]
    end: tuple[int, int]

    def holds(self, other: "_Span") -> bool:
        return self.start <= other.start and other.end <= self.end


class _Instruction(NamedTuple):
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
    while frame and frame.f_code.co_filename.startswith(NOT_THE_USERS):
        frame = frame.f_back
    # Followed code has versions of the readers, and so have its callers.
    while frame and is_the_users(frame.f_code) and not is_followed(frame.f_code):
        if spans := _flow(frame.f_code, partial(_names_in, frame)).spans:
            here = _span(*list(frame.f_code.co_positions())[frame.f_lasti // 2])
            if any(span.holds(here) for span in spans):
                return True
        frame = frame.f_back
    return False


def _names_in(scope: FrameType | FunctionType) -> dict[str, Any]:
    if isinstance(scope, FrameType):
        return {**scope.f_globals, **scope.f_locals}
    known = dict(scope.__globals__)
    for name, cell in zip(scope.__code__.co_freevars, scope.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is still empty.
            known[name] = cell.cell_contents
    return known


def _flow(code: CodeType, known: Callable[[], dict[str, Any]]) -> _Flow:
    if code not in _FLOWS:
        # A function that calls itself finds this one.
        _FLOWS[code] = _Flow([], set())
        steps = list(_steps(code))
        spans, names = list(_read_expressions(steps, known())), set[str]()
        # The list grows, as each expression leads to those that were assigned to its variables.
        for span in spans:
            new = {name for step in steps if span.holds(step.span) for name in step.loads} - names
            spans += _assignments(steps, new)
            names |= new
        _FLOWS[code] = _Flow(spans, names)
    return _FLOWS[code]


def _span(line: Any, end_line: Any, column: Any, end_column: Any) -> _Span:
    return _Span((line or 0, column or 0), (end_line or 0, end_column or 0))


def _steps(code: CodeType) -> Iterator[_Instruction]:
    """With those of its comprehensions and lambdas."""
    for step in dis.get_instructions(code):
        names: tuple[str, ...] = ()
        if any(kind in step.opname for kind in ("_FAST", "_DEREF", "_NAME", "_GLOBAL", "_ATTR")):
            # One instruction may use two variables. It then stores before it loads.
            names = step.argval if type(step.argval) is tuple else (step.argval,)
        stored = step.opname.count("STORE")
        span = _span(*step.positions or [None] * 4)
        yield _Instruction(step.opname, step.argval, names[stored:], names[:stored], span)
        if isinstance(step.argval, CodeType) and step.argval.co_name.startswith("<"):
            yield from _steps(step.argval)


def _read_expressions(steps: list[_Instruction], known: dict[str, Any]) -> Iterator[_Span]:
    value: Any = None
    for position, step in enumerate(steps):
        is_bound = False
        if step.opname in _ATTRIBUTES:
            is_bound = not isinstance(value, (ModuleType, type))
            value = inspect.getattr_static(value, step.argument, None)
        elif step.loads:
            # A function may import the module itself.
            value = math if step.loads[-1] == "math" else known.get(step.loads[-1])
        else:
            value = step.argument if step.opname == "LOAD_CONST" else None
        around = (later for later in steps[position:] if later.span.holds(step.span))
        if complex in map(type, [value, *map(known.get, step.loads[:-1])]):
            # With the float on the left, its own operator would come first.
            operations = (later.span for later in around if later.opname == "BINARY_OP")
            yield from (span for span in operations if span.start == step.span.start)
        elif id(value) in _READERS:
            yield next((later.span for later in around if "CALL" in later.opname), step.span)
        elif type(value) is FunctionType and any(read := _read_parameters(value)[is_bound:]):
            call = next((later.span for later in around if "CALL" in later.opname), step.span)
            yield from _read_arguments(read, step.span, call, steps)


def _read_parameters(function: FunctionType) -> list[bool]:
    code = function.__code__
    read = _flow(code, partial(_names_in, function)).names if is_the_users(code) else ()
    return [name in read for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]


def _read_arguments(
    read: list[bool], name: _Span, call: _Span, steps: list[_Instruction]
) -> list[_Span]:
    inside = [step for step in steps if call.holds(step.span)]
    if name.start != call.start or any("KW" in s.opname or "_EX" in s.opname for s in inside):
        return [call]
    parts = {step.span for step in inside if name.end <= step.span.start}
    arguments = sorted(a for a in parts if not any(b != a and b.holds(a) for b in parts))
    return list(itertools.compress(arguments, read))


def _assignments(steps: list[_Instruction], names: set[str]) -> Iterator[_Span]:
    """The lines that store to these variables, or add to such a list or dict."""
    value = steps[0]
    for step in steps:
        adds = step.opname in _ATTRIBUTES and step.argument in ("append", "extend", "insert")
        if adds and not names.isdisjoint(value.loads):
            yield _lines(step.span.start[0], step.span.end[0])
        elif step.opname == "STORE_SUBSCR":
            target = (s for s in steps if s.span.start == step.span.start)
            if any(not names.isdisjoint(s.loads) for s in target):
                yield _lines(step.span.start[0], step.span.end[0])
        elif not names.isdisjoint(step.stores):
            # A loop's instruction may span its whole body.
            last = value.span.start if value.opname == "FOR_ITER" else value.span.end
            yield _lines(step.span.start[0], max(last[0], step.span.end[0]))
        if not step.opname.startswith(("STORE", "UNPACK")):
            value = step


def _lines(first: int, last: int) -> _Span:
    return _Span((first, 0), (last + 1, 0))
