"""`Graph`: a body, and how it is called."""

import contextlib
import functools
import operator
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapelib.core.absent import guests_for, joined, run_joined
from tapelib.core.chain import check_confinement, current
from tapelib.core.devices import IN_USE, devices
from tapelib.core.op import Array
from tapelib.core.operands import PYTHON_SCALARS, as_array, describe
from tapelib.core.tensor import Tensor, wrap
from tapelib.core.variable import Variable
from tapelib.errors import InvalidTypeError, InvalidValueError, StateError
from tapelib.graph.backends.doubts import refuse_doubts
from tapelib.graph.calling.effects import ALIASED, Effects
from tapelib.graph.calling.graph_op import GraphOp, can_stay_whole
from tapelib.graph.calling.preparation import check_back_end, lowered
from tapelib.graph.composites.callbacks import Placeholder, filled
from tapelib.graph.composites.composite import has_linear_rules
from tapelib.graph.composites.replay import replay
from tapelib.graph.files import container
from tapelib.graph.ir.body import Body, Node, type_of
from tapelib.graph.ir.interface import Interface
from tapelib.graph.ir.printing import as_dot, as_text
from tapelib.graph.passes import optimizer
from tapelib.graph.passes.flags import Flags, Passes, checked_flags
from tapelib.graph.tracing.guards import Guards
from tapelib.numpy._labelled.relabelling import traits_of
from tapelib.ops.results.inference import ArrayType
from tapelib.plumbing import nest
from tapelib.plumbing.contexts import QUIET
from tapelib.plumbing.dot import Dot
from tapelib.plumbing.nest import Nest
from tapelib.transforms.calling import export


