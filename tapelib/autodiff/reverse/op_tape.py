"""Read-only views of a tape, by ids, for people to look at."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar
from weakref import ref

import numpy as np

from tapelib.autodiff.arguments import derivative_like
from tapelib.autodiff.reverse.backward import backward
from tapelib.autodiff.tape import Tape, first_id, listed, output_likes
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
    """`item_for` each key that the tape tracks, under `id_for` that key unless that is None."""

    def __init__(
        self, tape: Tape, id_for: Callable[[Key], int | None], item_for: Callable[[Any], Item]
    ) -> None:
        self._tape, self._id_for, self._item_for = tape, id_for, item_for
        self._keys: dict[int, ref[Key]] = {}

    def _present_keys(self) -> dict[int, ref[Key]]:
        pairs = [(self._id_for(key), ref(key)) for key in self._tape.tracked_keys()]
        self._keys = {number: key for number, key in pairs if number is not None}
        return self._keys

    def __len__(self) -> int:
        return len(self._present_keys())

    def __iter__(self) -> Iterator[int]:
        return iter(self._present_keys())

    def __getitem__(self, number: int) -> Item:
        key = (self._keys.get(number) or self._present_keys()[number])()
        if key is None or not self._tape.tracks(key) or self._id_for(key) is None:
            raise KeyError(number)
        return self._item_for(key)


def views_of(tape: Tape) -> tuple[Mapping[int, int], Mapping[int, OpTapeEntry]]:
    """By each tensor's id that of its op, or -1, and by each op's id its entry."""

    def op_id(key: Key, default: Any = None) -> Any:
        entry = tape.entry_of(key)
        return default if entry is None else first_id(entry)

    tensors = _ById(tape, lambda key: key.id, lambda key: op_id(key, -1))
    return tensors, _ById(tape, op_id, lambda key: _described(tape.entry_of(key)))


def _described(entry: Any) -> OpTapeEntry:
    op, steps, keys, saved, _, shapes, dtypes = entry

    def backward_function(*gradients: Any) -> list[Tensor | None]:
        # A walk over this one entry. New keys keep the two inputs of x * x apart.
        inputs, outs = [key and Key(key.shape, key.dtype) for key in keys], output_likes(entry)
        seeds = [
            (out, derivative_like(gradient, out, "A gradient", "its output"))
            for out, gradient in zip(outs, gradients, strict=True)
        ]
        out_id = tuple(out.id for out in outs) if op.several_outputs else outs[0].id
        renamed = (op, steps, inputs, saved, out_id, shapes, dtypes)
        return EMPTY.run(backward, [renamed], seeds, inputs)

    input_ids = tuple(None if key is None or key is BORROWED else key.id for key in keys)
    ids, all_shapes, all_dtypes = (tuple(listed(op, part)) for part in entry[4:])
    return OpTapeEntry(op.name, input_ids, ids, all_shapes, all_dtypes, backward_function)
