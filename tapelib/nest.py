"""Working on parameters that are kept in nests.

A nest is an array or a number, or a tuple, list, dict, namedtuple or dataclass of nests. None is an
empty one. Both functions also work inside a transform.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.core.chain import current
from tapelib.core.op import Array
from tapelib.core.operands import as_array, describe, is_inexact, is_numeric
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.following.entry import run_followed
from tapelib.plumbing import nest
from tapelib.plumbing.nest import Nest
from tapelib.transforms.calling import like
from tapelib.transforms.stale_attributes import without_stale_attributes

__all__ = ["flatten", "map"]


def map(f: Callable[..., Any], first: Nest, /, *others: Nest) -> Nest:
    """A nest like `first`, with `f` of the leaves that stand at the same place in each nest.

    Dicts are matched by key, and lists match tuples.

    >>> params, gradient = {"w": np.ones(2), "b": 0.0}, {"b": 1.0, "w": np.array([2.0, 4.0])}
    >>> tl.nest.map(lambda p, g: p - 0.25 * g, params, gradient)
    {'w': array([0.5, 0. ]), 'b': -0.25}
    """
    if not callable(f):
        raise InvalidTypeError(f"tl.nest.map takes a function first, not {describe(f)}.")
    columns = [
        nest.leaves_like(without_stale_attributes(first), each, f"nest {number}", "the first")
        for number, each in enumerate((first, *others), 1)
    ]
    rows = zip(*columns, strict=True)
    results = [run_followed(f, *row) if current().handlers else f(*row) for row in rows]
    return like(_outline(first), results)


def flatten(params: Nest) -> tuple[Any, Callable[[Any], Nest]]:
    """All its numbers as one real vector, and the function that makes such a nest of a vector.

    A complex number takes two places. That function gives new arrays, with the leaves' shapes and
    dtypes. The gradient by the vector is the flattened gradient by the nest.

    >>> vector, unflatten = tl.nest.flatten({"w": np.ones(2), "z": 2j})
    >>> vector
    array([1., 1., 0., 2.])
    >>> unflatten(3 * vector)
    {'w': array([3., 3.]), 'z': np.complex128(6j)}
    """
    outline = _outline(without_stale_attributes(params))
    paths = nest.paths(params, "params")
    arrays = [_floats(*pair) for pair in zip(nest.leaves(params), paths, strict=True)]
    pieces = [np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x for x in arrays]
    edges = [0, *itertools.accumulate(piece.size for piece in pieces)]
    types = [(x.shape, x.dtype) for x in arrays]

    def unflatten(vector: Any) -> Nest:
        vector = as_array(vector)
        if vector.shape != (edges[-1],) or vector.dtype.kind == "c":
            raise InvalidValueError(
                f"Expected a real vector of length {edges[-1]}, but got {describe(vector)}."
            )
        parts = (vector[start:stop] for start, stop in itertools.pairwise(edges))
        return like(outline, [_leaf(part, *kind) for part, kind in zip(parts, types, strict=True)])

    return np.concatenate([np.ravel(piece) for piece in pieces] or [np.empty(0)]), unflatten


def _outline(params: Nest) -> Nest:
    """The structure alone. A pandas object or a tracked number is one leaf."""
    return nest.map_leaves(lambda _: 0, nest.unwrapped(params))


def _floats(leaf: Any, path: str) -> Array:
    if not (is_numeric(leaf) or hasattr(leaf, "__array__")) or not is_inexact(
        array := as_array(leaf)
    ):
        raise InvalidTypeError(
            f"{path} must hold floats or complex numbers, but is {describe(leaf)}. Write 2.0 for "
            "2, and keep what is no parameter out of the nest."
        )
    return array


def _leaf(part: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "c":
        part = part[::2] + 1j * part[1::2]
    leaf = part.astype(dtype).reshape(shape)
    return leaf if shape else leaf[()]
