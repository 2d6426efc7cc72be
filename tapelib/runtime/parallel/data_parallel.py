"""`data_parallel`."""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise, repeat
from typing import Any

import numpy as np

from tapelib.core.causes import surface_refusal
from tapelib.core.chain import current
from tapelib.core.operands import as_array, describe, is_numeric
from tapelib.core.tensor import Tensor
from tapelib.errors import InvalidTypeError
from tapelib.following.entry import run_followed
from tapelib.numpy._labelled.labelled import dressed
from tapelib.ops.arrays import shapes
from tapelib.plumbing import nest
from tapelib.plumbing.nest import Nest
from tapelib.plumbing.wrappers import wraps
from tapelib.runtime.devices.device import HOST, CustomDevice
from tapelib.runtime.devices.moves import is_parallel, moved
from tapelib.runtime.devices.values import Place, home_of
from tapelib.runtime.execution.scope import current_scope
from tapelib.runtime.parallel.collectives import combined_on, total_of
from tapelib.runtime.parallel.device import ParallelDevice, own_tensor, refuse_in_trace
from tapelib.runtime.parallel.shards import Splitter
from tapelib.transforms.calling import export, holds_no_tensor, like, outputs_from
from tapelib.transforms.vmap import with_arrays_for_lists


def data_parallel(
    f: Callable[..., Any], devices: Sequence[str] | ParallelDevice
) -> Callable[..., Any]:
    """The function `g(params, *data)` that adds up `f(params, *shard)` over shards of the data.

    The data is split along axis 0, as evenly as can be, and each device runs `f` on its shard in a
    thread of its own. A shard is placed once, and again only when the data changes; that of a Dask
    array goes straight to a remote device. `f` is ordinary code: it may branch, write to its
    arguments, and call `all_reduce` and `all_gather`. `g` is differentiable like any function, also
    by the data and by tensors that `f` closes over.

    >>> with tl.runtime.Context(cpu_devices=2):
    ...     loss = tl.runtime.data_parallel(lambda w, x: np.sum((w - x) ** 2), ["CPU:0", "CPU:1"])
    ...     tl.value_and_grad(loss)(0.0, np.array([1.0, 2.0, 3.0]))
    (np.float64(14.0), np.float64(-12.0))
    """
    if not callable(f):
        raise InvalidTypeError(f"data_parallel takes a function first, not {describe(f)}.")
    parallel = devices if isinstance(devices, ParallelDevice) else ParallelDevice(devices)
    names = [component.name for component in parallel._components]
    return wraps(f, _arrived, f, names)(_summing(f, parallel))


def _arrived(f: Callable[..., Any], names: list[str]) -> Callable[..., Any]:
    """In another process, the devices of these names need not exist until it is called."""
    summing = functools.lru_cache(1)(lambda context: _summing(f, ParallelDevice(names)))

    @wraps(f, _arrived, f, names)
    def summed(*args: Any, **options: Any) -> Any:
        return summing(current_scope().context)(*args, **options)

    return summed


def _summing(f: Callable[..., Any], parallel: ParallelDevice) -> Callable[..., Any]:
    splitter = Splitter(parallel)

    def run(params: Nest, shard: Nest, options: dict[str, Any]) -> tuple[Nest, list[Tensor]]:
        try:
            returned = run_followed(f, params, *shard, **options)
        except Exception as error:
            surface_refusal(error)
            raise
        return returned, outputs_from(returned)

    def summed(params: Nest, /, *data: Nest, **options: Any) -> Any:
        refuse_in_trace("data_parallel")
        plain = holds_no_tensor((params, data, options)) and not current().observed()
        data = with_arrays_for_lists(data, 0)
        columns = splitter.shards(nest.leaves(data))
        originals = nest.wrapped_leaves(data)

        def job(device: CustomDevice, rows: slice, *shards: Tensor) -> Callable[[], Any]:
            replicas = _replicas(params, device)
            own = nest.rebuild(data, map(dressed, originals, shards, repeat(None), repeat(rows)))
            keywords = {name: _option(value, device) for name, value in options.items()}
            return functools.partial(run, replicas, own, keywords)

        jobs = list(map(job, parallel._components, _rows(columns[0]), *columns))
        returned, outputs = zip(*parallel._start(jobs).join(), strict=True)
        for other in returned[1:]:
            nest.leaves_like(returned[0], other, "The result for a shard", "that for the first")
        # On a parallel device the total would be replicated, and count once for each component.
        home = current_scope().device
        home = HOST if home is None or is_parallel(home) else home
        totals = [combined_on(home, total_of, parts) for parts in zip(*outputs, strict=True)]
        return like(returned[0], [export(total, plain) for total in totals])

    return summed


def _rows(shards: Sequence[Tensor]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(map(len, shards), initial=0))]


def _option(value: Nest, device: CustomDevice) -> Nest:
    """A keyword's arrays are each shard's own to write to. Anything else is passed as it is."""
    if not any(type(leaf) in (np.ndarray, Tensor) for leaf in nest.leaves(value)):
        return value
    if nest.is_leaf(value):
        return _replica(value, device) if is_numeric(value) else value
    children = nest.named_children(value).items()
    return nest.with_children(value, {name: _option(child, device) for name, child in children})


def _replicas(values: Nest, device: CustomDevice) -> Nest:
    return like(values, [dressed(leaf, _replica(leaf, device)) for leaf in nest.leaves(values)])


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
