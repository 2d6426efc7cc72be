"""`data_parallel`."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from tapelib import nest
from tapelib.core.chain import current
from tapelib.core.conversions import is_tracked, surface_refusal
from tapelib.core.op import Array
from tapelib.core.opaque import Opaque
from tapelib.core.operands import as_array, describe, is_numeric
from tapelib.core.snapshots import same_bits
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.nest import Nest
from tapelib.ops import shapes
from tapelib.runtime._collectives import combined_on, total_of
from tapelib.runtime._devices import HOST, Cpu, CustomDevice
from tapelib.runtime._moves import home_of, is_parallel, moved, unpacked
from tapelib.runtime._parallel import ParallelDevice, own_tensor, refuse_in_trace
from tapelib.runtime._scope import current_scope
from tapelib.runtime._values import Place, mirrors_of
from tapelib.transforms.calling import export, holds_no_tensor, like, outputs_from
from tapelib.transforms.vmap import with_arrays_for_lists


def data_parallel(f: Callable[..., Any], devices: Sequence[str] | ParallelDevice) -> Any:
    """The function `g(params, *data)` that adds up `f(params, *shard)` over shards of the data.

    The data is split along axis 0, as evenly as can be, and each device runs `f` on its shard in a
    thread of its own. A shard is placed once, and again only when the data changes. `f` is ordinary
    code: it may branch, write to its arguments, and call `all_reduce` and `all_gather`. `g` is
    differentiable like any function, also by the data and by tensors that `f` closes over.

    >>> with tl.runtime.Context(cpu_devices=2):
    ...     loss = tl.runtime.data_parallel(lambda w, x: np.sum((w - x) ** 2), ["CPU:0", "CPU:1"])
    ...     tl.value_and_grad(loss)(0.0, np.array([1.0, 2.0, 3.0]))
    (np.float64(14.0), np.float64(-12.0))
    """
    if not callable(f):
        raise InvalidTypeError(f"data_parallel takes a function first, not {describe(f)}.")
    parallel = devices if isinstance(devices, ParallelDevice) else ParallelDevice(devices)
    # By position: a copy of each plain array of the last call, under which its shards are kept.
    copies: dict[int, Array] = {}

    def run(params: Nest, shard: Nest, options: dict[str, Any]) -> tuple[Nest, list[Tensor]]:
        try:
            returned = f(params, *shard, **options)
        except ValueError as error:
            surface_refusal(error)
            raise
        return returned, outputs_from(returned)

    @functools.wraps(f, updated=())
    def summed(params: Nest, /, *data: Nest, **options: Any) -> Any:
        refuse_in_trace("data_parallel")
        plain = holds_no_tensor((params, data, options)) and not current().observed()
        data = with_arrays_for_lists(data, 0)
        wholes = [_steady(leaf, copies, n) for n, leaf in enumerate(nest.leaves(data))]
        columns = _shards(wholes, parallel)
        jobs = [
            functools.partial(
                run,
                like(params, [_replica(leaf, device) for leaf in nest.leaves(params)]),
                nest.rebuild(data, shard),
                options,
            )
            for device, shard in zip(parallel.components, zip(*columns, strict=True), strict=False)
        ]
        returned, outputs = zip(*parallel._start(jobs).join(), strict=True)
        for other in returned[1:]:
            nest.leaves_like(returned[0], other, "The result for a shard", "that for the first")
        home = current_scope().device or HOST
        totals = [combined_on(home, total_of, parts) for parts in zip(*outputs, strict=True)]
        return like(returned[0], [export(total, plain) for total in totals])

    return summed


def _replica(leaf: Any, device: CustomDevice) -> Any:
    if not (hasattr(leaf, "__array__") and is_numeric(as_array(leaf))):
        return leaf
    tensor = own_tensor(leaf)
    if home_of(tensor._value) is not device or tensor._key is None:
        return moved(tensor, device)
    # Under a key of its own even on the same device, or the order in which the threads happened
    # to run would decide how its gradient is added up.
    replica = shapes.identity(tensor)
    if replica._key is not None:
        replica._key.place = Place(device)
    return replica


def _steady(leaf: Any, copies: dict[int, Array], position: int) -> Tensor:
    """A tensor whose value is the same object as last time, if the data has not changed."""
    array = as_array(leaf)
    if isinstance(array, Tensor):
        return own_tensor(array)
    copy = copies.get(position)
    if copy is None or not same_bits(copy, array):
        copy = copies[position] = array.copy(order="K")
    return wrap(copy)


def _shards(wholes: Sequence[Tensor], parallel: ParallelDevice) -> list[Sequence[Tensor]]:
    """For each array, its shards. A device for which there is no row is left out."""
    if not wholes:
        raise InvalidValueError("data_parallel needs data to split: call it as g(params, *data).")
    lengths = {_lengths(whole, parallel) for whole in wholes if is_parallel(home_of(whole._value))}
    rows = {sum(each) for each in lengths}
    rows |= {_rows(whole) for whole in wholes if not is_parallel(home_of(whole._value))}
    if len(rows) > 1 or len(lengths) > 1:
        found = sorted(rows) if len(rows) > 1 else sorted(lengths)
        raise InvalidValueError(
            f"The data must all have the same number of rows, but has {found}. Pass what all the "
            "shards share in params, or close over it."
        )
    count = max(1, min(len(parallel.components), (total := rows.pop())))
    sizes = lengths.pop() if lengths else [(total + count - 1 - n) // count for n in range(count)]
    bounds = list(itertools.pairwise([0, *itertools.accumulate(sizes)]))
    return [
        unpacked(whole, home_of(whole._value))
        if is_parallel(home_of(whole._value))
        else [_shard(whole, *pair) for pair in zip(bounds, parallel.components, strict=False)]
        for whole in wholes
    ]


def _rows(whole: Any) -> int:
    if not whole.shape:
        raise InvalidValueError(
            "data_parallel cannot split a scalar. Pass it in params, or as a keyword."
        )
    return whole.shape[0]


def _lengths(whole: Tensor, parallel: ParallelDevice) -> tuple[int, ...]:
    device: Any = home_of(whole._value)
    if device.components != parallel.components:
        raise InvalidValueError("The data is packed for other devices than those of data_parallel.")
    return tuple(map(_rows, unpacked(wrap(whole._value), device)))


def _shard(whole: Tensor, bounds: tuple[int, int], device: CustomDevice) -> Tensor:
    value, home = whole._value, home_of(whole._value)
    is_batched = isinstance(value, Opaque) and value.owner is not None
    # A CPU's shard costs nothing, and to keep a view of an array would keep that alive.
    keeps = not (is_batched or is_tracked(whole._key) or type(device) is Cpu or device is home)
    mirrors = mirrors_of(value) if keeps else {}
    if (device, bounds) not in mirrors:
        part = combined_on(home, lambda x: x[0][slice(*bounds)], [wrap(value, whole._key)])
        shard = own_tensor(moved(own_tensor(part), device))
        if not keeps:
            return shard
        mirrors[device, bounds] = shard._value
    return wrap(mirrors[device, bounds])
