"""What all transforms do around the call of the user's function."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapelib.autodiff.user_state.body_scope import refuse_captured
from tapelib.core import operands
from tapelib.core.causes import surface_refusal
from tapelib.core.chain import Recorder, check_confinement, current
from tapelib.core.devices import IN_USE, Placed, devices, key_for
from tapelib.core.keys import Key
from tapelib.core.losses import refuse_if_lost
from tapelib.core.numbers import stands_for_number
from tapelib.core.op import Array
from tapelib.core.operands import as_tensor, describe, is_inexact, is_numeric
from tapelib.core.snapshots import compact_copy
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.following.entry import run_followed
from tapelib.numpy._labelled.relabelling import rebuilt
from tapelib.ops.arrays import shapes
from tapelib.plumbing import nest
from tapelib.plumbing.nest import Nest
from tapelib.transforms.stale_attributes import without_stale_attributes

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
        except TypeError:
            raise InvalidTypeError(
                f"argnums must be an integer or a tuple of integers, not {describe(argnums)}."
            ) from None

    def __call__(self, primals: Nest) -> Any:
        args, argnums = self.args.copy(), self.argnums
        if isinstance(argnums, (tuple, list, range)):
            for number, primal in zip(argnums, primals, strict=True):
                args[number] = primal
        else:
            args[argnums] = primals  # type: ignore[index]
        return run_followed(self.f, *args, **self.kwargs)


class Inputs:
    """The leaves of `primals` as values of the transform's own, each under a new key.

    Under the argument's own key, the inner derivative in `grad(lambda x: grad(lambda y: x * y)(x))`
    would take `x` for `y`.
    """

    def __init__(self, primals: Nest) -> None:
        self.primals = primals
        self.values: list[Array] = []
        self.keys: list[Key] = []
        # Under a recorder even plain arguments give tensors: the function may close over some.
        self.plain = not current().observed()
        for leaf in nest.leaves(primals):
            if type(leaf) is np.ndarray and leaf.dtype.kind in operands.INEXACT and not IN_USE:
                value, key = compact_copy(leaf), None
            else:
                self.plain &= not isinstance(leaf, Tensor)
                tensor = self._convert(leaf)
                value, key = tensor._value, tensor._key
            self.values.append(value)
            self.keys.append(key or key_for(value))
            if not value.shape and stands_for_number(leaf):
                self.keys[-1].is_number = True

    def _convert(self, leaf: Any) -> Tensor:
        try:
            tensor = as_tensor(leaf)
            # A traced Python float must become a float64, as a plain one does.
            if tensor._key is not None or getattr(tensor._value, "weak", False):
                tensor = shapes.identity(tensor)
            if not is_inexact(tensor):
                raise InvalidTypeError(
                    f"It has the integer or boolean dtype {tensor.dtype}. Pass floats: 2.0 for 2, "
                    "or x.astype(float)."
                )
        except InvalidTypeError as error:
            path = list(nest.paths(self.primals, "the input"))[len(self.keys)]
            reason = _for_an_instance(leaf) or error
            raise InvalidTypeError(f"Cannot differentiate by {path}. {reason}") from None
        return tensor

    def refuse_complex(self) -> None:
        if any(key.dtype.kind == "c" for key in self.keys):
            raise InvalidTypeError(
                "A Jacobian or Hessian needs real inputs: by a complex one, a function has two "
                "derivatives. Pass the real and imaginary parts separately, or use tl.jvp."
            )

    def mirrored(self, derivatives: Any) -> Nest:
        """A nest like the primals. The derivative by a pandas object is an array."""
        found = nest.rebuild(self.primals, derivatives)
        return found if self.plain else nest.unwrapped(found)

    def call(self, f: Callable[[Nest], Any], recorder: Recorder, has_aux: bool = False) -> Any:
        """`f` of the inputs, while `recorder` records. It may write to the tensors it gets."""
        arguments = arrange(
            self.primals, map(wrap, self.values, self.keys), without_stale_attributes
        )
        recorder.confined = True
        try:
            return recorder.around(_call, f, arguments, recorder, has_aux)
        except Exception as error:
            surface_refusal(error)
            if isinstance(error, (TypeError, AttributeError)) and "_Number" in str(error):
                error.add_note(
                    "A list or tuple is a nest, and reaches the function as a sequence of "
                    "scalars. To pass an array, convert it first: np.array(values, dtype=float)."
                )
            raise


def _for_an_instance(leaf: Any) -> str:
    has_attributes = hasattr(leaf, "__dict__") or bool(getattr(leaf, "__slots__", ()))
    if not has_attributes or hasattr(leaf, "dtype") or hasattr(leaf, "__array__"):
        return ""
    return (
        f"It is an instance of {type(leaf).__name__}, and nothing says which of its attributes are "
        "parameters. Make that class a dataclass with those as its fields, or pass them in a dict."
    )


def _call(f: Callable[[Nest], Any], arguments: Nest, recorder: Recorder, has_aux: bool) -> Any:
    returned = settled(f(arguments), recorder, has_aux)
    check_confinement([y._key for y in nest.leaves(returned) if isinstance(y, Tensor)])
    return returned


def settled(returned: Nest, recorder: Recorder, has_aux: bool = False) -> Nest:
    """What a function returned, with tensors for whatever may hold some.

    The recorder must still be recording. Later, converting such a result would give a constant.
    """
    if has_aux:
        if not (isinstance(returned, (tuple, list)) and len(returned) == 2):
            return returned
        # Through the aux, a loss may yet reach an outer recorder's result.
        return _converted(returned[0], recorder), returned[1]
    returned = _converted(returned, recorder)
    if recorder.loss is not None:
        recorder.loss.harmless = True
    return returned


def _converted(returned: Nest, recorder: Recorder) -> Nest:
    if type(returned) is Tensor and recorder.loss is None:
        return returned
    if not all(map(is_numeric, nest.wrapped_leaves(returned))):
        returned = nest.rebuild(returned, outputs_from(returned))
    refuse_if_lost(recorder, (getattr(y, "_key", None) for y in nest.leaves(returned)))
    return returned


class _NumPyHooks:
    """Lets np.sum(x) and A @ x work on a sequence of tensors, as they did on its numbers."""

    __slots__ = ()
    __array_ufunc__ = Tensor.__array_ufunc__
    __array_function__ = Tensor.__array_function__

    @classmethod
    def _make(cls: Any, items: Any) -> Any:
        """For `nest`. With only plain numbers, NumPy would hand it back to the hooks for ever."""
        sequence = cls(items)
        return sequence if operands.holds_tensor(sequence) else sequence[:]


class _NumberList(_NumPyHooks, list[Any]):
    pass


class _NumberTuple(_NumPyHooks, tuple[Any, ...]):
    __slots__ = ()


_HOOKED = frozenset({_NumberList, _NumberTuple})


def arrange(primals: Nest, tensors: Any, checked: Callable[[Nest], Nest] = lambda x: x) -> Nest:
    if type(primals) is np.ndarray or type(primals) is Tensor:
        return next(tensors)
    if type(primals) not in (list, tuple):
        return checked(rebuilt(primals, tensors))
    items = [arrange(item, tensors, checked) for item in primals]
    if operands.SCALARS.issuperset(map(type, primals)) or _HOOKED.issuperset(map(type, items)):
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


def holds_no_tensor(given: Nest) -> bool:
    return not any(isinstance(leaf, Tensor) for leaf in nest.leaves(given))


def export(leaf: Any, plain: bool) -> Any:
    """A result as the caller gets it: if `plain`, as a NumPy array or scalar of its own."""
    if not (plain and isinstance(leaf, Tensor)) or _is_parallel(leaf._value):
        return leaf
    refuse_captured(leaf)
    value = leaf._peek()
    return value.copy() if value.ndim else value[()]


def _is_parallel(value: Array) -> bool:
    return isinstance(value, Placed) and value.hidden


def export_gradients(gradients: list[Tensor], plain: bool) -> list[Any]:
    """`export` for each gradient, without copying those that the backward walk made anew."""
    if not plain:
        return gradients
    results, taken = [], set()
    for gradient in gradients:
        value = gradient._value
        if (
            type(value) is np.ndarray
            and value.ndim
            and value.base is None
            and value.flags.carray
            and id(value) not in taken
            and not devices().is_lent(value)
        ):
            taken.add(id(value))
            results.append(value)
        else:
            results.append(export(gradient, plain))
    return results


def like(template: Nest, leaves: Any) -> Nest:
    """`nest.rebuild`, with ordinary lists and tuples where the function got special ones."""
    return ordinary(nest.rebuild(template, leaves))


def ordinary(result: Nest) -> Nest:
    if isinstance(result, _NumPyHooks) or type(result) in (list, tuple):
        return (list if isinstance(result, list) else tuple)(map(ordinary, result))
    return result
