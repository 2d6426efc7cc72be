"""`vmap`."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.autodiff.batching.batcher import Batcher
from tapelib.core.absent import with_guests
from tapelib.core.causes import surface_refusal
from tapelib.core.chain import OPEN, current
from tapelib.core.opaque import Opaque
from tapelib.core.operands import SCALARS, as_array, as_tensor, describe, is_numeric
from tapelib.core.tensor import Tensor
from tapelib.core.variable import Variable
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.following.entry import run_followed
from tapelib.following.seeding import Seeding
from tapelib.numpy._labelled.labelled import dressed
from tapelib.ops.arrays import shapes
from tapelib.plumbing import nest
from tapelib.plumbing.nest import Nest
from tapelib.plumbing.reserve import Reserve
from tapelib.plumbing.wrappers import wraps
from tapelib.transforms.calling import export, holds_no_tensor, like, outputs_from


def vmap(f: Callable[..., Any], in_axes: Nest = 0, out_axes: Nest = 0) -> Callable[..., Any]:
    """The function that applies `f` to each example of a batch, in one call of `f`.

    `in_axes` is the axis along which the arguments hold the examples, or None for an argument that
    they share. It is one value, or a tuple with one for each argument, or a nest that goes further
    into them. `out_axes` says likewise where the results get that axis. Keywords are shared.

    `f` may write to its arguments, which are copies. Each example takes its own path through
    branches and loops, but the results must have one shape for all.

    >>> tl.vmap(tl.grad(lambda w, x: np.sum(w * x) ** 2), (None, 0))(np.ones(2), np.eye(2))
    array([[2., 0.],
           [0., 2.]])
    """
    reserve = Reserve()

    @wraps(f, vmap, f, in_axes, out_axes)
    def batched(*args: Any, **kwargs: Any) -> Any:
        reserve.note_call()
        args = with_arrays_for_lists(args, in_axes)
        leaves = nest.leaves(args)
        plain = holds_no_tensor([*leaves, *kwargs.values()]) and not current().observed()
        axes = _axis_of_each_leaf(args, in_axes, "in_axes", "the arguments")
        wholes = {
            number: _examples_first(leaves[number], axis, args, number)
            for number, axis in enumerate(axes)
            if axis is not None
        }
        batcher = Batcher(_common_size(wholes, args))
        batcher.seeding = Seeding()
        examples = [
            dressed(original, batcher.example(wholes[number]), axes[number])
            if number in wholes
            else _shared(leaves[number])
            for number, original in enumerate(nest.wrapped_leaves(args))
        ]
        returned, outputs = batcher.run(_call, f, nest.rebuild(args, examples), kwargs)
        batcher.seeding.finish()
        placed = _axis_of_each_leaf(returned, out_axes, "out_axes", "the result")
        results = [_stacked(y, axis, batcher) for y, axis in zip(outputs, placed, strict=True)]
        # The function may close over a tensor that another thread is differentiating by.
        plain = plain and not (OPEN and with_guests(y._key for y in results))
        return like(returned, _exported(results, placed) if plain else results)

    return batched


def _call(f: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Nest, list[Tensor]]:
    try:
        returned = run_followed(f, *args, **kwargs)
    except Exception as error:
        surface_refusal(error)
        raise
    return returned, outputs_from(returned)


def _is_one_axis(axes: Nest) -> bool:
    return axes is None or type(axes) is int or nest.is_leaf(axes)


def _is_table(node: Nest) -> bool:
    """The numbers of a list are scalar tensors once it has been through another transform."""
    return (
        isinstance(node, (list, tuple))
        and not hasattr(node, "_fields")
        and all(
            type(item) in SCALARS
            or (type(item) is Tensor and not item.shape)
            or (isinstance(item, list) and _is_table(item))
            for item in nest.unwrapped(node)
        )
    )


def with_arrays_for_lists(args: tuple[Any, ...], in_axes: Nest) -> tuple[Any, ...]:
    """Numbers have no axis to map over, so a list of them can only be meant as an array."""
    per_argument = isinstance(in_axes, (tuple, list)) and len(in_axes) == len(args)
    return tuple(
        as_array(arg) if axis is not None and _is_one_axis(axis) and _is_table(arg) and arg else arg
        for arg, axis in zip(args, in_axes if per_argument else [in_axes] * len(args), strict=True)
    )


def _axis_of_each_leaf(values: Nest, axes: Nest, name: str, what: str) -> list[int | None]:
    """`axes` mirrors `values` down to some depth, and an axis holds for all that is below it."""
    if not _is_one_axis(axes):
        pairs = nest.paired_children(values, axes, name, what)
        return [axis for pair in pairs for axis in _axis_of_each_leaf(*pair, name, what)]
    if isinstance(axes, bool) or not (axes is None or hasattr(axes, "__index__")):
        raise InvalidTypeError(f"{name} must hold integers or None, not {describe(axes)}.")
    return [None if axes is None else operator.index(axes)] * len(nest.leaves(values))


def _path(args: Nest, number: int) -> str:
    return list(nest.paths(args, "args"))[number]


def _examples_first(leaf: Any, axis: int, args: Nest, number: int) -> Tensor:
    whole = as_tensor(leaf) if hasattr(leaf, "__array__") else None
    if whole is None or not -whole.ndim <= axis < whole.ndim:
        raise InvalidValueError(
            f"vmap cannot map over axis {axis} of {_path(args, number)}, which is {describe(leaf)}."
            " For an argument that all examples share, put None in in_axes."
        )
    return _moved(whole, axis, 0)


def _moved(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.ndim))
    order.insert(destination % x.ndim, order.pop(source))
    return x if order == sorted(order) else shapes.transpose(x, tuple(order))


def _common_size(wholes: dict[int, Tensor], args: Nest) -> int:
    sizes = {len(whole): number for number, whole in wholes.items()}
    if not sizes:
        raise InvalidValueError("vmap needs a positional argument to map over, and got none.")
    if len(sizes) > 1:
        found = " and ".join(f"{size} in {_path(args, number)}" for size, number in sizes.items())
        raise InvalidValueError(
            f"The arguments of vmap hold different numbers of examples: {found}. For an argument "
            "that all examples share, put None in in_axes."
        )
    return next(iter(sizes))


def _shared(leaf: Any) -> Any:
    """As a tensor of its own, an array can take a batched index or be written to."""
    is_array = isinstance(leaf, (np.ndarray, Tensor)) and not isinstance(leaf, Variable)
    return as_tensor(leaf) if is_array and is_numeric(leaf) else leaf


def _stacked(output: Tensor, axis: int | None, batcher: Batcher) -> Tensor:
    if axis is None:
        if batcher.owns(output._value):
            raise InvalidValueError(
                "out_axes is None for a result that differs between the examples. Give it an axis."
            )
        return output
    if not -output.ndim - 1 <= axis <= output.ndim:
        raise InvalidValueError(
            f"out_axes is {axis} for a result whose examples have the shape {output.shape}."
        )
    return _moved(batcher.whole(output), 0, axis)


def _exported(results: list[Tensor], axes: list[int | None]) -> list[Any]:
    """No tensor of the user's shares the memory of a batch, so that need not be copied."""
    arrays, taken = [], set()
    for result, axis in zip(results, axes, strict=True):
        if isinstance(value := result._read()._value, Opaque):
            arrays.append(export(result, True))
            continue
        root = value if value.base is None else value.base
        whole = axis is not None and value.flags.carray and getattr(root, "size", 0) == value.size
        arrays.append(value if whole and id(root) not in taken else export(result, True))
        taken.add(id(root))
    return arrays
