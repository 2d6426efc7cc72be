"""Looking inside a function: the results of its ops, and the rounding error that they add up to."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from tapelib.autodiff.reverse.backward import backward
from tapelib.autodiff.tape import Tape
from tapelib.autodiff.user_state.body_scope import BodyScope
from tapelib.core.chain import Chain, Recorder, current
from tapelib.core.keys import Key, Keys
from tapelib.core.op import Array, Op, Params, Values
from tapelib.core.operands import is_inexact
from tapelib.core.storage import ensure_key
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import TapelibError
from tapelib.numpy._dispatch.names import op_name
from tapelib.ops.arrays import shapes
from tapelib.plumbing.frames import Line, user_line
from tapelib.testing.packing import Packing, Vector
from tapelib.testing.subject import BlackBox, FlatFunction, Subject, unit


class SeenOp(NamedTuple):
    op: Op
    line: Line
    # Copies, since a later write may reuse a result's memory; and the keys of the originals.
    results: list[Tensor]
    keys: list[Key]
    # The operands that carry no derivative.
    constants: list[Array]


class _Onlooker(Recorder):
    needs_each_op = True

    def __init__(self) -> None:
        super().__init__()
        self.ops: list[SeenOp] = []

    def record(
        self, outer: Chain, op: Op, keys: Keys, values: Values, params: Params, out: Any
    ) -> None:
        constant = [key is None or not self.tracks(key) for key in keys]
        if all(constant):
            return
        outs = out if op.several_outputs else (out,)
        out_keys = self.file_outputs(op, out)
        # The body of a function with a rule of its own does not make its derivative.
        if not any(isinstance(handler, BodyScope) for handler in current().handlers):
            copies = [outer.run(shapes.copy, part, "C") for part in filter(is_inexact, outs)]
            constants = [np.array(x) for x, flag in zip(values, constant, strict=True) if flag]
            self.ops.append(SeenOp(op, user_line(), copies, out_keys, constants))


def _look_inside(f: FlatFunction, *tensors: Tensor) -> tuple[list[Array], list[SeenOp]]:
    """What `f` returns, and its ops on values that come from `tensors`."""
    onlooker = _Onlooker()
    for key in map(ensure_key, tensors):
        onlooker.enrol(key)
        onlooker.file(key, True)
    return onlooker.around(f, *tensors), onlooker.ops


def ops_at(subject: Subject, point: Vector | None = None) -> list[SeenOp]:
    """The ops that run at the subject's own point, or at another."""
    if isinstance(subject, BlackBox):
        return []
    arrays = subject.inputs.arrays(subject.point if point is None else point)
    return _look_inside(subject.f, *map(wrap, arrays))[1]


def first_ops(subject: Subject, count: int | None = None) -> Subject:
    """The subject whose outputs are the results of the first ops of this one."""

    def results(*tensors: Tensor) -> list[Array]:
        _, ops = _look_inside(subject.f, *tensors)
        return [result for seen in ops[:count] for result in seen.results]

    ops = ops_at(subject)[:count]
    examples = [result for seen in ops for result in seen.results]
    names = [f"{op_name(seen.op)} ({seen.line})" for seen in ops for _ in seen.results]
    return Subject(results, subject.inputs, Packing(examples, names), subject.rtol)


def rounding_error(subject: Subject, output: int) -> float:
    """A bound on the rounding error of one output: that of each op, times its influence.

    The samples of `log(1 + exp(x))` near -50 are all exactly zero, and show no sign of an error.
    """
    own = float(spacing(subject.centre[output], subject.precision, isinstance(subject, BlackBox)))
    if isinstance(subject, BlackBox):
        return own
    tape, tensors = Tape(), list(map(wrap, subject.inputs.arrays(subject.point)))
    for tensor in tensors:
        tape.watch(ensure_key(tensor))
    # A rule that cannot be differentiated leaves only the evidence of the samples.
    with contextlib.suppress(TapelibError):
        outputs, ops = tape.around(_look_inside, subject.f, *tensors)
        weights = subject.outputs.arrays(unit(output, len(subject.centre)))
        seeds = [(ensure_key(y), wrap(w)) for y, w in zip(outputs, weights, strict=True)]
        keys = [key for seen in ops for key in seen.keys]
        influences = iter(backward(tape.entries(), seeds, keys))
        for seen in ops:
            for result, influence in zip(seen.results, influences, strict=False):
                if influence is not None:
                    precision = float(np.finfo(result.dtype).eps)
                    error = spacing(result._value, precision, seen.op.custom)
                    # For complex numbers, NumPy computes log1p(z) as log(1 + z).
                    error += precision * ((seen.op.name, result.dtype.kind) == ("log1p", "c"))
                    own += float(np.nansum(np.abs(influence._value) * error))
    return own


def spacing(values: Array, precision: float, opaque: bool) -> Array:
    """The rounding error of results. Those of `opaque` code may be what a cancellation left."""
    error = precision * np.abs(values).astype(float) + (1e-322 if precision < 1e-10 else 1e-44)
    if not opaque:
        return error
    # Such a number ends in zero bits. Its last one bit tells the size of what cancelled, which is
    # taken to be 1 at most.
    mantissa, exponent = np.frexp(np.nan_to_num(np.real(values).astype(float)))
    bits = np.ldexp(mantissa, 53).astype(np.int64)
    last_bit = np.where(bits, np.ldexp(bits & -bits, exponent - 53), np.inf)
    return np.maximum(error, np.minimum(2 * last_bit, precision))
