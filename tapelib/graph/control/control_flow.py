"""`cond`, `while_loop` and `scan`. Inside a trace, each becomes one node with bodies."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapelib import nest
from tapelib.core.chain import Tracing, current
from tapelib.core.op import Array
from tapelib.core.operands import PYTHON_SCALARS, as_tensor, is_numeric
from tapelib.core.tensor import Tensor, wrap
from tapelib.core.variable import Variable
from tapelib.errors import StateError
from tapelib.graph.control import eager_control
from tapelib.graph.control.control_ops import COND, WHILE
from tapelib.graph.control.loop_arguments import (
    Nesting,
    branch_results,
    common_dtype,
    count,
    next_leaf,
    predicate,
    sequences,
    state_and_y,
)
from tapelib.graph.control.scan_op import SCAN
from tapelib.graph.control.side_effects import traced_once
from tapelib.graph.ir.body import Body, type_of
from tapelib.graph.tracing.traced import Traced, is_weak, order_of
from tapelib.graph.tracing.tracer import Tracer
from tapelib.nest import Nest
from tapelib.numpy._labelled.relabelling import refuse_other_labels, with_labelled_rows
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.casting import astype


class _TracedPart:
    """One function of a node, traced."""

    def __init__(
        self, tracer: Tracer, function: Callable[..., Sequence[Any]], given: list[Any]
    ) -> None:
        self.tracer, self.given = tracer, [parameter.id for parameter in given]

        def results() -> list[Any]:
            # Without their keys or storages, which belong to the function's own run.
            found = [
                y if type(y) in PYTHON_SCALARS else as_tensor(y)
                for y in function(*map(wrap, given))
            ]
            return [y if type(y) in PYTHON_SCALARS else wrap(tracer.traced(y)) for y in found]

        with traced_once(function, tracer):
            self.results = tracer.run(eager_control.with_present_masks(results))

    def outputs(self, dtypes: Sequence[Any]) -> list[int]:
        return [
            self.tracer.value_of(np.array(y, dtype)[()])
            if type(y) in PYTHON_SCALARS
            else self.tracer.cast(y._value, dtype).id
            for y, dtype in zip(self.results, dtypes, strict=False)
        ]


class _Captures:
    """All that the functions of one node take from around them, as further operands."""

    def __init__(self, *parts: _TracedPart) -> None:
        tracers = [part.tracer for part in parts]
        self.captures = {place: pair[0] for t in tracers for place, pair in t.captures.items()}
        self.variables = list({id(v): v for t in tracers for v in t.variables}.values())
        assigned = {id(variable) for tracer in tracers for variable in tracer.assigned()}
        self.assigned = [variable for variable in self.variables if id(variable) in assigned]
        self.unassigned = [variable for variable in self.variables if id(variable) not in assigned]
        self.looping = tracers[0].looping
        parent: Any = current().tracer
        read = {id(v) for t in tracers for v, slot in t.variables.items() if slot.is_read}
        self.reads = {
            v: v._read() if id(v) in read else parent.read_variable(v, wrap(None))
            for v in self.variables
        }

    def starts(self, variables: list[Variable]) -> list[Tensor]:
        return [shapes.stop_gradient(self.reads[variable]) for variable in variables]

    def shared(self) -> list[Tensor]:
        starts = self.starts(self.unassigned) if self.looping else []
        return [*self.captures.values(), *self.reads.values(), *starts]

    def body(self, part: _TracedPart, outputs: list[int], carried: int | None = None) -> Body:
        """The part's body. Assigned variables follow the `carried` state, or else all results."""
        tracer, slot = part.tracer, part.tracer.slot
        order = [tracer.value_of(tensor) for tensor in self.captures.values()]
        order += [slot(variable).handle.id for variable in self.variables]
        given = part.given
        if carried is not None:
            order += [slot(variable).start.id for variable in self.unassigned]
            given = [*given[:carried], *[slot(v).start.id for v in self.assigned], *given[carried:]]
        split = len(outputs) if carried is None else carried
        outputs = [*outputs[:split], *[slot(v).value.id for v in self.assigned], *outputs[split:]]
        return tracer.body(outputs, [*given, *order])

    def assign(self, results: Sequence[Tensor], first: int) -> list[Tensor]:
        """Give the variables their values, which begin at `first`, and return the other results."""
        for variable, value in zip(self.assigned, results[first:], strict=False):
            variable.assign(value)
        return [*results[:first], *results[first + len(self.assigned) :]]


def _like(results: Sequence[Tensor], *originals: Sequence[Any]) -> Sequence[Tensor]:
    """Give a node's results the layout, and the weak dtype, of what its bodies returned."""
    for result, *found in zip(results, *originals, strict=False):
        if type(value := result._value) is Traced:
            value.order = order_of(_value(found[0]))
            value.weak = all(is_weak(_value(original)) for original in found)
    return results


