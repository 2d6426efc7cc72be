"""Views and writes through an index that is opaque, such as one that differs in each example."""

import numpy as np

from tapelib import ops
from tapelib.core.op import Array
from tapelib.core.opaque import Opaque, OpenIndex
from tapelib.core.storage import WRITING, Storage, view_of
from tapelib.core.tensor import Tensor, wrap
from tapelib.core.variable import Variable
from tapelib.ops.aliasing.watching import buffer_for
from tapelib.ops.arrays.indexing import read_part, write_part
from tapelib.ops.arrays.shapes import reshape
from tapelib.ops.elementwise.logic import where
from tapelib.plumbing.weak import WeakKeys


def read_at(x: Tensor, index: OpenIndex) -> Tensor:
    place = x._view
    if place is None or ops.views.kept_in_step(x, place) == place.storage.version:
        return read_part(x, None, index, False)
    if place.window is not None:
        place.bypassed = place.storage.version
    with WRITING:
        return read_part(buffer_for(place), place.window, index, False)


def follow(x: Tensor, index: OpenIndex, part: Tensor) -> Tensor:
    """Make `part` act as the view that `x[i]` is in NumPy, though `i` is opaque.

    No window can say where it lies. So it has a storage of its own, and a write to either storage
    is repeated in the other.
    """
    arrays = [item for item in index if hasattr(item, "dtype")]
    if not (part.ndim and all(isinstance(item, Opaque) and item.scalar for item in arrays)):
        return part
    if isinstance(x, Variable) or not view_of(x).template.flags.writeable:
        return ops.views.read_only(part)
    storage, own = view_of(x).storage, view_of(part).storage
    own.source = ops.views.unread(storage, view_of(x).template), index
    storage.followers = storage.followers or WeakKeys()
    storage.followers.add(own)
    return part


def repeat_write(storage: Storage, cause: Storage | None) -> None:
    if storage.source is not None:
        whole, index = storage.source
        if view_of(whole).storage is not cause and not index.has_escaped():
            ops.views.write_with(
                write_part, whole, index, ops.views.unread(storage, storage.origin), storage
            )
    for follower in list(storage.followers or ()):
        assert follower.source is not None
        if follower is not cause and not follower.source[1].has_escaped():
            target = ops.views.unread(follower, follower.origin)
            ops.views.write_with(write_part, target, ..., read_at(*follower.source), storage)


def write_where(x: Tensor, index: OpenIndex, value: Array) -> bool:
    """`x[mask] = value` for an opaque mask, if all that it selects get the same value."""
    [(place, mask), *others] = [pair for pair in enumerate(index) if hasattr(pair[1], "dtype")]
    if others or mask.dtype.kind != "b":
        return False
    before, after = index[:place], index[place + 1 :]
    target = x[(*before, *[slice(None)] * mask.ndim, *after, *[...] * (... not in before + after))]
    # The number of the target's axes that come after those of the mask.
    if ... in before:
        later = sum(type(part) is not int for part in after)
    else:
        later = target.ndim - mask.ndim - sum(type(part) is not int for part in before)
    if target.shape[: target.ndim - later][target.ndim - later - mask.ndim :] != mask.shape:
        raise IndexError(f"A mask of shape {mask.shape} does not fit an array of shape {x.shape}.")
    if np.size(value) != 1 and (np.ndim(value) > later or len(index) > 1):
        return False
    flags = reshape(wrap(mask), (*mask.shape, *[1] * later))
    ops.views.write_with(write_part, target, ..., where(flags, value, target))
    return True