class Graph:
    """A traced function for one signature. Get one from `tl.function(f).trace(*args)` or `load`.

    Call it like the function, with arrays of the traced shapes and dtypes. It can be
    differentiated and mapped, printed, drawn and saved.

    >>> graph = tl.function(lambda x: np.sin(x) * x).trace(np.zeros(2))
    >>> [node.op_type for node in graph.nodes]
    ['parameter', 'sin', 'multiply']
    >>> tl.grad(lambda x: np.sum(graph(x)))(np.zeros(2))
    array([0., 0.])
    """

    def __init__(
        self,
        body: Body,
        interface: Interface,
        flags: Flags,
        back_end: str,
        guards: Guards | None = None,
        effects: Effects | None = None,
    ) -> None:
        self._traced, self._interface, self._back_end = body, interface, back_end
        self._flags = flags
        self._guards, self._effects = guards or None, effects or None
        # The numbers of parameters and of results that the caller does not see.
        self._further_inputs = len(interface.captured) + len(effects.feeds if effects else ())
        self._further_outputs = len(interface.assigned) + (effects.count if effects else 0)
        self._program: Any = None
        # For the report: what became of Python's loops.
        self._notes: list[str] = []
        self._fill = _filler(interface.results)

    @functools.cached_property
    def _body(self) -> Body:
        return optimizer.optimise(self._traced, self._flags)

    @property
    def nodes(self) -> tuple[Node, ...]:
        """Each `Node`, in the order in which they run."""
        return self._body.nodes

    @property
    def input_types(self) -> tuple[ArrayType, ...]:
        """The shape and dtype of each array among the arguments."""
        types = tuple(self._traced.parameter_types)
        return types[: len(types) - self._further_inputs]

    @property
    def output_types(self) -> tuple[ArrayType, ...]:
        """The shape and dtype of each array among the results."""
        types = self._traced.output_types
        return types[: len(types) - self._further_outputs]

    @property
    def variables(self) -> tuple[Variable, ...]:
        """The variables that it reads or assigns."""
        return tuple(x for x in self._interface.captured if isinstance(x, Variable))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        observed = current().observed()
        if self._guards and not self._guards.hold(observed):
            raise StateError(
                "A value that this graph took from around its function has changed, or is now "
                "being differentiated. Trace the function again, or pass the value as an argument."
            )
        arrays = self._arrays_in(args, kwargs)
        if self._effects and self._effects.meet_aliases((args, kwargs)):
            raise StateError(ALIASED)
        return self._run((args, kwargs), arrays, observed)

    def _arrays_in(self, args: Any, kwargs: Any) -> list[Array]:
        template = self._interface.arguments
        given = nest.leaves_like(template, (args, kwargs), "The call", "the traced one")
        names = [*nest.paths(template[0], "args"), *nest.paths(template[1], "kwargs")]
        arrays, types = [], iter(self.input_types)
        for name, wanted, leaf in zip(names, nest.leaves(template), given, strict=True):
            if type(wanted) is not Placeholder:
                if not (leaf is wanted or (type(leaf) is type(wanted) and np.all(leaf == wanted))):
                    raise InvalidValueError(
                        f"This graph was traced for {name} = {wanted!r}, not {leaf!r}."
                    )
                continue
            if wanted.labels is not None and traits_of(leaf) not in (None, wanted.labels):
                raise InvalidValueError(
                    f"This graph was traced for other labels than those of {name}. Call the "
                    "function itself, which traces again."
                )
            like, array = next(types), as_array(leaf)
            if type(leaf) in (*PYTHON_SCALARS, list) and not isinstance(array, Tensor):
                with contextlib.suppress(TypeError):
                    array = array.astype(like.dtype, casting="same_kind")
            if type_of(array) != like:
                raise InvalidValueError(
                    f"This graph takes the shape {like.shape} and dtype {like.dtype} for {name}, "
                    f"but got {describe(np.asarray(array) if np.isscalar(array) else array)}. "
                    "tl.function traces again for other shapes and dtypes."
                )
            arrays.append(array)
        return arrays

    def _run(
        self, arguments: Nest, arrays: list[Array], observed: bool, may_doubt: bool = False
    ) -> Any:
        results = self._assigning(arrays, observed, may_doubt)
        return self._finish(arguments, results)

    def _finish(self, arguments: Nest, results: Sequence[Any]) -> Any:
        if self._effects:
            if (journal := current().journal) is not None and self._effects.touch_surroundings:
                journal.root().give_up("calls a Graph that changes what is around it")
            self._effects.apply(arguments, results[len(results) - self._effects.count :])
        return self._fill(results)

    def _assigning(self, arrays: list[Array], observed: bool, may_doubt: bool) -> Sequence[Any]:
        """The results, but for those that have gone to variables."""
        arrays = [*arrays, *self._effects.inputs()] if self._effects else arrays

        def run() -> Sequence[Any]:
            results = self._results(arrays, observed)
            refuse_doubts(results if may_doubt else ())
            return results

        if not self._interface.assigned:
            return run()
        # Between its reads and its assignments, no other thread may assign.
        with Variable._updating:
            results = run()
            count = len(results) - len(self._interface.assigned)
            for variable, value in zip(self._interface.assigned, results[count:], strict=True):
                variable.assign(value)
        return results[:count]

    def _results(self, arrays: list[Array], observed: bool) -> Sequence[Any]:
        captured = self._interface.captured
        if observed:
            return self._observed(arrays)
        if IN_USE and devices().are_needed([*arrays, *captured]):
            plain, count = not any(isinstance(x, Tensor) for x in arrays), len(self.output_types)
            found = self._observed(arrays)
            return [export(y, plain and number < count) for number, y in enumerate(found)]
        if self._program is None:
            self._program = lowered(self._traced, self._flags, self._back_end)
        plain = True
        values = []
        for array in arrays:
            if isinstance(array, Tensor):
                array, plain = array._peek(), False
            values.append(array)
        for tensor in captured:
            values.append(tensor._peek())
        if captured or not plain:
            keys = [x._key for x in (*arrays, *captured) if isinstance(x, Tensor)]
            # A mark needs a Tensor, and is not reason enough to give one for plain arguments.
            is_wanted = check_confinement(keys) and (not plain or guests_for(current()))
            if is_wanted and (wider := joined(current(), keys)):
                return run_joined(wider, self._observed, arrays)
        results = QUIET.copy().run(self._program, *values)
        return results if plain else list(map(wrap, results))

    @functools.cached_property
    def _as_op(self) -> GraphOp | None:
        body = self._body
        return GraphOp(body, self._flags, self._back_end) if can_stay_whole(body) else None

    def _clips_for_a_batch(self) -> bool:
        """Only op by op can a rule that is not linear get each example's cotangent."""
        chain = current()
        if chain.interceptor is None or not (chain.beyond and chain.beyond.active_recorders()):
            return False
        return not has_linear_rules(self._body)

    def _observed(self, arrays: list[Array]) -> Sequence[Any]:
        tracer: Any = current().tracer
        unread = self._interface.unread
        # A variable that is only assigned must not come to be watched.
        captured = [
            wrap(x._value) if not tracer and isinstance(x, Variable) and x in unread else x
            for x in self._interface.captured
        ]
        if tracer is None:
            if self._as_op is not None and not self._clips_for_a_batch():
                return self._as_op([*arrays, *captured])
            with np.errstate(all="ignore"):
                return replay(self._body, [*arrays, *captured])
        if self._guards:
            tracer.collector.adopt(self._guards)
            if (journal := current().journal) is not None:
                journal.depend_on(*self._guards.places)
        with tracer.importing() as announce:
            return replay(self._body, [*arrays, *captured], announce)

    def with_options(self, *, passes: Passes = None, back_end: str | None = None) -> "Graph":
        """The same trace with other flags for the passes, or for another back end.

        >>> graph = tl.function(lambda x: x * 1).trace(np.zeros(2))
        >>> len(graph.nodes), len(graph.with_options(passes={"algebra": "off"}).nodes)
        (1, 3)
        """
        check_back_end(back_end or self._back_end)
        flags = self._flags if passes is None else checked_flags(passes)
        back_end = back_end or self._back_end
        return Graph(self._traced, self._interface, flags, back_end, self._guards, self._effects)

    def report(self) -> str:
        """For `jit_compile=True`: which ops were fused into loops, and which are left to NumPy."""
        if self._back_end != "llvm":
            raise InvalidValueError(
                "Only machine code has a report. Use tl.function(f, jit_compile=True), or "
                "graph.with_options(back_end='llvm')."
            )
        if self._program is None:
            self._program = lowered(self._traced, self._flags, self._back_end)
        return "\n".join([str(self._program.report), *self._notes])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the graph to a file for `load`, with the present values of its variables."""
        container.save(self._stored_body(), self._interface, path)

    def _stored_body(self) -> Body:
        """A file holds a pure function, so the outputs that serve its effects are left out."""
        if not self._effects:
            return self._body
        if self._effects.feeds:
            raise InvalidValueError(
                "Cannot save a graph that draws random numbers, or that advances an array or a "
                "number around its function. Pass those as arguments, or keep them in a Variable."
            )
        outputs, count = self._body.outputs, len(self.output_types)
        return Body(self._body.nodes, outputs[:count] + outputs[count + self._effects.count :])

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (*container.packed(self._stored_body(), self._interface), self._back_end)

    def to_dot(self) -> Dot:
        """The graph in Graphviz's DOT language. A notebook shows it as a picture."""
        return as_dot(self._body)

    def __str__(self) -> str:
        return as_text(self._body)

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes)} nodes>"