def _present(leaf: Any) -> Any:
    return leaf if type(leaf) in PYTHON_SCALARS else as_tensor(leaf)


def _value(leaf: Any) -> Any:
    return leaf._value if isinstance(leaf, Tensor) else leaf


def cond(
    pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *operands: Nest
) -> Any:
    """`true_fn(*operands) if pred else false_fn(*operands)`, in a form that batches and traces.

    A branch may write to its operands, which are copies, as the results are. If `pred` differs
    between the examples of a `vmap`, both branches run, and must return the same structure, shapes
    and dtypes.

    >>> tl.vmap(lambda x: tl.cond(x > 0, np.sqrt, np.negative, x))(np.array([4.0, -1.0]))
    array([2., 1.])
    """
    taken = predicate(pred, "The predicate of cond") if current().tracer else None
    if not (isinstance(taken, Tensor) and type(taken._value) is Traced):
        return eager_control.cond(pred, true_fn, false_fn, *operands)

    leaves = nest.leaves(operands)
    is_array = [
        is_numeric(x) and type(x) not in PYTHON_SCALARS and not isinstance(x, Variable)
        for x in leaves
    ]
    arrays = [as_tensor(leaf) for leaf, flag in zip(leaves, is_array, strict=True) if flag]
    nestings = []

    def traced(function: Callable[..., Any]) -> _TracedPart:
        def flat(*tensors: Tensor) -> list[Any]:
            remaining = iter(tensors)
            given = [
                next(remaining) if flag else x for x, flag in zip(leaves, is_array, strict=True)
            ]
            returned = function(*nest.rebuild(operands, given))
            nesting = Nesting(returned, "result", "what true_fn returns")
            nestings.append(nesting)
            return [nesting.numeric(y, n) for n, y in enumerate(nest.leaves(returned))]

        tracer = Tracer()
        return _TracedPart(
            tracer, flat, [tracer.parameter_like(x._value, "operand") for x in arrays]
        )

    parts = [traced(true_fn), traced(false_fn)]
    templates = [nesting.template for nesting in nestings]

    def stand_in(y: Any) -> Any:
        return (
            y if type(y) in PYTHON_SCALARS else y.dtype.type(0).item() if is_weak(y._value) else y
        )

    numbered = [
        nest.rebuild(t, range(len(part.results))) for t, part in zip(templates, parts, strict=True)
    ]
    nesting, pairs = branch_results(
        *[nest.rebuild(t, map(stand_in, p.results)) for t, p in zip(templates, parts, strict=True)]
    )
    # Two dicts with the same keys may list them in different orders.
    places = nesting.leaves(numbered[1])
    parts[1].results = [parts[1].results[place] for place in places]
    for first, place in zip(
        nestings[0].originals, places if nestings[1].originals else (), strict=False
    ):
        refuse_other_labels(first, nestings[1].originals[place], "The result of cond")
    dtypes = list(map(common_dtype, pairs))
    outside = _Captures(*parts)
    bodies = [outside.body(part, part.outputs(dtypes)) for part in parts]
    results = COND.node([taken, *arrays, *outside.shared()], *bodies)
    return nestings[0].build(
        _like(outside.assign(results, len(dtypes)), *[part.results for part in parts])
    )


class _TracedLoop:
    """A loop's step, traced with the types on which its state settles."""

    def __init__(
        self, init: Nest, step: Callable[..., Sequence[Any]], rows: Sequence[Array] = ()
    ) -> None:
        self.nesting = nesting = Nesting(init, "state", "init")
        self.state = [_present(nesting.numeric(x, n)) for n, x in enumerate(nest.leaves(init))]
        # A number may become an array, and an integer a float, so each leaf can change twice.
        for _ in range(1 + 2 * len(self.state) + 1):
            self.part = self.traced(lambda *leaves: step(nesting, *leaves), rows)
            pairs = enumerate(zip(self.state, self.part.results, strict=False))
            settled = [self._settled(before, after, n) for n, (before, after) in pairs]
            if all(new is old for new, old in zip(settled, self.state, strict=True)):
                break
            self.state = settled
        self.dtypes = [type_of(_value(leaf)).dtype for leaf in self.state]

    def traced(
        self, function: Callable[..., Sequence[Any]], rows: Sequence[Array] = ()
    ) -> _TracedPart:
        tracer = Tracer(looping=True)
        given = [tracer.parameter_like(_value(leaf), "state") for leaf in self.state]
        given += [tracer.parameter_like(row, "x") for row in rows]
        return _TracedPart(tracer, function, given)

    def _settled(self, before: Any, after: Any, position: int) -> Any:
        """`before`, in the type that the step gives it."""
        weak = [is_weak(_value(leaf)) for leaf in (before, after)]
        old, new = (
            type_of(_value(leaf)).dtype.type(0).item() if flag else leaf
            for leaf, flag in zip((before, after), weak, strict=True)
        )
        if all(weak):
            wider = type(old + new) if type(old) is not type(new) else type(old)
            return before if wider is type(old) else before * wider(1)
        like = type_of(_value(next_leaf(old, new, self.nesting, position)))
        if like == type_of(_value(before)) and not weak[0]:
            return before
        return (
            shapes.broadcast_to(astype(as_tensor(before), like.dtype), like.shape)
            if like.shape
            else astype(as_tensor(before), like.dtype)
        )


