"""`ParallelDevice`: a custom device whose handle is one value for each of its components."""

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapelib.core.chain import current
from tapelib.core.op import Array
from tapelib.core.opaque import is_array
from tapelib.core.operands import PYTHON_SCALARS, as_array, describe, is_numeric
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import InvalidTypeError, InvalidValueError, PlacementError, StateError
from tapelib.graph.calling.function import NotForGraphs
from tapelib.graph.tracing.traced import order_of
from tapelib.ops.aliasing.views import read_only
from tapelib.plumbing import forking, nest
from tapelib.plumbing.nest import Nest
from tapelib.runtime.context import UNREGISTERED, device_named
from tapelib.runtime.devices.device import CustomDevice, Operation
from tapelib.runtime.devices.moves import is_parallel, moved, packed, unpacked
from tapelib.runtime.devices.names import LOCAL
from tapelib.runtime.devices.running import execute, pending, results_of
from tapelib.runtime.devices.values import DeviceValue, Place, copy_on, home_of
from tapelib.runtime.execution.executor import checked_limit
from tapelib.runtime.execution.scope import Scope, Scoped, current_scope
from tapelib.runtime.execution.worker import Failure, Worker
from tapelib.runtime.parallel.team import Team
from tapelib.transforms.calling import like

_next_number = itertools.count().__next__

# While there is none, no call of NumPy has to be searched for one.
RAGGED: dict[int, weakref.ref[DeviceValue]] = {}


def refuse_in_trace(what: str) -> None:
    if current().tracer is not None:
        raise NotForGraphs(
            f"{what} cannot be part of a graph, which runs on one device. Put tl.function around "
            "the parts that each device runs by itself."
        )


def own_tensor(value: Any) -> Tensor:
    """`as_tensor`, which does not put a plain array on the device of the scope."""
    array = as_array(value)
    if isinstance(array, Tensor):
        present = array._read()
        return wrap(present._value, present._key)
    return wrap(array.copy(order="K"))


