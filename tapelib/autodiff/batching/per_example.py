"""Calling a function once for each example of a batch, when it needs to look at values.

Two linear ops lead out of the batch and back into it, and each is the other's transpose. So the
recorders inside the batcher follow such a call as they do any other code.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tapelib.autodiff.batching.batcher import Batcher
from tapelib.autodiff.user_state.body_scope import BodyScope, name_of
from tapelib.core.chain import Chain, current
from tapelib.core.dispatch import apply, pack
from tapelib.core.elsewhere import interceptor_for
from tapelib.core.keys import Keys
from tapelib.core.numbers import stands_for_number
from tapelib.core.op import Array, Op, Params, Values
from tapelib.core.operands import as_array, as_tensor, is_numeric
from tapelib.core.tensor import Tensor, call_on_tensors
from tapelib.errors import InvalidValueError
from tapelib.following.drivers.deciding import as_python_number
from tapelib.following.unsure import spare_handlers
from tapelib.numpy._arrays.inspection import WRITE_FILES
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.batching import with_params
from tapelib.ops.declaring.rules import Linear, Signature
from tapelib.plumbing import nest
from tapelib.plumbing.nest import Nest


def _needs_batcher(*args: Any) -> Any:
    raise InvalidValueError("A tape that recorded inside vmap must be used inside that same call.")


_SPLIT = Linear(
    "split_examples",
    _needs_batcher,
    Signature("x; batcher"),
    [lambda g, batcher: apply(_JOIN, *map(as_tensor, g), batcher)],
)
_JOIN: Op = Linear(
    "join_examples",
    _needs_batcher,
    Signature("*examples; batcher"),
    [lambda shares, position: shares[position]],
    common=lambda g, batcher: apply(_SPLIT, g, batcher),
)
_SPLIT.several_outputs = True
# To any other batcher, they leave every element where it is.
_SPLIT.batch = _JOIN.batch = with_params(lambda batch, batcher: (batcher,))


def _meet(
    op: Op, batcher: Batcher, outer: Chain, keys: Keys, values: Values, params: Params
) -> Any:
    if batcher is not params[0]:
        return batcher.by_rule(outer, op, keys, values, params)
    tensors = [as_tensor(x) for x in map(pack, values, keys)]
    if op is _SPLIT:
        return outer.run(lambda: shapes.unstack(batcher.whole(tensors[0])))
    for value in filter(batcher.owns, values):
        value.refuse("run code in a loop that closes over")
    return batcher.example(outer.run(shapes.stack, *tensors, 0))


for _op in (_SPLIT, _JOIN):
    _op.meets_batcher = partial(_meet, _op)


def batcher_of(arguments: Nest) -> Batcher | None:
    interceptor = interceptor_for(arguments)
    return interceptor if isinstance(interceptor, Batcher) else None


def results_per_example(
    name: str, function: Callable[[Nest], Any], arguments: Nest, batcher: Batcher
) -> list[Any]:
    """`function` of each example of `arguments`."""
    if not batcher.size:
        raise InvalidValueError(
            f"{name} has to run once for each example, and with an empty batch the shape of its "
            "result is unknown. Treat that case before calling vmap."
        )
    handlers = current().handlers
    inner = [r for r in current().active_recorders() if r in handlers[handlers.index(batcher) :]]
    # What those recorders track has a derivative of its own in each example, batched or not.
    scope = BodyScope(name, inner)

    def examples(leaf: Any) -> Sequence[Any]:
        if not isinstance(leaf, Tensor):
            return [leaf] * batcher.size
        tensor = as_tensor(leaf)
        if not (batcher.owns(tensor._value) or (tensor._key and scope.tracks(tensor._key))):
            return [as_tensor(tensor) for _ in range(batcher.size)]
        parts = apply(_SPLIT, tensor, batcher)
        for part in parts:
            scope.allow(part._key)
        return parts

    rows = zip(*map(examples, nest.leaves(arguments)), strict=True)
    calls = [nest.rebuild(arguments, row) for row in rows]
    was_in_loop, batcher.in_loop = batcher.in_loop, True
    try:
        return [scope.run(function, (call,), {}) if inner else function(call) for call in calls]
    except Exception as error:
        # These are about the kinds of the arguments, which all examples share.
        if batcher.size > 1 and not isinstance(error, (AttributeError, TypeError)):
            spare_handlers(error)
        raise
    finally:
        batcher.in_loop = was_in_loop


def joined(name: str, results: Sequence[Nest], batcher: Batcher) -> Nest:
    """The nest of batched tensors whose examples are `results`."""
    columns = [nest.leaves_like(results[0], r, f"A result of {name}", "the first") for r in results]
    leaves = []
    for column in zip(*columns, strict=True):
        if all(leaf is column[0] for leaf in column) or all(
            isinstance(leaf, str) and leaf == column[0] for leaf in column
        ):
            leaves.append(column[0])
            continue
        if not all(map(is_numeric, column)):
            raise InvalidValueError(f"Under vmap, {name} must return arrays or numbers.")
        if len(found := dict.fromkeys(as_array(leaf).shape for leaf in column)) > 1:
            raise InvalidValueError(
                f"{name} gave the examples of a batch results of different shapes, "
                f"{' and '.join(map(str, list(found)[:2]))}, which vmap cannot stack. Keep the "
                "shape fixed, with np.where say, or use a Python loop."
            )
        leaf = apply(_JOIN, *map(as_tensor, column), batcher)
        is_flag = leaf.dtype == bool and stands_for_number(column[0])
        leaves.append(as_python_number(leaf) if is_flag else leaf)
    return nest.rebuild(results[0], leaves)


def _call_per_example(batcher: Batcher, function: Any, arguments: Any, error: Any) -> Any:
    """The call in a loop. A function of NumPy or SciPy may also write to its arguments."""
    name = name_of(function)
    if error is None:
        found = results_per_example(name, lambda a: function(*a[0], **a[1]), arguments, batcher)
        return joined(name, found, batcher)
    if function in WRITE_FILES:
        raise error

    def call(example: Nest) -> tuple[Any, dict[int, Tensor]]:
        example = nest.map_leaves(guarded, example)
        tensors = {n: x for n, x in enumerate(nest.leaves(example)) if isinstance(x, Tensor)}
        before = {n: x._value for n, x in tensors.items()}
        try:
            result = call_on_tensors(function, *example)
        except ValueError as refusal:
            raise (error if "read-only" in str(refusal) else refusal) from None
        written.update(n for n, x in tensors.items() if was_written(x, before[n]))
        return result, tensors

    written: set[int] = set()
    results, tensors = zip(*results_per_example(name, call, arguments, batcher), strict=True)
    leaves = nest.leaves(arguments)
    for number in written:
        leaves[number][...] = joined(name, [example[number] for example in tensors], batcher)
        if results[0] is tensors[0][number]:
            return leaves[number]
    return joined(name, results, batcher)


def guarded(leaf: Any) -> Any:
    """A plain array cannot take a value for each example, so a write to one has to fail."""
    if type(leaf) is np.ndarray:
        leaf = leaf.view()
        leaf.flags.writeable = False
    return leaf


def was_written(tensor: Tensor, before: Array) -> bool:
    if tensor._view is None:
        return tensor._value is not before
    return tensor._view.storage.writes > 0


Batcher.call_per_example = _call_per_example
