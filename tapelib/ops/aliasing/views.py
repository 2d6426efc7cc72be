"""Views, built from ordinary ops so that every recorder follows them.

A view that a write has outdated is read again with `read_part`. Small reads are copied, so that the
buffer can go on being written in place. A large read shares the memory instead, and the copy that
the next write must then make costs no more than that read.
"""

import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapelib.core.chain import Tracing, chain_of_watchers, current
from tapelib.core.devices import IN_USE, devices
from tapelib.core.op import Array
from tapelib.core.opaque import Opaque, OpenIndex, is_array
from tapelib.core.overrides import OPERATIONS
from tapelib.core.storage import WRITING, Storage, View, view_of
from tapelib.core.tensor import Tensor, wrap
from tapelib.core.variable import Variable
from tapelib.ops.aliasing.watching import buffer_for, catch_up, is_unwritten
from tapelib.ops.arrays.indexing import read_part
from tapelib.ops.arrays.indices import normalise_index, refuse_open_mask
from tapelib.ops.declaring.declare import OpFunction
from tapelib.plumbing.weak import WeakKeys


def view(x: Array, op: OpFunction, *params: Any) -> Array:
    """`op(x, *params)`, as an alias of `x` if that is what NumPy makes it."""
    if not isinstance(x, Tensor) or not is_array(x._value):
        return op(x, *params)
    if isinstance(x, Variable):
        x = read_only(x)
    if (tracer := current().tracer) is not None:
        _tell(tracer, x)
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


def _tell(tracer: Tracing, x: Tensor) -> None:
    """A part of `x` is about to be read, perhaps straight from its storage."""
    if (place := x._view) is not None:
        tracer.notice(x)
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
    if (tracer := current().tracer) is not None:
        _tell(tracer, x)
    if IN_USE and (each := devices().if_ragged((x, index))):
        return each.call_elsewhere(operator.getitem, ((x, index), {}), None)
    basic = type(index) is slice or type(index) is int
    if not basic:
        index, basic = normalise_index(index)
        if type(index) is OpenIndex:
            refuse_open_mask(index)
            return follow(x, index, read_at(x, index))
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
        if place.is_element:
            fresh = chain_of_watchers(buffer).run(read_part, buffer, place.window, (), False)
            value = fresh._value
            is_weak = getattr(place, "weak", False) and isinstance(value, Opaque)
            x._value, x._key, x._view = (
                value.as_python_number() if is_weak else value,
                fresh._key,
                None,
            )
            return
        small = 4 * x.size < buffer.size
        storage.exclusive &= small
        if place.window is None:
            fresh = buffer
        else:
            fresh = chain_of_watchers(buffer).run(read_part, buffer, place.window, ..., small)
        x._value, x._key, place.version = fresh._value, fresh._key, storage.version


def read_at(x: Tensor, index: OpenIndex) -> Tensor:
    place = x._view
    if place is None or kept_in_step(x, place) == place.storage.version:
        return read_part(x, None, index, False)
    if place.window is not None:
        place.bypassed = place.storage.version
    with WRITING:
        return read_part(buffer_for(place), place.window, index, False)


def follow(x: Tensor, index: OpenIndex, part: Tensor, is_slice: bool = False) -> Tensor:
    """Make `part` act as the view that `x[i]` is in NumPy, though `i` is opaque.

    No window can say where it lies. So it has a storage of its own, and a write to either storage
    is repeated in the other.
    """
    arrays = [item for item in index if hasattr(item, "dtype")]
    is_basic = is_slice or all(isinstance(item, Opaque) and item.scalar for item in arrays)
    if not (part.ndim and is_basic):
        return part
    if isinstance(x, Variable) or not view_of(x).template.flags.writeable:
        return read_only(part)
    storage, own = view_of(x).storage, view_of(part).storage
    own.source = unread(storage, view_of(x).template), index
    storage.followers = storage.followers or WeakKeys()
    storage.followers.add(own)
    return part


OPERATIONS.getitem = getitem
OPERATIONS.refresh = refresh
