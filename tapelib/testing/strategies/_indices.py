"""Index expressions of every kind that NumPy has."""

import functools
from typing import Any

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.typing import NDArray

from tapelib.core.keys import Shape
from tapelib.errors import InvalidValueError
from tapelib.testing.strategies._arguments import Shapes, as_shape, strategy_of


def indices(shape: Shapes, kind: str | None = None) -> st.SearchStrategy[Any]:
    """Valid indices for an array of `shape`, of one `kind` or of any that the shape allows.

    - "basic": integers, slices, None and `...`, which give a view;
    - "advanced": integer arrays that broadcast together, for the leading axes;
    - "mask": one boolean array, for the leading axes;
    - "mixed": integer arrays, lists or a mask, among basic indices;
    - "repeated": an integer array, after whole slices, that names some element more than once.

    >>> find(indices((3,), "repeated"), lambda index: True)
    (array([0, 0]),)
    """
    if kind is not None and kind not in list(_KINDS):
        raise InvalidValueError(f"kind must be None or one of {list(_KINDS)}, not {kind!r}.")
    return strategy_of(lambda given: _indices(as_shape(given), kind), shape).flatmap(lambda s: s)


@functools.lru_cache(maxsize=512)
def _indices(shape: Shape, kind: str | None) -> st.SearchStrategy[Any]:
    possible = list(_KINDS) if shape and all(shape) else ["basic", "mask"]
    if kind is None:
        return st.one_of([_KINDS[name](shape) for name in possible])
    if kind not in possible:
        raise InvalidValueError(
            f"An index of kind {kind!r} needs an axis and an element, which shape {shape} lacks. "
            "Use 'basic' or 'mask', or leave the kind out."
        )
    return _KINDS[kind](shape)


def _places(length: int, shape: Shape) -> st.SearchStrategy[NDArray[Any]]:
    return hnp.arrays(np.intp, shape, elements=st.integers(-length, length - 1), fill=st.nothing())


def _basic(shape: Shape) -> st.SearchStrategy[Any]:
    return hnp.basic_indices(shape, allow_newaxis=True)


@st.composite
def _advanced(draw: st.DrawFn, shape: Shape) -> Any:
    count = draw(st.integers(1, len(shape)))
    group = hnp.mutually_broadcastable_shapes(num_shapes=count, min_dims=1, max_dims=2, max_side=3)
    return tuple(map(draw, map(_places, shape, draw(group).input_shapes)))


@st.composite
def _mask(draw: st.DrawFn, shape: Shape) -> Any:
    return draw(hnp.arrays(bool, shape[: draw(st.integers(min(1, len(shape)), len(shape)))]))


@st.composite
def _repeated(draw: st.DrawFn, shape: Shape) -> Any:
    axis = draw(st.integers(0, len(shape) - 1))
    places = draw(_places(shape[axis], (draw(st.integers(1, 3)),)))
    again = places[draw(st.integers(0, len(places) - 1))]
    return (*[slice(None)] * axis, np.append(places, again))


@st.composite
def _mixed(draw: st.DrawFn, shape: Shape) -> Any:
    # One axis gets an array, and all other arrays broadcast with the elements that it picks.
    chosen = draw(st.integers(0, len(shape) - 1))
    if draw(st.booleans()):
        leader = draw(hnp.arrays(bool, shape[chosen]))
        count = int(leader.sum())
    else:
        count = draw(st.integers(1, 3))
        leader = draw(_places(shape[chosen], (count,)))

    def item(length: int) -> Any:
        places = _places(length, (count,)) | _places(length, (2, 1))
        return draw(st.slices(length) | st.integers(-length, length - 1) | places)

    items = [item(length) for length in shape[:chosen]]
    items.append(leader.tolist() if draw(st.booleans()) else leader)
    items += [item(length) for length in shape[chosen + 1 :]]
    if draw(st.booleans()):
        skipped = draw(st.integers(0, chosen))
        items[skipped : draw(st.integers(skipped, chosen))] = [...]
    if len(items) == 1 or draw(st.booleans()):
        items.insert(draw(st.integers(0, len(items))), None)
    return tuple(items)


_KINDS: dict[str, Any] = {
    "basic": _basic,
    "advanced": _advanced,
    "mask": _mask,
    "mixed": _mixed,
    "repeated": _repeated,
}
