"""What it means to watch a tensor that has aliases.

Its elements count by whichever alias they are read. So a watch outdates the other aliases, as a
write does, and leaves a note with the derivative that the storage's buffer knows nothing of.
Applying the note copies the buffer, and therefore waits until those elements are read.
"""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple

import numpy as np

from tapelib.core.chain import Recorder, chain_of_watchers
from tapelib.core.keys import Key, lineage
from tapelib.core.storage import WRITING, Storage, View, ensure_key, memory_order
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import InvalidValueError
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.indexing import add_part, write_part


class Watch(NamedTuple):
    # The version of the storage that it led to.
    version: int
    # Those of the tensor's `View`, which would make a cycle with the storage.
    template: Any
    window: Any
    # What the buffer needs: zeros that carry the derivative added to it, the watched tensor written
    # into it so that later reads go through its key, or nothing.
    need: Literal["add", "write", None]
    tensor: Tensor


def watching(tensor: Tensor) -> AbstractContextManager[Any]:
    """A block in which no other thread gives the tensor a new key."""
    return contextlib.nullcontext() if tensor._view is None else WRITING


def key_to_watch(tensor: Tensor) -> Key:
    key, view = ensure_key(tensor), tensor._view
    # Written into the buffer later, it would bring the new derivative a second time.
    if view is not None and any(watch.tensor._key is key for watch in view.storage.watches):
        settled_buffer(view.storage)
    return key


def watch_aliases(tensor: Tensor, carry: Callable[[Tensor], None]) -> None:
    """Follow up a recorder's new watch of `tensor`.

    `carry` is handed zeros, the carrier, and must give them the derivative that `tensor` got.
    """
    view = tensor._view
    if view is None:
        return
    with WRITING:
        storage, present = view.storage, wrap(tensor._value, tensor._key)
        if view.window is None:
            storage.buffer = present
        if tensor._key is storage.buffer._key:
            _note(view, None, present)
        else:
            # Adding -0.0 changes no number, not even -0.0.
            carrier = wrap(np.broadcast_to(-tensor.dtype.type(0), tensor.shape))
            carry(carrier)
            _note(view, "add", carrier)


def keep_on_path(tensor: Tensor) -> None:
    """Have later uses of a tracked tensor's elements go through its key."""
    view, present = tensor._view, wrap(tensor._value, tensor._key)
    if view is None:
        return
    if view.window is not None:
        if not view.window.may_overlap():
            _note(view, "write", present)
    elif view.storage.watches:
        _note(view, None, present)


def _note(view: View, need: Literal["add", "write", None], tensor: Tensor) -> None:
    storage = view.storage
    version, before = storage.version, storage.unwritten
    watch = Watch(version + 1, view.template, view.window, need, tensor)
    storage.watches = [*_live(storage), watch]
    storage.unwritten = range(before.start if version in before else version, version + 2)
    storage.version = view.version = version + 1


def _trackers(tensor: Tensor) -> set[Recorder]:
    keys = lineage(tensor._key)
    return {r for key in keys for watcher in key.watchers if (r := watcher()) and r.tracks(key)}


def _live(storage: Storage) -> list[Watch]:
    return [watch for watch in storage.watches if _trackers(watch.tensor)]


def _concerns(view: View, since: int) -> list[Watch]:
    """The watches after that version that this view has to learn of."""
    return [
        watch
        for watch in view.storage.watches
        if watch.version > since
        and np.may_share_memory(watch.template, view.template)
        # An element of a broadcast is not the one element that it repeats.
        and not (watch.window and watch.window.may_overlap())
        and _trackers(watch.tensor)
    ]


def is_unwritten(view: View) -> bool:
    """Whether the view's elements are up to date, though its key may not be."""
    unwritten = view.storage.unwritten
    return view.storage.version in unwritten and view.version in unwritten


def catch_up(tensor: Tensor, view: View) -> bool:
    """Bring an outdated view up to date without a new key, if what it has missed is not for it."""
    if not is_unwritten(view):
        return False
    storage = view.storage
    if not _concerns(view, view.version):
        view.version = storage.version
        return True
    is_first = view.earlier is None or view.earlier[0] != storage.writes
    if is_first or view.template is not storage.origin:
        view.earlier = storage.writes, tensor._key
    return False


def source_key(tensor: Tensor, recorder: Recorder) -> Key | None:
    """The key to differentiate by, for a tensor with aliases that this recorder did not watch."""
    key, view = tensor._read()._key, tensor._view
    assert view is not None
    is_lost = view.bypassed == view.storage.version
    if view.earlier is not None and view.earlier[0] == view.storage.writes:
        earlier = view.earlier[1]
        if view.template is view.storage.origin:
            return earlier
        is_lost |= earlier is not None and recorder.tracks(earlier)
    if is_lost:
        raise InvalidValueError(
            "A source is a view of an array that was written to or watched, and parts of it have "
            "been read since, which the tape cannot tell from reads of the array. Differentiate "
            "by the whole array, or watch the view before using it."
        )
    return key


def buffer_for(view: View) -> Tensor:
    """The storage's buffer, ready for this view to be read from it."""
    storage = view.storage
    if not storage.in_memory_order or (storage.watches and _concerns(view, storage.settled)):
        return settled_buffer(storage)
    return storage.buffer


def settled_buffer(storage: Storage) -> Tensor:
    """The storage's buffer, ready for windows: in memory order, and with all watches applied."""
    if storage.watches or not storage.in_memory_order:
        due = [watch for watch in _live(storage) if watch.need and watch.version > storage.settled]
        if due or not storage.in_memory_order:
            tensors = [watch.tensor for watch in due]
            chain_of_watchers(storage.buffer, *tensors).run(_settle, storage, due)
        storage.settled = storage.version
    return storage.buffer


def _settle(storage: Storage, due: list[Watch]) -> None:
    buffer = storage.buffer
    if not storage.in_memory_order:
        buffer = shapes.transpose(buffer, memory_order(storage.origin))
    for watch in due:
        if watch.need == "add":
            buffer = add_part(watch.tensor, buffer, watch.window, ..., False)
        # A recorder that knew only the buffer would lose its derivative here.
        elif _trackers(watch.tensor) >= _trackers(buffer):
            buffer = write_part(watch.tensor, buffer, watch.window, ..., False)
    storage.buffer, storage.in_memory_order, storage.settled = buffer, True, storage.version
