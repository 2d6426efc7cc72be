"""Index expressions of every kind that NumPy has."""

from typing import Any

import numpy as np
from hypothesis import strategies as st

from tapelib.core.keys import Shape
from tapelib.errors import InvalidValueError
from tapelib.testing.strategies.arguments import Shapes, as_shape, strategy_of
from tapelib.testing.strategies.choices import Chooser


def indices(shape: Shapes, kind: str | None = None) -> st.SearchStrategy[Any]:
    """Valid indices for an array of `shape`, of one `kind` or of any that the shape allows.

    - "basic": integers, slices, None and `...`, which give a view;
    - "advanced": integer arrays that broadcast together, for the leading axes;
    - "mask": one boolean array, for the leading axes;
    - "mixed": integer arrays, lists or a mask, among basic indices;
    - "repeated": an integer array, after whole slices, that names some element more than once.

    >>> from hypothesis import find
    >>> from tapelib.testing.strategies import indices
    >>> find(indices((3,), "repeated"), lambda index: True)
    (array([0, 0]),)
    """
    if kind is not None and kind not in list(_KINDS):
        raise InvalidValueError(f"kind must be None or one of {list(_KINDS)}, not {kind!r}.")

    def checked(given: Any) -> Shape:
        shape = as_shape(given)
        if kind is not None and kind not in _kinds_for(shape):
            raise InvalidValueError(
                f"An index of kind {kind!r} needs an axis and an element, which shape {shape} "
                "lacks. Use 'basic' or 'mask', or leave the kind out."
            )
        return shape

    return _indices(strategy_of(checked, shape), kind)


@st.composite
def _indices(draw: st.DrawFn, shapes: Any, kind: str | None) -> Any:
    return choose_index(Chooser(lambda count: draw(st.integers(0, count - 1))), draw(shapes), kind)


def choose_index(choose: Chooser, shape: Shape, kind: str | None) -> Any:
    return _KINDS[kind or choose.pick(_kinds_for(shape))](choose, shape)


def _kinds_for(shape: Shape) -> list[str]:
    return list(_KINDS) if shape and all(shape) else ["basic", "mask"]


def _basic_item(choose: Chooser, length: int) -> Any:
    form = choose.pick(["whole", "place", "part", "part"])
    if form == "whole":
        return slice(None)
    if form == "place" and length:
        return choose.place(length)
    # Most slices are not empty, so that what is done with them shows.
    first, last = sorted(choose.below(length + 1) for _ in range(2))
    step = choose.pick([None, None, -1, 2, -2, 3])
    if step is not None and step < 0:
        return slice(last, first - 1 - length if first else None, step)
    return slice(first or None, last + 1 if last < length else None, step)


def _shortened(choose: Chooser, items: list[Any], first: int, last: int) -> tuple[Any, ...]:
    """`items`, perhaps with `...` for some of those from `first` to `last`, and with new axes."""
    if choose.flag():
        start, stop = sorted(first + choose.below(last - first + 1) for _ in range(2))
        items[start:stop] = [...]
    for _ in range(choose.pick([0, 0, 0, 1, 1, 2])):
        items.insert(choose.below(len(items) + 1), None)
    return tuple(items)


def _basic(choose: Chooser, shape: Shape) -> Any:
    items = [_basic_item(choose, length) for length in shape]
    if choose.below(4) == 3:
        index = tuple(items[: choose.below(len(items) + 1)])
    else:
        index = _shortened(choose, items, 0, len(items))
    return index[0] if len(index) == 1 and not choose.flag() else index


def _advanced(choose: Chooser, shape: Shape) -> Any:
    count = 1 + choose.below(3)
    shapes = [(count,), (1,), (2, 1), (2, count)]
    lengths = shape[: 1 + choose.below(len(shape))]
    return tuple(choose.places(length, choose.pick(shapes)) for length in lengths)


def _mask(choose: Chooser, shape: Shape) -> Any:
    return choose.mask(shape[: 1 + choose.below(len(shape) or 1)])


def _repeated(choose: Chooser, shape: Shape) -> Any:
    axis = choose.below(len(shape))
    places = choose.places(shape[axis], (1 + choose.below(3),))
    return (*[slice(None)] * axis, np.append(places, choose.pick(places.tolist())))


def _mixed(choose: Chooser, shape: Shape) -> Any:
    # One axis gets an array, and all other arrays broadcast with the elements that it picks.
    chosen = choose.below(len(shape))
    if choose.flag():
        leader = choose.mask((shape[chosen],))
        count = int(leader.sum())
    else:
        count = 1 + choose.below(3)
        leader = choose.places(shape[chosen], (count,))

    def item(axis: int) -> Any:
        if axis == chosen:
            return leader.tolist() if choose.flag() else leader
        if choose.below(4) == 3:
            return choose.places(shape[axis], choose.pick([(count or 1,), (2, 1)]))
        return _basic_item(choose, shape[axis])

    span = choose.pick([(0, chosen), (chosen + 1, len(shape))])
    index = _shortened(choose, list(map(item, range(len(shape)))), *span)
    has_basic = not all(isinstance(part, (list, np.ndarray)) for part in index)
    return index if has_basic else (*index, None)


_KINDS = {
    "basic": _basic,
    "advanced": _advanced,
    "mask": _mask,
    "mixed": _mixed,
    "repeated": _repeated,
}
