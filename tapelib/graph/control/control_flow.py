"""`cond`, `while_loop` and `scan`. Inside a trace, each becomes one node with bodies."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapelib.core.chain import Tracing, current
from tapelib.core.op import Array
from tapelib.core.opaque import is_weak
from tapelib.core.operands import PYTHON_SCALARS, as_tensor, is_numeric
from tapelib.core.tensor import Tensor, wrap
from tapelib.core.variable import Variable
from tapelib.errors import StateError
from tapelib.following.entry import run_followed
from tapelib.graph.composites.composite import chosen, merged
from tapelib.graph.control import eager_control, loop_arguments
from tapelib.graph.control.control_ops import COND, WHILE, Loop
from tapelib.graph.control.loop_arguments import Nesting, branch_dtypes, branch_nesting, predicate
from tapelib.graph.control.scan_op import SCAN
from tapelib.graph.control.side_effects import traced_once
from tapelib.graph.ir.body import Body, type_of
from tapelib.graph.tracing.traced import Traced, order_of, value_in
from tapelib.graph.tracing.tracer import Tracer
from tapelib.numpy._labelled.relabelling import with_labelled_rows
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.casting import astype
from tapelib.plumbing import nest
from tapelib.plumbing.nest import Nest


class _TracedPart:
    """One function of a node, traced. It is called with all the `arguments`, in their order."""

    def __init__(self, function: Callable[..., Any], looping: bool, **arguments: Any) -> None:
        self.tracer = tracer = Tracer(looping)
        given = [
            tracer.parameter_like(value_in(x), name) for name, xs in arguments.items() for x in xs
        ]
        self.given = [parameter.id for parameter in given]

        def results() -> list[Any]:
            # Without their keys or storages, which belong to the function's own run.
            found = list(map(_present, function(*map(wrap, given))))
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


class Captures:
    """All that the functions of one node take from around them, as further operands."""

    def __init__(self, *parts: Any) -> None:
        tracers = [part.tracer for part in parts]
        self.captures = {place: pair[0] for t in tracers for place, pair in t.captures.items()}
        self.variables = list(dict.fromkeys(v for t in tracers for v in t.variables))
        assigned = {variable for tracer in tracers for variable in tracer.assigned()}
        self.assigned = [variable for variable in self.variables if variable in assigned]
        self.unassigned = [variable for variable in self.variables if variable not in assigned]
        self.looping = tracers[0].looping
        parent: Any = current().tracer
        read = {v for t in tracers for v, slot in t.variables.items() if slot.is_read}
        self.reads = {
            v: v._read() if v in read else parent.read_variable(v, wrap(None))
            for v in self.variables
        }

    def starts(self, variables: list[Variable]) -> list[Tensor]:
        return [shapes.stop_gradient(self.reads[variable]) for variable in variables]

    def shared(self) -> list[Tensor]:
        starts = self.starts(self.unassigned) if self.looping else []
        return [*self.captures.values(), *self.reads.values(), *starts]

    def body(self, part: Any, outputs: list[int], carried: int | None = None) -> Body:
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
            value.order = order_of(value_in(found[0]))
            value.weak = all(is_weak(value_in(original)) for original in found)
    return results


def _present(leaf: Any) -> Any:
    return leaf if type(leaf) in PYTHON_SCALARS else as_tensor(leaf)


def _as_number(leaf: Any) -> Any:
    """A Python number in the place of a leaf that stands for one, to work out dtypes with."""
    return type_of(value_in(leaf)).dtype.type(0).item() if is_weak(value_in(leaf)) else leaf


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
    taken = predicate(pred, "The predicate of cond")
    if type(taken) is bool or not (current().tracer and type(value_in(taken)) is Traced):
        return eager_control.cond(taken, true_fn, false_fn, operands)

    leaves = nest.leaves(operands)
    is_array = [
        is_numeric(x) and type(x) not in PYTHON_SCALARS and not isinstance(x, Variable)
        for x in leaves
    ]
    arrays = list(map(as_tensor, chosen(leaves, is_array)))
    nesting: Any = None

    def flat(branch: Callable[..., Any], *tensors: Tensor) -> list[Any]:
        nonlocal nesting
        returned = run_followed(branch, *nest.rebuild(operands, merged(leaves, is_array, tensors)))
        nesting = nesting or branch_nesting(returned)
        return nesting.numbers(returned)

    parts = [
        _TracedPart(functools.partial(flat, branch), looping=False, operand=arrays)
        for branch in (true_fn, false_fn)
    ]
    dtypes = branch_dtypes(nesting, *[list(map(_as_number, part.results)) for part in parts])
    outside = Captures(*parts)
    bodies = [outside.body(part, part.outputs(dtypes)) for part in parts]
    results = outside.assign(COND.node([taken, *arrays, *outside.shared()], *bodies), len(dtypes))
    return nesting.build(_like(results, *[part.results for part in parts]))


def _settled_step(
    step: Callable[..., Any], nesting: Nesting, init: Nest, rows: Sequence[Array] = ()
) -> tuple[_TracedPart, list[Any]]:
    """A loop's step, traced with the types on which its state settles, and the state in those."""
    state = list(map(_present, nesting.numbers(init)))
    # A number may become an array, and an integer a float, so each leaf can change twice.
    for _ in range(1 + 2 * len(state) + 1):
        part = _TracedPart(step, looping=True, state=state, x=rows)
        settled = [_settled(x, part.results[n], nesting, n) for n, x in enumerate(state)]
        if all(map(operator.is_, settled, state)):
            break
        state = settled
    return part, state


