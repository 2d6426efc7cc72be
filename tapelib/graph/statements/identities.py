"""Arrays that are the same on some paths and not on others, as after `if c: a = b`.

Such a result has a storage of its own, which knows its *rivals*: the arrays that it may be. Each
has a tag, an integer that travels with it through loops and branches, and a write to one is
repeated in those whose tags turn out equal. Mostly nobody reads that, and it goes as dead code.
"""

import itertools
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from tapelib.autodiff.batching.batcher import Batcher
from tapelib.core.chain import ADOPTED, Interceptor, Tracing, current
from tapelib.core.opaque import HiddenValueError, NeedsPython, Opaque
from tapelib.core.snapshots import same_bits
from tapelib.core.storage import Storage, Window, view_of
from tapelib.core.tensor import Tensor
from tapelib.errors import InvalidValueError
from tapelib.following.unsure import raise_if
from tapelib.ops.aliasing.adoption import adopt, adoption_of, root_of, watch, watchers_of
from tapelib.ops.aliasing.views import unread
from tapelib.ops.aliasing.watching import settled_buffer
from tapelib.ops.aliasing.writes import write_with
from tapelib.ops.arrays.indexing import read_part, write_part
from tapelib.plumbing.frames import user_line

_new_tag = itertools.count(1).__next__


_WIDENED = (
    "This writes to an array that a traced branch or loop has left as it was, but had to turn from "
    "integers into floats for the other paths. Start it with floats."
)


class Home(NamedTuple):
    """The storage or the plain array that owns some memory. Whether it is alive says a lot."""

    reference: weakref.ref[Any]
    # False if what is meant may be only a part of it, or lie in another order.
    is_exact: bool = True

    def present(self) -> Any:
        owner = self.reference()
        adoption = adoption_of(owner) if type(owner) is np.ndarray else None
        return adoption.storage if adoption else owner


class Identity(NamedTuple):
    # Its own comes first.
    homes: list[Home]
    tag: Any

    def meeting(self, other: "Identity") -> bool | None:
        """None if the two cannot share memory, and else whether they would then be the same."""
        ours, theirs = self.homes[0], other.homes
        found = [home.is_exact for home in theirs if home.reference is ours.reference]
        return all([*found, ours.is_exact]) if found else None


class Rivals:
    """What a storage knows of those that it may be."""

    def __init__(self, tag: Any) -> None:
        self.tag, self.homes, self.is_repeating = tag, list[Home](), False

    def has_escaped(self) -> bool:
        value = getattr(self.tag, "_value", None)
        return isinstance(value, Opaque) and value.has_escaped

    def repeat(self, storage: Storage, window: Window | None, index: Any) -> None:
        """Called after each write."""
        for home in () if self.is_repeating else list(self.homes):
            if type(other := home.present()) is np.ndarray and home.is_exact:
                adopt(other)
                other = home.present()
            if other is None or (type(other) is Storage and rivals_of(other).has_escaped()):
                continue
            if not home.is_exact or type(other) is not Storage:
                raise HiddenValueError(
                    "This writes to an array that a traced branch or loop may have made a view of "
                    f"another, and no graph can follow that. Copy the view.\n  {user_line()}"
                )
            if other.origin.dtype != storage.origin.dtype:
                raise_if(self.tag == rivals_of(other).tag, InvalidValueError, _WIDENED)
                continue
            self._repeat_in(other, read_part(storage.buffer, window, index, True), window, index)

    def _repeat_in(self, other: Storage, part: Tensor, window: Window | None, index: Any) -> None:
        theirs, old = rivals_of(other), read_part(settled_buffer(other), window, index, True)
        theirs.is_repeating = True
        try:
            target = unread(other, other.origin if window is None else window.onto(other.origin))
            write_with(write_part, target, index, np.where(self.tag == theirs.tag, part, old))
        finally:
            theirs.is_repeating = False


def rivals_of(storage: Storage) -> Rivals:
    if storage.rivals is None:
        root = next((x.root() for x in ADOPTED.values() if x.storage is storage), None)
        storage.rivals = Rivals(np.int64(_new_tag() if root is None else -id(root)))
    return storage.rivals


