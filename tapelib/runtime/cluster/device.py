"""A Dask worker as a custom device. Its handles are futures."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from distributed import Future
from numpy.typing import NDArray

from tapelib.core.op import Op
from tapelib.graph.calling.graph_op import GraphOp
from tapelib.graph.ir.body import type_of
from tapelib.monitoring import REMOTE_TASKS
from tapelib.plumbing import forking
from tapelib.plumbing.weak import WeakKeys
from tapelib.runtime.cluster import shipping
from tapelib.runtime.cluster.client import Cluster, has_failed, new_key
from tapelib.runtime.cluster.shipping import Parcel
from tapelib.runtime.devices.device import CustomDevice, Operation

# Up to this size, data travels inside a task. That needs no wait and can be done again after a
# loss, but the scheduler keeps the data for as long as any value that came from it.
_SMALL_BYTES = 1 << 16


class _Handle:
    """A future, or one item of a future for a tuple. A scalar needs none, and is its own handle."""

    def __init__(self, future: Future, position: int | None, ticket: int) -> None:
        self.future, self.position, self.ticket = future, position, ticket
        # While an assignment is pending, the variable's old handle.
        self.fallback: Any = None


class RemoteDevice(CustomDevice):
    def __init__(self, cluster: Cluster, worker: Any) -> None:
        self.cluster, self._client, self._worker = cluster, cluster.client, worker
        self._handles: WeakKeys[_Handle, None] = WeakKeys()
        self._functions: WeakKeys[Op, Future] = WeakKeys()
        self._shipping = forking.new_lock()

    def copy_on(self, array: NDArray[Any]) -> Any:
        return array if isinstance(array, np.generic) else self._handle(self._placed(array))

    def copy_off(self, handle: Any) -> NDArray[Any]:
        if type(handle := self._usable(handle)) is not _Handle:
            return handle
        self.cluster.wait(checks_only=True)
        return self.cluster.read(handle.future if handle.position is None else self._part(handle))

    def is_peer(self, other: CustomDevice) -> bool:
        return isinstance(other, RemoteDevice) and other.cluster is self.cluster

    def copy_from(self, peer: Any, handle: Any) -> Any:
        if type(handle := peer._usable(handle)) is not _Handle:
            return handle
        # By way of a second key. If two workers had the first, Dask might drop it from either.
        return self._handle(self._submit(shipping.aligned, peer._part(handle)))

    def type_of(self, handle: Any) -> tuple[Any, np.dtype[Any]]:
        if type(handle := self._usable(handle)) is not _Handle:
            return type_of(handle)
        asked = self._submit(shipping.shape_and_dtype, handle.future, handle.position)
        return self.cluster.read(asked)

    def execute(self, operation: Operation, inputs: Sequence[Any]) -> Sequence[Any]:
        op, types, handles = operation._op, operation.output_types, list(map(self._usable, inputs))
        job = shipping.Job(
            [x.position if type(x) is _Handle else None for x in handles],
            len(types) == 1 if types is not None else not op.several_outputs,
            {k: mode if mode in ("ignore", "raise") else "warn" for k, mode in np.geterr().items()},
            list(map(str, operation.issued_at)),
        )
        arguments = [x.future if type(x) is _Handle else x for x in handles]
        future = self._submit(job, self._parcel(operation), *arguments)
        self.cluster.follow(future, is_check=op.has_effects)
        if job.is_lone:
            return [self._handle(future)]
        count = self.cluster.read(self._submit(len, future)) if types is None else len(types)
        # What a tape saves lives and dies together. The others must each be free to go.
        results = [self._handle(future, position) for position in range(count)]
        own = count - (op.residual_count if isinstance(op, GraphOp) else 0)
        return [*[self._handle(self._part(result)) for result in results[:own]], *results[own:]]

    def wait(self) -> None:
        if self.cluster.is_open:
            self.cluster.wait()

    def close(self) -> None:
        functions = [future for _, future in self._functions.items()]
        for future in (*[handle.future for handle in self._handles], *functions):
            if self.cluster.is_open:
                future.release()

    def _has_failed(self, handle: Any) -> bool:
        return type(handle) is _Handle and has_failed(handle.future)

    def _or_else(self, handle: Any, fallback: Any) -> Any:
        if type(handle) is not _Handle:
            return handle
        either = self._handle(handle.future, handle.position)
        either.fallback = fallback

        def forget(future: Future) -> None:
            if not has_failed(future):
                either.fallback = None

        handle.future.add_done_callback(forget)
        return either

    def _copy_chunks(self, array: Any) -> Any:
        joined = self._client.compute(array, **self.cluster.preferring(self._worker))
        return self._handle(self._submit(shipping.checked_shard, joined, type_of(array)))

    def _handle(self, future: Future, position: int | None = None) -> _Handle:
        handle = _Handle(future, position, self.cluster.new_ticket())
        self._handles.add(handle)
        return handle

    def _usable(self, handle: Any) -> Any:
        """A failed assignment raises once. From then on the variable has its old value."""
        while self._has_failed(handle):
            if handle.fallback is None or handle.ticket > self.cluster.told_up_to:
                # Dask passes an error on to the tasks that depend on it, but not a cancellation.
                if handle.future.cancelled():
                    self.cluster.read(handle.future)
                break
            handle = handle.fallback
        return handle

    def _submit(self, function: Callable[..., Any], *args: Any) -> Future:
        options = self.cluster.preferring(self._worker)
        REMOTE_TASKS.cell(self.name).increment()
        return self._client.submit(function, *args, key=new_key(), **options)

    def _part(self, handle: _Handle) -> Future:
        return self._submit(shipping.part_of, handle.future, handle.position)

    def _placed(self, data: Any) -> Future:
        if data.nbytes > _SMALL_BYTES:
            # Scattering has no second choice of worker.
            self.cluster.refresh_workers()
            named, workers = {new_key(): data}, self.cluster.preferring(self._worker).get("workers")
            scatter = functools.partial(self._client.scatter, named, workers, asynchronous=True)
            [data] = self.cluster.outcome(scatter).values()
        return self._submit(shipping.aligned, data)

    def _parcel(self, operation: Operation) -> Any:
        """A traced function is sent once, and stays for as long as it lives here."""
        if not isinstance(op := operation._op, GraphOp):
            parcel = Parcel.of(operation)
            return parcel if parcel.nbytes <= _SMALL_BYTES else self._placed(parcel)
        with self._shipping:
            if (future := self._functions.get(op)) is None or has_failed(future):
                future = self._functions[op] = self._placed(Parcel.of(operation))
            return future
