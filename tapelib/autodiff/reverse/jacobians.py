"""Jacobians from a tape: a backward walk that carries many rows at once."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np

from tapelib.autodiff.batching.batcher import Batcher
from tapelib.autodiff.limits.entries import Gradients, Seeds
from tapelib.autodiff.reverse.backward import backward
from tapelib.autodiff.reverse.diagonals import rows_of_diagonal, without_elementwise_end
from tapelib.autodiff.reverse.latecomers import Backdrop
from tapelib.autodiff.tape import Entry, output_ids, tracked_inputs
from tapelib.core.chain import current
from tapelib.core.devices import devices, placed_in
from tapelib.core.keys import Key, Keys, Shape
from tapelib.core.op import Array
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import NoRuleError, PlacementError
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.indexing import read_part

# About how many elements the derivatives of one chunk of rows or columns may take up together.
CHUNK_ELEMENTS = 1 << 22


def size_of(shape: Shape) -> int:
    if None in shape:
        raise PlacementError(
            "A Jacobian cannot be taken through a parallel Tensor whose components differ in "
            "length. Take it on each component, with device.start_execute or device.unpack."
        )
    return math.prod(shape)


def batched_backward(entries: list[Entry], seeds: Seeds, sources: Keys) -> Gradients:
    """`backward` for seeds, and so for results, that have one more axis in front."""
    batcher = Batcher(len(seeds[0][1]))
    examples = [(key, batcher.example(seed)) for key, seed in seeds]
    results = batcher.run(backward, list(entries), examples, sources)
    return [None if result is None else batcher.whole(result) for result in results]


def rows_at_once(entries: list[Entry], targets: Sequence[Key], sources: Keys) -> int:
    """How many rows fit into a chunk, given the most cotangents that a walk holds at one time."""
    kept = {key.id for key in sources if key is not None}
    sizes = {key.id: size_of(key.shape) for key in targets}
    peak = live = sum(sizes.values())
    for entry in reversed(entries):
        for key in tracked_inputs(entry).values():
            if key.id not in sizes:
                sizes[key.id] = size = size_of(key.shape)
                live += size
        for tensor_id in output_ids(entry):
            size = sizes.get(tensor_id, 0)
            # A rule's temporaries are about as large as the cotangent that it is given.
            peak = max(peak, live + 2 * size + 3 * entry[0].working_size)
            live -= 0 if tensor_id in kept else size
    return max(1, CHUNK_ELEMENTS // max(peak, 1))


def unit_vectors(
    likes: Sequence[Key], start: int, stop: int, batch_axes: int = 0
) -> list[tuple[Key, Any]]:
    """Rows `start:stop` of the identity over the elements of all `likes`, cut into their shapes.

    Those that would get only zeros are left out. The first `batch_axes` axes are all ones.
    """
    parts, offset = [], 0
    for like in likes:
        batch, size = math.prod(like.shape[:batch_axes]), math.prod(like.shape[batch_axes:])
        first, last = max(start, offset), min(stop, offset + size)
        if first < last:
            part, rows = np.zeros((stop - start, *like.shape), like.dtype), np.arange(first, last)
            part.reshape(stop - start, batch, size)[rows - start, :, rows - offset] = 1
            parts.append((like, part))
        offset += size
    return parts


def refuse_to_mix_components(seeded: Iterable[Tensor], found: Iterable[Tensor], mode: str) -> None:
    """One seed for all the components of a parallel tensor gives the sum of their blocks."""

    def is_parallel(x: Tensor) -> bool:
        return (placed := placed_in(x._value)) is not None and placed.hidden

    if any(map(is_parallel, seeded)) and not all(map(is_parallel, found)):
        raise NoRuleError(
            f"In {mode} mode, this Jacobian would add up the blocks of a parallel tensor's "
            "components. Use tl.jacobian in the other mode, or unpack the tensor."
        )


# For the blocks of each row of one target by the same row of the sources: whether one seed may
# serve all the rows. None stands for whole Jacobians.
Rows = Literal["together", "in turn", None]
# What makes a seed of an array.
Seeding = Callable[[Array], Tensor]


def jacobians(
    entries: list[Entry], targets: Sequence[Key], sources: Keys, rows: Rows = None
) -> list[Gradients]:
    """The derivative of each target by each source, or None if no target depends on that source."""

    def by_components(target: Key) -> Gradients:
        def own(seed: Seeding) -> Gradients:
            return _blocks(entries, [target], sources, rows, seed)[0]

        components = devices().components_in_turn(entries, target, sources)
        return in_turn(components, lambda mine: own(mine.__mul__)) if components else own(wrap)

    if any(devices().components_in_turn(entries, y, sources) for y in targets):
        blocks = list(map(by_components, targets))
    else:
        blocks = _blocks(entries, targets, sources, rows, wrap)
    marked = Backdrop(targets).marked
    return [list(map(marked, row)) for row in blocks]


def in_turn(components: list[Tensor], compute: Callable[[Tensor], Gradients]) -> Gradients:
    """Where a collective joins the components of a parallel tensor, each needs its own seeds."""
    found: list[Any] = []
    for is_mine in components:
        own = compute(is_mine)
        pairs: Any = zip(own, found or own, strict=True)
        found = [new if new is None else np.where(is_mine, new, old) for new, old in pairs]
    return found


def _blocks(
    entries: list[Entry], targets: Sequence[Key], sources: Keys, rows: Rows, seed: Seeding
) -> list[Gradients]:
    batch_axes = int(rows == "together")
    if len(targets) == 1 and not targets[0].shape and targets[0].dtype.kind == "f":
        return [backward(list(entries), [(targets[0], seed(targets[0].dtype.type(1)))], sources)]
    sizes = [size_of(target.shape[batch_axes:]) for target in targets]
    count = sum(sizes)

    diagonals: list[tuple[Key, Array]] = []
    on_devices = devices().met_by(entries, [], [*targets, *sources])
    is_one_real_array = len(targets) == 1 and count > 1 and targets[0].dtype.kind == "f"
    if is_one_real_array and not (batch_axes or current().handlers or on_devices):
        entries, diagonals = without_elementwise_end(entries, targets[0], sources)

    def walk(start: int, stop: int, unit: complex) -> Gradients:
        units = (
            [(key, rows_of_diagonal(diagonal, start, stop)) for key, diagonal in diagonals]
            or unit_vectors(targets, start, stop, batch_axes)
            # Without any rows there is still one walk, to learn which sources are connected.
            or [(key, np.zeros((1, *key.shape), key.dtype)) for key in targets]
        )
        seeds = [(key, part if unit == 1 else unit * part) for key, part in units]
        seeds = [(key, part) for key, part in seeds if part.dtype == key.dtype]
        if seeds and len(seeds[0][1]) > 1:
            return batched_backward(entries, [(key, seed(part)) for key, part in seeds], sources)
        results = backward(list(entries), [(key, seed(part[0])) for key, part in seeds], sources)
        return [None if g is None else shapes.reshape(g, (1, *g.shape)) for g in results]

    def chunk(start: int, stop: int) -> Gradients:
        parts = walk(start, stop, 1)
        if all(target.dtype.kind != "c" for target in targets):
            return parts
        # For a real source, the seed 1 finds the derivative of the real part only.
        return [
            real if real is None or imag is None or real.dtype.kind == "c" else real + 1j * imag
            for real, imag in zip(parts, walk(start, stop, 1j), strict=True)
        ]

    def own_rows(start: int, stop: int) -> Gradients:
        """Of each element's gradient, only the row that the element is in."""
        own = (np.arange(stop - start), np.arange(start, stop) // math.prod(targets[0].shape[1:]))
        return [g if g is None else read_part(g, None, own, False) for g in chunk(start, stop)]

    seeded = [key for key, _ in diagonals] or targets
    step = rows_at_once(entries, seeded, sources) if count > 1 else 1
    bounds = [(start, min(start + step, count)) for start in range(0, count or 1, step)]
    chunks = [(own_rows if rows == "in turn" else chunk)(*pair) for pair in bounds]
    lengths = [stop - start for start, stop in bounds]
    tables = [joined_chunks(parts, lengths) for parts in zip(*chunks, strict=True)]
    return [
        [None if t is None else _block(t, first, target.shape, batch_axes) for t in tables]
        for target, first in zip(targets, itertools.accumulate([0, *sizes]), strict=False)
    ]


def joined_chunks(chunks: Sequence[Tensor | None], lengths: Sequence[int]) -> Tensor | None:
    """The chunks one after the other, with zeros for those that are None, unless all are."""
    example = next((chunk for chunk in chunks if chunk is not None), None)
    if example is None or len(chunks) == 1:
        return example
    filled = [
        np.zeros((length, *example.shape[1:]), example.dtype) if chunk is None else chunk
        for chunk, length in zip(chunks, lengths, strict=True)
    ]
    return shapes.concatenate(filled, 0)


def rows_of(table: Array, first: int, count: int) -> Array:
    whole = count == len(table)
    return table if whole else read_part(table, None, slice(first, first + count), False)


def _block(table: Tensor, first: int, target: Shape, batch_axes: int) -> Tensor:
    block = rows_of(table, first, math.prod(target[batch_axes:]))
    if batch_axes:
        block = shapes.transpose(block, (1, 0, *range(2, block.ndim)))
    shape = (*target, *table.shape[1 + batch_axes :])
    if not shape:
        return read_part(block, None, 0, False)
    return block if block.shape == shape else shapes.reshape(block, shape)
