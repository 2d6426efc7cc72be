"""Writes while a recorder is paused, or outside its block.

A write is an op on the whole array. A recorder that missed it would lose the derivatives of all
the elements, though the user touched only some. So it sees the write, of a constant.
"""

from typing import Any

from tapelib.core.chain import Chain, Handler, current
from tapelib.core.keys import Key
from tapelib.core.storage import View


def with_idle_recorders(key: Key | None, place: View, index: Any) -> Chain | None:
    """The chain for a write to the buffer that has this key, if the current one will not do."""
    idle: list[Any] = []
    while key is not None:
        for watcher in key.watchers:
            recorder = watcher()
            if recorder is None or recorder.recording or recorder.thread is None:
                continue
            if recorder.tracks(key) and not recorder.is_away():
                idle += filter(None, [recorder.gaps, recorder])
        key = key.behind
    if not idle or _covers_all(place, index):
        return None
    chain = current()
    handlers: list[Handler] = list(chain.handlers)
    for recorder in idle if chain.tracer is None else ():
        if recorder not in handlers:
            later = (getattr(h, "entry_number", -1) > recorder.entry_number for h in handlers)
            handlers.insert([*later, True].index(True), recorder)
    return Chain(forced=True).extended(handlers)


def _covers_all(place: View, index: Any) -> bool:
    is_whole = index is ... or (type(index) is slice and index == slice(None))
    return is_whole and place.template.size == place.storage.origin.size
