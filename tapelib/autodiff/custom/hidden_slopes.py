"""Finding a rule whose slope was computed where no recorder could follow.

Such a slope gives the right first derivative, and passes for a constant in the second. A constant
is also what the slope of a linear function is, so only another point can tell the two apart.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.autodiff.custom.custom_op import CustomOp
from tapelib.autodiff.custom.fingerprints import FingerprintingTape
from tapelib.autodiff.custom.linearity import filled
from tapelib.autodiff.reverse.backward import backward
from tapelib.autodiff.tape import Tape
from tapelib.autodiff.user_state.past import Past
from tapelib.core.chain import EMPTY
from tapelib.core.dispatch import unpack
from tapelib.core.keys import BORROWED, Key, Keys
from tapelib.core.op import Array, Op, Params, Values
from tapelib.core.opaque import contents
from tapelib.core.operands import is_inexact, is_numeric
from tapelib.core.storage import ensure_key
from tapelib.core.tensor import Tensor, wrap
from tapelib.core.variable import Variable
from tapelib.ops.arrays.indexing import write_part
from tapelib.plumbing import nest


class _Nearby(FingerprintingTape):
    """Follows the inputs of a call at another point. Variables among them read as moved too."""

    def __init__(self, moved: dict[int, Tensor]) -> None:
        super().__init__()
        self.moved = moved

    def read_variable(self, variable: Variable, snapshot: Tensor) -> Tensor:
        moved = self.moved.get(id(variable), snapshot)
        return wrap(moved._value, moved._key)

    def print_of_op(self, op: Op, keys: Keys, values: Values, params: Params, out: Key) -> int:
        # A write may have reused a constant's memory, which then holds the value too. So may an
        # addition to the zeros that a cotangent starts as.
        is_overwritten = op.reach == "write" or (op.reach == "add" and keys[1] is BORROWED)
        if (
            is_overwritten
            and type(values[1]) is np.ndarray
            and not (keys[1] and self.tracks(keys[1]))
        ):
            values = (values[0], write_part(0, values[1], *params[:-1], False))
        return super().print_of_op(op, keys, values, params, out)

    def print_of(self, value: Any, key: Key | None) -> int:
        # A mask or an index is constant between its jumps.
        is_discrete = hasattr(value, "dtype") and not is_inexact(value)
        return 0 if is_discrete else super().print_of(value, key)


def constants_move(
    call: Callable[[Any], Any], args: Any, inputs: list[Any], places: list[int], function: Any
) -> bool:
    """Whether the rule of `call(args)` uses other constants when the inputs at `places` move.

    The `inputs` begin with the numeric leaves of `args`.
    """

    def fingerprint(to_scale: bool) -> list[int]:
        moved = {id(inputs[n]): wrap(_moved(contents(inputs[n]._value), to_scale)) for n in places}
        outer, inner = _Nearby(moved), Tape()
        keys = [ensure_key(x) for x in moved.values()]
        for number, key in enumerate(keys):
            outer.watch(key)
            inner.watch(key)
            outer.set_print(key, number)
        outer.enter()
        inner.enter()
        given = (x if isinstance(x, Variable) else moved.get(id(x), x) for x in inputs)
        returned = call(nest.map_leaves(lambda x: next(given) if is_numeric(x) else x, args))
        outputs = [y._key for y in nest.leaves(returned) if isinstance(y, Tensor) and y._key]
        inner.exit()
        gradients = backward(inner.entries(), [(y, _seed(y)) for y in outputs], keys)
        return [outer.print_of(*unpack(g)) for g in gradients if g is not None]

    def rehearsed(to_scale: bool) -> list[int]:
        with Past.rehearsal(function), np.errstate(all="ignore"):
            return EMPTY.run(fingerprint, to_scale)

    try:
        return rehearsed(True) != rehearsed(False)
    except Exception:  # The user did not ask for these points, which the function may refuse.
        return True


def _moved(x: Array, to_scale: bool) -> Array:
    """Away from zero, by enough to change even a stationary slope: in units of x, or of 1."""
    scale = np.where(x == 0, 1, abs(x)) if to_scale else 2 * np.maximum(abs(x), 1)
    step = 4 * np.sqrt(np.finfo(x.dtype).eps) * np.where(np.real(x) < 0, -scale, scale)
    return np.asarray(x + step, x.dtype)[()]


def _seed(like: Key) -> Tensor:
    return filled(like, np.random.default_rng(0).uniform(1, 2, like.shape))


def is_frozen_slope(op: CustomOp, inputs: list[Tensor], outputs: list[Array]) -> bool:
    """For results that cannot be computed again: whether a rule uses plain numbers and no tensor,
    although its function is not linear. A linear one has ⟨seeds, outputs⟩ = ⟨rule(seeds), inputs⟩.
    """
    tape = Tape()
    tape.watch(*op.past.tensor_keys())
    seeds = [_seed(Key(y.shape, y.dtype)) for y in outputs]
    with op.rehearsal():
        gradients = EMPTY.run(tape.around, op.vjp, seeds, ())
    if any(g is not None and g._key and tape.tracks(g._key) for g in gradients):
        return False
    pairs = [*zip(seeds, outputs, strict=True)]
    pairs += [(g, -unpack(x)[0]) for g, x in zip(gradients, inputs, strict=True) if g is not None]
    terms = [np.real(np.conj(contents(g._value)) * contents(x)) for g, x in pairs]
    eps = max(np.finfo(y.dtype).eps for y in outputs if is_inexact(y))
    return bool(abs(sum(map(np.sum, terms))) > np.sqrt(eps) * sum(np.sum(abs(x)) for x in terms))
