"""`Traced`: the value of a tensor while its function is traced, and what it knows besides its type.

NumPy decides by an array's layout whether `reshape` gives a view, and by whether a number is a
Python float which dtype a product has. The traced function has to be told the same.
"""

import contextlib
import copy
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from tapelib.core.chain import current
from tapelib.core.conversions import why_hidden_is_needed
from tapelib.core.devices import Placed
from tapelib.core.op import Array, Op, Params, Values
from tapelib.core.opaque import TRACED_TEXT, HiddenValueError, Opaque, is_array, is_weak
from tapelib.core.snapshots import compact_like
from tapelib.core.storage import memory_order
from tapelib.core.tensor import Tensor
from tapelib.errors import StateError
from tapelib.ops.declaring.batching import broadcasting_rule
from tapelib.ops.declaring.rules import Linear
from tapelib.ops.results.inference import ArrayType
from tapelib.plumbing.frames import is_called_by, user_line

if TYPE_CHECKING:
    from tapelib.graph.tracing.tracer import Tracer

# The axes from the slowest in memory to the fastest, or None for C order.
Order = tuple[int, ...] | None

_ADVICE = {
    "branch on": (
        "An `if` or a `while` can be traced in code that tapelib follows, but not around a "
        "`yield`, in the filter of a comprehension or inside a library's call, such as a sort. Use "
        "np.where or tl.cond there. Python ints and bools among the arguments are not traced."
    ),
    "select with": (
        "The shape of the result would depend on the data. Keep the shape: np.where(mask, x, 0) "
        "for x[mask], and x = np.where(mask, new, x) for a write of more than one value."
    ),
    "take an integer from": (
        "It can index an array or a list of numbers, and bound a slice or a range, but it cannot "
        "be a shape or choose among other objects. Pass a Python int."
    ),
    "assign": "Create the Variable before the function is traced.",
}
_CAPTURED = (
    "A function that runs on plain values, such as a tl.primitive, closes over a traced Tensor, "
    "which has no value yet. Pass it as an argument."
)
_GENERAL_ADVICE = "Keep it a Tensor, or wrap the code that needs its value in tl.primitive."


class Traced(Opaque):
    __slots__ = ("bounds", "id", "linear", "order", "repeated", "weak")
    owner: "Tracer"

    def __init__(
        self,
        owner: "Tracer",
        value_id: int,
        like: ArrayType,
        scalar: bool = True,
        order: Order = None,
        weak: bool = False,
    ) -> None:
        self.owner, self.id, self.order, self.weak = owner, value_id, order, weak
        self.shape, self.dtype = like
        self.scalar = scalar and not self.shape
        self.data = self.key = None
        self.bounds: tuple[int, int] | None = None
        # For an integer: by the ids of others their factors, and under None a constant to add.
        self.linear: dict[int | None, int] | None = None
        # For a broadcast, an array with its strides of zero, which an order cannot express.
        self.repeated: NDArray[Any] | None = None

    def resembling(self, value: Array) -> Self:
        """Take on what `value` has besides its type."""
        self.scalar = not (self.shape or is_array(value))
        self.order, self.weak = order_of(value), is_weak(value)
        return self

    def as_python_number(self) -> Self:
        number = copy.copy(self)
        number.weak = True
        return number

    def contents(self) -> Any:
        return self.owner.example(self.id)

    def known(self) -> Any:
        return self.owner.known_value(self.id)

    def refuse(self, use: str) -> NoReturn:
        if self.owner.finished:
            raise self.escape_error()
        if self._is_captured():
            raise HiddenValueError(f"{_CAPTURED}\n  {user_line()}")
        if use == "convert":
            why = why_hidden_is_needed(self.dtype)
            raise HiddenValueError(
                f"Cannot convert a traced Tensor, which has no value yet: {why}",
                self.owner.entry_number,
            )
        raise HiddenValueError(
            f"Cannot {use} a traced Tensor: its value is not known while the function is traced, "
            f"and may be another in each call. {_ADVICE.get(use, _GENERAL_ADVICE)}\n  {user_line()}"
        )

    def _is_captured(self) -> bool:
        """Whether its trace is waiting, in this thread, for code that runs outside it."""
        is_outside = current().tracer is None and not self.owner.finished
        return is_outside and is_called_by(type(self.owner).run)

    def escape_error(self) -> StateError:
        if self._is_captured():
            return StateError(f"{_CAPTURED}\n  {user_line()}")
        return StateError(
            "A traced Tensor was used after its trace had ended, or from another thread. It has no "
            "value. Return it from the function instead of storing it, or assign it to a Variable."
        )

    def __str__(self) -> str:
        if (known := self.known()) is not None:
            return str(known)
        # Its numbers keep it apart from all others, say as the key of a cache.
        return f"{TRACED_TEXT}{self.shape}, value {self.owner.entry_number}.{self.id}>"


def order_of(value: Any) -> Order:
    if type(value) is Traced or isinstance(value, Placed):
        return value.order
    if len(getattr(value, "shape", ())) < 2:
        return None
    array = value.layout() if isinstance(value, Opaque) else value
    if array.flags.c_contiguous:
        return None
    order = memory_order(compact_like(array) if 0 in array.strides else array)
    return None if order == tuple(range(array.ndim)) else order


def is_repeated(value: Any) -> bool:
    return type(value) is Traced and value.repeated is not None


def stand_in(value: Any) -> Any:
    """An array that lies in memory as the value does, and has no contents to speak of."""
    if is_repeated(value):
        return value.repeated
    return value.layout() if isinstance(value, Opaque) else value


def order_of_result(op: Op, values: Values, params: Params, result: ArrayType) -> Order:
    if len(result.shape) < 2 or op.hands_down is not None:
        return None
    reorders = "reorders" in op.traits
    if op.reach == "read":
        window, index, copy = params
        if type(index) is tuple:
            parts = [np.zeros(*part) if type(part) is ArrayType else part for part in index]
            params, reorders = (window, tuple(parts), copy), np.ndarray in map(type, parts)
        reorders |= window is not None
    elif "copies" in op.traits:
        reorders |= is_repeated(values[0])
    if not (reorders or any(map(order_of, values))):
        return None
    # NumPy itself is asked.
    arrays = list(map(stand_in, values))
    if op.batch is broadcasting_rule and "copies" not in op.traits:
        return order_of(np.nditer([*arrays, None], ["zerosize_ok"]).operands[-1])
    with contextlib.suppress(Exception), np.errstate(all="ignore"):
        if not isinstance(op, Linear):
            # A corner has the same order, and takes no time.
            arrays = [np.ones_like(x[(slice(2),) * x.ndim]) if np.ndim(x) else x for x in arrays]
        return order_of(op.kernel(*arrays, *params))
    return None


def value_in(x: Array) -> Array:
    return x._value if isinstance(x, Tensor) else x
