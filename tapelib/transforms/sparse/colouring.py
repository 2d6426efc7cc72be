"""Grouping rows and columns, so that a few passes give every entry of a pattern.

Rows that have no column in common can share a reverse pass, and columns that have no row in
common a forward one. One full column keeps all rows apart, and one full row all columns. With
both, the long lines of one kind are taken out, and the other kind is coloured without them.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tapelib.transforms.sparse.graph import Numbers, Pattern

REVERSE, FORWARD = 0, 1

# Forward mode has to run the function again, which counts as so many passes.
_RERUN = 2
# A split is chosen by a lower bound on its colours, so the runners-up get a try as well.
_TRIES = 3


class Colouring(NamedTuple):
    """The passes of one mode. Its *lines* are the rows in reverse mode, and else the columns."""

    mode: int
    passes: int
    # For each line. It is -1 for one that this mode leaves out.
    colours: Numbers
    # The entries that this mode gives, and where each is in the stacked results of the passes.
    entries: Numbers | slice
    places: Numbers


def colourings(pattern: Pattern, modes: tuple[int, ...]) -> list[Colouring]:
    """Passes in these modes that give each entry once."""
    if not len(pattern.rows):
        return []
    if len(modes) == 1:
        return [_colouring(pattern, modes[0], slice(None))]
    best: list[Colouring] = []
    for bound, mode, longest in sorted(_splits(pattern))[:_TRIES]:
        if best and bound >= _cost(best):
            break
        lines = _ends(pattern, mode)[0]
        long = np.bincount(lines)[lines] > longest
        if long.all():
            found = [_colouring(pattern, mode, slice(None))]
        else:
            found = [
                _colouring(pattern, mode, np.flatnonzero(long)),
                _colouring(pattern, 1 - mode, np.flatnonzero(~long)),
            ]
        if not best or _cost(found) < _cost(best):
            best = found
    return best


def _cost(parts: list[Colouring]) -> int:
    return sum(part.passes + _RERUN * (part.mode == FORWARD) for part in parts)


def _ends(pattern: Pattern, mode: int) -> tuple[Numbers, Numbers]:
    """For each entry, its line and the line that crosses it there."""
    return (pattern.columns, pattern.rows) if mode == FORWARD else (pattern.rows, pattern.columns)


def _splits(pattern: Pattern) -> Iterator[tuple[int, int, int]]:
    """(least cost, mode, length), if that mode takes the longer lines and the other the rest."""
    for mode in (REVERSE, FORWARD):
        lines, crossing = _ends(pattern, mode)
        yield int(np.bincount(crossing).max()) + _RERUN * (mode == FORWARD), mode, 0
        lengths = np.bincount(lines)
        distinct, of_entries = np.flatnonzero(np.bincount(lengths)), lengths[lines]
        # The greatest length below each power of two.
        for longest in distinct[:-1][np.diff(np.frexp(distinct)[1]) > 0].tolist():
            if longest:
                meeting = int(np.bincount(crossing[of_entries > longest]).max())
                yield meeting + longest + _RERUN, mode, longest


def _colouring(pattern: Pattern, mode: int, entries: Numbers | slice) -> Colouring:
    lines, crossing = (ends[entries] for ends in _ends(pattern, mode))
    lengths = np.bincount(lines, minlength=pattern.shape[mode])
    used = np.flatnonzero(lengths)
    colours = np.full(len(lengths), -1, np.int32)
    if np.bincount(crossing).max() == len(used):
        colours[used] = np.arange(len(used))
    else:
        by_line = crossing[np.argsort(lines, kind="stable")]
        colours[used] = _greedy(by_line, np.cumsum(lengths[used]), pattern.shape[1 - mode])
    places = colours[lines].astype(np.intp) * pattern.shape[1 - mode] + crossing
    return Colouring(mode, int(colours.max()) + 1, colours, entries, places)


def _greedy(crossing: Numbers, stops: Numbers, width: int) -> list[int]:
    """For each line in turn, the first colour that none of the lines which cross it has met."""
    # Sets of colours, as bits. That makes this one step for each entry, not for each pair.
    met = [0] * width
    colours, start, everything = [], 0, crossing.data
    for stop in stops.tolist():
        others, taken = everything[start:stop], 0
        for other in others:
            taken |= met[other]
        first_free = ~taken & (taken + 1)
        for other in others:
            met[other] |= first_free
        colours.append(first_free.bit_length() - 1)
        start = stop
    return colours
