"""The structure of one run: its ops, shapes and indices, without the numbers that they worked on.

Two runs with equal signatures have the same pattern.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tapelib.autodiff.reverse.fast_tape import FastTape
from tapelib.autodiff.tape import Entry, Tape, output_ids
from tapelib.core.keys import Key, Shape
from tapelib.core.op import Op, Params, Saved
from tapelib.core.storage import ensure_key
from tapelib.core.tensor import Tensor, wrap


class DetailedTape(FastTape):
    needs_each_op = True


class TapedOp(NamedTuple):
    op: Op
    params: Params
    # The number of each operand that depends on the inputs, and None for the others.
    operands: tuple[int | None, ...]
    # None for a constant that the tape has not kept.
    shapes: tuple[Shape | None, ...]
    out_shapes: tuple[Shape, ...]
    out_dtypes: tuple[np.dtype[Any], ...]
    # For a custom op, the structure of its reverse rule, if that could be recorded.
    rule: "Structure | None"


class Structure(NamedTuple):
    """Values are numbered as they appear: the inputs, and then the outputs of each step."""

    inputs: tuple[tuple[Shape, np.dtype[Any]], ...]
    steps: list[TapedOp]
    outputs: tuple[tuple[Shape, int | None], ...]

    def signature(self) -> Any:
        """Something to compare with `==`, which holds on to none of the user's objects."""
        steps = [
            (
                # Each call of a function with custom rules makes a new op.
                None if step.op.custom else step.op,
                step.params and _comparable(step.params),
                step[2:-1],
                step.rule and step.rule.signature(),
            )
            for step in self.steps
        ]
        return self.inputs, self.outputs, steps


def _comparable(param: Any) -> Any:
    if isinstance(param, (tuple, list)):
        return tuple(map(_comparable, param))
    if isinstance(param, np.ndarray):
        return param.shape, param.dtype.str, param.tobytes()
    # A dtype compares equal to None, and to text that names it.
    return (param.str,) if isinstance(param, np.dtype) else param


def entries_for(tape: Tape, inputs: Sequence[Key], outputs: Sequence[Tensor]) -> list[Entry]:
    targets = [y._key for y in outputs if y._key is not None]
    return tape.entries_between(targets, {key.id for key in inputs})


def structure_of(
    entries: list[Entry], inputs: Sequence[Key], outputs: Sequence[Tensor], read_rules: bool
) -> Structure:
    numbers = {key.id: number for number, key in enumerate(inputs)}
    steps = []
    op: Any
    for entry in entries:
        op, _, keys, saved, _, shapes, dtypes = entry
        if op.monitor is not None:
            op = op.original
        if not op.several_outputs:
            shapes, dtypes = (shapes,), (dtypes,)
        first_operand = 1 + op.param_count
        operands = tuple([None if key is None else numbers.get(key.id) for key in keys])
        operand_shapes = [
            key.shape
            if key and number is not None
            else None
            if value is None
            else getattr(value, "shape", ())
            for key, number, value in zip(keys, operands, saved[first_operand:], strict=True)
        ]
        rule = _rule_of(op, saved, shapes, dtypes) if op.custom and read_rules else None
        params = saved[1:first_operand]
        steps.append(TapedOp(op, params, operands, tuple(operand_shapes), shapes, dtypes, rule))
        for tensor_id in output_ids(entry):
            numbers[tensor_id] = len(numbers)
    return Structure(
        tuple((key.shape, key.dtype) for key in inputs),
        steps,
        tuple((y.shape, None if y._key is None else numbers.get(y._key.id)) for y in outputs),
    )


def _rule_of(op: Op, saved: Saved, shapes: Any, dtypes: Any) -> Structure | None:
    """What a custom op's reverse rule does with its cotangents.

    The rule may branch on the op's values, so this is recorded anew for each call.
    """
    # With a single result there is little to gain, and a loop may make many such calls.
    if op.common is None or sum(map(math.prod, shapes)) <= 1:
        return None
    dummies = [wrap(np.ones(*like)[()]) for like in zip(shapes, dtypes, strict=True)]
    keys = list(map(ensure_key, dummies))
    tape = DetailedTape()
    for key in keys:
        tape.watch(key)
    try:
        with np.errstate(all="ignore"):
            gradients = tape.around(op.common, dummies, saved)
    except Exception:
        # Code for plain arrays fails on a tracked tensor in any number of ways.
        return None
    outputs = [wrap(np.zeros(0)) if g is None else g for g in gradients]
    # The rule of a linear op may well call that op, so rules within it are not read.
    return structure_of(entries_for(tape, keys, outputs), keys, outputs, read_rules=False)
