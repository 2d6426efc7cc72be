"""The tracer: an interceptor that ends the chain, and writes each op down as a node.

An op whose operands are all known is simply run. Whatever else the function takes from outside,
a variable or a tensor that somebody is differentiating by, becomes one more parameter.
"""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from tapelib.autodiff.custom.fingerprints import hashed
from tapelib.core.causes import surface_refusal
from tapelib.core.chain import EMPTY, Chain, Recorder, Tracing, current
from tapelib.core.devices import devices
from tapelib.core.dispatch import apply, dispatch
from tapelib.core.keys import BORROWED, Key, Keys, lineage
from tapelib.core.op import Array, Op, Params, Values
from tapelib.core.opaque import HiddenValueError, Opaque, OpenIndex, gives_scalar, is_python_number
from tapelib.core.operands import PYTHON_SCALARS, as_tensor
from tapelib.core.snapshots import snapshot
from tapelib.core.storage import Storage
from tapelib.core.tensor import Tensor, wrap
from tapelib.core.variable import Variable
from tapelib.errors import StateError
from tapelib.following.unsure import for_some_examples
from tapelib.graph.ir.body import CONSTANT, Body, Node, NodeNames, new_value, parameter, type_of
from tapelib.graph.tracing.data_errors import check_for_float_errors, strict_errors
from tapelib.graph.tracing.guards import GuardCollector, TensorWrites
from tapelib.graph.tracing.integers import bounds_of_result, linear_result
from tapelib.graph.tracing.known_values import ARGUMENT, INPUT, KnownValues
from tapelib.graph.tracing.traced import Traced, is_repeated, order_of, order_of_result, stand_in
from tapelib.numpy._dispatch.weak_numbers import add_checks, stays_weak, weak_dtype
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.casting import astype
from tapelib.ops.declaring.registry import op_named
from tapelib.ops.declaring.rules import Elementwise
from tapelib.ops.declaring.zero_wins import over, times
from tapelib.ops.results.inference import ArrayType, DependsOnValues, infer
from tapelib.plumbing import nest
from tapelib.plumbing.frames import user_line


def _reread(x: Array, y: Array) -> Array:
    return x if np.shape(x) == np.shape(y) else x + np.zeros_like(y)


# A variable's present value `x`. Its derivative goes to the variable `y`, not through assignments.
# That is no derivative of its kernel, so unlike a declared op it is not in the table.
_REREAD = Elementwise("_reread", _reread, [0, 1], (times, over), promote=False)
_REREAD.traits = {"restates", "view"}

_DOUBLE = ArrayType((), np.dtype(float))


class _TracedVariable:
    """A variable in a trace."""

    def __init__(self, handle: Traced, start: Traced) -> None:
        # The parameters for its derivative and for its value. Only a loop has to tell them apart.
        self.handle, self.start = handle, start
        self.value = start
        self.is_read = False


class _OuterRecorders(Recorder):
    """Speaks for the recorders around a trace, so that losing their derivative is still refused."""

    def __init__(self, recorders: Sequence[Recorder]) -> None:
        super().__init__()
        self.recorders, self.recording = recorders, True

    def tracks(self, key: Key) -> bool:
        return any(r.tracks(known) for known in lineage(key) for r in self.recorders)


