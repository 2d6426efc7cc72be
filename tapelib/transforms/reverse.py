"""`grad`, `value_and_grad` and `vjp`."""

from collections.abc import Callable
from typing import Any, Literal, overload

import numpy as np

from tapelib.autodiff.arguments import seeds_for, zeros_like
from tapelib.autodiff.reverse.backward import backward
from tapelib.autodiff.reverse.fast_tape import FastTape
from tapelib.autodiff.reverse.latecomers import Backdrop
from tapelib.autodiff.tape import Entry, copy_entry, leading_from
from tapelib.core.chain import current
from tapelib.core.keys import Key
from tapelib.core.operands import describe, is_inexact
from tapelib.core.storage import ensure_key
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import InvalidTypeError
from tapelib.following.entry import run_followed
from tapelib.plumbing import nest
from tapelib.plumbing.nest import Nest
from tapelib.plumbing.reserve import Reserve
from tapelib.plumbing.signatures import Arguments, ByFirst
from tapelib.plumbing.wrappers import wraps
from tapelib.transforms.calling import (
    ArgNums,
    Inputs,
    Selection,
    export,
    export_gradients,
    holds_no_tensor,
    like,
    outputs_from,
)


def record(
    f: Callable[[Nest], Any], inputs: Inputs, kind: type[FastTape] = FastTape, has_aux: bool = False
) -> tuple[Any, FastTape]:
    """What `f` returns under a tape of its own, and the tape."""
    tape = kind()
    tape.watch(*inputs.keys)
    return inputs.call(f, tape, has_aux), tape


def _gradients(
    entries: list[Entry], seeds: list[tuple[Key, Tensor]], sources: list[Key]
) -> list[Tensor]:
    gradients: list[Any] = backward(entries, seeds, sources)
    for position, gradient in enumerate(gradients):
        if gradient is None:
            gradients[position] = zeros_like(sources[position])
    return gradients


@overload
def value_and_grad(
    f: ByFirst[Arguments, Any], argnums: Literal[0] = 0, has_aux: bool = False
) -> ByFirst[Arguments, tuple[Any, Any]]: ...
@overload
def value_and_grad(
    f: Callable[..., Any], argnums: ArgNums, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]: ...
