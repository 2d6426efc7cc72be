"""What a variable holds at the end of each path, and the one form that can stand for them all."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapelib.core.opaque import HiddenValueError, is_array, is_hidden, is_weak
from tapelib.core.operands import SCALARS, as_tensor, is_numeric
from tapelib.core.tensor import Tensor
from tapelib.core.variable import Variable
from tapelib.following.drivers.deciding import as_python_number
from tapelib.following.state.contents import is_same
from tapelib.following.state.places import UNBOUND
from tapelib.following.unsure import Lost, Maybe, as_chosen
from tapelib.graph.ir.body import type_of
from tapelib.graph.statements.identities import Identity, identity_of
from tapelib.graph.tracing.traced import Order, Traced, order_of, value_in
from tapelib.ops.results.inference import ArrayType
from tapelib.plumbing import nest
from tapelib.transforms.calling import like

_FLAG, _TAG = ArrayType((), np.dtype(bool)), ArrayType((), np.dtype(np.int64))


class NoGraph(HiddenValueError):
    """A statement does what no node can. The text says what, as the end of a sentence about it."""


class Leaf(NamedTuple):
    # For an array, a tensor that does not keep it alive, and that later writes do not reach.
    value: Any
    identity: Identity | None = None


class Held(NamedTuple):
    """What a place holds at one moment."""

    # The nest, with None in the place of a nest if it holds nothing.
    template: list[Any] | None
    leaves: Sequence[Leaf] = ()
    # Whether it is bound.
    flag: Any = True
    # The ids of its `containers`.
    containers: Sequence[int] = ()


def held(value: Any) -> Held:
    if value is UNBOUND:
        return Held(None, (), False)
    if type(value) is Lost:
        return Held([0], [Leaf(value)])
    value, flag = value if type(value) is Maybe else (value, True)
    if any(nest.extra_attributes(value)):
        return Held([0], [Leaf(value)], flag)
    template, leaves = like(value, itertools.repeat(0)), list(map(_leaf, nest.leaves(value)))
    return Held([template], leaves, flag, list(map(id, containers(value))))


def containers(value: Any) -> list[Any]:
    """Those in a nest that can be changed."""
    if nest.is_leaf(value) or value is None or isinstance(value, nest.Wrapper):
        return []
    inner = [x for child in nest.named_children(value).values() for x in containers(child)]
    return inner if isinstance(value, tuple) else [value, *inner]


def _leaf(value: Any) -> Leaf:
    if type(value) in SCALARS or not _is_number(value):
        return Leaf(value)
    return Leaf(
        as_tensor(value), identity_of(value) if is_array(value_in(value)) or value.ndim else None
    )


def _is_number(value: Any) -> bool:
    if type(value) is int:
        return abs(value) < 1 << 63
    return is_numeric(value) and not isinstance(value, Variable)


class Varying(NamedTuple):
    like: ArrayType
    weak: bool
    order: Order
    # True also for a 0-d array, which unlike a scalar can be written to.
    is_array: bool

    def filler(self) -> Any:
        return np.broadcast_to(self.like.dtype.type(0), self.like.shape)[()]


class Same(NamedTuple):
    value: Any

    def __eq__(self, other: object) -> bool:
        return type(other) is Same and is_same(self.value, other.value)


def _kind(name: str, leaves: Sequence[Leaf], varies: bool) -> Varying | Same:
    values = [leaf.value for leaf in leaves]
    first = values[0]
    is_constant = not isinstance(first, Tensor) and not (varies and _is_number(first))
    if is_constant and all(is_same(value, first) for value in values):
        return Same(first)
    types = [type_of(x) if _is_number(x) else None for x in values]
    shapes = {each and each.shape for each in types}
    dtypes = {x.dtype for x in values if _is_number(x) and not is_weak(value_in(x))}
    # Integers may turn into floats, as a state that starts from `np.array([10, 5])` does.
    kinds = "".join(sorted(dtype.kind for dtype in dtypes))
    fits = len(kinds) < 2 or kinds == "fi" or (shapes == {()} and len(set(kinds)) == len(kinds))
    if None in shapes or len(shapes) > 1 or not fits:
        one, *others = dict.fromkeys(map(_described, values))
        raise NoGraph(f"leaves in {name} either {one} or {' or '.join(others) or 'another'}")
    examples = [type_of(x).dtype.type(0).item() for x in values if is_weak(value_in(x))]
    dtype = np.result_type(*dtypes, *examples)
    like = ArrayType(type_of(first).shape, dtype)
    are_arrays = bool(like.shape) or all(leaf.identity for leaf in leaves)
    return Varying(like, not dtypes, order_of(value_in(first)), are_arrays)


def _described(value: Any) -> str:
    if not _is_number(value):
        return f"a {type(value).__name__}"
    shape, dtype = type_of(value)
    return f"a {dtype} array of shape {shape}" if shape else f"a {dtype} number"


def _outline(template: Any) -> Any:
    children = nest.named_children(template).items()
    return type(template), [(name, _outline(child)) for name, child in children]


class Form:
    """It has arrays for each leaf that differs between the paths, and a flag if some bind nothing.

    With `varies`, so does any leaf that is a number. A path on which nobody will read it is None.
    """

    def __init__(self, name: str, paths: Sequence[Held | None], varies: bool = False) -> None:
        bound = [path for path in paths if path and path.template]
        self.template = bound[0].template if bound else None
        if any(_outline(path.template) != _outline(self.template) for path in bound):
            kinds = dict.fromkeys(repr(path.template[0]).replace("0", "_") for path in bound)  # type: ignore[index]
            raise NoGraph(
                f"leaves in {name} either {' or '.join(kinds)}, where _ is a number or an array"
            )
        columns = zip(*[path.leaves for path in bound], strict=True)
        self.kinds = [_kind(name, leaves, varies) for leaves in columns]
        self.is_unsure = bool(bound) and any(path and path.flag is not True for path in paths)
        self.types: list[ArrayType] = [_FLAG] * self.is_unsure
        for kind in self._varying():
            self.types += [kind.like, *[_TAG] * kind.is_array]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Form)
            and (self.kinds, self.is_unsure) == (other.kinds, other.is_unsure)
            and bool(self.template) == bool(other.template)
        )

    def _varying(self) -> list[Varying]:
        return [kind for kind in self.kinds if type(kind) is Varying]

    def count_arrays(self) -> int:
        return sum(kind.is_array for kind in self._varying())

    def widens(self, earlier: "Form") -> bool:
        return any(
            type(old) is type(new) is Varying and old.is_array and old.like.dtype != new.like.dtype
            for old, new in zip(earlier.kinds, self.kinds, strict=False)
        )

    def _leaves(self, path: Held | None) -> Iterator[tuple[Varying, Leaf]]:
        leaves = path.leaves if path and path.template else itertools.repeat(None)
        for kind, leaf in zip(self.kinds, leaves, strict=False):
            if type(kind) is Varying:
                yield kind, leaf or Leaf(kind.filler())

    def parts(self, path: Held | None) -> list[Any]:
        """The arrays for one path, which may still need a cast to the `types`."""
        found = [bool(path) and path.flag] * self.is_unsure  # type: ignore[union-attr]
        for kind, leaf in self._leaves(path):
            found += [
                leaf.value,
                *[leaf.identity.tag if leaf.identity else 0] * kind.is_array,
            ]
        return found

    def identities(self, path: Held | None) -> list[Identity | None]:
        """One for each leaf that is an array."""
        return [leaf.identity for kind, leaf in self._leaves(path) if kind.is_array]

    def built(self, parts: Iterator[Tensor]) -> tuple[Any, list[tuple[Tensor, Tensor]]]:
        """The value that these stand for, and its leaves that are arrays, with their tags."""
        flag, leaves, arrays = next(parts) if self.is_unsure else None, [], []
        for kind in self.kinds:
            if isinstance(kind, Same):
                leaves.append(kind.value)
                continue
            leaves.append(tensor := _dressed(next(parts), kind))
            if kind.is_array:
                arrays.append((tensor, next(parts)))
            else:
                as_chosen(tensor)
        if self.template is None:
            return UNBOUND, arrays
        [value] = like(self.template, leaves)
        return value if flag is None or type(value) is Lost else Maybe(value, flag), arrays


def _dressed(tensor: Tensor, kind: Varying) -> Any:
    value = tensor._value
    if type(value) is Traced:
        value.order, value.weak, value.scalar = kind.order, kind.weak, not kind.is_array
    elif kind.weak:
        return as_python_number(tensor) if is_hidden(value) else value.item()
    elif kind.is_array and not is_array(value):
        return tensor[...]
    return tensor