class ParallelDevice(Scoped, CustomDevice):
    """Runs each op once for each of its components, on a thread for each.

    An op with a parallel operand runs here, as does any op in a `with` block of the device. Other
    operands are replicated, and their gradient is the sum over the components. If `asynchronous`,
    ops return before the components have run them, at most `in_flight_limit` at a time.

    >>> with tl.runtime.Context(cpu_devices=2):
    ...     both = tl.runtime.ParallelDevice(["CPU:0", "CPU:1"])
    ...     x = both.pack([np.array([1.0, 2.0]), np.array([3.0])])
    ...     print(x.shape, [total.item() for total in both.unpack(np.sum(10 * x))])
    (None,) [30.0, 30.0]
    """

    def __init__(
        self,
        components: Sequence[str | CustomDevice],
        asynchronous: bool = False,
        in_flight_limit: int = 0,
    ) -> None:
        is_several = isinstance(components, Iterable) and not isinstance(components, str)
        if not (is_several and (components := list(components))):
            raise InvalidValueError("Give the devices as a list, such as ['CPU:0', 'CPU:1'].")
        self._components = tuple(map(device_named, components))
        if any(map(is_parallel, self._components)):
            raise InvalidValueError("A parallel device cannot be a component of another.")
        self._asynchronous, limit = asynchronous, checked_limit(in_flight_limit)
        self.name = f"{LOCAL}PARALLEL:{_next_number()}"
        self._workers = [
            Worker(f"tapelib {c.name}", limit * asynchronous) for c in self._components
        ]
        # All the components must get their jobs in one order, or two collectives could interlock.
        self._starting = forking.new_lock()
        self._forget_start()
        forking.reset_in_child(self, ParallelDevice._forget_start)
        self._failure: Failure | None = None
        UNREGISTERED[self.name] = self
        current_scope().context._parallel.add(self)

    def _forget_start(self) -> None:
        self._turn = threading.Semaphore()
        self._started: Team | None = None

    def _inside(self, outside: Scope) -> Scope:
        return outside._replace(device=self)

    def pack(self, values: Sequence[Nest]) -> Nest:
        """The parallel tensor, or nest of them, with these components. It is differentiable."""
        refuse_in_trace("pack")
        if not isinstance(values, (list, tuple)) or len(values) != len(self._components):
            raise InvalidValueError(
                f"pack takes a list with one value for each of the {len(self._components)} "
                f"components, but got {describe(values)}"
                + (f" with {len(values)}." if isinstance(values, (list, tuple)) else ".")
            )
        rows = [nest.leaves_like(values[0], v, "A component", "the first") for v in values]
        return like(values[0], map(self._pack_leaves, zip(*rows, strict=True)))

    def _pack_leaves(self, leaves: Sequence[Any]) -> Tensor:
        parts = list(map(own_tensor, leaves))
        if any(is_parallel(home_of(part._value)) for part in parts):
            raise InvalidValueError("pack takes ordinary tensors, but got a parallel one.")
        if len(dtypes := dict.fromkeys(str(part.dtype) for part in parts)) > 1:
            raise InvalidValueError(f"The components must have one dtype, but have {list(dtypes)}.")
        return packed(parts, self)

    def unpack(self, value: Nest) -> list[Nest]:
        """A list with the tensor, or nest of them, on each component. It is differentiable."""
        refuse_in_trace("unpack")
        columns = [unpacked(own_tensor(leaf), self) for leaf in nest.leaves(value)]
        return [like(value, [c[n] for c in columns]) for n in range(len(self._components))]

    @property
    def device_ids(self) -> Tensor:
        """A parallel tensor that holds each component's number."""
        return self.pack(list(np.arange(len(self._components))))

    def start_execute(self, f: Callable[..., Any], *args: Nest, step_id: Any = None) -> None:
        """Start `f` on each component, with that one's part of the parallel arguments.

        It is differentiable, and may call collectives. A second start waits for the `join` of the
        first. `step_id` reaches every `Operation` that the components' devices get.

        >>> with tl.runtime.Context(cpu_devices=2):
        ...     both = tl.runtime.ParallelDevice(["CPU:0", "CPU:1"])
        ...     both.start_execute(lambda n: 10 * n, both.device_ids)
        ...     [y.item() for y in both.unpack(both.join())]
        [0, 10]
        """
        refuse_in_trace("start_execute")
        self._turn.acquire()
        try:
            self._started = self._start(self._calls(f, args, {}, False), step_id)
        except BaseException:
            self._turn.release()
            raise

    def join(self) -> Nest:
        """Wait for all the components of `start_execute`, and pack what they return.

        If one fails, the others are cancelled, and the first error is raised once all have ended.
        """
        team, self._started = self._started, None
        if team is None:
            raise StateError("There is nothing to join. Call start_execute first.")
        try:
            return self._joined(team.join())
        finally:
            self._turn.release()

    # As a custom device

    def copy_on(self, array: NDArray[Any]) -> Any:
        return tuple(copy_on(component, array) for component in self._components)

    def copy_off(self, handle: Any) -> NDArray[Any]:
        raise PlacementError("A parallel Tensor has a value for each component. Unpack it.")

    def execute(self, operation: Operation, inputs: Sequence[Any]) -> Sequence[Any]:
        jobs = [
            functools.partial(
                execute, component, operation, [x[n] if type(x) is tuple else x for x in inputs]
            )
            for n, component in enumerate(self._components)
        ]
        team = self._start(jobs, operation.step_id)
        if self._asynchronous:
            for future in team.futures:
                future.add_done_callback(self._note)
            rows = map(pending, self._components, itertools.repeat(operation), team.futures)
        else:
            rows = map(results_of, self._components, itertools.repeat(operation), team.join())
        return list(zip(*rows, strict=True))

    def type_of(self, handle: Any) -> tuple[Any, np.dtype[Any]]:
        shapes = [part.shape for part in handle]
        if len(set(map(len, shapes))) > 1:
            return None, handle[0].dtype
        lengths = zip(*shapes, strict=True)
        return tuple(ns[0] if len(set(ns)) == 1 else None for ns in lengths), handle[0].dtype

    def wait(self) -> None:
        """Wait for the ops issued so far, and raise the error of one whose result nobody read."""
        for worker in self._workers:
            worker.wait()
        failure, self._failure = self._failure, None
        if failure is not None and not failure.reported:
            failure.report()

    def close(self) -> None:
        """Wait for the ops, and end the threads. An idle thread soon ends by itself."""
        for worker in self._workers:
            worker.finish()

    # Inside tapelib

    def _note(self, done: Future[Any]) -> None:
        if type(done.result()) is Failure and (self._failure is None or self._failure.reported):
            self._failure = done.result()

    def _grouped(self, parts: Sequence[Array]) -> DeviceValue:
        value = DeviceValue(self, tuple(parts), None, not any(map(is_array, parts)))
        if len(set(shapes := tuple(part.shape for part in parts))) > 1:
            value.place, number = Place(self, shapes), id(value)
            RAGGED[number] = weakref.ref(value, functools.partial(RAGGED.pop, number))
        else:
            value.order = order_of(parts[0])
        return value

    def _start(self, jobs: Sequence[Callable[[], Any]], step_id: Any = None) -> Team:
        scope = current_scope()
        team = Team(
            self, self._components[: len(jobs)], scope.step_id if step_id is None else step_id
        )
        while scope.member is not None:
            if scope.member[0].owner is self:
                raise StateError(f"A component of {self.name} cannot itself use that device.")
            scope = scope.member[0].outside
        with self._starting:
            team.start(self._workers, jobs)
        return team

    def _calls(self, function: Any, args: Any, kwargs: Any, frozen: bool) -> list[Any]:
        def parts(leaf: Any) -> Sequence[Any]:
            if not isinstance(leaf, Tensor):
                return [leaf] * len(self._components)
            tensor = own_tensor(leaf)
            found = (
                unpacked(tensor, self)
                if is_parallel(home_of(tensor._value))
                else [own_tensor(moved(tensor, component)) for component in self._components]
            )
            return list(map(read_only, found)) if frozen else found

        columns = list(map(parts, nest.leaves((args, kwargs))))
        calls = [
            nest.rebuild((args, kwargs), [column[n] for column in columns])
            for n in range(len(self._components))
        ]
        return [functools.partial(function, *args, **kwargs) for args, kwargs in calls]

    def _call(self, function: Any, args: Any, kwargs: Any, frozen: bool = False) -> Any:
        """The call on each component. A write to an argument is lost, or if `frozen` refused."""
        return self._joined(self._start(self._calls(function, args, kwargs, frozen)).join())

    def _joined(self, results: Sequence[Nest]) -> Nest:
        def joined(column: Sequence[Any]) -> Any:
            first = column[0]
            if not is_numeric(first) or type(first) in PYTHON_SCALARS:
                if all(type(leaf) is type(first) and leaf == first for leaf in column):
                    return first
                if not all(map(is_numeric, column)):
                    raise InvalidTypeError("The components must return arrays, or equal values.")
            whole = self._pack_leaves(column)
            # It cannot be an alias of the argument that its parts are views of.
            view = getattr(first, "_view", None)
            is_alias = view is not None and not view.template.flags.writeable
            return read_only(whole) if is_alias and None not in whole.shape else whole

        rows = [
            nest.leaves_like(results[0], r, "A component's result", "the first") for r in results
        ]
        return like(results[0], map(joined, zip(*rows, strict=True)))
