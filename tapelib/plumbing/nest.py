"""Nests: tuples, lists, dicts, namedtuples and dataclasses of values, to any depth.

`None` is an empty nest. Anything else is a leaf. A nest serves as the description of its own
structure, so there is no separate "tree definition" type.
"""

import copy
import dataclasses
import functools
import operator
import types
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


def _attributes(node: Nest) -> dict[str, Any]:
    """What it stores under names, unless it is a dict whose items double as its attributes."""
    if type(node) in (tuple, list, dict) or node is None or isinstance(node, Wrapper):
        return {}
    slots = [name for name in _slots_of(type(node)) if hasattr(node, name)]
    stored = getattr(node, "__dict__", {})
    return {**({} if stored is node else stored), **{name: getattr(node, name) for name in slots}}


def _find_slots(kind: type) -> list[str]:
    own = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    members = [item for base in own for item in vars(base).items()]
    return [name for name, member in members if type(member) is types.MemberDescriptorType]


_slots_of: Callable[[type], list[str]] = functools.lru_cache(maxsize=256)(_find_slots)


def _is_cached(node: Nest, name: str) -> bool:
    return isinstance(getattr(type(node), name, None), functools.cached_property)


def _is_alias(node: Nest, name: str, value: Any) -> bool:
    """Whether the attribute is just another way to a method of the node, or to one of its items."""
    is_item = isinstance(node, dict) and name in node and node[name] is value
    return is_item or (type(value) is types.MethodType and value.__self__ is node)


def with_children(node: Nest, children: dict[Any, Nest]) -> Nest:
    if node is None:
        return None
    if isinstance(node, Wrapper):
        return node._around(children[None])
    attributes = _attributes(node)
    if isinstance(node, (tuple, list)) and not attributes:
        return getattr(type(node), "_make", type(node))(children.values())
    # Copying skips __init__ and __post_init__, whose checks and conversions were written for
    # the original values: a gradient need not be positive just because its parameter is.
    if isinstance(node, tuple):
        duplicate: Any = tuple.__new__(type(node), children.values())
        vars(duplicate).update(attributes)
    elif isinstance(duplicate := copy.copy(node), list):
        list.__setitem__(duplicate, slice(None), children.values())
    else:
        if getattr(node, "__dict__", None) is node:
            duplicate.__dict__ = duplicate
        for name, child in children.items():
            (operator.setitem if isinstance(node, dict) else object.__setattr__)(
                duplicate, name, child
            )
    for name, value in attributes.items():
        if _is_cached(node, name):
            del duplicate.__dict__[name]
        elif _is_alias(node, name, value) and isinstance(node, dict) and name in node:
            object.__setattr__(duplicate, name, duplicate[name])
        elif _is_alias(node, name, value) and name not in children:
            object.__setattr__(duplicate, name, types.MethodType(value.__func__, duplicate))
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
    """The attributes that are no children, and so are copied unchanged."""
    if is_leaf(node) or not (attributes := _attributes(node)):
        return []
    fields = () if isinstance(node, (tuple, list, dict)) else named_children(node)
    return [
        name
        for name, value in attributes.items()
        if not (name in fields or _is_cached(node, name) or _is_alias(node, name, value))
    ]


def extra_attributes(nest: Nest) -> Iterator[tuple[Any, str]]:
    """Those of all its nodes, each with its owner."""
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
