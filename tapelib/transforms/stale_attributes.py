"""Refusing a nest whose other attributes may have been computed from its leaves.

A nest with new leaves keeps those as they were, such as a spline that `__post_init__` has built.
"""

import types
from typing import Any

import numpy as np

from tapelib.core.tensor import Tensor
from tapelib.errors import InvalidTypeError
from tapelib.following.reachable import parts_of, reachable
from tapelib.following.state.places import is_generator
from tapelib.plumbing import nest
from tapelib.plumbing.nest import Nest


def without_stale_attributes(argument: Nest) -> Nest:
    for owner, name in nest.extra_attributes(argument):
        if _holds_floats(getattr(owner, name)):
            part = "item" if isinstance(owner, (tuple, list, dict)) else "field"
            raise InvalidTypeError(
                f"{type(owner).__name__}.{name} is no {part} of that object, but holds floats. If "
                f"it was computed from the {part}s, their derivative through it would be lost. "
                f"Make it a property, or a further {part} to differentiate by."
            )
    return argument


def _own_parts(item: Any) -> list[Any]:
    """Without the globals and the classes, which many objects share."""
    if type(item) is types.FunctionType:
        return [*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__]
    return [] if isinstance(item, type) or is_generator(item) else parts_of(item)


def _holds_floats(value: Any) -> bool:
    def is_floats(x: Any) -> bool:
        is_array = isinstance(x, (np.ndarray, np.generic, Tensor))
        return x.dtype.kind in "fc" if is_array else isinstance(x, (float, complex))

    items = reachable([value], parts_of=_own_parts)
    return any(any(map(is_floats, _own_parts(item))) for item in items)
