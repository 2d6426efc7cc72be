"""`function`: tracing a Python function once for each signature, and keeping the graphs."""

import collections
import contextlib
import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, Self, overload

from tapelib import monitoring
from tapelib.core.absent import run_joined, with_guests
from tapelib.core.chain import OPEN, current
from tapelib.core.devices import IN_USE, devices
from tapelib.core.op import Array
from tapelib.core.operands import as_tensor
from tapelib.core.tensor import Tensor
from tapelib.errors import InvalidTypeError, InvalidValueError, StateError
from tapelib.following.entry import run_followed
from tapelib.following.routines import reaches_adopted
from tapelib.graph.backends.doubts import refusing_doubts
from tapelib.graph.calling.arguments import StandIns
from tapelib.graph.calling.effects import ALIASED, Effects, argument_slot
from tapelib.graph.calling.graph import Graph
from tapelib.graph.calling.outside import Advanced
from tapelib.graph.calling.preparation import check_back_end
from tapelib.graph.calling.signature import is_traced, layouts, signature_of
from tapelib.graph.calling.trace import Trace, is_result, trace_call
from tapelib.graph.composites.callbacks import Placeholder
from tapelib.graph.passes import optimizer
from tapelib.graph.passes.flags import Passes, checked_flags
from tapelib.graph.tracing.data_errors import strict_errors
from tapelib.numpy._labelled.relabelling import opened
from tapelib.ops.elementwise.doubt import InDoubt
from tapelib.plumbing import forking, nest
from tapelib.plumbing.contexts import QUIET
from tapelib.plumbing.nest import Nest
from tapelib.plumbing.signatures import Arguments, Result
from tapelib.plumbing.wrappers import Remade
from tapelib.transforms.calling import export, holds_no_tensor, like

_MOST_GRAPHS = _MOST_SHORTCUTS = 64
# A warning comes once so many traces fall within so many calls.
_MANY_TRACES, _FEW_CALLS = 6, 12

# State that is made in one call, and found to advance in the next, has its graph after that.
_TRIES = 4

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


