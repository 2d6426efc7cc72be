"""The arguments that a traced function gets in place of its caller's, and its changes to them."""

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tapelib.core.foreign import is_foreign
from tapelib.core.tensor import Tensor
from tapelib.following.access.items import set_item
from tapelib.plumbing import nest
from tapelib.plumbing.nest import Nest
from tapelib.transforms.calling import arrange

Path = tuple[Any, ...]


def _members(node: Nest) -> dict[Any, Any]:
    """Its children, and for a dataclass its other attributes too."""
    others = {} if isinstance(node, (tuple, list, dict)) else getattr(node, "__dict__", {})
    return {**others, **nest.named_children(node)}


def _is_whole(node: Nest) -> bool:
    return nest.is_leaf(node) or isinstance(node, nest.Wrapper)


def _walk(node: Nest, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    yield path, node
    if not _is_whole(node):
        for name, child in nest.named_children(node).items():
            yield from _walk(child, (*path, name))


class Namesakes:
    """The objects that a function reaches by itself. Its graph takes no argument for one of them.

    Nor does it take two for the same. That matters if it changes containers, or tells them apart.
    """

    def __init__(self, outside: Iterable[Any], with_arrays: bool) -> None:
        self._with_arrays, outside = with_arrays, list(outside)
        keys = [key for x in outside if isinstance(x, dict) for key in x if not nest.is_leaf(key)]
        self._ids = frozenset(self._ids_of([*outside, *(x for _, x in _walk(keys))]))

    def _ids_of(self, parts: Iterable[Any]) -> list[int]:
        arrays = (np.ndarray, Tensor) if self._with_arrays else ()
        return [id(x) for x in parts if _is_container(x) or isinstance(x, arrays)]

    def are_among(self, arguments: Nest) -> bool:
        ids = self._ids_of(part for path, part in _walk(arguments) if len(path) > 1)
        return len(set(ids)) < len(ids) or not self._ids.isdisjoint(ids)


def _is_container(node: Nest) -> bool:
    return not (_is_whole(node) or node is None or isinstance(node, tuple))


def has_identity(container: Any) -> bool:
    """Whether it equals only itself, as a dataclass with `eq=False` does."""
    return not any("__eq__" in vars(base) for base in type(container).__mro__[:-1])


def containers_in(arguments: Nest) -> list[Any]:
    """Those that can be changed."""
    return [part for path, part in _walk(arguments) if len(path) > 1 and _is_container(part)]


def found_at(path: Path, arguments: Nest) -> Any:
    return functools.reduce(lambda node, name: nest.named_children(node)[name], path, arguments)


def was_written(tensor: Any) -> bool:
    return type(tensor) is Tensor and tensor._view is not None and tensor._view.storage.writes > 0


def write_back(target: Any, value: Any) -> None:
    if isinstance(target, (np.ndarray, Tensor)) or is_foreign(target):
        set_item(
            target, slice(None) if np.ndim(target) else ..., np.reshape(value, np.shape(target))
        )


def change_members(node: Nest, changed: dict[Any, Any], removed: Sequence[Any]) -> None:
    if isinstance(node, list):
        members = dict(enumerate(node)) | changed
        node[:] = [item for position, item in members.items() if position not in removed]
        return
    is_dict = isinstance(node, dict)
    for name in removed:
        (operator.delitem if is_dict else object.__delattr__)(node, name)
    for name, value in changed.items():
        (operator.setitem if is_dict else object.__setattr__)(node, name, value)


class StandIns:
    """`(args, kwargs)` with these leaves, in new containers."""

    def __init__(self, arguments: Nest, leaves: Sequence[Any]) -> None:
        self.arguments = arrange(arguments, iter(leaves))
        self._parts = list(_walk(self.arguments))
        # By the id of each leaf and container: where the caller has what it stands for.
        self.paths = {id(part): path for path, part in self._parts}
        self._members = {
            path: _members(part)
            for path, part in self._parts
            if len(path) > 1 and _is_container(part)
        }

    def forget(self, own: Sequence[Any]) -> None:
        """These leaves are the caller's own, so a write to one has reached it already."""
        known = set(map(id, own))
        self._parts = [(path, part) for path, part in self._parts if id(part) not in known]

    def other_attributes(self) -> list[Any]:
        """Those of dataclasses, which the new containers share with the caller's."""
        return [getattr(owner, name) for owner, name in nest.extra_attributes(self.arguments)]

    def written(self) -> list[tuple[Path, Tensor]]:
        arrays = [(path, nest.unwrapped(part)) for path, part in self._parts if _is_whole(part)]
        return [(path, tensor) for path, tensor in arrays if was_written(tensor)]

    def changed(self) -> Iterator[tuple[Path, dict[Any, Any], list[Any]]]:
        """Each container that was changed: its new members, and the names that are gone."""
        for path, part in self._parts:
            if (before := self._members.get(path)) is not None:
                now = _members(part)
                new = {
                    name: x
                    for name, x in now.items()
                    if name not in before or before[name] is not x
                }
                kept = [name for name in before if name in now]
                if isinstance(part, dict) and list(now)[: len(kept)] != kept:
                    # Its order has changed.
                    yield path, now, list(before)
                elif (removed := [name for name in before if name not in now]) or new:
                    yield path, new, removed
