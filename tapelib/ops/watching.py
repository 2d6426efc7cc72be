"""What it means to watch a tensor that has aliases.

After a write, every view is read anew from its storage's buffer. A watch gives one view a
derivative that the buffer knows nothing of, so it leaves a note for the write to apply first.
"""

from collections.abc import Callable

import numpy as np

from tapelib.core.chain import chain_of_watchers
from tapelib.core.storage import Storage, Window, memory_order
from tapelib.core.tensor import Tensor, wrap
from tapelib.ops import shapes
from tapelib.ops.indexing import add_part, write_part

Notes = list[tuple[Window | None, Tensor]]


def watch_aliases(tensor: Tensor, carry: Callable[[Tensor], None]) -> None:
    """Follow up a recorder's new watch of `tensor`.

    `carry` is handed zeros, the carrier, and must give them the derivative that `tensor` got.
    The views of a whole array have it at once, even those that were taken earlier.
    """
    view = tensor._view
    if view is None:
        return
    storage = view.storage
    if view.window is None:
        storage.buffer = wrap(tensor._value, tensor._key)
    elif tensor._key is not storage.buffer._key:
        # Adding -0.0 changes no number, not even -0.0.
        carrier = wrap(np.broadcast_to(-tensor.dtype.type(0), tensor.shape))
        carry(carrier)
        storage.carriers = [*_still_watched(storage.carriers), (view.window, carrier)]
    if view.template is storage.origin:
        outdate_views(storage)
        if view.window is not None:
            # Its own key is still the one to differentiate by.
            view.version = storage.version


def keep_on_path(tensor: Tensor) -> None:
    """Have later uses of a view's elements go through its key, also after a write beside them."""
    view = tensor._view
    if view is not None and view.window is not None and not view.window.may_overlap():
        storage, waypoint = view.storage, wrap(tensor._value, tensor._key)
        storage.waypoints = [*_still_watched(storage.waypoints), (view.window, waypoint)]


def _still_watched(notes: Notes) -> Notes:
    return [note for note in notes if _watchers(note[1])]


def _watchers(tensor: Tensor) -> set[object]:
    return {watcher() for watcher in (tensor._key.watchers if tensor._key else ())} - {None}


def settled_buffer(storage: Storage) -> Tensor:
    """The storage's buffer, ready for windows: in memory order, and with all notes applied."""
    if storage.carriers or storage.waypoints or not storage.in_memory_order:
        carriers = [carrier for _, carrier in storage.carriers]
        chain_of_watchers(storage.buffer, *carriers).run(_settle, storage)
    return storage.buffer


def _settle(storage: Storage) -> None:
    buffer = storage.buffer
    if not storage.in_memory_order:
        buffer = shapes.transpose(buffer, memory_order(storage.origin))
    for window, waypoint in storage.waypoints:
        # A recorder that knew only the buffer would lose its derivative here.
        if _watchers(waypoint) >= _watchers(buffer):
            buffer = write_part(waypoint, buffer, window, ..., False)
    for window, carrier in storage.carriers:
        buffer = add_part(carrier, buffer, window, ..., False)
    storage.buffer, storage.in_memory_order = buffer, True
    storage.carriers, storage.waypoints = [], []


def outdate_views(storage: Storage) -> None:
    """Make every view take its derivative from the buffer again, as a write would."""
    settled_buffer(storage)
    storage.version += 1
