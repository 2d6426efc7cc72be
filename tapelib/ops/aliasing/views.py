"""Views and in-place writes, built from ordinary ops so that every recorder follows them.

A write is `write_part` on the storage's buffer, and a view that a write has outdated is read
again with `read_part`. Both cost the size of their part: the buffer is written in place whenever
nothing else holds its memory. Small reads are copied, to keep it that way. A large read shares
the memory instead, and the copy that the next write must then make costs no more than that read.
"""

import functools
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapelib.core import conversions
from tapelib.core.chain import TRACES, chain_of_watchers, current, notice
from tapelib.core.op import Array
from tapelib.core.opaque import OpenIndex, is_array, is_python_number
from tapelib.core.operands import PYTHON_SCALARS, as_operand, describe
from tapelib.core.overrides import OPERATIONS, UFUNCS
from tapelib.core.placement import RUNTIME
from tapelib.core.storage import WRITING, Storage, View, view_of
from tapelib.core.tensor import Tensor, wrap
from tapelib.core.variable import Variable
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.ops.aliasing import open_indices
from tapelib.ops.aliasing.pauses import with_idle_recorders
from tapelib.ops.aliasing.watching import buffer_for, catch_up, is_unwritten, settled_buffer
from tapelib.ops.arrays.casting import astype
from tapelib.ops.arrays.indexing import (
    add_part,
    normalise_index,
    read_part,
    refuse_open_mask,
    write_part,
)
from tapelib.ops.arrays.shapes import identity
from tapelib.ops.declaring.declare import OpFunction


def view(x: Array, op: OpFunction, *params: Any) -> Array:
    """`op(x, *params)`, as an alias of `x` if that is what NumPy makes it."""
    if not isinstance(x, Tensor) or not is_array(x._value):
        return op(x, *params)
    if isinstance(x, Variable):
        x = read_only(x)
    if TRACES:
        _tell_tracer(x)
    parent = view_of(x)
    storage = parent.storage
    version = parent.version
    if version == storage.version or (version := kept_in_step(x, parent)) == storage.version:
        result = op(x, *params)
        # If NumPy has just run the op on the template itself, it need not do so again.
        is_done = x._value is parent.template and type(result._value) is np.ndarray
        template = result._value if is_done else op(parent.template, *params)
        if _aliases(template, storage):
            result._view = View(storage, template, version)
        return result
    template = op(parent.template, *params)
    if not _aliases(template, storage):
        return op(x, *params)
    if parent.window is not None:
        parent.bypassed = storage.version
    return unread(storage, template)


def kept_in_step(x: Tensor, place: View) -> int:
    """The version of a view, after reading it again if watches alone have outdated it.

    A whole array is left as it is, since that could take a copy of it for the sake of a small part.
    """
    if place.template is not place.storage.origin and is_unwritten(place):
        x._read()
    return place.version


def _tell_tracer(x: Tensor) -> None:
    """A part of `x` is about to be read, perhaps straight from its storage."""
    tracer, place = current().tracer, x._view
    if tracer is not None and place is not None:
        notice(x)
        # If it is being differentiated from outside, later calls must find it under its own key.
        if tracer.is_unknown(None, place.storage.buffer._key):
            x._read()


def _aliases(template: Array, storage: Storage) -> bool:
    return type(template) is np.ndarray and (
        template.base is storage.origin or np.may_share_memory(template, storage.origin)
    )


def unread(storage: Storage, template: NDArray[Any]) -> Tensor:
    """A view that is read when first used, if ever: it may only be wanted as a place to write."""
    tensor = wrap(template)
    tensor._view = View(storage, template, -1)
    return tensor


def read_only(x: Array) -> Array:
    """An alias of `x` that cannot be written to."""
    # A parallel tensor whose components differ in length is read-only as it is.
    if not isinstance(x, Tensor) or not is_array(x._value) or None in x.shape:
        return x
    x = x._read()
    place = view_of(x)
    template = place.template.view()
    template.flags.writeable = False
    alias = wrap(x._value, x._key)
    alias._view = View(place.storage, template, place.version)
    return alias


