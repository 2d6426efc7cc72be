"""The function under test, as a map between real vectors with a derivative in each mode.

A second derivative is the first derivative of a first derivative, so one procedure checks every
order: `Subject.derivative` makes the subject for the next one.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.tensor import wrap
from tapelib.testing.differences import Ladder
from tapelib.testing.packing import Packing, Vector, flatten
from tapelib.transforms.forward import jvp
from tapelib.transforms.reverse import vjp

# It takes an array for each input.
FlatFunction = Callable[..., list[Array]]


class Subject:
    def __init__(self, f: FlatFunction, inputs: Packing, outputs: Packing, rtol: float) -> None:
        self.f, self.inputs, self.outputs = f, inputs, outputs
        self.point, self.centre = flatten(inputs.examples), flatten(outputs.examples)
        # What the derivatives may be off by. Differences keep a third of the values' digits.
        self.rtol, self.precision = rtol, max(outputs.precision(), (rtol / 5) ** 3)
        # For a derivative: the subject that it is of, and the mode and seed that it was taken with.
        self.origin: tuple[Subject, str, Vector] | None = None
        # Below this size, values may be nothing but the rounding errors of the function's own.
        self.least_size = 0.0
        # For a weighted sum of another subject's outputs: that subject, and the weights.
        self.terms: tuple[Subject, Vector] | None = None

    @property
    def path(self) -> list[tuple[str, Vector]]:
        """The modes and seeds that lead from the user's function to this derivative of it."""
        return [*self.origin[0].path, self.origin[1:]] if self.origin else []

    @property
    def original(self) -> "Subject":
        source = self.terms or self.origin
        return source[0].original if source else self

    @property
    def size(self) -> float:
        return max(np.abs(self.centre[np.isfinite(self.centre)]).max(initial=0), self.least_size)

    @functools.cached_property
    def scales(self) -> Vector:
        """The natural size of a change in each entry: its own, or one for a zero."""
        return np.where(np.isfinite(self.point), np.where(self.point, np.abs(self.point), 1), 0)

    def call(self, point: Vector) -> list[Array]:
        return self.f(*map(wrap, self.inputs.arrays(point)))

    def value(self, point: Vector) -> Vector:
        # A step may leave the function's domain, and it may object to that in any way it likes.
        with contextlib.suppress(Exception):
            if self.outputs.fits(outputs := self.call(point)):
                return flatten(outputs)
        return np.full_like(self.centre, np.nan)

    def ladder(self, direction: Vector, outputs: Any = slice(None)) -> Ladder:
        def at(t: float) -> Vector:
            return self.value(self.point + t * direction)[outputs]

        moved = direction != 0
        grain = np.finfo(float).eps * np.abs(self.point[moved] / direction[moved]).max()
        return Ladder(at, self.centre[outputs], self.precision, float(grain))

    def forward(self, point: Vector, direction: Vector) -> Vector:
        primals, tangents = self.inputs.arrays(point), self.inputs.arrays(direction)
        return flatten(jvp(self.f, primals, tangents)[1])

    def pullback(self, point: Vector) -> Callable[[Vector], Vector]:
        pull = vjp(self.f, *self.inputs.arrays(point))[1]
        return lambda weights: flatten(pull(self.outputs.arrays(weights)))

    @functools.cached_property
    def pullback_here(self) -> Callable[[Vector], Vector]:
        return self.pullback(self.point)

    def slope(self, mode: str, point: Vector, direction: Vector, output: int) -> float:
        """What `mode` gives for the derivative of one output in one direction."""
        if mode != "reverse":
            return float(self.forward(point, direction)[output])
        return along(self.pullback(point)(unit(output, len(self.centre))), direction)

    def derivative(self, mode: str, seed: Vector) -> "Subject":
        """The product of this function's Jacobian with `seed`, on the side that `mode` says.

        It has one more input, a factor for the seed. Within a larger program a rule's seed
        depends on the inputs, so the rule has to be differentiable in it too.
        """
        seeds = (self.inputs if mode == "forward" else self.outputs).arrays(seed)

        def product(*arrays: Array) -> list[Array]:
            *primals, factor = arrays
            scaled = [(factor * part).astype(part.dtype, copy=False) for part in seeds]
            if mode == "forward":
                return list(jvp(self.f, primals, scaled)[1])
            return list(vjp(self.f, *primals)[1](scaled))

        inputs = Packing([*self.inputs.examples, np.float64(1)], [*self.inputs.names, SEED])
        results = product(*map(wrap, inputs.arrays(flatten(inputs.examples))))
        names = (self.outputs if mode == "forward" else self.inputs).names
        derived = Subject(product, inputs, Packing(results, names), self.rtol)
        derived.origin = (self, mode, seed)
        derived.precision = max(derived.precision, self.precision)
        derived.least_size = self.size if mode == "forward" else self.size / self.scales.max()
        return derived

    def weighted(self, weights: Vector) -> "Subject":
        """The sum of the outputs times `weights`, whose reverse rules get those as their seed."""
        factors = [np.conj(part) for part in self.outputs.arrays(weights)]

        def total(*arrays: Array) -> list[Array]:
            pairs = zip(factors, self.f(*arrays), strict=True)
            return [sum(np.sum(np.real(w * np.where(w != 0, y, 0))) for w, y in pairs)]

        value = np.float64(along(self.centre, weights))
        summed = Subject(total, self.inputs, Packing([value], [""]), self.rtol)
        summed.origin, summed.terms = self.origin, (self, weights)
        summed.precision, summed.least_size = self.precision, self.size * np.abs(weights).max()
        return summed

    def random_seed(self, mode: str, random: np.random.Generator) -> Vector:
        sizes = self.scales if mode == "forward" else np.isfinite(self.centre).astype(float)
        return scattered(sizes, random)


SEED = "the seed"


class BlackBox(Subject):
    """A function of plain arrays whose Jacobian the user has written. That counts as forward."""

    jacobian: Callable[[list[Array]], list[Any]]

    def call(self, point: Vector) -> list[Array]:
        return self.f(*self.inputs.arrays(point))

    def forward(self, point: Vector, direction: Vector) -> Vector:
        blocks = self.jacobian(self.inputs.arrays(point))
        parts = np.split(direction, self.inputs.starts[1:-1])
        pairs = zip(blocks, parts, map(np.flatnonzero, parts), strict=True)
        return np.sum([block[:, moved] @ part[moved] for block, part, moved in pairs], 0)


def unit(place: int, length: int) -> Vector:
    vector = np.zeros(length)
    vector[place] = 1
    return vector


def along(gradient: Vector, direction: Vector) -> float:
    """Their inner product, which a NaN in an entry that does not move leaves alone."""
    moved = direction != 0
    return float(gradient[moved] @ direction[moved])


def scattered(sizes: Vector, random: np.random.Generator) -> Vector:
    """Numbers of either sign and about these sizes. None is so small as to hide its entry."""
    return sizes * random.uniform(0.5, 1, len(sizes)) * random.choice([-1, 1], len(sizes))


def halves(vector: Vector) -> list[Vector]:
    """Two vectors that add up to this one, or none if it has only one entry that is not zero."""
    places = np.flatnonzero(vector)
    if len(places) < 2:
        return []
    first = np.arange(len(vector)) < places[len(places) // 2]
    return [np.where(first, vector, 0), np.where(first, 0, vector)]
