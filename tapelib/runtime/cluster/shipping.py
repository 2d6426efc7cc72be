"""What is sent to a Dask worker, and the functions that run there."""

import dataclasses
import functools
import io
import pickle
import threading
from collections.abc import Sequence
from typing import Any

import cloudpickle
import distributed
import numpy as np

from tapelib.core.devices import THIS_THREAD
from tapelib.core.op import Array, Op
from tapelib.core.operands import as_operand
from tapelib.errors import InvalidValueError
from tapelib.graph.calling.graph_op import GraphOp
from tapelib.graph.files.names import GRAPH_OPS, stored_op
from tapelib.graph.ir.body import Body, Node, new_value
from tapelib.ops.declaring.registry import REGISTRY
from tapelib.ops.results.inference import ArrayType
from tapelib.plumbing.frames import note_lines
from tapelib.plumbing.reserve import Reserve
from tapelib.runtime.devices.device import HOST, Operation
from tapelib.runtime.devices.running import execute
from tapelib.runtime.execution.scope import Scope, current_scope


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends ops by name, and graphs without what has been compiled from them."""

    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, GraphOp):
            return GraphOp, (x.body, x.kernel.flags, x.kernel.back_end)
        if isinstance(x, Op) and x in (REGISTRY.get(x.name), GRAPH_OPS.get(x.name)):
            return stored_op, (x.name,)
        if type(x) is Body:
            return _renumbered, (x.nodes, x.outputs)
        return super().reducer_override(x)


def _renumbered(nodes: Sequence[Node], outputs: Sequence[int]) -> Body:
    """The sender's numbers for values may be in use in this process."""
    new = {value: new_value() for node in nodes for value in node.outputs}

    def here(values: Sequence[int]) -> tuple[int, ...]:
        return tuple([new[value] for value in values])

    nodes = [node._replace(inputs=here(node.inputs), outputs=here(node.outputs)) for node in nodes]
    return Body(tuple(nodes), here(outputs))


class Parcel:
    """An operation as bytes, which Dask can store and move. A worker opens it once."""

    def __init__(self, pickled: bytes) -> None:
        self.pickled, self.nbytes = pickled, len(pickled)

    @classmethod
    def of(cls, operation: Operation) -> "Parcel":
        file = io.BytesIO()
        _Pickler(file).dump(dataclasses.replace(operation, step_id=None, issued_at=()))
        return cls(file.getvalue())

    @functools.cached_property
    def operation(self) -> Operation:
        return pickle.loads(self.pickled)

    def __reduce__(self) -> Any:
        return Parcel, (self.pickled,)


class _TaskCancellation:
    """Dask cannot stop a thread. It only marks the task, so a loop has to look."""

    def __init__(self) -> None:
        worker = distributed.get_worker()
        self._task = worker.state.tasks[worker.get_current_task()]

    def check(self) -> None:
        if self._task.state == "cancelled":
            # Not an error, in case the scheduler has asked for the task again meanwhile.
            raise distributed.Reschedule


# Dask's nanny has glibc give all freed memory back at once, so each thread needs a reserve.
_THREAD = threading.local()


@dataclasses.dataclass(frozen=True)
class Job:
    """One run of an operation. It gives a lone result as it is, and others as a tuple."""

    # For each input, its place in the tuple that comes in its stead, or None.
    positions: Sequence[int | None]
    is_lone: bool
    errstate: dict[str, Any]
    issued_at: Sequence[str]

    def __call__(self, parcel: Parcel, *inputs: Any) -> Any:
        vars(_THREAD).setdefault("reserve", Reserve()).take()
        arrays = list(map(part_of, inputs, self.positions))
        # A worker may be a thread of the user's own process, and must not use its executor.
        plain = Scope(current_scope().context)
        THIS_THREAD.cancellation = _TaskCancellation()
        try:
            with np.errstate(**self.errstate):
                results = plain.run(execute, HOST, parcel.operation, arrays)
        except Exception as error:
            note_lines(error, self.issued_at)
            raise
        finally:
            THIS_THREAD.cancellation = None
        return results[0] if self.is_lone else tuple(results)


def part_of(value: Any, position: int | None = None) -> Any:
    return value if position is None else value[position]


def aligned(value: Any) -> Any:
    """An array that has come in a message lies at any offset in that, and NumPy is slow on it."""
    return value.copy("K") if type(value) is np.ndarray and not value.flags.aligned else value


def shape_and_dtype(value: Any, position: int | None) -> tuple[Any, Any]:
    array = part_of(value, position)
    return array.shape, array.dtype


def checked_shard(array: Any, like: ArrayType) -> Array:
    """Dask takes a chunk's shape and dtype on trust."""
    array = as_operand(array)
    if array.shape != like.shape:
        raise InvalidValueError(
            f"A part of the Dask array should have the shape {like.shape}, but has {array.shape}."
        )
    return aligned(array.astype(like.dtype, casting="same_kind", copy=False))
