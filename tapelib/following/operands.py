"""Operators in followed code.

Numbers, tensors and plain arrays go through an operator as they are. Any other value is put into an
`Operand`, whose methods then do what Python would, but follow the methods that they find.
"""

import functools
import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.core.chain import ADOPTED, current
from tapelib.core.numbers import stands_for_number
from tapelib.core.operands import SCALARS, as_operand
from tapelib.core.overrides import load_versions_for
from tapelib.core.tensor import Tensor
from tapelib.following.calls import MISSING, is_followable, member, prepare
from tapelib.following.routines import refuse_adopted_within
from tapelib.following.stakes import is_at_stake, used
from tapelib.following.tables import VERSIONS
from tapelib.numpy._dispatch.tracked_numbers import TrackedFloat
from tapelib.ops.aliasing.adoption import adopt, behind, watchers_of

# The types whose operators need no help.
DIRECT = SCALARS | {Tensor, str, type(None)}

ARITHMETIC = "add and floordiv lshift matmul mod mul or pow rshift sub truediv xor".split()  # noqa: SIM905
MIRRORED = {"eq": "eq", "ge": "le", "gt": "lt", "le": "ge", "lt": "gt", "ne": "ne"}
UNARY = ("abs", "invert", "neg", "pos")
_REFLECTED = {name: f"r{name}" for name in ARITHMETIC} | MIRRORED
_NATIVE = {name: getattr(operator, f"__{name}__") for name in (*_REFLECTED, *UNARY)}
_IN_PLACE = {name: getattr(operator, f"__i{name}__") for name in ARITHMETIC}
_ARRAY_HOOKS = {"__array__", "__array_priority__", "__array_ufunc__", "__len__"}
_REAL = frozenset({float, int, Tensor, TrackedFloat})
_SEQUENCES = (list, tuple, str, bytes)


def unseen(function: Callable[..., Any]) -> Any:
    """The same function, but a traceback leaves out the frames of this package at its start."""

    @functools.wraps(function)
    def hiding(*args: Any) -> Any:
        try:
            return function(*args)
        except BaseException as error:
            trace = error.__traceback__
            while trace and str(trace.tb_frame.f_globals.get("__package__")).startswith(
                __package__
            ):
                trace = trace.tb_next
            error.__traceback__ = trace
            # Unlike `raise error`, this does not add the present frame again.
            raise

    return hiding


def special(value: Any, name: str) -> Any:
    """A special method of the value's class, if that is Python code to follow, or has a version."""
    method = member(type(value), name)
    if type(method) in (types.WrapperDescriptorType, types.MethodDescriptorType):
        load_versions_for(type(value).__module__)
        return method if method in VERSIONS else None
    return method if is_followable(method) else None


def operand(value: Any, depth: float) -> Any:
    """What stands for a value while it goes through so many operators."""
    kind = type(value)
    if kind is np.ndarray and (current().journal is None or value.dtype != object):
        return behind(value) if ADOPTED else value
    return value if kind in DIRECT else Operand(value, depth)


def compared(value: Any) -> Any:
    """The same for the right side of a comparison."""
    found = operand(value, 1)
    return _RightSide(value, 1) if type(found) is Operand else found


class Operand:
    __slots__ = ("depth", "value")
    # So that an array or a tensor on the left leaves the operator to this.
    __array_ufunc__ = None

    def __init__(self, value: Any, depth: float) -> None:
        self.value, self.depth = value, depth

    def passed_on(self, result: Any) -> Any:
        return result if self.depth == 1 else operand(result, self.depth - 1)


class _RightSide(Operand):
    """Python asks it for `b > a` where the code says `a < b`."""

    __slots__ = ()


def bare(value: Any) -> Any:
    return value.value if isinstance(value, Operand) else value


def _forward(name: str) -> Any:
    return unseen(lambda self, other: self.passed_on(binary(name, self.value, bare(other))))


def _reflected(name: str) -> Any:
    return unseen(lambda self, other: self.passed_on(binary(name, bare(other), self.value)))


def _alone(name: str) -> Any:
    return unseen(lambda self: self.passed_on(unary(name, self.value)))


for _name in ARITHMETIC:
    setattr(Operand, f"__{_name}__", _forward(_name))
    setattr(Operand, f"__r{_name}__", _reflected(_name))
for _name, _mirrored in MIRRORED.items():
    setattr(Operand, f"__{_name}__", _forward(_name))
    setattr(_RightSide, f"__{_name}__", _reflected(_mirrored))
for _name in UNARY:
    setattr(Operand, f"__{_name}__", _alone(_name))


def unary(name: str, value: Any) -> Any:
    method = special(value, f"__{name}__")
    return prepare(method, (value,), {})() if method else _NATIVE[name](used(value))