def getitem(x: Tensor, index: Any) -> Array:
    if TRACES:
        _tell_tracer(x)
    if RUNTIME and (each := RUNTIME[0].if_ragged((x, index))):
        return each.call_elsewhere(operator.getitem, ((x, index), {}), None)
    basic = type(index) is slice or type(index) is int
    if not basic:
        index, basic = normalise_index(index)
        if type(index) is OpenIndex:
            refuse_open_mask(index)
            return open_indices.follow(x, index, open_indices.read_at(x, index))
    place = x._view
    # Another thread may watch meanwhile, and the part must not pass for having seen that.
    version = 0 if place is None else place.version
    if place is not None and version != place.storage.version:
        version = kept_in_step(x, place)
    if place is not None and version != place.storage.version:
        if place.window is not None:
            place.bypassed = place.storage.version
        if basic and type(template := place.template[index]) is np.ndarray:
            return unread(place.storage, template)
        with WRITING:
            return read_part(buffer_for(place), place.window, index, False)
    if basic and type(x) is not Tensor:
        return view(x, read_part, None, index, False)
    # What `view` does, more quickly: a basic index gives a view, unless it gives a scalar.
    part = read_part(x, None, index, False)
    if basic and is_array(part._value) and is_array(x._value):
        place = place or view_of(x)
        part._view = View(place.storage, place.template[index], version)
    return part


def refresh(x: Tensor) -> None:
    """Read a view again after a write to its storage."""
    place = x._view
    assert place is not None
    storage = place.storage
    with WRITING:
        if place.version == storage.version or catch_up(x, place):
            return
        buffer = buffer_for(place)
        small = 4 * x.size < buffer.size
        storage.exclusive &= small
        if place.window is None:
            fresh = buffer
        else:
            fresh = chain_of_watchers(buffer).run(read_part, buffer, place.window, ..., small)
        x._value, x._key, place.version = fresh._value, fresh._key, storage.version


def setitem(x: Tensor, index: Any, value: Any) -> None:
    write_with(write_part, x, index, value)


def add_at(x: Tensor, index: Any, value: Any) -> None:
    write_with(add_part, x, index, value)


def write_with(op: Any, x: Tensor, index: Any, value: Any, cause: Storage | None = None) -> None:
    place = _writable_view(x)
    index, _ = normalise_index(index)
    value = _in_dtype(as_operand(value), x.dtype)
    if type(index) is OpenIndex and op is write_part and open_indices.write_where(x, index, value):
        return
    refuse_open_mask(index)
    storage, is_sum = place.storage, op is add_part
    if TRACES and (tracer := current().tracer) is not None:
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
        if RUNTIME:
            RUNTIME[0].note_write(storage, place.window, index, is_sum)
        is_lent = RUNTIME and id(buffer._value) in RUNTIME[0].LENT
        arguments = (value, buffer, place.window, index, storage.exclusive and not is_lent)
        storage.buffer = RUNTIME[0].for_write(buffer, op, *arguments) if RUNTIME else op(*arguments)
        storage.exclusive = True
        storage.version += 1
        storage.writes += 1
        storage.watches = ()
        if storage.source or storage.followers:
            open_indices.repeat_write(storage, cause)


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
    return place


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
    compute = UFUNCS[ufunc]
    result: Tensor = RUNTIME[0].for_write(x, compute, x, y) if RUNTIME else compute(x, y)
    if not is_array(x._value):
        # As with NumPy's scalars, `b = a; b += 1` leaves `a` alone.
        return result
    if result.shape != x.shape:
        raise InvalidValueError(
            f"The result of np.{ufunc.__name__}, of shape {result.shape}, does not fit into "
            f"{describe(x)}."
        )
    overwrite(x, result, ufunc.__name__)
    return x


def overwrite(x: Tensor, result: Array, name: str, casting: Any = "same_kind") -> None:
    """`x[...] = result`, for a `result` that nobody else holds, under NumPy's casting rules."""
    if result.dtype != x.dtype and not np.can_cast(result.dtype, x.dtype, casting):
        raise InvalidTypeError(
            f"Cannot cast the result of np.{name} from {result.dtype} to {x.dtype} with casting "
            f"rule {casting!r}. Create the array with the wider dtype."
        )
    if type(x) is Tensor and x._view is None and _same_layout(x, result) and not TRACES:
        # Nothing aliases x, so it can simply become the result.
        x._value, x._key = result._value, result._key
    else:
        setitem(x, ..., result)


def _same_layout(x: Tensor, result: Array) -> bool:
    if type(result) is not Tensor or result._view is not None:
        return False
    old, new = x._value, result._value
    return type(old) is type(new) is np.ndarray and (old.shape, old.dtype, old.strides) == (
        new.shape,
        new.dtype,
        new.strides,
    )


OPERATIONS.update(getitem=getitem, setitem=setitem, refresh=refresh, in_place=in_place)
