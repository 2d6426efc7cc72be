"""Reading a tape's entries, whether their ops have one output or several."""

from typing import Any

from tapelib.autodiff.tape import Entry, output_ids
from tapelib.core.keys import Key
from tapelib.core.op import Op


def listed(op: Op, outputs: Any) -> list[Any]:
    return list(outputs) if op.several_outputs else [outputs]


def first_id(entry: Entry) -> int:
    return output_ids(entry)[0]


def output_likes(entry: Entry) -> list[Key]:
    """New keys with the shapes and dtypes of its outputs."""
    return list(map(Key, listed(entry[0], entry[5]), listed(entry[0], entry[6])))


def tracked_inputs(entry: Entry) -> dict[int, Key]:
    """The keys of the inputs that it has a rule for, by their positions."""
    keys: Any = entry[2]
    return {position: keys[position] for position, _ in entry[1]}


def tracked_in(entry: Entry) -> list[bool]:
    positions = tracked_inputs(entry)
    return [position in positions for position in range(len(entry[2]))]