def value_and_grad(
    f: Callable[..., Any], argnums: ArgNums = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Like `grad`, but the function returns `(value, gradient)`, or `((value, aux), gradient)`.

    That is the form which `scipy.optimize.minimize(..., jac=True)` takes.

    >>> tl.value_and_grad(lambda x: np.sum(x**2))(np.array([1.0, 2.0]))
    (np.float64(5.0), array([2., 4.]))
    """
    reserve = Reserve()

    @wraps(f, value_and_grad, f, argnums, has_aux)
    def value_and_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        reserve.note_call()
        call = Selection(f, argnums, args, kwargs)
        inputs = Inputs(call.primals)
        returned, tape = record(call, inputs, FastTape, has_aux)
        returned, aux = _split_aux(returned) if has_aux else (returned, None)
        value = _scalar(returned)
        seeds = [] if value._key is None else [(value._key, wrap(_one(value._key)))]
        # Emptied, since a thread or a task that `f` started may keep the tape in its context.
        entries, plain = tape.take_entries(), inputs.plain
        # With the tape gone, the keys have nobody to tell as the walk lets go of them.
        del tape
        gradients = _gradients(entries, seeds, inputs.keys)
        if plain:
            gradients = export_gradients(gradients, plain)
        else:
            gradients = list(map(Backdrop([key for key, _ in seeds]).marked, gradients))
        gradient = inputs.mirrored(gradients)
        if has_aux:
            aux = like(aux, [export(leaf, plain) for leaf in nest.leaves(aux)])
            return (export(value, plain), aux), gradient
        return export(value, plain), gradient

    return value_and_gradient


@overload
def grad(
    f: ByFirst[Arguments, Any], argnums: Literal[0] = 0, has_aux: bool = False
) -> ByFirst[Arguments, Any]: ...
@overload
def grad(f: Callable[..., Any], argnums: ArgNums, has_aux: bool = False) -> Callable[..., Any]: ...
def grad(f: Callable[..., Any], argnums: ArgNums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """The function that gives the gradient of `f`, which must return one real number.

    It takes the arguments of `f`, and differentiates by the one at position `argnums`, or by
    several if that is a tuple. The gradient mirrors the argument, which may be a nest. With
    `has_aux`, `f` returns `(value, aux)` and the result is `(gradient, aux)`.

    >>> tl.grad(lambda x, a: np.sum(a * x**2))(np.array([1.0, 2.0]), 3.0)
    array([ 6., 12.])
    """
    both = value_and_grad(f, argnums, has_aux)

    @wraps(f, grad, f, argnums, has_aux)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, result = both(*args, **kwargs)
        return (result, value[1]) if has_aux else result

    return gradient


def _split_aux(returned: Any) -> tuple[Any, Any]:
    if not (isinstance(returned, (tuple, list)) and len(returned) == 2):
        raise InvalidTypeError(
            "With has_aux=True the function must return a pair (value, aux), but it returned "
            f"{describe(returned)}."
        )
    return returned[0], returned[1]


def _one(like: Key) -> Any:
    return np.ones(like.shape, like.dtype) if like.shape else like.dtype.type(1)


def _scalar(returned: Any) -> Tensor:
    if type(returned) is Tensor and isinstance(returned._value, np.floating):
        return returned
    outputs = outputs_from(returned)
    if not nest.is_leaf(returned) or outputs[0].size != 1:
        raise InvalidTypeError(
            f"A gradient needs a function that returns a scalar, but it returned "
            f"{describe(returned)}. Reduce it with np.sum, use tl.jacobian for the derivative of "
            "each element, or pass has_aux=True if it is a pair (value, aux)."
        )
    if outputs[0].dtype.kind == "c":
        raise InvalidTypeError(
            "A gradient needs a function that returns a real scalar, but it returned a complex "
            "one. Take its .real, .imag or abs(), or use tl.jacobian or tl.vjp."
        )
    return outputs[0]


def vjp(f: Callable[..., Any], *primals: Nest) -> tuple[Any, Callable[[Nest], tuple[Any, ...]]]:
    """`f(*primals)`, and a function from a cotangent of that to one for each primal.

    The second result, the pullback, can be called any number of times.

    >>> y, pullback = tl.vjp(lambda x: x**2, np.array([1.0, 2.0]))
    >>> pullback(np.array([1.0, 10.0]))
    (array([ 2., 40.]),)
    """
    inputs = Inputs(primals)
    returned, tape = record(lambda arguments: run_followed(f, *arguments), inputs)
    outputs = outputs_from(returned)
    entries, sources = tape.take_entries(), inputs.keys
    # Both nests are copied now, since their owners may change them before the pullback runs.
    output_nest, source_nest = like(returned, outputs), inputs.mirrored(sources)
    plain_primals = holds_no_tensor(primals)
    # For a recorder that begins to follow the primals only when the pullback is called.
    pairs = zip(nest.leaves(primals), sources, strict=True)
    copies = [copy_entry(ensure_key(x), key) for x, key in pairs if isinstance(x, Tensor)]

    def pullback(cotangent: Nest) -> tuple[Any, ...]:
        given = nest.leaves_like(output_nest, cotangent, "The cotangent", "the function's output")
        seeds = [
            (output._key, seed)
            for output, seed in zip(
                outputs, seeds_for(outputs, given, "the cotangent"), strict=True
            )
            if output._key is not None and is_inexact(output)
        ]
        plain = plain_primals and holds_no_tensor(cotangent) and not current().observed()
        targets = [key for key, _ in seeds]
        backdrop, walked = Backdrop(targets), list(entries)
        if recorders := current().active_recorders():
            walked = backdrop.catch_up([*copies, *entries], targets, recorders)
            walked = leading_from({backdrop.key(key).id for key in sources}, walked)
        seeds = [(backdrop.key(key), seed) for key, seed in seeds]
        gradients = _gradients(walked, seeds, list(map(backdrop.key, sources)))
        return nest.rebuild(
            source_nest, export_gradients(list(map(backdrop.marked, gradients)), plain)
        )

    return like(returned, [export(y, inputs.plain) for y in outputs_from(outputs)]), pullback
