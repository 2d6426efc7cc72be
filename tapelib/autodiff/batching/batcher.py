"""The batcher: running a function that was written for one example on many at once.

Inside it, a tensor's value may be `Batched`: it has the shape of one example, and holds all of
them. The batcher unwraps an op's operands, has the handlers outside it run the op's batching rule
on the whole arrays, and wraps the result. So recorders inside it differentiate one example, and
those outside it see ordinary ops on the whole batch.
"""

import copy
import zlib
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from tapelib.core.chain import Chain, Interceptor, current
from tapelib.core.conversions import why_hidden_is_needed
from tapelib.core.devices import IN_USE, devices
from tapelib.core.dispatch import dispatch, pack
from tapelib.core.keys import Key, Keys, LinkedKey, SiblingKey, new_id
from tapelib.core.op import Array, Op, Params, Values
from tapelib.core.opaque import BATCHED_TEXT, HiddenValueError, Opaque, OpenIndex, gives_scalar
from tapelib.core.operands import as_tensor
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import StateError
from tapelib.following.unsure import ERRORS_OF_DATA, spare_handlers
from tapelib.numpy._dispatch.weak_numbers import add_checks, stays_weak, weak_dtype
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.casting import astype
from tapelib.ops.arrays.index_batching import Mapped
from tapelib.ops.declaring.batching import Batch, broadcasting_rule, in_a_loop
from tapelib.plumbing.frames import user_line

Result = TypeVar("Result")

_ADVICE = {
    "branch on": (
        "An `if` or a `while` can be batched in code that tapelib follows, but not around a "
        "`yield`, in the filter of a comprehension or inside a library's call. Use np.where there, "
        "or a Python loop in place of vmap."
    ),
    "select with": (
        "The result could have another shape in each. Keep the shape: np.where(mask, x, 0) for "
        "x[mask], and x = np.where(mask, new, x) for a write of more than one value."
    ),
    "take an integer from": (
        "In followed code it can index an array, and bound a slice or a range. A shape must be the "
        "same for all examples."
    ),
    "run code in a loop that closes over": "Pass it to that code as an argument.",
    "assign": "Return it from the function, and assign after vmap.",
}
_GENERAL_ADVICE = "Keep it a Tensor, or wrap the code that needs its value in tl.primitive."


class Batched(Opaque):
    # The bounds are left unset unless they are known.
    __slots__ = ("bounds", "weak")
    owner: "Batcher"

    def as_python_number(self) -> Opaque:
        number = copy.copy(self)
        number.weak = self.owner.has_numbers = True
        return number

    def layout(self) -> NDArray[Any]:
        whole = self.data.layout() if isinstance(self.data, Opaque) else self.data
        if whole.flags.c_contiguous:
            return np.empty(self.shape, self.dtype)
        return np.empty_like(np.empty_like(whole, shape=(1, *self.shape))[0, ...])

    def refuse(self, use: str) -> NoReturn:
        if self.owner.finished:
            raise self.escape_error()
        if use == "convert":
            why = why_hidden_is_needed(self.dtype)
            raise HiddenValueError(
                f"Cannot convert a Tensor that vmap has batched: {why}", self.owner.entry_number
            )
        raise HiddenValueError(
            f"Cannot {use} a Tensor that vmap has batched: it has a value for each of "
            f"{self.owner.size} examples. {_ADVICE.get(use, _GENERAL_ADVICE)}\n  {user_line()}"
        )

    def __str__(self) -> str:
        # NumPy leaves out digits and elements, and the text may become the key of a cache.
        mark = f" #{zlib.crc32(self.data.tobytes()):x}" if type(self.data) is np.ndarray else ""
        return f"{BATCHED_TEXT}{self.owner.size} examples: {self.data}{mark}>"

    def escape_error(self) -> StateError:
        return StateError(
            "A Tensor that vmap had batched was used after vmap returned, or from another thread. "
            "It was stored somewhere, or written into an array that the function did not create. "
            "Return it from the function instead."
        )


