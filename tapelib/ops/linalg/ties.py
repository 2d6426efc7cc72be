"""Decompositions at and near a repeated value, as `Removable` singularities.

The vectors of two values turn into each other at a rate that is divided by their gap. A function
of the matrix, such as `v * f(w) @ v.T`, does not feel that turn at a tie, and has a limit there.

The columns at stake go by the textbook formula, and the others keep the op's own rule. For complex
vectors there is one more block of numerators: the turns of the phases whose pivot is nearly zero.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from tapelib.core.op import Array
from tapelib.ops.declaring.rules import conjugate
from tapelib.ops.declaring.zero_wins import over
from tapelib.ops.elementwise import singularities
from tapelib.ops.elementwise.doubt import doubt
from tapelib.ops.elementwise.logic import where
from tapelib.ops.elementwise.singularities import Arrays, Push, Removable, detached, may_hold
from tapelib.ops.linalg import spectra
from tapelib.ops.linalg.spectra import largest, rounding, scaled


def _nearness(w: Array) -> float:
    """The relative gap at which a quotient and its limit are equally accurate."""
    return float(np.finfo(w.dtype).eps) ** 0.5


def _for_block(columns: Array, block: Array) -> Array:
    """From a number for each column, the larger of those that each entry of a block involves."""
    across = columns[..., None, :]
    return across if block.shape[-2] == 1 else np.maximum(across, columns[..., :, None])


def _any_in_column(blocks: Sequence[Array]) -> Array:
    return functools.reduce(np.logical_or, [np.any(block, -2) for block in blocks])


class Ties(Removable):
    """`vectors` are columns: those that hold the pivots, and for an SVD then their images."""

    is_inexact, follows_path = True, False
    values_at = 0

    def __init__(self, out: Arrays, a: Array) -> None:
        self.out, self.a = out, a
        self.w: Array = out[self.values_at]
        self.vectors = self.vectors_in(out)
        self.eye = np.eye(self.w.shape[-1], dtype=bool)
        self.is_complex = self.vectors[0].dtype.kind == "c"

    # What a decomposition has to say

    def matrix(self) -> Array:
        return self.a

    def gaps(self, w: Array) -> list[Array]:
        """The blocks of divisors, which are linear in `w`."""
        return [spectra.differences(w)]

    def divides(self) -> list[Array]:
        """For each block, the entries that the formula has."""
        return [~self.eye]

    def numerators(self, t: Array) -> list[Array]:
        raise NotImplementedError

    def rotations(self, quotients: Sequence[Array]) -> list[Array]:
        """The tangents of the vectors, before their phases are seen to."""
        raise NotImplementedError

    def phase_weights(self) -> Array:
        raise NotImplementedError

    def vectors_in(self, outputs: Arrays) -> list[Array]:
        return [outputs[1]]

    def with_vectors(self, vectors: Sequence[Array], outputs: Arrays) -> Arrays:
        return outputs[0], vectors[0]

    # Where it is singular

    def matters(self, tracked: Sequence[bool], forward: bool) -> bool:
        self.forward = forward
        self._find(largest(detached(self.w)) + np.zeros(self.w.shape[-1], self.w.real.dtype))
        self.small_pivots = self.is_complex and spectra.has_small_pivot(self.phase_weights())
        if forward and may_hold(self.flags) and not singularities.is_traced(self.flags):
            # This mode cannot check a limit against the quotient. It must not take 1 and 3 for a
            # near tie because a third value is huge.
            self._find(self.scales)
        self.columns = self.flags | self.small_pivots
        # The ordinary reverse rule can tell the use of a phase from a rounding error.
        return may_hold(self.columns if forward else self.flags)

    def _find(self, scales: Array) -> None:
        self.near = [
            divides & (abs(gaps) <= _nearness(self.w) * _for_block(scales, gaps))
            for gaps, divides in zip(self.gaps(detached(self.w)), self.divides(), strict=True)
        ]
        self.flags = _any_in_column(self.near)

    @functools.cached_property
    def scales(self) -> Array:
        arrays = self.matrix(), self.w, self.vectors[-1], self.vectors[0]
        return spectra.scales(*map(detached, arrays))

    @functools.cached_property
    def units(self) -> Array:
        """The scales, with something in place of a zero."""
        top = largest(detached(self.w))
        return where(self.scales > 0, self.scales, where(top > 0, top, 1))

    def reached(self, lives: Arrays) -> Array:
        used = [live for live in self.vectors_in(lives) if live is not None]
        if not used or any(live is np.True_ for live in used):
            return self.flags if used else np.False_
        return self.flags & _any_in_column(used)

    def doubted(self, gs: Arrays, lives: Callable[[], Arrays]) -> Arrays:
        gs, g = list(gs), gs[self.values_at]
        if may_hold(reached := self.reached(lives())):
            gs[self.values_at] = where(reached, doubt(g), g)
        return gs

    def doubted_tangents(self, results: Arrays, tangents: Arrays) -> Arrays:
        columns = self.columns[..., None, :]
        vectors = [where(columns, doubt(t), t) for t in self.vectors_in(results)]
        return self.with_vectors(vectors, results)

    def shown(self, results: Arrays) -> Arrays:
        return self.doubted_tangents(results, [])

    def meets_pole(self, moving: Sequence[Arrays]) -> bool:
        return any(may_hold(pole != 0) for pole in moving[0][1:] if pole is not None)

    def with_unknown_curvature(self, results: Arrays, tangents: Arrays) -> Arrays:
        return results

    # The limit

    def follow(self, velocities: Arrays, accelerations: Arrays, path: int) -> Arrays:
        """Any way of parting the values will do, if ops on the same matrix choose the same."""
        if self.forward:
            speed = np.max(abs(velocities[0]), (-2, -1), initial=0)[..., None]
            self.pace = speed / largest(self.units)
        random, count = np.random.default_rng(path), self.w.shape[-1]
        steps = 1 + (random.permutation(count) + random.random(count) / 2) / max(count, 1)
        if self.w.dtype.kind == "c":
            steps = steps * np.exp(1j * random.random())
        offsets: list[Array | None] = [None] * (1 + len(self.vectors))
        offsets[self.values_at] = where(self.flags, self.units * steps.astype(self.w.dtype), 0)
        return offsets

    def openings(self, own: Arrays, whole: Arrays) -> list[Array]:
        pairs = zip(self.near, self.gaps(whole[self.values_at]), strict=True)
        return [where(near, gaps, np.inf) for near, gaps in pairs] + [1.0] * self.is_complex

    def _phased(self, tangents: list[Array], turns: Array = 0) -> list[Array]:
        """With the turn that keeps each pivot real. For the small ones it is given."""
        if not self.is_complex:
            return tangents
        weights = where(self.small_pivots[..., None, :], 0, self.phase_weights())
        turns = (turns + spectra.turn(tangents[0], weights)) * 1j
        return [t + scaled(v, turns) for t, v in zip(tangents, self.vectors, strict=True)]

    def split(self, tangents: Arrays, ordinary: Push) -> tuple[Arrays, list[Array]]:
        results = ordinary(tangents)
        blocks = self.numerators(tangents[0]), self.gaps(self.w), self.divides(), self.near
        quotients, numerators = [], []
        for block, gaps, divides, near in zip(*blocks, strict=True):
            quotients.append(over(block, where(divides & ~near, gaps, np.inf)))
            numerators.append(where(near, block, 0))
        rotations = self.rotations(quotients)
        if self.is_complex:
            turns = spectra.turn(rotations[0], self.phase_weights())
            numerators.append(where(self.small_pivots, turns, 0))
        pairs = zip(self._phased(rotations), self.vectors_in(results), strict=True)
        vectors = [where(self.columns[..., None, :], own, theirs) for own, theirs in pairs]
        return self.with_vectors(vectors, results), numerators

    def turned(self, quotients: Sequence[Array]) -> Arrays:
        rotations = self.rotations(quotients[: len(self.near)])
        turns = quotients[-1] if self.is_complex else 0
        if self.is_complex and self.forward:
            # Only whether they cancel is asked of them, and huge ones would leave huge errors.
            turns = over(turns, np.fmax(1, over(abs(detached(turns)), self.pace)))
        zeros = [np.zeros(part.shape, part.dtype) for part in self.out]
        return self.with_vectors(self._phased(rotations, turns), zeros)

    def quotients(self, factors: Arrays, limits: Sequence[Arrays], gs: Arrays) -> list[Array]:
        """The limit where it explains the factor, and the quotient is mostly rounding error."""
        g_vectors = list(map(detached, self.vectors_in(gs)))
        sizes = sum(np.max(abs(g), -2, initial=0) for g in g_vectors)
        w, eps = detached(self.w), rounding(self.w) * self.w.shape[-1]
        tolerance = singularities.tolerance(w)
        found, self.limited = [], []
        for factor, limit, other, near, gaps in zip(
            factors, *limits, self.near, map(conjugate, self.gaps(self.w)), strict=False
        ):
            gap, size, unit = detached(gaps), _for_block(sizes, gaps), _for_block(self.units, gaps)
            tied = abs(gap) <= 2 * rounding(w) * _for_block(self.scales, gaps)
            # What rounding may have done to the factor. At a tie there is no quotient to fall
            # back on, so the benefit of the doubt is greater.
            slack = where(
                tied,
                tolerance * (size + abs(limit) * unit) + eps * largest(sizes)[..., None],
                eps * (size + abs(limit) * _for_block(abs(w), gaps)),
            )
            explains = (abs(factor - limit * gap) <= slack) & (
                abs(limit - other) * where(tied, unit, abs(gap)) <= slack
            )
            limited = near & explains & (tied | (slack > _nearness(w) * abs(limit * gap)))
            quotient = over(where(limited, 0, factor), where(near & ~tied, gaps, np.inf))
            found.append(where(limited, limit, where(near & tied, np.nan, quotient)))
            self.limited.append(limited)
        if self.is_complex:
            found.append(where(spectra.is_rounding_error(factors[-1], *g_vectors), 0, factors[-1]))
        return found

    def unknown(self, lives: Arrays) -> list[Array]:
        # If no vector is used, it is a single False.
        reached, a = self.flags & self.reached(lives), self.matrix()
        found = []
        for flags in self.near if self.forward else self.limited:
            zeros = spectra.unknown_dependence(a, flags.shape)
            found.append(where(flags & _for_block(reached, flags), zeros, 0))
        return found + [np.zeros(self.w.shape, self.w.real.dtype)] * self.is_complex


class TiedValues(Removable):
    """The values alone. Their rules call the whole decomposition, whose ties they must follow."""

    is_passive, is_inexact, follows_path = True, True, False

    def __init__(self, w: Array, a: Array, whole: Callable[[Array], Ties]) -> None:
        self.w, self.a, self.whole = detached(w), detached(a), whole

    def matters(self, tracked: Sequence[bool], forward: bool) -> bool:
        self.flags = np.any(spectra.crowded(self.w, _nearness(self.w)), -2)
        self.forward = forward
        return may_hold(self.flags)

    def follow(self, velocities: Arrays, accelerations: Arrays, path: int) -> Arrays:
        return [self.ties.follow(velocities, accelerations, path)[self.ties.values_at]]

    @functools.cached_property
    def ties(self) -> Ties:
        ties = self.whole(self.a)
        ties.matters([True], self.forward)
        return ties

    def split(self, tangents: Arrays, ordinary: Push) -> tuple[Arrays, list[Array]]:
        return ordinary(tangents), []
