"""What tensors that alias each other share.

A tensor's value is never written to, so aliasing is kept beside it. Each alias has a `View` of
one `Storage`. A write changes the storage and raises its version, and an alias that finds itself
behind reads its part again. `tapelib.ops.aliasing` reads and writes, with ordinary ops.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tapelib.core.devices import key_for
from tapelib.core.keys import Key, Shape
from tapelib.core.opaque import Opaque, is_array
from tapelib.core.snapshots import compact_copy
from tapelib.core.tensor import Tensor, wrap
from tapelib.plumbing import forking
from tapelib.plumbing.weak import WeakKeys

# Two threads that start to watch one tensor together must not each give it a key, or a storage.
_keying = forking.new_lock()
# Threads may fill different parts of one array, as they can in NumPy, or each watch it. Either
# replaces the storage's buffer, so two at once would lose one of them.
WRITING = forking.new_lock()
_NO_VERSIONS = range(0)


class Window(NamedTuple):
    """Where a view's elements lie in its storage's buffer, in bytes.

    However many slices, transposes and reshapes made the view, this is all that remains of them.
    The same window applies to the buffer's tangent and cotangent.
    """

    shape: Shape
    dtype: np.dtype[Any]
    offset: int
    strides: tuple[int, ...]

    def onto(self, buffer: NDArray[Any]) -> NDArray[Any]:
        contiguous = np.asarray(buffer, order="C")
        return np.ndarray(self.shape, self.dtype, contiguous.data, self.offset, self.strides)

    def may_overlap(self) -> bool:
        """Whether one element can appear twice, as in a broadcast or a sliding window."""
        extent = self.dtype.itemsize
        for stride, length in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if length > 1:
                if stride < extent:
                    return True
                extent += stride * (length - 1)
        return False


class Storage:
    __slots__ = (
        "__weakref__",
        "buffer",
        "exclusive",
        "followers",
        "in_memory_order",
        "origin",
        "rivals",
        "settled",
        "source",
        "strided_copies",
        "unwritten",
        "version",
        "watches",
        "writes",
    )

    def __init__(self, root: Tensor, origin: NDArray[Any]) -> None:
        # The root's first value. Only its place in memory matters: windows are measured from it.
        self.origin = origin
        # The present contents. From the first write on, their axes are in memory order.
        self.buffer = wrap(root._value, root._key)
        # True if nothing else holds the buffer's memory, so that a write need not copy it.
        self.exclusive = False
        # A watch raises the version too, though it changes no element.
        self.version = self.writes = 0
        self.in_memory_order = self.origin.flags.c_contiguous
        # The watches since the latest write, and the version up to which the buffer has them.
        # See `tapelib.ops.aliasing.watching`.
        self.watches: Sequence[Any] = ()
        self.settled = 0
        # The latest run of versions that watches alone have raised.
        self.unwritten = _NO_VERSIONS
        # See `tapelib.ops.aliasing.views.follow`: what this is a part of, and the parts of this.
        self.source: tuple[Tensor, Any] | None = None
        self.followers: WeakKeys[Storage, None] | None = None
        # The storages that this may be, after a traced branch or loop; see `graph.statements`.
        self.rivals: Any = None
        # Weak references to those that `as_strided` has taken for views, in code not followed.
        self.strided_copies: tuple[Any, ...] = ()


class View:
    __slots__ = ("_window", "bypassed", "earlier", "is_element", "storage", "template", "version")

    def __init__(self, storage: Storage, template: NDArray[Any], version: int) -> None:
        self.storage = storage
        # This view of `storage.origin`. NumPy made it, so its layout, and whether it may be
        # written to, are exactly what they would be without tapelib.
        self.template = template
        # The version of the storage that the tensor's value and key belong to.
        self.version = version
        # The latest version at which a part was read from the buffer, not through this view's key.
        self.bypassed = -1
        # If a watch has given it a new key: the storage's count of writes then, and the old key.
        self.earlier: tuple[int, Key | None] | None = None
        self._window: Window | None = None
        # True for a scalar, which is a view only until it is first read.
        self.is_element = False

    @property
    def window(self) -> Window | None:
        """This view's window, or None if it is the buffer as it stands."""
        template, origin = self.template, self.storage.origin
        if template is origin and origin.flags.c_contiguous:
            return None
        if self._window is None:
            offset = _address(template) - _address(origin) if template.size else 0
            self._window = Window(template.shape, template.dtype, offset, template.strides)
        return self._window


def _address(array: NDArray[Any]) -> int:
    return array.__array_interface__["data"][0]


def memory_order(array: NDArray[Any]) -> tuple[int, ...]:
    """The axes of `array`, from the one that moves slowest through memory to the fastest."""
    return tuple(sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])))


def view_of(tensor: Tensor) -> View:
    """The view of an array-valued tensor, which gets a storage of its own if it had none."""
    if tensor._view is None:
        value = tensor._value
        if isinstance(value, Opaque):
            value = value.layout()
        # A gradient's value, for one, may be a broadcast. To the user it is an ordinary array.
        elif not value.flags.writeable or not (
            value.flags.c_contiguous or value.transpose(memory_order(value)).flags.c_contiguous
        ):
            value = tensor._value = compact_copy(value)
        with _keying:
            tensor._view = tensor._view or View(Storage(tensor, value), value, 0)
    return tensor._view


def ensure_key(tensor: Tensor) -> Key:
    """The key of a tensor's present value, which gets one if it had none."""
    if tensor._view is not None:
        tensor._read()
    with _keying:
        key = tensor._key = tensor._key or key_for(tensor._value)
    return key


def layout_of(array: Any) -> NDArray[Any]:
    """An ndarray that lies in memory as `array` would without tapelib. Its contents may be old."""
    if not isinstance(array, Tensor):
        return np.asarray(array)
    if type(array) is Tensor and is_array(array._value):
        return view_of(array).template
    return array._value.layout() if isinstance(array._value, Opaque) else np.asarray(array._value)
