"""Checks on the arguments that tapes, accumulators and transforms have in common."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from tapelib.core.chain import Recorder
from tapelib.core.devices import devices, key_for
from tapelib.core.keys import Key, lineage
from tapelib.core.op import Array
from tapelib.core.operands import as_tensor, describe, is_opaque
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import InvalidTypeError, InvalidValueError, StateError
from tapelib.ops.arrays.casting import astype
from tapelib.plumbing import nest
from tapelib.plumbing.nest import Nest


def tensors_in(given: Nest, name: str, error: type[Exception] = InvalidTypeError) -> list[Tensor]:
    """The leaves of `given`, which must all be tensors."""
    leaves = nest.leaves(given)
    for position, leaf in enumerate(leaves):
        if not isinstance(leaf, Tensor):
            raise error(
                f"{list(nest.paths(given, name))[position]} must be a Tensor, but is "
                f"{describe(leaf)}, which cannot be tracked. Make inputs with tl.constant or "
                "tl.Variable, and compute results from those."
            )
    return leaves


def present_key(tensor: Tensor) -> Key | None:
    """The key of a tensor's present value. Asking for a variable's does not count as reading it."""
    return (tensor if tensor._view is None else tensor._read())._key


def refuse_if_batched_inside(tensor: Tensor, recorder: Recorder) -> None:
    """A recorder outside vmap sees ops on the whole batch, and would never meet this tensor."""
    if not is_opaque(tensor) or (owner := tensor._value.owner) in (None, *recorder.within):
        return
    # A trace starts a chain of its own, which lacks the interceptors around it.
    if owner.entry_number < recorder.entry_number:
        return
    if recorder.entered or any(map(recorder.tracks, list(lineage(tensor._key))[1:])):
        raise StateError(
            "A recorder that was entered outside vmap knows only whole batches, and cannot watch "
            "or differentiate one example. Do that outside vmap, or create the recorder inside."
        )


Unconnected = Literal["none", "zero"]


def unconnected_filler(
    option: Unconnected,
) -> Callable[[Tensor | None, Tensor | Key], Tensor | None]:
    """A function of a derivative and its array, which does what `option` says with a None."""
    if option == "none":
        return lambda derivative, like: derivative
    if option == "zero":
        return lambda derivative, like: zeros_like(like) if derivative is None else derivative
    raise InvalidValueError(f"unconnected_gradients must be 'none' or 'zero', not {option!r}.")


def derivative_like(value: Any, like: Tensor | Key, name: str, owner: str) -> Tensor:
    """A seed or tangent as a tensor of its own, with the shape and dtype of its `owner`."""
    derivative = as_tensor(value)
    if derivative.shape != like.shape:
        raise InvalidValueError(
            f"{name} has shape {derivative.shape}, but {owner} has shape {like.shape}. They must "
            f"be equal; to repeat a value, pass np.broadcast_to(value, {like.shape})."
        )
    if derivative.dtype == like.dtype:
        return derivative
    if derivative.dtype.kind == "c" and like.dtype.kind != "c":
        raise InvalidValueError(
            f"{name} has dtype {derivative.dtype}, but {owner} is real ({like.dtype}). Pass its "
            "real and imaginary parts in separate calls."
        )
    return astype(derivative, like.dtype)


def seeds_for(targets: Sequence[Tensor], given: Sequence[Any], name: str) -> list[Tensor]:
    """One seed for each target: ones, where None is given."""
    return [
        derivative_like(
            filled_like(target, 1) if seed is None else seed,
            target,
            name if len(targets) == 1 else f"Seed {position} in {name}",
            "the output that it seeds",
        )
        for position, (target, seed) in enumerate(zip(targets, given, strict=True))
    ]


def tangents_for(primals: Nest, tangents: Nest, cast: bool = False) -> list[Tensor]:
    """One tangent for each leaf of `primals`. Unless `cast`, an array must have the right dtype."""
    checked = []
    for path, primal, tangent in zip(
        nest.paths(primals, "tangents"),
        nest.leaves(primals),
        nest.leaves_like(primals, tangents, "tangents", "the primals"),
        strict=True,
    ):
        if tangent is None or isinstance(tangent, dict):
            raise InvalidValueError(f"{path} must be an array, but is {describe(tangent)}.")
        if not cast and getattr(tangent, "dtype", primal.dtype) != primal.dtype:
            raise InvalidValueError(
                f"{path} has dtype {tangent.dtype}, but its primal has dtype {primal.dtype}. "
                f"Convert it with .astype(np.{primal.dtype})."
            )
        checked.append(derivative_like(tangent, primal, path, "its primal"))
    return checked


def zeros_like(like: Array | Key) -> Tensor:
    return filled_like(like, 0)


def filled_like(like: Array | Key, number: int) -> Tensor:
    key = like if isinstance(like, Key) else key_for(getattr(like, "_value", like))
    filled = devices().filled(number, key)
    return filled if isinstance(filled, Tensor) else wrap(filled)
