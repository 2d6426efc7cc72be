"""`function`: tracing a Python function once for each signature, and keeping the graphs."""

import collections
import contextlib
import functools
import operator
import re
import types
import warnings
from collections.abc import Callable
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Self, overload

import numpy as np

from tapelib import monitoring, nest
from tapelib.core.absent import run_joined, with_guests
from tapelib.core.chain import OPEN, current
from tapelib.core.devices import IN_USE, devices
from tapelib.core.op import Array
from tapelib.core.operands import as_tensor, is_numeric
from tapelib.core.tensor import Tensor, wrap
from tapelib.core.variable import Variable
from tapelib.errors import InvalidTypeError, InvalidValueError, StateError
from tapelib.following.entry import run_followed
from tapelib.graph.backends.doubts import may_doubt, refusing_doubts
from tapelib.graph.calling.graph import Graph
from tapelib.graph.calling.preparation import check_back_end
from tapelib.graph.calling.signature import is_traced, layouts, signature_of
from tapelib.graph.composites.callbacks import Placeholder
from tapelib.graph.composites.custom_rules import orders_of_rules
from tapelib.graph.ir.interface import Interface
from tapelib.graph.passes import optimizer
from tapelib.graph.passes.flags import Passes, checked_flags
from tapelib.graph.tracing.named_state import NamedState
from tapelib.graph.tracing.tracer import Tracer
from tapelib.nest import Nest
from tapelib.numpy._labelled.relabelling import opened, traits_of
from tapelib.ops.elementwise.doubt import InDoubt
from tapelib.plumbing import forking
from tapelib.plumbing.contexts import QUIET
from tapelib.plumbing.signatures import Arguments, Result
from tapelib.plumbing.wrappers import Remade
from tapelib.transforms.calling import arrange, export, holds_no_tensor, like

_MOST_GRAPHS = _MOST_SHORTCUTS = 64
# A warning comes once so many traces fall within so many calls.
_MANY_TRACES, _FEW_CALLS = 6, 12

_Rest = ParamSpec("_Rest")


class RetracingWarning(UserWarning):
    """A function is traced again so often that `tl.function` makes it slower, not faster.

    >>> import warnings
    >>> total = tl.function(np.sum)
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     sums = [total(np.ones(n)) for n in range(1, 7)]
    >>> caught[0].category is tl.graph.RetracingWarning
    True
    """


class NotForGraphs(StateError):
    """Work among devices was met in a trace. A call of the function runs its Python instead."""


class _Trace(NamedTuple):
    graph: Graph
    # False if it holds a value of this call alone.
    reusable: bool
    # With more recorders than this around a call, the Python function runs instead.
    most_recorders: float
    generation: int
    may_doubt: bool