class Function(Remade, Generic[Arguments, Result]):
    """What `tl.function` returns. Call it like the original, as a method too."""

    def __init__(self, f: Callable[Arguments, Result], flags: Any, back_end: str) -> None:
        functools.update_wrapper(self, f, updated=())
        self._f, self._flags, self._back_end = f, flags, back_end
        self._recipe = Function, (f, flags, back_end)
        self._traces: dict[Any, Trace] = {}
        self._last_used: dict[Any, int] = {}
        self._shortcuts: dict[Any, tuple[Any, ...]] = {}
        self._among_devices: dict[Any, str] = {}
        self._advanced: dict[Any, Advanced] = {}
        # The number of calls since the last graph that could be kept, and what stood in the way.
        self._restless, self._obstacle = 0, ""
        # True if it has a recorder watch an argument, which then cannot be a plain array.
        self._needs_tensors = False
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
            program, fill, guards, generation, errors = shortcut
            holds = guards is None or (not OPEN and guards.hold(False))
            if holds and generation == optimizer.generation() and not strict_errors():
                self._calls += 1
                try:
                    return fill(QUIET.copy().run(program, *args))
                except errors:
                    return self._in_python(args, kwargs)
        # In a trace, its reads and effects are those of the outer function.
        if chain.monitor is not None or chain.tracer is not None:
            return self._on_tensors(args, kwargs)
        observed = bool(chain.handlers) and chain.observed()
        if IN_USE and (each := devices().if_ragged((args, kwargs))):
            return each.call_elsewhere(self, (args, kwargs), None)
        try:
            trace, arrays = self._find(args, kwargs, observed)
        except NotForGraphs:
            return self._on_tensors(args, kwargs)
        recorders = len(chain.active_recorders()) if observed else 0
        if trace is None or (trace.most_recorders < recorders and trace.undo()):
            return self._in_python(args, kwargs)
        graph, effects = trace.graph, trace.graph._effects
        are_aliased = trace.namesakes is not None and trace.namesakes.are_among((args, kwargs))
        if are_aliased or (effects and effects.meet_aliases((args, kwargs))):
            if self._needs_tensors or not trace.undo():
                raise StateError(ALIASED)
            return _as_results(run_followed(self._f, *args, **kwargs), (args, kwargs))
        if OPEN and not observed and graph._guards:
            # Another thread may be differentiating by what the graph took for a constant.
            around = [x for seen in graph._guards.tensors if (x := seen.tensor()) is not None]
            if wider := with_guests([tensor._read()._key for tensor in around]):
                return run_joined(wider, lambda: self(*args, **kwargs))
        states = effects.generator_states() if effects else ()
        try:
            outputs = graph._assigning(arrays, observed, trace.may_doubt)
        except Exception as error:
            # Only the function knows whether it catches an error, and what it does before that.
            if not ((trace.meets_errors or type(error) is InDoubt) and trace.undo()):
                raise
            outputs = None
        if outputs is None:
            for state in states:
                state.put_back()
            return self._in_python(args, kwargs)
        results = graph._finish((args, kwargs), outputs)
        # The next call with plain arrays like these can go straight to the program.
        is_simple = trace.reusable and graph._program and not (kwargs or graph._interface.captured)
        is_simple = is_simple and not (effects or trace.namesakes)
        if is_simple and (key := layouts(args)) and all(map(operator.is_, args, arrays)):
            if len(self._shortcuts) >= _MOST_SHORTCUTS:
                self._shortcuts.clear()
            program = refusing_doubts(graph._program) if trace.may_doubt else graph._program
            errors = Exception if trace.meets_errors else InDoubt
            self._shortcuts[key] = program, graph._fill, graph._guards, trace.generation, errors
        return results

    def trace(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Graph:
        """The graph for these arguments. Nothing is computed, and no variable is assigned."""
        for _ in range(_TRIES):
            self._restless, self._obstacle = 0, "uses a plain array that holds tracked values"
            if (trace := self._find(args, kwargs, current().observed())[0]) is None:
                break
            if trace.reusable:
                return trace.graph
            if not trace.is_stateful:
                return trace.graph.with_options(back_end=self._back_end)
            # What it has only now created is there the next time. A count starts where it did.
            if not trace.undo(keep_new=True):
                break
        raise StateError(f"{self._name()} has no graph, since it {self._obstacle}.")

    def _name(self) -> str:
        return str(getattr(self, "__name__", "A function"))

    def _find(self, args: Any, kwargs: Any, observed: bool) -> tuple[Trace | None, list[Array]]:
        """No trace, if the function has to run as Python."""
        signature, arrays = signature_of(args, kwargs)
        signature = signature, strict_errors()
        self._calls += 1
        trace = self._usable(signature, observed)
        if trace is None:
            # Two traces that wait for each other's functions would never end.
            with contextlib.nullcontext() if current().tracer else self._tracing:
                trace = self._usable(signature, observed)
                trace = trace or self._add(signature, (args, kwargs), arrays)
        return trace, arrays

    def _usable(self, signature: Any, observed: bool) -> Trace | None:
        trace = self._traces.get(signature)
        if trace is None or trace.generation != optimizer.generation():
            return None
        guards = trace.graph._guards
        if guards is not None and not guards.hold(observed):
            return None
        self._last_used[signature] = self._calls
        return trace

    def _add(self, signature: Any, arguments: Nest, arrays: list[Array]) -> Trace | None:
        if signature in self._among_devices:
            raise NotForGraphs(self._among_devices[signature])
        # Such an array belongs to a transform around the call, and a graph could not write to it.
        if reaches_adopted(self._f, arguments) or not self._is_worth_tracing():
            return None
        monitoring.TRACES.cell().increment()
        advanced = self._advanced.pop(signature, None) or Advanced()
        try:
            trace = trace_call(self._f, arguments, arrays, advanced, self._flags, self._back_end)
        except NotForGraphs as error:
            if len(self._among_devices) < _MOST_GRAPHS:
                self._among_devices[signature] = str(error)
            raise
        if isinstance(trace, str):
            self._restless, self._obstacle = self._restless + 1, trace
            return None
        self._shortcuts.clear()
        self._needs_tensors |= trace.needs_tensors
        self._restless, self._obstacle = (self._restless + 1) * bool(trace.obstacle), trace.obstacle
        if advanced.places or advanced.arrays:
            self._advanced[signature] = advanced
            for oldest in list(self._advanced)[:-_MOST_GRAPHS]:
                del self._advanced[oldest]
        if trace.reusable:
            self._traces[signature], self._last_used[signature] = trace, self._calls
            ages = self._last_used.copy()
            for oldest in sorted(ages, key=ages.__getitem__)[:-_MOST_GRAPHS]:
                self._traces.pop(oldest, None)
                self._last_used.pop(oldest, None)
        if current().tracer is None and not trace.obstacle:
            self._warn_if_frequent()
        return trace

    def _is_worth_tracing(self) -> bool:
        """One whose graphs have each served a single call is tried again ever more rarely."""
        if self._restless < _TRIES or (self._restless > _TRIES and self._restless.bit_count() == 1):
            return True
        self._restless += 1
        if self._restless == _MANY_TRACES:
            warnings.warn(
                f"{self._name()} runs as Python, since it {self._obstacle}. Pass such values as "
                "arguments, or keep them in a tl.Variable.",
                RetracingWarning,
                stacklevel=5,
            )
        return False

    def _warn_if_frequent(self) -> None:
        times = self._traced_at
        if times is None:
            return
        times.append(self._calls)
        if len(times) == _MANY_TRACES and times[-1] - times[0] < _FEW_CALLS:
            self._traced_at = None
            warnings.warn(
                f"{self._name()} was traced {_MANY_TRACES} times in "
                f"{times[-1] - times[0] + 1} calls. It is traced again for each new shape, dtype, "
                "Python int or other object among its arguments, and when an array or attribute "
                "that it uses changes or is differentiated. Pass such values as arrays of one "
                "shape.",
                RetracingWarning,
                stacklevel=5,
            )

    def _in_python(self, args: Any, kwargs: Any) -> Any:
        """What the graph would do, by running the function."""
        if self._needs_tensors or (IN_USE and devices().has_scope()):
            return self._on_tensors(args, kwargs)
        return _as_results(run_followed(self._f, *args, **kwargs), (args, kwargs))

    def _on_tensors(self, args: Any, kwargs: Any) -> Any:
        """The same with tensors for its arrays, so that handlers see each of its ops."""
        leaves = nest.leaves((args, kwargs))
        converted = [as_tensor(leaf) if _is_plain_array(leaf) else leaf for leaf in leaves]
        if all(map(operator.is_, leaves, converted)):
            return _as_results(run_followed(self._f, *args, **kwargs), (args, kwargs))
        given, effects = StandIns((args, kwargs), converted), Effects()
        returned = run_followed(self._f, *given.arguments[0], **given.arguments[1])
        given.forget(leaves)
        effects.add_changes_to(given, functools.partial(argument_slot, given))
        effects.apply((args, kwargs), effects.tensors)
        return _as_results(returned, (args, kwargs))


def _is_plain_array(leaf: Any) -> bool:
    return is_traced(leaf) and not isinstance(leaf, Tensor) and type(leaf) not in (float, complex)


def _as_results(returned: Nest, arguments: Nest) -> Nest:
    plain = holds_no_tensor(arguments) and not current().observed()
    returned = nest.map_leaves(opened, returned)
    results = [as_tensor(y) if is_result(y) else y for y in nest.leaves(returned)]
    return like(returned, [export(result, plain) for result in results])


class _Bound(functools.partial[Any]):
    def trace(self, *args: Any, **kwargs: Any) -> Graph:
        graph: Graph = self.func.trace(*self.args, *args, **kwargs)  # type: ignore[attr-defined]
        template = graph._interface.arguments
        if any(type(leaf) is Placeholder for leaf in nest.leaves(template[0][0])):
            return graph
        interface = graph._interface._replace(arguments=(template[0][1:], template[1]))
        return Graph(
            graph._traced, interface, graph._flags, graph._back_end, graph._guards, graph._effects
        )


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
    of everything else but Python floats. It is also traced again if anything that it read has
    changed. Its writes, its random draws and its use of Variables happen in each call, but `print`
    only while it is traced. The Python code also runs in a call whose derivative needs a limit, as
    that of `sqrt(x) ** 2` does at 0. `fn.trace(*args)` gives the `Graph`. Without `f`, it returns
    a decorator.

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
