"""Read-only views of a tape, by ids, for people to look at."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar
from weakref import ref

import numpy as np

from tapelib.autodiff.arguments import derivative_like
from tapelib.autodiff.reverse.backward import backward
from tapelib.autodiff.tape import Tape, output_ids
from tapelib.core.chain import EMPTY
from tapelib.core.keys import BORROWED, Key, Shape
from tapelib.core.tensor import Tensor

Item = TypeVar("Item")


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


class _ById(Mapping[int, Item]):
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._keys: dict[int, ref[Key]] = {}

    def _id_for(self, key: Key) -> int | None:
        raise NotImplementedError

    def _present_keys(self) -> dict[int, ref[Key]]:
        pairs = [(self._id_for(key), ref(key)) for key in self._tape.tracked_keys()]
        self._keys = {number: key for number, key in pairs if number is not None}
        return self._keys

    def __len__(self) -> int:
        return len(self._present_keys())

    def __iter__(self) -> Iterator[int]:
        return iter(self._present_keys())

    def _key(self, number: int) -> Key:
        key = (self._keys.get(number) or self._present_keys()[number])()
        if key is None or not self._tape.tracks(key):
            raise KeyError(number)
        return key

    def _op_id(self, key: Key) -> int | None:
        entry = self._tape.entry_of(key)
        return None if entry is None else output_ids(entry)[0]


class TensorTape(_ById[int]):
    def _id_for(self, key: Key) -> int:
        return key.id

    def __getitem__(self, tensor_id: int) -> int:
        op_id = self._op_id(self._key(tensor_id))
        return -1 if op_id is None else op_id


class OpTape(_ById[OpTapeEntry]):
    def _id_for(self, key: Key) -> int | None:
        return self._op_id(key)

    def __getitem__(self, op_id: int) -> OpTapeEntry:
        if (recorded := self._tape.entry_of(self._key(op_id))) is None:
            raise KeyError(op_id)
        op, steps, keys, saved, *outputs = recorded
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