def identity_of(array: Any) -> Identity:
    """For a Tensor or an ndarray that is no scalar."""
    if type(array) is np.ndarray:
        root = root_of(array)
        home = Home(
            weakref.ref(root),
            root.shape == array.shape and root.flags.c_contiguous and array.flags.c_contiguous,
        )
        if (adoption := adoption_of(array)) is None:
            others = [watcher.home for watcher in watchers_of(root)]
            others = [Home(x.reference, x.is_exact and home.is_exact) for x in others]
            return Identity([home, *others], np.int64(-id(root)))
        storage = adoption.storage
    else:
        place = view_of(array)
        storage = place.storage
        home = Home(
            weakref.ref(storage),
            array.shape == storage.origin.shape
            and storage.origin.flags.c_contiguous
            and place.template.flags.c_contiguous,
        )
    homes, rivals = [home], rivals_of(storage)
    homes += [Home(x.reference, x.is_exact and home.is_exact) for x in rivals.homes]
    while storage.source is not None:
        storage = view_of(storage.source[0]).storage
        homes.append(Home(weakref.ref(storage), False))
    return Identity(homes, rivals.tag)


def are_one(a: Any, b: Any) -> Any:
    """Whether a path has made two arrays the same. None if no path can have."""
    for first, second in ((a, b), (b, a)):
        rivals = getattr(getattr(getattr(first, "_view", None), "storage", None), "rivals", None)
        if rivals is None or not rivals.homes or first.shape != second.shape:
            continue
        ours, theirs = identity_of(first), identity_of(second)
        found = [x for x in ours.homes[1:] if x.present() is theirs.homes[0].present()]
        if found and not (theirs.homes[0].is_exact and all(home.is_exact for home in found)):
            raise NeedsPython(
                f"`is` cannot tell which view was chosen by the data.\n  {user_line()}"
            )
        if found:
            return ours.tag == theirs.tag
    return None


def _join(storage: Storage, other: Storage, is_exact: bool) -> None:
    for a, b in ((storage, other), (other, storage)):
        homes = rivals_of(a).homes
        same = [home for home in homes if home.present() is b]
        homes[:] = [
            home for home in homes if home.present() is not None and home.present() is not b
        ]
        homes.append(Home(weakref.ref(b), is_exact and all(home.is_exact for home in same)))


def settle(array: Tensor, tag: Any, homes: Iterable[Home]) -> None:
    """Say of a new array that it may be one of these."""
    storage = view_of(array).storage
    rivals = rivals_of(storage)
    rivals.tag = tag
    for home in homes:
        other = home.present()
        if type(other) is Storage:
            _join(storage, other, home.is_exact)
        elif other is not None:
            rivals.homes.append(home)
            _Watch(other, Home(weakref.ref(storage), home.is_exact))


def meet(first: Tensor, second: Tensor, is_exact: bool) -> None:
    _join(view_of(first).storage, view_of(second).storage, is_exact)


class _Watch:
    """Over a plain array that a storage may be.

    Followed code adopts it for a write, and the two are then rivals like any others. Any other
    write is told to nobody, and can only be refused afterwards.
    """

    def __init__(self, array: Any, home: Home) -> None:
        self._array, self._before, self._line = array, array.copy(), user_line()
        self.home, self._has_met = home, False
        watch(array, self)
        checker().checks.append(lambda: None if self._has_met else self._require_same(array))

    def _require_same(self, values: Any) -> None:
        if not same_bits(values, self._before):
            raise NeedsPython(
                "A traced branch or loop leaves a name that may or may not refer to a plain array, "
                f"and the function goes on to write to that array. Copy it first.\n  {self._line}"
            )

    def before_adoption(self) -> None:
        if self.home.present() is not None:
            self._require_same(self._array)

    def meet(self, storage: Storage) -> None:
        """There may be several, since a block's adoptions end with it."""
        self._has_met = True
        rivals_of(storage).homes.append(self.home)


def checker() -> Interceptor:
    """That of the innermost block, trace or batch, which runs its checks at its end."""
    return [x for x in current().interceptors() if isinstance(x, (Tracing, Batcher))][-1]
