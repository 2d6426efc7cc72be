"""What all transforms do around the call of the user's function."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapelib import nest
from tapelib.core.chain import RUNNING, Recorder, current
from tapelib.core.conversions import surface_refusal
from tapelib.core.keys import Key
from tapelib.core.operands import INEXACT, SCALARS, as_tensor, describe, is_inexact
from tapelib.core.storage import ensure_key
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.nest import Nest
from tapelib.ops import shapes

ArgNums = int | Sequence[int]


class Selection:
    """The arguments of one call that are differentiated: one nest, or a tuple of them."""

    def __init__(self, f: Callable[..., Any], argnums: ArgNums, args: Any, kwargs: Any) -> None:
        self.f, self.argnums, self.args, self.kwargs = f, argnums, list(args), kwargs
        try:
            if isinstance(argnums, (tuple, list, range)):
                self.primals = tuple([args[number] for number in argnums])
                if len({number % len(args) for number in argnums}) < len(argnums):
                    raise InvalidValueError(f"argnums={argnums!r} names an argument twice.")
            else:
                self.primals = args[argnums]
        except IndexError:
            raise InvalidTypeError(
                f"argnums={argnums!r} needs more than the {len(args)} positional argument(s) of "
                "this call. Pass the arguments to differentiate by position, not by keyword."
            ) from None

    def __call__(self, primals: Nest) -> Any:
        args, argnums = self.args.copy(), self.argnums
        if isinstance(argnums, (tuple, list, range)):
            for number, primal in zip(argnums, primals, strict=True):
                args[number] = primal
        else:
            args[argnums] = primals  # type: ignore[index]
        return self.f(*args, **self.kwargs)


def inputs_from(primals: Nest) -> list[Tensor]:
    """A new tensor, with a key of its own, for each leaf.

    Under the argument's own key, the inner derivative in `grad(lambda x: grad(lambda y: x * y)(x))`
    would take `x` for `y`.
    """
    inputs = []
    for position, leaf in enumerate(nest.leaves(primals)):
        if type(leaf) is np.ndarray and leaf.dtype.kind in INEXACT:
            tensor = wrap(leaf.copy("K"))
        else:
            tensor = _input_from(leaf, lambda: _path(primals, position))  # noqa: B023
        if tensor._key is None:
            tensor._key = Key(tensor._value.shape, tensor._value.dtype)
        inputs.append(tensor)
    return inputs


def _input_from(leaf: Any, path: Callable[[], str]) -> Tensor:
    try:
        tensor = shapes.identity(leaf) if isinstance(leaf, Tensor) else as_tensor(leaf)
    except InvalidTypeError as error:
        raise InvalidTypeError(f"Cannot differentiate by {path()}. {error}") from None
    if not is_inexact(tensor):
        raise InvalidTypeError(
            f"Cannot differentiate by {path()}, which has the integer or boolean dtype "
            f"{tensor.dtype}. Pass floats: 2.0 for 2, or x.astype(float)."
        )
    return tensor


def _path(primals: Nest, position: int) -> str:
    return list(nest.paths(primals, "the input"))[position]


def keys_of(tensors: Sequence[Tensor]) -> list[Key]:
    return [tensor._key or ensure_key(tensor) for tensor in tensors]


def call_under(
    recorder: Recorder, f: Callable[[Nest], Any], primals: Nest, inputs: Sequence[Tensor]
) -> Any:
    """`f` of `inputs`, arranged like `primals`, while `recorder` records. `f` may write to them."""
    arguments = _arrange(primals, iter([wrap(tensor._value, tensor._key) for tensor in inputs]))
    token = RUNNING.set((*RUNNING.get(), recorder))
    recorder.confined = True
    recorder.enter()
    try:
        return f(arguments)
    except ValueError as error:
        surface_refusal(error)
        raise
    except (TypeError, AttributeError) as error:
        if "_Number" in str(error):
            error.add_note(
                "A list or tuple is a nest, and reaches the function as a sequence of scalars. "
                "To pass an array, convert it first with np.array(values, dtype=float)."
            )
        raise
    finally:
        recorder.exit()
        recorder.confined = False
        RUNNING.reset(token)


class _NumPyHooks:
    """Lets np.sum(x) and A @ x work on a sequence of tensors, as they did on its numbers."""

    __slots__ = ()
    __array_ufunc__ = Tensor.__array_ufunc__
    __array_function__ = Tensor.__array_function__


class _NumberList(_NumPyHooks, list[Any]):
    pass


class _NumberTuple(_NumPyHooks, tuple[Any, ...]):
    __slots__ = ()


_HOOKED = frozenset({_NumberList, _NumberTuple})


def _arrange(primals: Nest, tensors: Any) -> Nest:
    if type(primals) is np.ndarray:
        return next(tensors)
    if type(primals) not in (list, tuple):
        return nest.rebuild(primals, tensors)
    items = [_arrange(item, tensors) for item in primals]
    if SCALARS.issuperset(map(type, primals)) or _HOOKED.issuperset(map(type, items)):
        return _NumberList(items) if type(primals) is list else _NumberTuple(items)
    return type(primals)(items)


def outputs_from(returned: Nest) -> list[Tensor]:
    """The leaves of what a function returned, as tensors that its later calls cannot change."""
    if returned is None:
        raise InvalidTypeError("The function returned None. Is its `return` statement missing?")
    try:
        return list(map(as_tensor, nest.leaves(returned)))
    except InvalidTypeError as error:
        raise InvalidTypeError(
            f"The function must return numbers, but returned {describe(returned)}. {error}"
        ) from None


def exporter(*given: Nest) -> Callable[[Any], Any]:
    """What turns a result into what the caller gets: plain arrays for plain arrays.

    Under a recorder even plain arguments give tensors, since the function may close over some.
    """
    for leaf in nest.leaves(given):
        if isinstance(leaf, Tensor):
            return _as_it_is
    return _as_it_is if current().observed() else _to_plain


def _as_it_is(leaf: Any) -> Any:
    return leaf


def _to_plain(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    value = leaf._peek()
    return value.copy() if value.ndim else value[()]


def export_gradients(gradients: list[Tensor], export: Callable[[Any], Any]) -> list[Any]:
    """`export` for each gradient, without copying those that the backward walk made anew."""
    if export is not _to_plain:
        return gradients
    results, taken = [], set()
    for gradient in gradients:
        value = gradient._value
        if value.ndim and value.base is None and value.flags.carray and id(value) not in taken:
            taken.add(id(value))
            results.append(value)
        else:
            results.append(_to_plain(gradient))
    return results


def like(template: Nest, leaves: Any) -> Nest:
    """`nest.rebuild`, with ordinary lists and tuples where the function got special ones."""
    return _ordinary(nest.rebuild(template, leaves))


def _ordinary(result: Nest) -> Nest:
    if isinstance(result, _NumPyHooks) or type(result) in (list, tuple):
        return (list if isinstance(result, list) else tuple)(map(_ordinary, result))
    return result