def binary(name: str, a: Any, b: Any) -> Any:
    if type(a) in _REAL and type(b) in _REAL:
        return _NATIVE[name](a, b)
    own, theirs = f"__{name}__", f"__{_REFLECTED[name]}__"
    if not (special(a, own) or special(b, theirs)):
        return _native(name, a, b)
    attempts = [(a, own, b), (b, theirs, a)]
    if type(a) is type(b) and name not in MIRRORED:
        del attempts[1]
    elif type(a) in _SEQUENCES or _comes_first(type(b), type(a), theirs, name in MIRRORED):
        attempts.reverse()
    elif isinstance(a, (Tensor, np.ndarray, np.generic)) and (_has_priority(b) or _is_pythons(a)):
        del attempts[0]
    elif _is_numpy_scalar(a) and special(b, theirs) and _ARRAY_HOOKS.isdisjoint(dir(type(b))):
        # NumPy would hand `b` a Python number, from code that is not followed.
        attempts = [(b, theirs, a.item() if isinstance(a, np.generic) else a)]
    for x, method_name, y in attempts:
        x = behind(x) if type(x) is np.ndarray else x
        method = member(type(x), method_name)
        if (
            method is not MISSING
            and (result := prepare(method, (x, y), {})()) is not NotImplemented
        ):
            return result
    if name in ("eq", "ne"):
        return (a is b) == (name == "eq")
    # For Python's own error, from objects of the same names that have no operators.
    return _NATIVE[name](*[type(type(x).__name__, (), {})() for x in (a, b)])


def _has_priority(value: Any) -> bool:
    """Whether an array on the left leaves an operator to it, as to a sparse matrix."""
    kind = type(value)
    return not hasattr(kind, "__array_ufunc__") and getattr(kind, "__array_priority__", 0) > 0


def _is_pythons(value: Any) -> bool:
    """Python's numbers leave an operator to any object, also one that NumPy takes for an array."""
    return type(value) is Tensor and stands_for_number(value)


def _is_numpy_scalar(value: Any) -> bool:
    return isinstance(value, np.number) or (isinstance(value, Tensor) and not value.ndim)


def _comes_first(right: type, left: type, name: str, is_comparison: bool) -> bool:
    is_new = is_comparison or member(right, name) is not member(left, name)
    return right is not left and issubclass(right, left) and is_new


def _native(name: str, a: Any, b: Any) -> Any:
    if {type(a), type(b)} <= {list, tuple, int} and name not in MIRRORED:
        # Joining or repeating them reads none of their items.
        if (journal := current().journal) is not None:
            journal.look_into(a)
            journal.look_into(b)
        return _NATIVE[name](a, b)
    if name == "mul" and (type(a) in _SEQUENCES or type(b) in _SEQUENCES):
        # A Tensor would take the sequence for an array.
        a, b = (
            operator.index(x) if _is_numpy_scalar(x) and x.dtype.kind in "iu" else x for x in (a, b)
        )
    a, b = used(a), used(b)
    if ADOPTED and name not in MIRRORED:
        refuse_adopted_within(_NATIVE[name], (a, b))
    if isinstance(a, (np.ndarray, np.generic)) or isinstance(b, (np.ndarray, np.generic)):
        a, b = (as_operand(x) if type(x) in (list, tuple) and is_at_stake(x) else x for x in (a, b))
    elif isinstance(a, complex) and type(b) is TrackedFloat and name not in MIRRORED:
        # A complex number would read the float by itself.
        return getattr(b, f"__{_REFLECTED[name]}__")(a)
    return _NATIVE[name](a, b)


@unseen
def remainder(a: Any, b: Any) -> Any:
    if type(a) in (str, bytes):
        values = tuple(map(_printable, b)) if type(b) is tuple else _printable(b)
        return a % values
    return a % b if type(a) in DIRECT and type(b) in DIRECT else binary("mod", a, b)


def _printable(value: Any) -> Any:
    """For `"%f" % value`. Like any text, that carries no derivative."""
    value = shown(value)
    if type(value) is dict:
        return {name: _printable(item) for name, item in value.items()}
    is_known = isinstance(value, Tensor) and not value.ndim and current().interceptor is None
    return value._peek() if is_known else value


def shown(value: Any) -> Any:
    """What stands for a value in formatted text."""
    return value if type(value) in DIRECT else used(value)


def takes_tensor(array: Any, written: Any) -> bool:
    """Whether a plain array has to be adopted for this write."""
    return is_at_stake(written) or bool(current().interceptor and watchers_of(array))


@unseen
def _update(name: str, target: Any, value: Any) -> Any:
    if type(target) is np.ndarray:
        value = used(value)
        tensor = adopt(target) if takes_tensor(target, value) else behind(target)
        _IN_PLACE[name](tensor, used(value))
        return target
    if type(target) is Tensor and not special(value, f"__r{name}__"):
        return _IN_PLACE[name](target, used(value))
    method = member(type(target), f"__i{name}__")
    if (
        method is not MISSING
        and not _is_pythons(target)
        and (result := prepare(method, (target, value), {})()) is not NotImplemented
    ):
        return result
    return remainder(target, value) if name == "mod" else binary(name, target, value)


def update(name: str, target: Any, value: Any) -> Any:
    """The new value of `target` after `target += value`, or the like."""
    if type(target) in DIRECT and type(value) in DIRECT and name != "mod":
        try:
            return _IN_PLACE[name](target, value)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
    return _update(name, target, value)
