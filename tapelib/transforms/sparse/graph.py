"""The graph of which element is computed from which, and the pattern that follows from it.

Carrying a set of inputs forward with each element takes n² for `sum(x / sum(x))` or for a loop
that keeps a total, and carrying sets of outputs backward has such cases too. So the inner nodes
are eliminated in whatever order is cheap: each joins its readers straight to what it reads.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tapelib.core.keys import Shape
from tapelib.errors import InvalidValueError
from tapelib.plumbing import forking

Numbers = NDArray[Any]

MOST_ENTRIES = 30_000_000
# About how many edges one round of eliminations may make, which bounds its temporaries.
_ROUND = 1 << 22
_SAMPLED_ROWS = 31


class Pattern(NamedTuple):
    """The places of a matrix's entries, each once, in C order."""

    shape: tuple[int, int]
    rows: Numbers
    columns: Numbers


def check_size(entries: int) -> None:
    if entries > MOST_ENTRIES:
        raise InvalidValueError(
            f"This derivative is too dense: its pattern takes more than the limit of "
            f"{MOST_ENTRIES:,} entries. A sum, mean or cumsum that feeds every output, a matrix "
            "product, an FFT or a custom rule can make every output depend on every input. If "
            "most of those entries are in fact zero, pass the pattern as sparsity=. Otherwise use "
            "products with vectors: tl.jvp, tl.vjp or tl.hvp."
        )


class ElementGraph:
    """Node 0 stands for no dependence. The inputs come next, and the outputs are the last nodes."""

    def __init__(self) -> None:
        self.size = 1
        # The lengths of runs of nodes among which there are no edges.
        self._layers = [1]
        self._readers: list[Numbers] = [np.zeros(0, np.intp)]
        self._read: list[Numbers] = [np.zeros(0, np.intp)]

    def nodes(self, shape: Shape, chained: bool = False) -> Numbers:
        """New nodes. They may be linked to each other only if `chained`."""
        count = math.prod(shape)
        self.size += count
        self._layers += [1] * count if chained else [count]
        return np.arange(self.size - count, self.size).reshape(shape)

    def link(self, readers: Numbers, read: Numbers) -> None:
        if readers.shape != read.shape:
            readers, read = np.broadcast_arrays(readers, read)
        self._readers.append(readers.flatten())
        self._read.append(read.flatten())

    def add_reversed(self, other: "ElementGraph") -> int:
        """Take in another graph with its edges turned round, and return the shift of its nodes."""
        offset = self.size
        self.size += other.size
        self._layers += other._layers
        readers, read = np.concatenate(other._readers), np.concatenate(other._read)
        self.link(read[read != 0] + offset, readers[read != 0] + offset)
        return offset

    def pattern(self, outputs: int, inputs: int) -> Pattern:
        """Which outputs have a path to which inputs. This uses the graph up."""
        readers, read = np.concatenate(self._readers), np.concatenate(self._read)
        self._readers, self._read = [], []
        readers, read = _edges((readers * self.size + read)[read != 0], self.size)
        if outputs * inputs > MOST_ENTRIES:
            check_size(_least_entries(readers, read, self.size, outputs, inputs))
        # With ties broken at random, a chain of any length goes in a logarithmic number of rounds.
        # They are broken by layers, so that the nodes of one op can all go in the same round.
        ties = np.repeat(np.random.default_rng(0).random(len(self._layers)), self._layers)
        initial, found = len(readers), [np.zeros(0, np.intp)]
        while True:
            size = len(ties)
            done = (readers >= size - outputs) & (read <= inputs)
            found.append((readers[done] - (size - outputs)) * inputs + read[done] - 1)
            if sum(map(len, found)) > MOST_ENTRIES:
                found = [_distinct(np.concatenate(found))]
                check_size(len(found[0]))
            if done.all():
                return Pattern((outputs, inputs), *_edges(np.concatenate(found), inputs))
            inner = slice(1 + inputs, size - outputs)
            readers, read, ties = _eliminate(readers[~done], read[~done], ties, inner)
            check_size(len(readers) - initial)


def _distinct(codes: Numbers) -> Numbers:
    # np.unique hashes before it sorts, and takes many times as long.
    codes.sort()
    first = np.ones(len(codes), bool)
    first[1:] = codes[1:] != codes[:-1]
    return codes[first]


def _edges(codes: Numbers, base: int) -> tuple[Numbers, Numbers]:
    """The distinct pairs among `first * base + second`, sorted."""
    codes = _distinct(codes)
    firsts = codes // max(base, 1)
    return firsts, codes - firsts * base


def _least_entries(readers: Numbers, read: Numbers, size: int, outputs: int, inputs: int) -> int:
    """A low estimate from a few rows, which shows a dense matrix before any of it is made."""
    with forking.importing():
        from scipy.sparse import csgraph, csr_array

    starts = np.concatenate([[0], np.cumsum(np.bincount(readers, minlength=size))])
    arrays = (np.ones(len(read)), read.astype(np.int32), starts.astype(np.int32))
    matrix = csr_array(arrays, shape=(size, size))
    lengths = [
        np.count_nonzero(csgraph.breadth_first_order(matrix, node, True, False) <= inputs)
        for node in np.random.default_rng(0).integers(size - outputs, size, _SAMPLED_ROWS)
    ]
    # If k of the samples are this long, then all but certainly so is this share of all the rows.
    shares = (np.arange(_SAMPLED_ROWS, 0, -1) - 4) / (3 * _SAMPLED_ROWS)
    return int(np.max(np.sort(lengths) * shares) * outputs)


def _eliminate(
    readers: Numbers, read: Numbers, ties: Numbers, inner: slice
) -> tuple[Numbers, Numbers, Numbers]:
    """Remove inner nodes that are cheaper than their neighbours, and number the others anew."""
    size = len(ties)
    fan_in = np.bincount(readers, minlength=size)
    costs = fan_in * np.bincount(read, minlength=size)
    # Only the order of magnitude counts, or costs that rise along a chain would let one node go
    # in each round.
    ranks = np.full(size, np.inf)
    ranks[inner] = np.frexp(costs[inner])[1] // 2 + ties[inner]
    chosen = np.zeros(size, bool)
    chosen[inner] = True
    chosen[np.where(ranks[readers] < ranks[read], read, readers)] = False
    if costs[chosen].sum() > _ROUND:
        candidates = np.flatnonzero(chosen)
        candidates = candidates[np.argsort(costs[candidates], kind="stable")]
        check_size(int(costs[candidates[0]]))
        affordable = np.searchsorted(np.cumsum(costs[candidates]), max(_ROUND, len(read)))
        chosen[candidates[max(affordable, 1) :]] = False

    # Each edge to a chosen node becomes one edge to each of the nodes that this one reads.
    through = chosen[read]
    kept = ~(through | chosen[readers])
    middle = read[through]
    counts = fan_in[middle]
    shifts = np.cumsum(fan_in)[middle] - np.cumsum(counts)
    beyond = read[np.repeat(shifts, counts) + np.arange(counts.sum())]
    numbers = np.cumsum(~chosen) - 1
    codes = [
        numbers[readers[kept]] * size + numbers[read[kept]],
        np.repeat(numbers[readers[through]] * size, counts) + numbers[beyond],
    ]
    return *_edges(np.concatenate(codes), size), ties[~chosen]
