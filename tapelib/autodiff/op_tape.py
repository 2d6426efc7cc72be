"""A read-only view of a tape's entries, for people to look at."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tapelib.autodiff.arguments import derivative_like
from tapelib.autodiff.backward import backward
from tapelib.autodiff.tape import Entry
from tapelib.core.chain import EMPTY
from tapelib.core.keys import BORROWED, Key, Shape
from tapelib.core.tensor import Tensor


class OpTapeEntry(NamedTuple):
    """A recorded op: its `op_type`, `input_ids`, `output_ids`, `output_shapes` and `output_dtypes`.

    An input that no recorder has ever tracked, such as a number, has None for an id.
    `backward_function` takes a gradient for each output, and gives a gradient or None for each
    input. It is not recorded.
    """

    op_type: str
    input_ids: tuple[int | None, ...]
    output_ids: tuple[int, ...]
    output_shapes: tuple[Shape, ...]
    output_dtypes: tuple[np.dtype[Any], ...]
    backward_function: Callable[..., list[Tensor | None]]


class OpTape(Mapping[int, OpTapeEntry]):
    def __init__(self, entries: dict[int, Entry]) -> None:
        self._entries = entries

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[int]:
        return iter(list(self._entries))

    def __getitem__(self, op_id: int) -> OpTapeEntry:
        op, steps, keys, saved, *outputs = self._entries[op_id]
        ids, shapes, dtypes = outputs if op.several_outputs else [(part,) for part in outputs]

        def backward_function(*gradients: Any) -> list[Tensor | None]:
            # A walk over this one entry. New keys keep the two inputs of x * x apart.
            inputs = [key and Key(key.shape, key.dtype) for key in keys]
            outs = list(map(Key, shapes, dtypes))
            seeds = [
                (out, derivative_like(gradient, out, "A gradient", "its output"))
                for out, gradient in zip(outs, gradients, strict=True)
            ]
            out_id = tuple(out.id for out in outs) if op.several_outputs else outs[0].id
            entry = (op, steps, inputs, saved, out_id, outputs[1], outputs[2])
            return EMPTY.run(backward, [entry], seeds, inputs)

        input_ids = tuple(None if key is None or key is BORROWED else key.id for key in keys)
        return OpTapeEntry(op.name, input_ids, ids, shapes, dtypes, backward_function)