class Tracer(Tracing):
    # `graph.composites` supplies these, since their nodes hold bodies and rules.
    trace_call: ClassVar[Callable[["Tracer", Any, Any, Exception | None], Any]]
    trace_custom_op: ClassVar[Callable[["Tracer", Any, Keys, Values], Any]]

    def __init__(self, looping: bool = False, rule_depth: int | None = None) -> None:
        super().__init__()
        self.looping = looping
        chain = current()
        parent: Any = chain.tracer
        self.is_nested = parent is not None
        self.depth: int = parent.depth + 1 if parent else 0
        self.journal = chain.journal
        recorders = chain.active_recorders()
        self.outside = _OuterRecorders(recorders) if recorders else None
        self.collector: GuardCollector = parent.collector if parent else GuardCollector()
        # To how many orders the rules of custom gradients are traced.
        inherited = parent.rule_depth if parent else 2
        self.rule_depth: int = max(inherited, len(recorders)) if rule_depth is None else rule_depth

        self.parameters: list[Node] = []
        self.nodes: list[Node] = []
        # By the ids of a value and its key: the tensor from outside, and its parameter.
        self.captures: dict[tuple[int, int], tuple[Tensor, Traced]] = {}
        self.variables: dict[Variable, _TracedVariable] = {}
        self._constants: dict[Any, tuple[Any, int]] = {}
        self._names = NodeNames()
        # While a graph is imported: the prefix, the name of the node in hand, and its device.
        self._importing: tuple[str, Node | None, str | None] = ("", None, None)
        # What each parameter was in the call that is being traced, and the values made from those.
        self._arguments: dict[int, Array] = {}
        self.examples: dict[int, Array] = {}
        self._evaluated = 0
        self.known = KnownValues(self.parameters, self.nodes)
        self.tensor_writes, self.wrote_outside = TensorWrites(), False
        # The fingerprints of the values of the first so many nodes.
        self._prints: dict[int, int] = {}
        self._printed = 0
        self._device_outside = parent._device_outside if parent else devices().device_asked_for()

    # Running a function

    def parameter(self, like: ArrayType, name: str, argument: Array = None) -> Traced:
        node = parameter(like, self._names.fresh(name))
        self.parameters.append(node)
        self._arguments[node.outputs[0]] = argument
        return Traced(self, node.outputs[0], like)

    def parameter_like(self, value: Array, name: str) -> Traced:
        return self.parameter(type_of(value), name, value).resembling(value)

    def known_parameter(self, value: Array, name: str) -> Traced:
        """One for an input that the function may look at, though the graph then serves one call."""
        parameter = self.parameter_like(value, name)
        self.known.given[parameter.id] = lambda: INPUT, lambda: np.asarray(value)[()]
        return parameter

    def known_value(self, value_id: int) -> Array | None:
        """What a value is, if no argument has a part in it."""
        if self.finished or (sources := self.known.sources(value_id)) & ARGUMENT:
            return None
        if sources & INPUT:
            self.journal.root().give_up("has to see a random draw, or state that it advances")
        return self.known.value(value_id)

    def chain(self, for_user: bool = False) -> Chain:
        """One that it ends. In the user's code, the recorders around the trace have a say too."""
        return EMPTY.extended([self.outside, self] if for_user and self.outside else [self])

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            result = self.chain(for_user=True).run(function, *args)
            self.run_checks()
        except Exception as error:
            surface_refusal(error)
            raise
        finally:
            self.finished = True
            try:
                self.release_adopted()
            finally:
                self.wrote_outside = self.tensor_writes.undo()
        if self.wrote_outside:
            raise StateError(
                "A traced function, or a body of cond, scan or while_loop in one, wrote to a "
                "Tensor that outlives it. The graph would not repeat that write. The Tensor is "
                "unchanged. Write to a copy and return it, or keep the state in a tl.Variable."
            )
        return result

    def notice(self, tensor: Tensor) -> None:
        self.collector.notice(tensor)

    def before_write(self, storage: Storage) -> None:
        value = storage.buffer._value
        if not (type(value) is Traced and value.owner is self):
            self.tensor_writes.note(storage)

    def value_of(self, result: Array) -> int:
        """The value that holds a result. Call it from the function that is being run."""
        tensor = as_tensor(result)
        return self._operand(tensor._value, tensor._key)

    def traced(self, tensor: Tensor) -> Traced:
        value = tensor._value
        return Traced(self, self.value_of(tensor), type_of(value)).resembling(value)

    def body(self, outputs: Sequence[int], order: Sequence[int] | None = None) -> Body:
        """`order` lists the parameters, if not in that of their creation."""
        by_value = {node.outputs[0]: node for node in self.parameters}
        return Body(
            (*map(by_value.__getitem__, by_value if order is None else order), *self.nodes),
            tuple(outputs),
        )

    def captured(self) -> list[Tensor]:
        """The tensors and variables from outside, in the order of their parameters."""
        taken = {parameter.id: tensor for tensor, parameter in self.captures.values()}
        taken |= {slot.handle.id: variable for variable, slot in self.variables.items()}
        return [taken[value] for value in sorted(taken)]

    # Nodes

    def process(self, outer: Chain, op: Op, keys: Keys, values: Values, params: Params) -> Any:
        out = self._traced(op, keys, values, params)
        if (kinds := strict_errors()) and not op.custom:
            self.collector.is_strict = True
            results = [wrap(y._value) for y in (out if op.several_outputs else [out])]
            traced = [y for y in results if type(y._value) is Traced]
            self.chain().run(check_for_float_errors, op, traced, kinds)
        return out

    def _traced(self, op: Op, keys: Keys, values: Values, params: Params) -> Any:
        self.collector.debugged |= current().monitor is not None
        if op.custom:
            return self.trace_custom_op(op, keys, values)
        index = params[1] if op.is_indexing else None
        if type(index) is not OpenIndex and not any(map(self.is_unknown, values, keys)):
            # On the host, whatever the scope: a graph must not hold on to a device.
            no_keys = [None] * len(keys)
            try:
                return EMPTY.run(dispatch, EMPTY, op, no_keys, values, params, kernel=op.kernel)
            except np.linalg.LinAlgError:
                # A body may never run. As a node, the op raises only if it does.
                if not self.is_nested:
                    raise
        weak = list(map(is_python_number, values))
        remains_weak = any(weak) and stays_weak(op, values)
        bounds = bounds_of_result(op, values)
        if any(weak):
            self.chain().run(add_checks, op, values, bounds is not None)
            # A graph has no weak values, so the cast that NumPy makes silently is spelt out.
            values = tuple(
                self.cast(x, weak_dtype(op, x, values), key) if flag else x
                for x, key, flag in zip(values, keys, weak, strict=True)
            )
        if type(values[0]) is complex and len(values) == 2 and type_of(values[1]) == _DOUBLE:
            # As in `dispatch`: Python would take the float64 for one of its own numbers.
            values = (np.complex128(values[0]), values[1])

        # An array that is written to may change in place afterwards.
        inputs = [
            self._operand(value, key, op.is_indexing)
            for value, key in zip(values, keys, strict=True)
        ]
        if op.is_indexing:
            if type(index) is OpenIndex:
                inputs += [self._operand(part, None) for part in index if isinstance(part, Opaque)]
                index = tuple(type_of(part) if isinstance(part, Opaque) else part for part in index)
            params = (params[0], _without_tensors(index), False)
        try:
            types = infer(
                op, [x if type(x) in PYTHON_SCALARS else type_of(x) for x in values], params
            )
        except DependsOnValues as error:
            raise HiddenValueError(f"{error}\n  {user_line()}") from None
        order = None if op.several_outputs else order_of_result(op, values, params, types[0])
        if op.name == "copy" and order == order_of(values[0]) and not is_repeated(values[0]):
            params = ("K",)  # Which tells the passes that it can be left out.
        outputs = self.add(op, inputs, params, types)
        if op.several_outputs:
            return tuple(wrap(Traced(self, *pair)) for pair in zip(outputs, types, strict=True))
        [result] = types
        made = Traced(
            self,
            outputs[0],
            result,
            scalar=not result.shape and gives_scalar(op, values[0], params),
            order=order,
            weak=remains_weak,
        )
        if result == ArrayType((), np.dtype(int)):
            made.bounds, made.linear = bounds, linear_result(op, values)
        if op.name == "broadcast_to" and made.ndim > 1:
            made.repeated = np.broadcast_to(stand_in(values[0]), made.shape)
        return wrap(made)

    def cast(self, value: Traced, dtype: np.dtype[Any], key: Key | None = None) -> Traced:
        if value.dtype == dtype:
            return value
        like = ArrayType(value.shape, dtype)
        op = op_named("cast" if dtype.kind in "fc" else "truncate")
        inputs = [self._operand(value, key)]
        return Traced(self, self.add(op, inputs, (dtype,), (like,))[0], like)

    def add(
        self, op: Op, inputs: Sequence[int], params: Params, types: Sequence[ArrayType]
    ) -> tuple[int, ...]:
        prefix, original, device = self._importing
        if (asked := devices().device_asked_for()) != self._device_outside:
            device = asked
        name = op.name.lstrip("_")
        if original is not None:
            name, device = original.name if original.op is op else name, original.device or device
        outputs = tuple([new_value() for _ in types])
        name = self._names.fresh(prefix + name)
        self.nodes.append(Node(op, tuple(inputs), params, outputs, tuple(types), name, device))
        return outputs

    @contextlib.contextmanager
    def importing(self, prefix: str = "", device: str | None = None) -> Iterator[Any]:
        """A block for another graph. It gives a function to call with each node, before its op."""
        before = self._importing
        prefix = self._names.fresh(before[0] + prefix) + "/" if prefix else before[0]
        self._importing = (prefix, None, device or before[2])

        def announce(node: Node) -> None:
            self._importing = (prefix, node, device or before[2])

        try:
            yield announce
        finally:
            self._importing = before

    # Operands

    def is_unknown(self, value: Any, key: Key | None) -> bool:
        if isinstance(value, Opaque):
            return True
        return key is not None and self.outside is not None and self.outside.tracks(key)

    def _operand(self, value: Any, key: Key | None, may_change: bool = False) -> int:
        if type(value) is Traced and value.owner is self:
            return value.id
        if self.is_unknown(value, key):
            if isinstance(value, Opaque) and value.has_escaped:
                value.refuse("use")
            place = (id(value), key.id if key else -1)
            if place not in self.captures:
                self.captures[place] = wrap(value, key), self.parameter_like(value, "captured")
                if type(value) is Traced:
                    around, its_id = value.owner.known, value.id
                    ways = partial(around.sources, its_id), partial(around.value, its_id)
                    self.known.given[self.captures[place][1].id] = ways
            return self.captures[place][1].id

        if type(value) is np.ndarray and (may_change or key is BORROWED):
            value = snapshot(value)
        known = (type(value), repr(value)) if type(value) in PYTHON_SCALARS else id(value)
        if known not in self._constants:
            [made] = self.add(CONSTANT, (), (value,), (type_of(value),))
            self._constants[known] = value, made
        return self._constants[known][1]

    def fingerprint(self, value: Any) -> int:
        prints = self._prints
        for node in self.nodes[self._printed :]:
            inputs = [prints.get(given, given) for given in node.inputs]
            found = hash((node.op.name, hashed(node.params), *inputs))
            prints.update((made, hash((found, n))) for n, made in enumerate(node.outputs))
        self._printed = len(self.nodes)
        return prints.get(value.id, value.id)

    # Variables

    def slot(self, variable: Variable) -> _TracedVariable:
        if variable not in self.variables:
            name = variable.name or "variable"
            handle = self.parameter_like(variable._value, str(name))
            start = self.parameter_like(variable._value, f"{name}_now") if self.looping else handle
            self.variables[variable] = _TracedVariable(handle, start)
        return self.variables[variable]

    def read_variable(self, variable: Variable, snapshot: Tensor) -> Tensor:
        slot = self.slot(variable)
        slot.is_read, value = True, slot.value
        if value is not slot.handle and value.dtype.kind in "fc":
            value = self.chain().run(apply, _REREAD, wrap(value), wrap(slot.handle))._value
        return wrap(value, snapshot._key)

    def update_variable(self, variable: Variable, combine: Any, given: Array) -> None:
        if variable._key.id > self.collector.start:
            raise StateError(
                "A Variable that is created while a function is traced cannot be assigned there: "
                "later calls would not create it anew. Create it before the first call."
            )
        slot = self.slot(variable)

        def updated() -> Traced:
            new = as_tensor(combine(wrap(slot.value), wrap(given)))
            new = shapes.stop_gradient(astype(new, variable.dtype))
            return Traced(self, self.value_of(new), type_of(variable._value))

        slot.value = self.chain().run(updated)

    def assigned(self) -> list[Variable]:
        return [v for v, slot in self.variables.items() if slot.value is not slot.start]

    # Examples, for the calls whose results have no shape rule

    def example(self, value_id: int) -> Array:
        """What a value is in the call that is being traced."""
        for node in self.parameters:
            if (made := node.outputs[0]) not in self.examples:
                argument = example_of(self._arguments[made])
                if type(argument) in PYTHON_SCALARS:
                    argument = np.asarray(argument)[()]
                self.examples[made] = np.ones(*node.types[0])[()] if argument is None else argument
        while value_id not in self.examples:
            node = self.nodes[self._evaluated]
            if node.outputs and node.outputs[0] not in self.examples:
                operands, params = node.arguments([self.examples[i] for i in node.inputs])
                with np.errstate(all="ignore"), for_some_examples():
                    found = EMPTY.run(node.op.kernel, *operands, *params)
                found = found if node.op.several_outputs else [found]
                self.examples.update(zip(node.outputs, map(example_of, found), strict=True))
            self._evaluated += 1
        return self.examples[value_id]

    def call_elsewhere(self, function: Any, arguments: Any, error: Exception | None) -> Any:
        results = self.trace_call(function, arguments, error)
        for result in nest.leaves(results):
            value = getattr(result, "_value", None)
            if type(value) is Traced and result._view is None and value.id in self.examples:
                value.order = order_of(self.examples[value.id])
        return results


