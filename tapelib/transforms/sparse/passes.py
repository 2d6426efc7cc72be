"""The batched passes that give the values of a pattern's entries."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapelib.autodiff.reverse.jacobians import CHUNK_ELEMENTS, batched_backward, rows_at_once
from tapelib.autodiff.tape import Entry
from tapelib.core.keys import Key
from tapelib.core.storage import ensure_key
from tapelib.core.tensor import Tensor, wrap
from tapelib.transforms.columns import push_many
from tapelib.transforms.repeating import Calls
from tapelib.transforms.sparse.colouring import REVERSE, Colouring
from tapelib.transforms.sparse.graph import Numbers


class Linearisation:
    """A function at one point: its Jacobian, as something to multiply flat vectors by."""

    def __init__(self, calls: Calls, entries: list[Entry]) -> None:
        inputs, outputs = calls.inputs, calls.outputs
        self.calls, self.inputs, self.outputs, self.entries = calls, inputs, outputs, entries
        self.targets = list(map(ensure_key, outputs))
        self.shape = (_size(self.targets), _size(inputs.keys))
        dtypes = [key.dtype for key in inputs.keys] or [np.dtype(float)]
        self.custom = any(entry[0].custom for entry in entries)
        self.complex = any(key.dtype.kind == "c" for key in self.targets)
        self.dtype = np.result_type(*dtypes, 1j if self.complex else 1)

    def values(self, parts: list[Colouring], count: int) -> Numbers:
        """The `count` entries that the colourings cover between them."""
        if len(parts) == 1:
            return self._entries_of(parts[0])
        values = np.empty(count, self.dtype)
        for part in parts:
            values[part.entries] = self._entries_of(part)
        return values

    def _entries_of(self, part: Colouring) -> Numbers:
        if part.mode == REVERSE:
            step = rows_at_once(self.entries, self.targets, self.inputs.keys)
        else:
            step = max(1, CHUNK_ELEMENTS // max(self.shape))
        values = np.empty(len(part.places), self.dtype)
        for start in range(0, part.passes, step):
            colours = np.arange(start, min(start + step, part.passes), dtype=part.colours.dtype)
            table = self.products(part.mode, part.colours == colours[:, None])
            if step >= part.passes:
                return table.take(part.places)
            places = part.places - start * table.shape[1]
            here = (places >= 0) & (places < table.size)
            values[here] = table.take(places[here])
        return values

    def products(self, mode: int, vectors: Numbers) -> Numbers:
        """`vectors @ J` in reverse mode and `vectors @ J.T` in forward mode, for real vectors."""
        if mode != REVERSE:
            return self._joined(self._push(vectors), self.targets, len(vectors))
        seeds = _cut(vectors, self.targets)
        table = self._pull(seeds, len(vectors))
        if self.complex:
            # The seed 1 finds the derivative of the real part only.
            turned = [(key, 1j * seed) for key, seed in seeds if key.dtype.kind == "c"]
            table.imag = self._pull(turned, len(vectors)).real
        return table

    def _pull(self, seeds: list[tuple[Key, Numbers]], count: int) -> Numbers:
        sources = self.inputs.keys
        found: list[Tensor | None] = [None] * len(sources)
        if seeds:
            found = batched_backward(self.entries, [(key, wrap(g)) for key, g in seeds], sources)
        return self._joined(found, sources, count)

    def _push(self, vectors: Numbers) -> list[Tensor | None]:
        def directions(start: int, stop: int) -> list[tuple[Key, Any]]:
            return _cut(vectors[start:stop], self.inputs.keys)

        return push_many(self.calls, len(vectors), directions)

    def _joined(self, parts: list[Tensor | None], likes: Sequence[Key], count: int) -> Numbers:
        shapes = [(count, math.prod(like.shape)) for like in likes]
        tables = [
            np.zeros(shape, self.dtype) if part is None else part._peek().reshape(shape)
            for part, shape in zip(parts, shapes, strict=True)
        ]
        table = tables[0] if len(tables) == 1 else np.concatenate(tables, axis=1)
        return table.astype(self.dtype, copy=False)


def _size(likes: Sequence[Key]) -> int:
    return sum(math.prod(like.shape) for like in likes)


def _cut(vectors: Numbers, likes: Sequence[Key]) -> list[tuple[Key, Numbers]]:
    """Flat vectors, cut into the shapes of those `likes` that can have a derivative."""
    bounds = itertools.accumulate([math.prod(like.shape) for like in likes], initial=0)
    return [
        (like, vectors[:, start:stop].astype(like.dtype).reshape(len(vectors), *like.shape))
        for like, (start, stop) in zip(likes, itertools.pairwise(bounds), strict=True)
        if like.dtype.kind in "fc"
    ]


def first_mismatch(at: Linearisation, matrix: Any, mode: int) -> int | None:
    """A column, or in forward mode a row, in which `matrix` is not the Jacobian.

    An entry that the pattern lacks is either dropped or added to another of its colour. In both
    cases the product with a random vector comes out wrong.
    """
    if not min(at.shape):
        return None
    random = np.random.default_rng(0)
    vector = random.uniform(-1, 1, at.shape[mode])
    vector += np.sign(vector)
    matrix = matrix.T if mode == REVERSE else matrix
    matrix = matrix.astype(np.promote_types(matrix.dtype, float), copy=False)
    wrong = _differences(at, matrix, mode, vector)
    finite = np.isfinite(matrix.data)
    # An inf or NaN hides the rest of its line, unless the vector is zero there. Zero wins in
    # tapelib's own rules, but need not in the user's.
    if not (finite.all() or at.custom):
        vector[matrix.tocoo().col[~finite]] = 0
        matrix = matrix.copy()
        matrix.data[~finite] = 0
        wrong |= _differences(at, matrix, mode, vector)
    return int(wrong.argmax()) if wrong.any() else None


def _differences(at: Linearisation, matrix: Any, mode: int, vector: Numbers) -> Numbers:
    """Where `matrix @ vector` is finite, and is not the true product up to rounding."""
    wanted = at.products(mode, vector[None])[0]
    with np.errstate(all="ignore"):
        scales = abs(matrix) @ abs(vector)
        errors = abs(matrix @ vector - wanted)
    # Terms that cancel inside the function leave rounding errors even where the line is empty.
    usual = scales[np.isfinite(scales) & (scales > 0)]
    eps = _rounding(at)
    allowed = eps ** (2 / 3) * scales + 64 * eps * (np.median(usual) if len(usual) else 0)
    return np.isfinite(scales) & ~(errors <= allowed)


def _rounding(at: Linearisation) -> float:
    """The precision of the coarsest dtype that derivatives pass through."""
    dtypes = {key.dtype for key in at.inputs.keys}
    for entry in at.entries:
        dtypes.update(entry[6] if entry[0].several_outputs else [entry[6]])
    return max(float(np.finfo(dtype).eps) for dtype in dtypes if dtype.kind in "fc")