def _filler(template: Nest, start: int = 0) -> Any:
    """`filled` for one template, worked out beforehand for tuples, which are the commonest."""
    if type(template) is Placeholder:
        return operator.itemgetter(start)
    if type(template) is not tuple:
        return lambda arrays: filled(template, arrays[start:])
    parts = []
    for item in template:
        parts.append(_filler(item, start))
        start += sum(type(leaf) is Placeholder for leaf in nest.leaves(item))
    return lambda arrays: tuple([part(arrays) for part in parts])


def import_graph(
    graph: Graph, /, *args: Any, prefix: str = "", device: str | None = None, **kwargs: Any
) -> Any:
    """Call `graph` inside a function that is being traced, and name its nodes `prefix/name` there.

    A prefix that is taken becomes `prefix_1`, and so on. Nodes without a device get `device`.
    Outside a trace this is just the call.

    >>> inner = tl.function(np.sin).trace(0.0)
    >>> outer = tl.function(lambda x: tl.graph.import_graph(inner, x, prefix="wave")).trace(0.0)
    >>> outer.nodes[-1].name
    'wave/sin'
    """
    if not isinstance(graph, Graph):
        raise InvalidTypeError(
            f"import_graph takes a Graph, not {describe(graph)}. Use fn.trace(*args)."
        )
    if not isinstance(prefix, str) or not isinstance(device, (str, type(None))):
        raise InvalidTypeError("The prefix and the device of import_graph must be text.")
    tracer: Any = current().tracer
    with tracer.importing(prefix, device) if tracer else contextlib.nullcontext():
        return graph(*args, **kwargs)


def load(path: str | os.PathLike[str]) -> Graph:
    """The graph that `Graph.save` wrote to this file, with new variables in `graph.variables`.

    The file is checked in full and nothing in it is run. One that is damaged, too large, no graph
    or from a newer tapelib raises a ValueError.

    >>> import os, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = os.path.join(folder, "square.tlg")
    ...     tl.function(lambda x: x * x).trace(0.0).save(path)
    ...     graph = tl.graph.load(path)
    >>> print(graph(3.0), tl.grad(graph)(3.0))
    9.0 6.0
    """
    return _restored(*container.load(path), "numpy")


def _unpickled(text: bytes, data: bytes, back_end: str) -> Graph:
    return _restored(*container.unpacked(text, data), back_end)


def _restored(body: Body, interface: Interface, back_end: str) -> Graph:
    # Folding runs kernels, and printing a graph must not. It was folded before it was saved.
    return Graph(body, interface, checked_flags({"constant_folding": "off"}), back_end)
