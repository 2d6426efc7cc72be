"""Putting a tensor behind a plain array, when followed code writes a tracked value into that.

The array stays what it is, wherever it is kept, and followed code finds the tensor `behind` it and
behind each of its views. Meanwhile its own memory holds a marked NaN, so that code which is not
followed cannot take the elements for constants. The final values are put back once nobody follows
the tensor any more.
"""

import functools
import gc
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapelib.core.chain import ADOPTED, RUNNING, Handler, Interceptor, Recorder, current
from tapelib.core.keys import lineage
from tapelib.core.opaque import Opaque, contents, is_hidden, revealed
from tapelib.core.operands import NUMERIC
from tapelib.core.overrides import OPERATIONS
from tapelib.core.storage import Storage, Window, memory_order, view_of
from tapelib.core.tensor import Tensor, new_tensor
from tapelib.errors import ConversionError, StateError
from tapelib.ops.aliasing.views import unread
from tapelib.plumbing.weak import WeakIdentities, WeakKeys

# Its payload survives arithmetic, and a cast to float32.
_BITS = 0x7FFA_B000_0000_0000
# Integers can only be given a number that is no index, and that stands out.
_ABSENT_INTEGER = -0x7F7F_7F7F_7F7F_7F80
_ROOTS: WeakKeys[Storage, weakref.ref[Any]] = WeakKeys()
_ABSENT = np.uint64(_BITS).view(np.float64)


def root_of(array: NDArray[Any]) -> NDArray[Any]:
    """The array whose memory this one shows."""
    # `as_strided` puts an object of its own between the two.
    base: Any = array.base
    # A Cython array is its own base.
    seen = {id(None)}
    while id(base) not in seen:
        seen.add(id(base))
        array = base if isinstance(base, np.ndarray) else array
        base = getattr(base, "obj" if type(base) is memoryview else "base", None)
    return array


def _address(array: NDArray[Any]) -> int:
    return array.__array_interface__["data"][0]


class Adoption:
    """It lasts no longer than the array, which may be one of many in a loop."""

    # How many there have been.
    count = 0

    def __init__(self, root: NDArray[Any], tensor: Tensor) -> None:
        self.root = weakref.ref(root)
        self.tensor, self.address = tensor, _address(root)
        self.before = root.copy("K")
        self.storage = view_of(tensor).storage
        self._whole = root.shape, root.strides, root.dtype
        _ROOTS[self.storage] = self.root
        self.begin()

    def begin(self) -> None:
        root = self.root()
        assert root is not None
        self._ending = weakref.ref(root, functools.partial(ADOPTED.pop, id(root)))
        ADOPTED[id(root)] = self
        Adoption.count += 1
        self._fill(
            _ABSENT if root.dtype.kind in "fc" else np.full((), _ABSENT_INTEGER).astype(root.dtype)
        )

    def _fill(self, values: Any) -> None:
        # Meanwhile the array may have been given another shape, or been made read-only.
        if (root := self.root()) is not None:
            if is_locked := not root.flags.writeable:
                root.flags.writeable = True
            np.lib.stride_tricks.as_strided(root, *self._whole[:2])[...] = values
            if is_locked:
                root.flags.writeable = False

    def suspend(self) -> bool:
        """Take the tensor away, until `begin`. False if that has been done."""
        if (root := self.root()) is None or ADOPTED.get(id(root)) is not self:
            return False
        # Otherwise its callback would end a later adoption of the same array.
        del ADOPTED[id(root)], self._ending
        self._fill(self.before)
        return True

    def alias(self, array: NDArray[Any]) -> Tensor:
        offset = _address(array) - self.address if array.base is not None and array.size else 0
        is_whole = not offset and (array.shape, array.strides, array.dtype) == self._whole
        if is_whole and array.flags.writeable:
            return self.tensor
        origin = self.storage.origin
        window = Window(array.shape, array.dtype, offset, array.strides)
        template = window.onto(origin.transpose(memory_order(origin)))
        template.flags.writeable = array.flags.writeable
        return unread(self.storage, template)

    def end(self, values: Any) -> None:
        """Let the array be plain again, with these elements."""
        root = self.root()
        is_intact = root is None or root.dtype.kind not in "fc" or np.isnan(root).all()
        if not self.suspend():
            return
        self._fill(values)
        if not is_intact:
            raise ConversionError(
                "Code that tapelib does not follow wrote to a plain array while that held tracked "
                "values, and the write was lost. Give that code an array of its own."
            )

    def is_followed(self) -> bool:
        buffer = self.storage.buffer
        if is_hidden(buffer._value) and buffer._value.owner is not None:
            return True
        watchers = [(watcher(), key) for key in lineage(buffer._key) for watcher in key.watchers]
        # One that has left but is not confined has hidden the ops of a body from those around it.
        return any(r and (r.entered or not r.confined) and r.tracks(key) for r, key in watchers)


def _is_like(array: NDArray[Any], whole: Any) -> bool:
    """Whether its elements are those of the whole, or their real or imaginary parts."""
    is_part = whole.dtype.kind == "c" and array.dtype == np.finfo(whole.dtype).dtype
    return bool(array.dtype == whole.dtype or is_part)


def adoption_of(array: NDArray[Any]) -> Adoption | None:
    return ADOPTED.get(id(root_of(array))) if ADOPTED else None