def _settled(before: Any, after: Any, nesting: Nesting, position: int) -> Any:
    """`before`, in the type that the step gives it."""
    old, new = _as_number(before), _as_number(after)
    if {type(old), type(new)} <= PYTHON_SCALARS:
        wider = type(old + new) if type(old) is not type(new) else type(old)
        return before if wider is type(old) else before * wider(1)
    like = type_of(loop_arguments.next_leaf(old, new, nesting, position))
    if like == type_of(before) and type(old) not in PYTHON_SCALARS:
        return before
    converted = astype(as_tensor(before), like.dtype)
    return shapes.broadcast_to(converted, like.shape) if like.shape else converted


def _dtypes(leaves: Sequence[Any]) -> list[Any]:
    return [type_of(leaf).dtype for leaf in leaves]


def while_loop(cond_fn: Callable[[Any], Any], body_fn: Callable[[Any], Any], init: Nest) -> Any:
    """Repeat `state = body_fn(state)` from `init` while `cond_fn(state)`, and return the state.

    The state is a nest of arrays and numbers that keeps its structure, shapes and dtypes. The
    body may write to it, which leaves `init` alone. Under `vmap` each example stops in its turn.

    >>> tl.grad(lambda x: tl.while_loop(lambda y: y < 10, lambda y: y * x, 1.0))(3.0)
    np.float64(27.0)
    """
    if current().tracer is None:
        return eager_control.while_loop(cond_fn, body_fn, init)
    nesting = Nesting(init, "state", "init")

    def advance(*state: Tensor) -> list[Any]:
        return nesting.numbers(run_followed(body_fn, nesting.build(state)))

    def goes_on(*state: Tensor) -> list[Any]:
        running = predicate(run_followed(cond_fn, nesting.build(state)), "The result of cond_fn")
        return [functools.reduce(operator.and_, eager_control.chosen_examples(), running)]

    part, state = _settled_step(advance, nesting, init)
    test, carried = _TracedPart(goes_on, looping=True, state=state), len(state)
    if test.tracer.assigned():
        raise StateError(
            "The cond_fn of a traced while_loop cannot assign to a Variable. Use the body."
        )
    outside = Captures(test, part)
    body = outside.body(part, part.outputs(_dtypes(state)), carried)
    [running] = test.outputs([np.dtype(bool)])
    condition = Body(outside.body(test, [], carried).nodes, (running,))
    starts = outside.starts(outside.assigned)
    results = WHILE.node([*state, *starts, *outside.shared()], condition, body)
    return nesting.build(_like(outside.assign(results, carried), part.results, state))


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
    step = with_labelled_rows(step, xs, run_followed)
    slots = None if checkpoints is None else loop_arguments.count(checkpoints, "checkpoints", 1)
    xs, length = loop_arguments.sequences(xs, length)
    if current().tracer is None:
        return eager_control.scan(step, init, xs, length, slots)
    arrays = list(map(as_tensor, nest.leaves(xs)))
    nesting, y_nestings = Nesting(init, "state", "init"), []

    def advance(*leaves: Tensor) -> list[Any]:
        split = len(leaves) - len(arrays)
        before, x = nesting.build(leaves[:split]), nest.rebuild(xs, leaves[split:])
        state, y = loop_arguments.state_and_y(run_followed(step, before, x))
        y_nestings.append(Nesting(y, "y", "the first step's"))
        return [*nesting.numbers(state), *y_nestings[-1].numbers(y)]

    # A first row stands for all. It is only looked at if the step holds a primitive.
    rows = [x[0]._read()._value if length else np.zeros(x.shape[1:], x.dtype)[()] for x in arrays]
    part, state = _settled_step(advance, nesting, init, rows)
    outside, carried = Captures(part), len(state)
    dtypes = _dtypes([*state, *part.results[carried:]])
    body = outside.body(part, part.outputs(dtypes), carried)
    operands = [*state, *outside.starts(outside.assigned), *arrays, *outside.shared()]
    results = SCAN.node(operands, body, carried + len(outside.assigned), len(arrays), length, slots)
    results = outside.assign(results, carried)
    last = _like(results[:carried], part.results, state)
    return nesting.build(last), y_nestings[-1].build(results[carried:])


COND.front, WHILE.front, SCAN.front = cond, while_loop, scan
Tracing.cond, Loop.scan = cond, scan
