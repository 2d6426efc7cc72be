"""Looking through a call's arguments: for a derivative at stake, and for adopted arrays."""

import operator
import types
from typing import Any

import numpy as np

from tapelib.core.chain import ADOPTED, current
from tapelib.core.operands import SCALARS
from tapelib.core.tensor import Tensor
from tapelib.following.copies import Origin, origin_of_class, stands_in_for_scipys
from tapelib.ops.aliasing.adoption import behind
from tapelib.plumbing import nest

# The types whose values hold no others.
ATOMS = SCALARS | {str, bytes, type(None), type(...), range, type, np.ufunc, types.ModuleType}
# Arrays are nested no deeper than this, while a list may hold itself.
_DEEPEST = 8


def is_at_stake(value: Any, depth: int = _DEEPEST) -> bool:
    """Whether it is or holds a tracked or hidden tensor, or a number that stands for one."""
    kind = type(value)
    if kind in ATOMS or not depth:
        return False
    if issubclass(kind, Tensor):
        return value._is_followed()
    parts = _parts(value, kind)
    return not ATOMS.issuperset(map(type, parts)) and any(is_at_stake(x, depth - 1) for x in parts)


def _parts(value: Any, kind: type) -> Any:
    if issubclass(kind, (list, tuple)):
        return value
    if kind is np.ndarray:
        if value.dtype == object:
            return value.ravel().tolist()
        return (tensor,) if ADOPTED and (tensor := behind(value)) is not value else ()
    if issubclass(kind, dict):
        return dict.values(value)
    if kind is slice:
        return value.start, value.stop, value.step
    if issubclass(kind, nest.Wrapper):
        return (value._inner(),)
    # Such as a polynomial with its coefficients.
    if origin_of_class(kind) is not Origin.NUMERICAL and not stands_in_for_scipys(kind):
        return ()
    slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
    return [*getattr(value, "__dict__", {}).values(), *(getattr(value, x, None) for x in slots)]


def resolved(value: Any, depth: int = _DEEPEST) -> Any:
    """`value` with the tensors behind its adopted arrays. If it has none, it is not copied."""
    kind = type(value)
    if not (ADOPTED and depth) or kind in ATOMS or kind is Tensor:
        return value
    if issubclass(kind, np.ndarray):
        return behind(value)
    if kind is np.flatiter:
        return value if (tensor := behind(value.base)) is value.base else tensor.flat
    if issubclass(kind, nest.Wrapper) or nest.is_leaf(value):
        return value
    children = nest.named_children(value)
    if ATOMS.issuperset(map(type, children.values())):
        return value
    found = {name: resolved(child, depth - 1) for name, child in children.items()}
    is_same = all(map(operator.is_, found.values(), children.values()))
    return value if is_same else nest.with_children(value, found)


def used(value: Any) -> Any:
    """`value` as it must be given to code that is not followed, and that may read all of it."""
    if (journal := current().journal) is not None:
        journal.use(value)
    return resolved(value) if ADOPTED else value


def tested(value: Any) -> Any:
    """`value` for a test of its truth."""
    if (journal := current().journal) is not None:
        if hasattr(type(value), "__bool__"):
            journal.use(value)
        elif hasattr(type(value), "__len__"):
            journal.measure(value)
    return behind(value) if ADOPTED and type(value) is np.ndarray else value
