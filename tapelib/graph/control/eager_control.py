"""`cond`, `while_loop` and `scan` outside a trace: plain Python, unless a predicate is batched."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.autodiff.custom.recompute import wants_checkpoints
from tapelib.autodiff.user_state.past import NoAssignments
from tapelib.core.chain import Handler, current
from tapelib.core.op import Array
from tapelib.core.opaque import contents
from tapelib.core.operands import PYTHON_SCALARS, as_array, is_opaque
from tapelib.core.tensor import Tensor
from tapelib.core.variable import Variable
from tapelib.errors import StateError
from tapelib.following.entry import run_followed
from tapelib.graph.control import loop_arguments
from tapelib.graph.control.checkpoints import checkpointed
from tapelib.graph.control.loop_arguments import branch_dtypes, branch_nesting, predicate
from tapelib.graph.control.side_effects import run_for_all_examples
from tapelib.graph.control.stepping import EagerLoop, EagerScan, Leaves, own, wants_tensors
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.casting import astype
from tapelib.ops.elementwise.logic import where
from tapelib.plumbing import nest
from tapelib.plumbing.nest import Nest


def cond(
    taken: bool | Tensor, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Nest
) -> Any:
    if isinstance(taken, bool):
        # A copy, as it must be in a batch or a trace, even of an array that the branch closes over.
        return _copies(run_followed(true_fn if taken else false_fn, *_copies(operands)), False)

    def branch(function: Callable[..., Any], chosen: Tensor) -> Nest:
        given = nest.map_leaves(lambda x: _only_for(chosen, x, x), _copies(operands))
        # The other branch may write to an array that this one returns.
        return _copies(_Masked(chosen).run(run_followed, function, *given))

    def both() -> tuple[Nest, Nest]:
        return branch(true_fn, taken), branch(false_fn, ~taken)

    results = run_for_all_examples(both, true_fn, false_fn)
    nesting = branch_nesting(results[0])
    if_true, if_false = map(nesting.numbers, results)
    dtypes = branch_dtypes(nesting, if_true, if_false)
    return nesting.build([_select(taken, *x) for x in zip(if_true, if_false, dtypes, strict=True)])


def while_loop(cond_fn: Callable[[Any], Any], body_fn: Callable[[Any], Any], init: Nest) -> Any:
    loop = EagerLoop(init, wants_tensors(init))

    def goes_on(state: Leaves) -> bool | Tensor:
        return predicate(run_followed(cond_fn, loop.nesting.build(state)), "The result of cond_fn")

    def advance(state: Leaves) -> Leaves:
        return loop.carry(state, run_followed(body_fn, loop.nesting.build(state)))

    state = loop.init
    while (running := goes_on(state)) is True:
        state = advance(state)
    if isinstance(running, bool):
        return loop.nesting.build(state)

    # In a branch that an example does not take, its loop might never end.
    for chosen in chosen_examples():
        running = running & chosen

    def finish(state: Leaves, running: Tensor) -> Leaves:
        result = given = state
        while np.any(contents(running._value)):
            # One that has finished repeats its last step: one more might index out of bounds.
            given = [_only_for(running, new, old) for new, old in zip(state, given, strict=True)]
            masked = _Masked(running)
            state = masked.run(advance, loop.copy(given))
            result = [_select(running, new, old) for new, old in zip(state, result, strict=True)]
            running = running & masked.run(goes_on, state)
        return result

    work = functools.partial(finish, state, running)
    return loop.nesting.build(run_for_all_examples(work, cond_fn, body_fn))


def scan(step: Callable[..., Any], init: Nest, xs: Nest, length: int, slots: int | None) -> Any:
    loop = EagerScan(step, init, xs, length)
    if not loop.length:
        return loop.nesting.build(loop.init), _no_ys(loop)
    if slots and wants_checkpoints():
        return checkpointed(loop, slots)
    return loop.results(*loop.run())


def _no_ys(loop: EagerScan) -> Nest:
    """The ys of no steps, whose shapes a trial step on zeros shows. None if that step fails."""
    loop.xs = [np.zeros((1, *x.shape[1:]), x.dtype) for x in loop.xs]
    try:
        with np.errstate(all="ignore"):
            _, y = current().extended([NoAssignments()]).run(loop.step, loop.copy(loop.init), 0)
    except Exception:
        return None
    rows = map(as_array, loop.y_leaves(y))
    return nest.rebuild(y, [shapes.stack(row, 0)[:0] for row in rows])


class _Masked(Handler):
    """Runs code for all the examples of a batch, though only the `chosen` ones want its results."""

    def __init__(self, chosen: Tensor) -> None:
        self.chosen = chosen

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        with np.errstate(all="ignore"):
            return current().extended([self]).run(function, *args)

    def assign_variable(self, variable: Variable, value: Any) -> bool:
        raise StateError(
            "Cannot assign to a Variable in a cond or while_loop whose predicate vmap has batched: "
            "the code runs once for all the examples, whether they take that path or not. Return "
            "the value, and assign after vmap."
        )


def chosen_examples() -> list[Tensor]:
    """For each batched branch or loop that is running, the examples that take it."""
    return [handler.chosen for handler in current().handlers if isinstance(handler, _Masked)]


def with_present_masks(function: Callable[[], Any]) -> Callable[[], Any]:
    """`function`, for which the same examples are chosen when it runs in a trace of its own."""
    masks = chosen_examples()
    return lambda: current().extended(list(map(_Masked, masks))).run(function)


def _copies(operands: Nest, for_a_body: bool = True) -> Nest:
    as_tensors = for_a_body and wants_tensors(operands)
    return nest.map_leaves(lambda x: x if isinstance(x, Variable) else own(x, as_tensors), operands)


def _only_for(chosen: Tensor, value: Any, stand_in: Any) -> Any:
    """`value`, but for the other examples a `stand_in` through which no derivative passes.

    A value that the examples share stays as it is, and can still serve as a shape or in a slice.
    """
    return _select(chosen, value, shapes.stop_gradient(stand_in)) if is_opaque(value) else value


def _select(chosen: Tensor, a: Array, b: Array, dtype: np.dtype[Any] | None = None) -> Array:
    """`a` for the chosen examples and `b` for the others, by default in the dtype of `a`."""
    if dtype is None:
        dtype = loop_arguments.common_dtype((a, b)) if type(a) in PYTHON_SCALARS else a.dtype
    a, b = (np.asarray(x, dtype) if type(x) in PYTHON_SCALARS else x for x in (a, b))
    result = where(chosen, a, b if b.dtype == dtype else astype(b, dtype))
    return result if result.shape else result[()]
