"""The signature of a call: all that a trace may depend on, as a dictionary key."""

from typing import Any

import numpy as np

from tapelib.core.foreign import is_foreign
from tapelib.core.op import Array
from tapelib.core.opaque import is_array, is_weak
from tapelib.core.operands import NUMERIC, as_array
from tapelib.core.tensor import Tensor
from tapelib.core.variable import Variable
from tapelib.errors import InvalidTypeError
from tapelib.graph.tracing.traced import order_of
from tapelib.numpy._labelled.relabelling import traits_of
from tapelib.plumbing import nest


def is_traced(leaf: Any) -> bool:
    """Whether an argument becomes a parameter of the graph. The others are fixed in it."""
    if type(leaf) in (float, complex):
        return True
    if isinstance(leaf, (np.str_, np.bytes_, Variable)):
        return False
    return hasattr(type(leaf), "__array__")


def signature_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Array]]:
    """The signature, and the arrays that the graph is called with."""
    arrays: list[Array] = []
    parts = tuple([_describe(arg, arrays) for arg in args])
    return (parts, _describe(kwargs, arrays) if kwargs else None), arrays


def layouts(args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """For plain arrays and scalars alone: a key that is finer than the signature, but quicker."""
    key: list[Any] = []
    for arg in args:
        if type(arg) is np.ndarray:
            key += arg.shape, arg.strides, arg.dtype
        elif type(arg) is np.float64:
            key.append(None)
        else:
            return None
    return tuple(key)


def _describe(node: Any, arrays: list[Array]) -> Any:
    kind = type(node)
    if kind is np.ndarray and node.dtype.kind in NUMERIC:
        arrays.append(node)
        return node.shape, node.dtype, True, order_of(node) if node.ndim > 1 else None
    if kind is float or kind is complex:
        arrays.append(np.float64(node) if kind is float else np.complex128(node))
        return kind
    if not nest.is_leaf(node):
        children = nest.named_children(node)
        extras = [
            (name, _attribute(getattr(node, name))) for name in nest.own_extra_attributes(node)
        ]
        names = tuple(map(_fixed, children)) if isinstance(node, dict) else None
        names = node._traits if isinstance(node, nest.Wrapper) else names
        return kind, names, *[_describe(child, arrays) for child in children.values()], *extras
    if not is_traced(node):
        return _fixed(node)
    arrays.append(array := node if type(node) is Tensor else as_array(node))
    value = array._read()._value if isinstance(array, Tensor) else array
    if is_weak(value):
        return complex if value.dtype.kind == "c" else float
    described = value.shape, value.dtype, is_array(value), order_of(value)
    return described if array is node or not is_foreign(node) else (*described, traits_of(node))


class _Itself:
    """A key for an object with no hash. What the function reads of that is guarded."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return type(other) is _Itself and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def _attribute(value: Any) -> Any:
    try:
        return _fixed(value)
    except InvalidTypeError:
        return _Itself(value)


def _fixed(value: Any) -> Any:
    if isinstance(value, Variable):
        # Its own == would compare elements, and it has one key for life.
        return Variable, value._key
    if type(value) is slice:
        return slice, *map(_fixed, (value.start, value.stop, value.step))
    try:
        hash(value)
    except TypeError:
        raise InvalidTypeError(
            f"tl.function cannot tell one {type(value).__name__} from another, since it has no "
            "hash. Pass arrays, in tuples, lists, dicts or dataclass fields, or a hashable value."
        ) from None
    # With its type, since True == 1.
    return type(value), value