def in_front(tensor: Any) -> Any:
    """The plain view that a tensor is behind, if it is an alias of an adopted array."""
    place = tensor._view if type(tensor) is Tensor else None
    reference: Any = place and _ROOTS.get(place.storage)
    root = reference and reference()
    if (
        place is None
        or root is None
        or getattr(ADOPTED.get(id(root)), "storage", 0) is not place.storage
    ):
        return tensor
    if place.template is place.storage.origin and root.shape == tensor.shape:
        return root
    template = place.template
    offset = _address(template) - _address(place.storage.origin) if template.size else 0
    memory = root.transpose(memory_order(root))
    view = np.ndarray(template.shape, template.dtype, memory, offset, template.strides)
    view.flags.writeable = template.flags.writeable
    return view


def behind(array: Any) -> Any:
    """The tensor behind a plain array, or the array itself if there is none."""
    adoption = ADOPTED.get(id(array if array.base is None else root_of(array)))
    if adoption is None:
        return array
    if type(array) is not np.ndarray or not _is_like(array, adoption.tensor):
        raise ConversionError(
            f"A {type(array).__name__} of dtype {array.dtype} shows the memory of an array that "
            "holds tracked values, and cannot carry their derivative. Use that array itself."
        )
    return adoption.alias(array)


def can_adopt(array: Any) -> bool:
    if type(array) is not np.ndarray or not array.flags.writeable or _holder() is None:
        return False
    root: Any = root_of(array)
    is_buffered = isinstance(root.base, np.nditer)
    return (
        _is_like(array, root)
        and type(root) is np.ndarray
        and not is_buffered
        and root.flags.writeable
        and root.dtype.kind in NUMERIC
        and root.dtype.isnative
        and root.transpose(memory_order(root)).flags.c_contiguous
    )


def adopt(array: Any, start: Tensor | None = None) -> Any:
    """The tensor behind an array from now on, if it can have one. `start` is that of its root."""
    if not can_adopt(array):
        return array
    if id(root := root_of(array)) not in ADOPTED:
        for watcher in (watchers := watchers_of(root)):
            watcher.before_adoption()
        _hold(adoption := Adoption(root, new_tensor(root.copy("K")) if start is None else start))
        for watcher in watchers:
            watcher.meet(adoption.storage)
    return behind(array)


_WATCHERS: WeakIdentities[Any, list[weakref.ref[Any]]] = WeakIdentities()


def watch(root: NDArray[Any], watcher: Any) -> None:
    """For as long as it lives, it hears of each adoption, and followed writes cause one."""
    _WATCHERS[root] = list(map(weakref.ref, [*watchers_of(root), watcher]))


def watchers_of(array: Any) -> list[Any]:
    found = _WATCHERS.get(root_of(array)) if type(array) is np.ndarray else None
    return [watcher for reference in found or () if (watcher := reference())]


def _holder() -> Handler | None:
    """The innermost handler that is going to end."""
    for handler in reversed(current().handlers):
        if isinstance(handler, Interceptor) or (
            isinstance(handler, Recorder) and (handler.entered or handler.recording)
        ):
            return handler
    return next(reversed(RUNNING.get()), None)


def _hold(adoption: Adoption) -> bool:
    if (holder := _holder()) is not None:
        if holder.adoptions is None:
            holder.adoptions = WeakKeys()
        holder.adoptions.add(adoption)
    return holder is not None


def _has_escaped(adoption: Adoption) -> bool:
    value = adoption.storage.buffer._value
    return isinstance(value, Opaque) and value.has_escaped and adoption.root() is not None


def release(handler: Handler, has_failed: bool = False) -> None:
    """End the adoptions of a handler that has left the chain, or pass them on to the next."""
    assert handler.adoptions is not None
    adoptions, handler.adoptions = list(handler.adoptions), None
    if not has_failed and any(map(_has_escaped, adoptions)):
        # Only a collection tells an array that a cycle holds from one that the caller does.
        gc.collect()
    errors: list[Exception] = []
    for adoption in adoptions:
        try:
            if _has_escaped(adoption):
                adoption.end(adoption.before)
                raise StateError(
                    "A function that runs once for many examples or steps (under vmap, or as a "
                    "body of cond, scan or while_loop) wrote to a plain array that outlives it. "
                    "The array is unchanged. Create it inside the function, and return it."
                )
            if adoption.root() is not None and not (adoption.is_followed() and _hold(adoption)):
                adoption.end(revealed(adoption.tensor._read()._value))
        except (ConversionError, StateError) as error:
            errors.append(error)
    if errors and not has_failed:
        raise errors[0]


def refuse_absent(tensor: Any) -> None:
    """Raise if a result was computed from the memory of an adopted array."""
    value = tensor._read()._value if isinstance(tensor, Tensor) else tensor
    if current().tracer is None and np.result_type(value := contents(value)).kind in "fc":
        parts = np.concatenate([np.real(value), np.imag(value)], axis=None)
        bits = np.abs(parts[np.isnan(parts)].astype(float)).view(np.uint64)
        if np.any(bits == _BITS):
            raise ConversionError(
                "The result comes from a plain array that holds tracked values, and that was read "
                "by code which tapelib does not follow, so their derivative would be lost. Pass "
                "the array to that code as an argument, or give the code a rule with tl.primitive."
            )


OPERATIONS.behind = behind
OPERATIONS.release = release