class Function(Remade, Generic[Arguments, Result]):
    """What `tl.function` returns. Call it like the original, as a method too."""

    def __init__(self, f: Callable[Arguments, Result], flags: Any, back_end: str) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f, self._flags, self._back_end = f, flags, back_end
        self._recipe = Function, (f, flags, back_end)
        self._traces: dict[Any, _Trace] = {}
        self._last_used: dict[Any, int] = {}
        self._shortcuts: dict[Any, tuple[Any, ...]] = {}
        self._among_devices: dict[Any, str] = {}
        self._tracing = forking.new_lock()
        self._calls = 0
        self._traced_at: collections.deque[int] | None = collections.deque(maxlen=_MANY_TRACES)

    @overload
    def __get__(self, instance: None, owner: Any = None) -> Self: ...
    @overload
    def __get__(
        self: "Function[Concatenate[Any, _Rest], Result]", instance: object, owner: Any = None
    ) -> "Function[_Rest, Result]": ...
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Bound(self, instance)

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        chain = current()
        if not (kwargs or chain.handlers) and (shortcut := self._shortcuts.get(layouts(args))):
            program, fill, guards, generation = shortcut
            holds = guards is None or (not OPEN and guards.hold(False))
            if holds and generation == optimizer.generation():
                self._calls += 1
                try:
                    return fill(QUIET.copy().run(program, *args))
                except InDoubt:
                    return self._in_python(args, kwargs)
        if chain.monitor is not None:
            return self._in_python(args, kwargs)
        observed = bool(chain.handlers) and chain.observed()
        if IN_USE and (each := devices().if_ragged((args, kwargs))):
            return each.call_elsewhere(self, (args, kwargs), None)
        try:
            trace, arrays = self._find(args, kwargs, observed)
        except NotForGraphs:
            if chain.tracer is not None:
                raise
            trace = None
        recorders = len(chain.active_recorders()) if observed else 0
        if trace is None or trace.most_recorders < recorders:
            return self._in_python(args, kwargs)
        graph = trace.graph
        if OPEN and not observed and graph._guards:
            # Another thread may be differentiating by what the graph took for a constant.
            around = [x for seen in graph._guards.tensors if (x := seen.tensor()) is not None]
            if wider := with_guests([tensor._read()._key for tensor in around]):
                return run_joined(wider, lambda: self(*args, **kwargs))
        try:
            results = graph._run(arrays, observed, may_doubt=trace.may_doubt)
        except InDoubt:
            return self._in_python(args, kwargs)
        # The next call with plain arrays like these can go straight to the program.
        is_simple = trace.reusable and graph._program and not (kwargs or graph._interface.captured)
        if is_simple and (key := layouts(args)) and all(map(operator.is_, args, arrays)):
            if len(self._shortcuts) >= _MOST_SHORTCUTS:
                self._shortcuts.clear()
            program = refusing_doubts(graph._program) if trace.may_doubt else graph._program
            self._shortcuts[key] = program, graph._fill, graph._guards, trace.generation
        return results

    def trace(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Graph:
        """The graph for these arguments. Nothing is computed, and no variable is assigned."""
        return self._find(args, kwargs, current().observed())[0].graph

    def _find(self, args: Any, kwargs: Any, observed: bool) -> tuple[_Trace, list[Array]]:
        signature, arrays = signature_of(args, kwargs)
        self._calls += 1
        trace = self._usable(signature, observed)
        if trace is None:
            # Two traces that wait for each other's functions would never end.
            with contextlib.nullcontext() if current().tracer else self._tracing:
                trace = self._usable(signature, observed)
                trace = trace or self._add(signature, (args, kwargs), arrays)
        return trace, arrays

    def _usable(self, signature: Any, observed: bool) -> _Trace | None:
        trace = self._traces.get(signature)
        if trace is None or trace.generation != optimizer.generation():
            return None
        guards = trace.graph._guards
        if guards is not None and not guards.hold(observed):
            return None
        self._last_used[signature] = self._calls
        return trace

    def _add(self, signature: Any, arguments: Nest, arrays: list[Array]) -> _Trace:
        if signature in self._among_devices:
            raise NotForGraphs(self._among_devices[signature])
        monitoring.TRACES.cell().increment()
        try:
            trace = _trace(self._f, arguments, arrays, self._flags, self._back_end)
        except NotForGraphs as error:
            if len(self._among_devices) < _MOST_GRAPHS:
                self._among_devices[signature] = str(error)
            raise
        self._shortcuts.clear()
        if trace.reusable:
            self._traces[signature], self._last_used[signature] = trace, self._calls
            ages = self._last_used.copy()
            for oldest in sorted(ages, key=ages.__getitem__)[:-_MOST_GRAPHS]:
                self._traces.pop(oldest, None)
                self._last_used.pop(oldest, None)
        if current().tracer is None:
            self._warn_if_frequent()
        return trace

    def _warn_if_frequent(self) -> None:
        times = self._traced_at
        if times is None:
            return
        times.append(self._calls)
        if len(times) == _MANY_TRACES and times[-1] - times[0] < _FEW_CALLS:
            self._traced_at = None
            warnings.warn(
                f"{getattr(self, '__name__', 'A function')} was traced {_MANY_TRACES} times in "
                f"{times[-1] - times[0] + 1} calls. It is traced again for each new shape, dtype, "
                "Python int or other object among its arguments, and when an array or attribute "
                "that it uses changes or is differentiated. Pass such values as arrays of one "
                "shape.",
                RetracingWarning,
                stacklevel=5,
            )

    def _in_python(self, args: Any, kwargs: Any) -> Any:
        """What the graph would do, by running the function. That shows each line to a debugger."""
        plain = holds_no_tensor((args, kwargs)) and not current().observed()
        given = [
            as_tensor(leaf) if is_traced(leaf) and type(leaf) not in (float, complex) else leaf
            for leaf in nest.leaves((args, kwargs))
        ]
        args, kwargs = arrange((args, kwargs), iter(given))
        returned = nest.map_leaves(opened, run_followed(self._f, *args, **kwargs))
        results = [as_tensor(y) if _is_result(y) else y for y in nest.leaves(returned)]
        return like(returned, [export(result, plain) for result in results])


class _Bound(functools.partial[Any]):
    def trace(self, *args: Any, **kwargs: Any) -> Graph:
        graph: Graph = self.func.trace(*self.args, *args, **kwargs)  # type: ignore[attr-defined]
        template = graph._interface.arguments
        if any(type(leaf) is Placeholder for leaf in nest.leaves(template[0][0])):
            return graph
        interface = graph._interface._replace(arguments=(template[0][1:], template[1]))
        return Graph(graph._traced, interface, graph._flags, graph._back_end, graph._guards)


def _is_result(leaf: Any) -> bool:
    return isinstance(leaf, (Tensor, np.ndarray, np.generic)) and is_numeric(leaf)


def _trace(f: Any, arguments: Nest, arrays: list[Array], flags: Any, back_end: str) -> _Trace:
    generation, tracer = optimizer.generation(), Tracer()
    collector = tracer.collector
    template = nest.map_leaves(
        lambda x: Placeholder(traits_of(x)) if is_traced(x) else x, arguments
    )
    leaves = nest.leaves(arguments)
    paths = [*nest.paths(arguments[0], "arg"), *nest.paths(arguments[1], "arg")]
    names = ["_".join(re.findall(r"\w+", path)) for path in paths]
    values, given = iter(arrays), []
    for leaf, name in zip(leaves, names, strict=True):
        if is_traced(leaf):
            array = next(values)
            value = array._read()._value if isinstance(array, Tensor) else array
            is_number = type(leaf) in (float, complex)
            leaf = wrap(tracer.parameter_like(leaf if is_number else value, name))
        given.append(leaf)

    def run() -> tuple[Nest, list[int]]:
        args, kwargs = arrange(arguments, iter(given))
        given.clear()
        returned = nest.map_leaves(opened, run_followed(f, *args, **kwargs))
        results = nest.leaves(returned)
        outputs = [tracer.value_of(leaf) for leaf in results if _is_result(leaf)]
        places = [Placeholder() if _is_result(y) else _plain(y) for y in results]
        return like(returned, places), outputs

    collector.expect(NamedState(f, *[leaf for leaf in leaves if not is_traced(leaf)]))
    results, outputs = tracer.run(run)

    captured = tuple(tracer.captured())
    guards = collector.guards([x for x in captured if not isinstance(x, Variable)])
    assigned = tuple(tracer.assigned())
    unread = frozenset(v for v in assigned if not tracer.variables[v].is_read)
    body = tracer.body([*outputs, *[tracer.variables[variable].value.id for variable in assigned]])
    interface = Interface(template, results, captured, assigned, unread)
    graph = Graph(body, interface, flags, back_end, guards)
    orders = -1 if collector.debugged else orders_of_rules(body)
    return _Trace(graph, guards is not None, orders, generation, may_doubt(body))


def _plain(leaf: Any) -> Any:
    """A result that is no array is the same in every call, so it must not be able to hold one."""
    if not isinstance(leaf, (int, float, complex, str, bytes, type, np.dtype, types.EllipsisType)):
        raise InvalidTypeError(
            f"A traced function must return arrays, numbers or text, in tuples, lists, dicts or "
            f"dataclasses, but it returned a {type(leaf).__name__}."
        )
    return leaf


@overload
def function(
    f: Callable[Arguments, Result],
    jit_compile: bool = False,
    *,
    passes: Passes = None,
    back_end: str | None = None,
) -> Function[Arguments, Result]: ...
@overload
def function(
    f: None = None, jit_compile: bool = False, *, passes: Passes = None, back_end: str | None = None
) -> Callable[[Callable[Arguments, Result]], Function[Arguments, Result]]: ...
def function(
    f: Callable[..., Any] | None = None,
    jit_compile: bool = False,
    *,
    passes: Passes = None,
    back_end: str | None = None,
) -> Any:
    """Trace `f` into a graph, once for each signature of its arguments, and run that from then on.

    The signature is the nest of the arguments, the shapes and dtypes of its arrays, and the values
    of everything else but Python floats. Variables are read and assigned in every call. The Python
    code itself runs while it is traced, so its side effects happen then, and a name that is
    rebound later is not seen. It also runs in a call whose derivative needs a limit, as that of
    `sqrt(x) ** 2` does at 0. `fn.trace(*args)` gives the `Graph`. Without `f`, it returns a
    decorator.

    `passes` maps the names of passes to "default", "on" or "off". `back_end` is "numpy", the
    default, or "llvm", which compiles the graph to machine code. `jit_compile=True` chooses that.

    >>> step = tl.function(tl.value_and_grad(lambda x, a: a * np.sum(x**2)))
    >>> step(np.array([1.0, 2.0]), 0.5)
    (np.float64(2.5), array([1., 2.]))
    """
    if jit_compile:
        if back_end not in (None, "llvm"):
            raise InvalidValueError(f"jit_compile=True is the back end 'llvm', not {back_end!r}.")
        back_end = "llvm"
    back_end = "numpy" if back_end is None else back_end
    check_back_end(back_end)
    flags = checked_flags(passes)
    if f is None:
        return functools.partial(Function, flags=flags, back_end=back_end)
    if not callable(f):
        raise InvalidTypeError(f"tl.function takes a function, not a {type(f).__name__}.")
    return Function(f, flags, back_end)
