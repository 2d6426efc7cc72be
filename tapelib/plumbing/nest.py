"""Nests: tuples, lists, dicts, namedtuples and dataclasses of values, to any depth.

`None` is an empty nest. Anything else is a leaf. A nest serves as the description of its own
structure, so there is no separate "tree definition" type.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tapelib.errors import InvalidValueError

Nest = Any


class Wrapper:
    """A node with one child, for which it stands: a number or a pandas object around a tensor."""

    __slots__ = ()
    # What it holds besides that child. It has a hash.
    _traits: Any = None

    def _inner(self) -> Any:
        raise NotImplementedError

    def _around(self, inner: Nest) -> Nest:
        """What takes its place if that is the child."""
        raise NotImplementedError


def named_children(node: Nest) -> dict[Any, Nest]:
    """The children of `node` by position, key or field name."""
    if node is None or is_leaf(node):
        return {}
    if isinstance(node, (tuple, list)):
        return dict(enumerate(node))
    if isinstance(node, dict):
        return node
    if isinstance(node, Wrapper):
        return {None: node._inner()}
    return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}


def _is_bunch(node: Nest) -> bool:
    """The results of `scipy.stats` are tuples that hold more in their attributes."""
    return isinstance(node, tuple) and hasattr(node, "_extra_fields")


def with_children(node: Nest, children: dict[Any, Nest]) -> Nest:
    if node is None:
        return None
    if _is_bunch(node):
        bunch = tuple.__new__(type(node), children.values())
        vars(bunch).update(vars(node))
        return bunch
    if isinstance(node, (tuple, list)):
        return getattr(type(node), "_make", type(node))(children.values())
    if isinstance(node, Wrapper):
        return node._around(children[None])
    # Copying skips __init__ and __post_init__, whose checks and conversions were written for
    # the original values: a gradient need not be positive just because its parameter is.
    duplicate = copy.copy(node)
    if getattr(node, "__dict__", None) is node:
        duplicate.__dict__ = duplicate  # A dict whose items double as its attributes.
    for name in list(getattr(duplicate, "__dict__", ())):
        if isinstance(getattr(type(node), name, None), functools.cached_property):
            del duplicate.__dict__[name]
    for name, child in children.items():
        if isinstance(node, dict):
            duplicate[name] = child
        else:
            object.__setattr__(duplicate, name, child)
    return duplicate


def _step(node: Nest, name: Any) -> str:
    if isinstance(node, Wrapper):
        return ""
    return f"[{name!r}]" if isinstance(node, (tuple, list, dict)) else f".{name}"


def _is_not_container(kind: type) -> bool:
    containers = (tuple, list, dict, type(None), Wrapper)
    return not (issubclass(kind, containers) or dataclasses.is_dataclass(kind))


_is_leaf_type: Callable[[type], bool] = functools.lru_cache(maxsize=256)(_is_not_container)


def is_leaf(node: Nest) -> bool:
    return _is_leaf_type(type(node))


def leaves(nest: Nest) -> list[Any]:
    if _is_leaf_type(type(nest)):
        return [nest]
    found = []
    for child in nest if isinstance(nest, (tuple, list)) else named_children(nest).values():
        if _is_leaf_type(type(child)):
            found.append(child)
        else:
            found += leaves(child)
    return found


def wrapped_leaves(nest: Nest) -> list[Any]:
    """`leaves`, each in its wrapper if it has one."""
    if is_leaf(nest) or isinstance(nest, Wrapper):
        return [nest]
    return [leaf for child in named_children(nest).values() for leaf in wrapped_leaves(child)]


def map_wrappers(function: Callable[[Wrapper], Any], nest: Nest) -> Nest:
    if isinstance(nest, Wrapper):
        return function(nest)
    if not any(isinstance(leaf, Wrapper) for leaf in wrapped_leaves(nest)):
        return nest
    children = named_children(nest).items()
    return with_children(nest, {name: map_wrappers(function, child) for name, child in children})


def unwrapped(nest: Nest) -> Nest:
    return map_wrappers(lambda wrapper: wrapper._inner(), nest)


def own_extra_attributes(node: Nest) -> list[str]:
    """The attributes of a dataclass or a bunch that are no fields, and so are copied unchanged."""
    if not (dataclasses.is_dataclass(node) or _is_bunch(node)):
        return []
    return [name for name in getattr(node, "__dict__", ()) if name not in named_children(node)]


def extra_attributes(nest: Nest) -> Iterator[tuple[Any, str]]:
    """Those of all the nest's dataclasses, each with its owner."""
    yield from ((nest, name) for name in own_extra_attributes(nest))
    for child in named_children(nest).values():
        yield from extra_attributes(child)


def paths(nest: Nest, root: str) -> Iterator[str]:
    """How the user would spell each leaf, such as `params['w'][0]`."""
    if is_leaf(nest):
        yield root
    for name, child in named_children(nest).items():
        yield from paths(child, root + _step(nest, name))


def map_leaves(function: Callable[[Any], Any], nest: Nest) -> Nest:
    if _is_leaf_type(type(nest)):
        return function(nest)
    if type(nest) is tuple:
        return tuple([map_leaves(function, child) for child in nest])
    children = named_children(nest).items()
    return with_children(nest, {name: map_leaves(function, child) for name, child in children})


def rebuild(template: Nest, new_leaves: Iterable[Any]) -> Nest:
    """A nest shaped like `template` that holds `new_leaves`."""
    # The leaf that `next` is called with becomes its default, which is never needed.
    return map_leaves(functools.partial(next, iter(new_leaves)), template)


def leaves_like(template: Nest, nest: Nest, root: str, expected: str) -> list[Any]:
    """What `nest` holds at each leaf of `template`.

    Dicts are matched by key, and lists match tuples. Whatever stands at a leaf's place is taken
    whole, so it may be a list of numbers or None. `root` and `expected` name the two nests in
    the error for a mismatch.
    """
    if is_leaf(template) or isinstance(template, Wrapper):
        return [nest]
    pairs = paired_children(template, nest, root, expected)
    return [
        leaf
        for name, (child, part) in zip(named_children(template), pairs, strict=True)
        for leaf in leaves_like(child, part, root + _step(template, name), expected)
    ]


def paired_children(
    template: Nest, nest: Nest, root: str, expected: str
) -> list[tuple[Nest, Nest]]:
    """Each child of `template` with that of `nest`, matched as in `leaves_like`."""
    wanted, given = named_children(template), named_children(nest)
    if is_leaf(template) or is_leaf(nest) or given.keys() != wanted.keys():
        raise InvalidValueError(
            f"{root} must mirror {expected}: expected {_outline(template)}, got {_outline(nest)}."
        )
    return [(child, given[name]) for name, child in wanted.items()]


def _outline(node: Nest) -> str:
    children, kind = named_children(node), type(node).__name__
    if is_leaf(node):
        return f"a single {kind}"
    if isinstance(node, (tuple, list)):
        return f"a {kind} of {len(children)}"
    return "None" if node is None else f"a {kind} with {list(children)}"
