"""Finding runs of elementwise ops on large arrays, on a tape or in a graph, to go by blocks."""

from collections.abc import Collection, Iterable
from typing import Generic, NamedTuple, TypeVar

from tapelib.core.keys import Shape

Item = TypeVar("Item")


class Member(NamedTuple, Generic[Item]):
    """An op, with the ids of its values."""

    item: Item
    inputs: Collection[int]
    outputs: Collection[int]
    # That of its arrays, if it can go by blocks.
    shape: Shape | None
    has_effects: bool


def with_runs(members: Iterable[Member[Item]], longest: float = float("inf")) -> list[list[Item]]:
    """The items in an order in which they can still run, each by itself or as part of a run."""
    ordered: list[list[Item]] = []
    run: list[Member[Item]] = []
    # The other items that have to wait for the run, and the values of each kind.
    waiting: list[list[Item]] = []
    in_run, late = set[int](), set[int]()

    def close() -> None:
        ordered.extend(filter(None, [[member.item for member in run], *waiting]))
        for collection in (run, waiting, in_run, late):
            collection.clear()

    for member in members:
        item, inputs, outputs, shape, has_effects = member
        fits = not run or (shape == run[0].shape and late.isdisjoint(inputs) and len(run) < longest)
        if has_effects or (shape and not fits):
            close()
        if shape:
            run.append(member)
            in_run.update(outputs)
        elif in_run.isdisjoint(inputs) and late.isdisjoint(inputs):
            ordered.append([item])
        else:
            waiting.append([item])
            late.update(outputs)
    close()
    return ordered