def while_loop(cond_fn: Callable[[Any], Any], body_fn: Callable[[Any], Any], init: Nest) -> Any:
    """Repeat `state = body_fn(state)` from `init` while `cond_fn(state)`, and return the state.

    The state is a nest of arrays and numbers that keeps its structure, shapes and dtypes. The
    body may write to it, which leaves `init` alone. Under `vmap` each example stops in its turn.

    >>> tl.grad(lambda x: tl.while_loop(lambda y: y < 10, lambda y: y * x, 1.0))(3.0)
    np.float64(27.0)
    """
    if current().tracer is None:
        return eager_control.while_loop(cond_fn, body_fn, init)

    def advance(nesting: Nesting, *state: Tensor) -> list[Any]:
        leaves = nesting.leaves(body_fn(nesting.build(state)))
        return [nesting.numeric(leaf, n) for n, leaf in enumerate(leaves)]

    def goes_on(*state: Tensor) -> list[Any]:
        running = predicate(cond_fn(loop.nesting.build(state)), "The result of cond_fn")
        return [functools.reduce(operator.and_, eager_control.chosen_examples(), running)]

    loop = _TracedLoop(init, advance)
    test, carried = loop.traced(goes_on), len(loop.state)
    if test.tracer.assigned():
        raise StateError(
            "The cond_fn of a traced while_loop cannot assign to a Variable. Use the body."
        )
    outside = _Captures(test, loop.part)
    body = outside.body(loop.part, loop.part.outputs(loop.dtypes), carried)
    [running] = test.outputs([np.dtype(bool)])
    condition = Body(outside.body(test, [], carried).nodes, (running,))
    starts = outside.starts(outside.assigned)
    results = WHILE.node([*loop.state, *starts, *outside.shared()], condition, body)
    return loop.nesting.build(
        _like(outside.assign(results, carried), loop.part.results, loop.state)
    )


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Nest,
    xs: Nest = None,
    length: int | None = None,
    checkpoints: int | None = None,
) -> tuple[Any, Any]:
    """Run `state, y = step(state, x)` for each `x` in `xs`, and return the last state and the ys.

    `xs` is an array or a nest of them, taken along the first axis; without it, `x` is None and
    there are `length` steps. The ys are stacked along a new first axis, and may be None. The state
    is as for `while_loop`.

    With `checkpoints=k` a tape keeps at most k states, and the backward pass computes the others
    again. The step must then give the same results each time, which is checked.

    >>> tl.scan(lambda total, x: (total + x, total), 0.0, [1.0, 2.0, 3.0])
    (np.float64(6.0), array([0., 1., 3.]))
    """
    step = with_labelled_rows(step, xs)
    if current().tracer is None:
        return eager_control.scan(step, init, xs, length, checkpoints)
    slots = None if checkpoints is None else count(checkpoints, "checkpoints", 1)
    xs, length = sequences(xs, length)
    arrays = list(map(as_tensor, nest.leaves(xs)))
    y_nestings = []

    def advance(nesting: Nesting, *leaves: Tensor) -> list[Any]:
        split = len(leaves) - len(arrays)
        state, y = state_and_y(
            step(nesting.build(leaves[:split]), nest.rebuild(xs, leaves[split:]))
        )
        y_nestings.append(Nesting(y, "y", "the first step's"))
        parts = ((nesting, nesting.leaves(state)), (y_nestings[-1], nest.leaves(y)))
        return [owner.numeric(x, n) for owner, found in parts for n, x in enumerate(found)]

    # A first row stands for all. It is only looked at if the step holds a primitive.
    rows = [x[0]._read()._value if length else np.zeros(x.shape[1:], x.dtype)[()] for x in arrays]
    loop = _TracedLoop(init, advance, rows)
    part, carried = loop.part, len(loop.state)
    outside = _Captures(part)
    dtypes = [*loop.dtypes, *[type_of(_value(y)).dtype for y in part.results[carried:]]]
    body = outside.body(part, part.outputs(dtypes), carried)
    operands = [*loop.state, *outside.starts(outside.assigned), *arrays, *outside.shared()]
    results = SCAN.node(operands, body, carried + len(outside.assigned), len(arrays), length, slots)
    results = outside.assign(results, carried)
    state = _like(results[:carried], part.results, loop.state)
    return loop.nesting.build(state), y_nestings[-1].build(results[carried:])


COND.front, WHILE.front, SCAN.front = cond, while_loop, scan


Tracing.cond = cond