class Batcher(Interceptor):
    # `per_example` supplies it, and is built on this module.
    call_per_example: ClassVar[Callable[["Batcher", Any, Any, Any], Any]]

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self._running = size, False
        # True while some code is being run for one example after another.
        self.in_loop = False
        # Whether any of its values has been weak.
        self.has_numbers = False

    def run(self, function: Callable[..., Result], *args: Any) -> Result:
        # A custom rule runs under its batcher again, perhaps before the mapped function returns.
        was_running, number = self._running, self.entry_number
        self.entry_number, self.finished, self._running = new_id(), False, True
        try:
            result = current().extended([self]).run(function, *args)
            if not was_running:
                self.run_checks()
            return result
        finally:
            self.finished, self._running = not was_running, was_running
            if was_running:
                self.entry_number = number
            else:
                self.release_adopted()

    def owns(self, value: Any) -> bool:
        return type(value) is Batched and value.owner is self

    def example(self, whole: Array, scalar: bool = True) -> Tensor:
        """The tensor that stands for each `whole[i]`. Recorders outside know it by its data."""
        value = Batched()
        data, key = (whole._value, whole._key) if isinstance(whole, Tensor) else (whole, None)
        value.owner, value.data, value.key = self, data, key
        value.shape = shape = data.shape[1:]
        value.dtype, value.scalar, value.weak = data.dtype, scalar and not shape, False
        return wrap(value, key and LinkedKey(shape, data.dtype, key))

    def examples(self, wholes: tuple[Array, ...]) -> tuple[Tensor, ...]:
        """The same for the outputs of one op, whose keys must be siblings."""
        tensors = tuple(map(self.example, wholes))
        if any(tensor._key for tensor in tensors):
            family = tuple(tensor._key or Key(tensor.shape, tensor.dtype) for tensor in tensors)
            for position, tensor in enumerate(tensors):
                tensor._key = SiblingKey(family, position)
        return tensors

    def whole(self, example: Array) -> Tensor:
        """The inverse of `example`. Call it outside the batcher, with an up-to-date tensor."""
        tensor = (
            example if type(example) is Tensor and example._view is None else as_tensor(example)
        )
        if self.owns(value := tensor._value):
            return wrap(value.data, value.key)
        return shapes.broadcast_to(tensor, (self.size, *value.shape))

    def call_elsewhere(self, function: Any, arguments: Any, error: Exception | None) -> Any:
        return self.call_per_example(function, arguments, error)

    def process(self, outer: Chain, op: Op, keys: Keys, values: Values, params: Params) -> Any:
        if op.meets_batcher is not None:
            return op.meets_batcher(self, outer, keys, values, params)
        if self.has_numbers and any(self.owns(x) and x.weak for x in values):
            return self._on_numbers(outer, op, keys, values, params)
        try:
            return self._on_wholes(outer, op, keys, values, params)
        except (*ERRORS_OF_DATA, ValueError, Warning) as error:
            if self._spares_some(outer, op, values, params):
                spare_handlers(error)
            raise

    def _on_numbers(self, outer: Chain, op: Op, keys: Keys, values: Values, params: Params) -> Any:
        outer.extended([self]).run(add_checks, op, values, False)

        def strong(x: Any) -> Any:
            if not (self.owns(x) and x.weak):
                return x
            if (dtype := weak_dtype(op, x, values)) == x.dtype:
                return x.as_numpy_scalar()
            return self.example(outer.run(astype, wrap(x.data, x.key), dtype))._value

        out = self.process(outer, op, keys, tuple(map(strong, values)), params)
        if stays_weak(op, values):
            out._value.weak = True
        return out

    def _spares_some(self, outer: Chain, op: Op, values: Values, params: Params) -> bool:
        """Whether an op that has raised an error for the batch would not for some example."""

        def example(x: Any, number: int) -> Any:
            if type(x) is OpenIndex:
                parts = [example(part, number) for part in x]
                return (OpenIndex if any(isinstance(p, Opaque) for p in parts) else tuple)(parts)
            return wrap(x.data)[number]._value if self.owns(x) else x

        def succeeds(number: int) -> bool:
            operands = tuple(example(x, number) for x in values)
            # The last param of a write says whether it may be made in place.
            given = (*params[:-1], False) if op.hands_down is not None else params
            try:
                dispatch(
                    outer,
                    op,
                    [None] * len(values),
                    operands,
                    tuple(example(x, number) for x in given),
                )
            except Exception as error:
                return hasattr(error, "is_for_some_examples")
            return True

        return any(outer.run(succeeds, number) for number in range(self.size))

    def _on_wholes(self, outer: Chain, op: Op, keys: Keys, values: Values, params: Params) -> Any:
        if op.batch is broadcasting_rule and not (
            outer.handlers or op.several_outputs or (IN_USE and devices().has_scope())
        ):
            # The commonest case, written out for speed: no example has fewer axes than another.
            operands, rank, highest = [], -1, 0
            for value in values:
                if type(value) is not Batched:
                    highest = max(highest, getattr(value, "ndim", 0))
                elif value.owner is self and rank in (-1, len(value.shape)):
                    rank, value = len(value.shape), value.data
                else:
                    break
                operands.append(value)
            else:
                if rank >= highest:
                    scalar = not rank and gives_scalar(op, values[0], params)
                    return self.example(op.kernel(*operands, *params), scalar)
        return self.by_rule(outer, op, keys, values, params)

    def by_rule(self, outer: Chain, op: Op, keys: Keys, values: Values, params: Params) -> Any:
        mapped = [type(value) is Batched and value.owner is self for value in values]
        indexed = params and OpenIndex in map(type, params) and any(map(self.owns, params[1]))
        if not (indexed or True in mapped):
            return dispatch(outer, op, keys, values, params)

        # As with derivative rules, raw arrays will do if nobody is looking.
        observed = (outer.handlers and outer.observed()) or (IN_USE and devices().has_scope())
        if observed:
            operands = [
                wrap(value.data, value.key) if flag else pack(value, key)
                for value, key, flag in zip(values, keys, mapped, strict=True)
            ]
        else:
            operands = [v.data if flag else v for v, flag in zip(values, mapped, strict=True)]
        batch = Batch(op, self.size, operands, mapped, params)
        batch.raw = not observed
        if indexed:
            parts = [
                Mapped(wrap(p.data) if observed else p.data) if self.owns(p) else p
                for p in params[1]
            ]
            batch.params = (params[0], tuple(parts), *params[2:])
        rule = op.batch or in_a_loop
        result = outer.run(rule, batch) if outer.handlers or observed else rule(batch)
        if op.several_outputs:
            return self.examples(result)
        return self.example(result, len(result.shape) == 1 and gives_scalar(op, values[0], params))
