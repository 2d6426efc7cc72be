"""In-place writes, built from ordinary ops so that every recorder follows them.

A write is `write_part` on the storage's buffer. It costs the size of its part, since the buffer is
written in place whenever nothing else holds its memory.
"""

import functools
import weakref
from typing import Any

import numpy as np

from tapelib.core import conversions
from tapelib.core.chain import current
from tapelib.core.devices import devices
from tapelib.core.op import Array
from tapelib.core.opaque import OpenIndex, is_array, is_python_number
from tapelib.core.operands import PYTHON_SCALARS, as_operand, describe
from tapelib.core.overrides import OPERATIONS, UFUNCS
from tapelib.core.storage import WRITING, Storage, View, view_of
from tapelib.core.tensor import Tensor, wrap
from tapelib.core.variable import Variable
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.ops.aliasing.pauses import with_idle_recorders
from tapelib.ops.aliasing.views import read_at, unread
from tapelib.ops.aliasing.watching import settled_buffer
from tapelib.ops.arrays.casting import astype
from tapelib.ops.arrays.indexing import add_part, write_part
from tapelib.ops.arrays.indices import normalise_index, refuse_open_mask
from tapelib.ops.arrays.shapes import identity, reshape
from tapelib.ops.elementwise.logic import where


def setitem(x: Tensor, index: Any, value: Any) -> None:
    write_with(write_part, x, index, value)


def add_at(x: Tensor, index: Any, value: Any) -> None:
    write_with(add_part, x, index, value)


def write_with(op: Any, x: Tensor, index: Any, value: Any, cause: Storage | None = None) -> None:
    place = _writable_view(x)
    index, _ = normalise_index(index)
    value = _in_dtype(as_operand(value), x.dtype)
    if type(index) is OpenIndex and op is write_part and _write_where(x, index, value):
        return
    refuse_open_mask(index)
    storage, is_sum = place.storage, op is add_part
    if (tracer := current().tracer) is not None:
        tracer.before_write(storage)
    with WRITING:
        if isinstance(value, Tensor):
            # This read may share the buffer's memory, so it has to precede the look at `exclusive`.
            value = value._read()
        buffer = settled_buffer(storage)
        if buffer._key is not None and (chain := with_idle_recorders(buffer._key, place, index)):
            # Under a new key, the value is a constant to them.
            value = identity(value) if isinstance(value, Tensor) else value
            op = functools.partial(chain.run, op)
        present = devices()
        present.note_write(storage, place.window, index, is_sum)
        donate = storage.exclusive and not present.is_lent(buffer._value)
        storage.buffer = present.for_write(buffer, op, value, buffer, place.window, index, donate)
        storage.exclusive = True
        storage.version += 1
        storage.writes += 1
        storage.watches = ()
        if storage.source or storage.followers:
            _repeat_write(storage, cause)
        if storage.rivals is not None:
            storage.rivals.repeat(storage, place.window, index)


def _repeat_write(storage: Storage, cause: Storage | None) -> None:
    if storage.source is not None:
        whole, index = storage.source
        if view_of(whole).storage is not cause and not index.has_escaped():
            write_with(write_part, whole, index, unread(storage, storage.origin), storage)
    for follower in list(storage.followers or ()):
        assert follower.source is not None
        if follower is not cause and not follower.source[1].has_escaped():
            target = unread(follower, follower.origin)
            write_with(write_part, target, ..., read_at(*follower.source), storage)


def _write_where(x: Tensor, index: OpenIndex, value: Array) -> bool:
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
    write_with(write_part, target, ..., where(flags, value, target))
    return True


def _writable_view(x: Tensor) -> View:
    _refuse_variable(x)
    if not is_array(x._value):
        raise InvalidTypeError(
            "A scalar Tensor, like a NumPy scalar, does not support item assignment."
        )
    place = view_of(x)
    if not place.template.flags.writeable:
        raise InvalidValueError(
            "assignment destination is read-only: it is a broadcast, a diagonal, a sliding "
            "window, part of a Variable, or an argument of a function with a custom gradient or "
            "recompute_grad. Write to a copy of it. For a parallel Tensor, write x[mask] = value "
            "in place of np.putmask and its kin."
        )
    if place.storage.strided_copies and any(
        copy() is not None for copy in place.storage.strided_copies
    ):
        raise InvalidValueError(
            "as_strided has made a window on a copy of this Tensor, which would not show the "
            "write. Put the code in a function f and call tl.follow(f), or copy the window."
        )
    return place


def _note_strided_copy(x: Tensor, copy: Any) -> None:
    if not isinstance(x, Variable):
        storage = view_of(x).storage
        alive = [earlier for earlier in storage.strided_copies if earlier() is not None]
        storage.strided_copies = (*alive, weakref.ref(copy))


def _refuse_variable(x: Tensor) -> None:
    if isinstance(x, Variable):
        raise InvalidTypeError(
            "A Variable cannot be written to in place. Use assign, assign_add or assign_sub, "
            "which carry no derivative, or write to w.copy(), which does."
        )


def _in_dtype(value: Array, dtype: np.dtype[Any]) -> Array:
    if type(value) in PYTHON_SCALARS or value.dtype == dtype:
        return value
    if isinstance(value, Tensor) and dtype.kind not in "fc":
        conversions.refuse_if_tracked(value._read()._key, conversions.INTO_INTEGERS)
        if is_python_number(value._value) and value.dtype.kind == "i" and dtype.kind != "b":
            # Unlike a cast, this raises for a number that is out of bounds, as the write would.
            return value + dtype.type(0)
    return astype(value, dtype)


def in_place(ufunc: np.ufunc, x: Tensor, y: Any) -> Tensor:
    """`x += y` and the like."""
    _refuse_variable(x)
    result = devices().for_write(x, UFUNCS[ufunc], x, y)
    if not is_array(x._value):
        # As with NumPy's scalars, `b = a; b += 1` leaves `a` alone.
        return result
    if result.shape != x.shape:
        raise InvalidValueError(
            f"The result of np.{ufunc.__name__}, of shape {result.shape}, does not fit into "
            f"{describe(x)}."
        )
    if result.dtype != x.dtype:
        check_result_cast(ufunc, result.dtype, x.dtype, "same_kind")
    if type(x) is Tensor and x._view is None and _same_layout(x, result) and not current().tracer:
        # Nothing aliases x, and nobody else holds the result, so x can simply become that.
        x._value, x._key = result._value, result._key
    else:
        setitem(x, ..., result)
    return x


def check_result_cast(ufunc: np.ufunc, source: Any, target: Any, casting: Any) -> None:
    if not np.can_cast(source, target, casting):
        raise InvalidTypeError(
            f"Cannot cast the result of np.{ufunc.__name__} from {source} to {target} with casting "
            f"rule {casting!r}. Create the array with the wider dtype."
        )


def _same_layout(x: Tensor, result: Array) -> bool:
    """For a result of the shape of `x`."""
    if type(result) is not Tensor or result._view is not None:
        return False
    old, new = x._value, result._value
    is_plain = type(old) is type(new) is np.ndarray
    return is_plain and old.dtype == new.dtype and old.strides == new.strides


OPERATIONS.setitem = setitem
OPERATIONS.in_place = in_place
OPERATIONS.note_strided_copy = _note_strided_copy