def example_of(value: Any) -> Any:
    """One concrete array that a value stands for."""
    if not isinstance(value, Opaque):
        return value
    whole = value.contents()
    spare = whole.ndim - value.ndim
    return whole[(0,) * spare] if all(whole.shape[:spare]) else np.ones(value.shape, value.dtype)


def _without_tensors(index: Any) -> Any:
    """A slice can hold integer tensors, which are read now."""
    if type(index) is tuple:
        return tuple(map(_without_tensors, index))
    if type(index) is not slice:
        return index
    bounds = (index.start, index.stop, index.step)
    return slice(*[bound.__index__() if hasattr(bound, "__index__") else bound for bound in bounds])


def trace_body(
    function: Callable[..., Sequence[Array]],
    types: Sequence[ArrayType],
    examples: Sequence[Array] = (),
    every_rule: bool = False,
) -> Body:
    """The body of `function(*tensors)`, which must take nothing unknown from outside.

    With `every_rule`, custom rules are traced to all orders. That ends if they come from a graph.
    """

    def traced() -> Body:
        tracer = Tracer(rule_depth=sys.maxsize if every_rule else None)
        pairs = itertools.zip_longest(types, examples)
        tensors = [wrap(tracer.parameter(like, "x", example)) for like, example in pairs]
        outputs = tracer.run(lambda: list(map(tracer.value_of, function(*tensors))))
        if len(tracer.parameters) > len(types):
            raise StateError("This function may use only its arguments and constants.")
        return tracer.body(outputs)

    return EMPTY.run(traced)
