"""The table of everything declared, with the inputs to test it on.

The tests walk `TABLE`, so declaring an op or a composite function is what tests it.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray


class Domain(NamedTuple):
    """Real numbers between `low` and `high`, with either sign if `signed`."""

    low: float = -2.0
    high: float = 2.0
    signed: bool = False
    integer: bool = False


REALS = Domain()
POSITIVE = Domain(0.3, 3.0)
NONZERO = Domain(0.3, 3.0, signed=True)
UNIT = Domain(-0.9, 0.9)


class Draw:
    """Makes random sample arrays of one dtype: `draw(3, 4)`."""

    def __init__(self, seed: int, dtype: DTypeLike) -> None:
        self.random = np.random.default_rng(seed)
        self.dtype = np.dtype(dtype)

    def __call__(self, *shape: int, domain: Domain = REALS) -> NDArray[Any]:
        values: Any = self.random.uniform(domain.low, domain.high, shape)
        if domain.signed:
            values = values * self.random.choice([-1, 1], shape)
        if domain.integer:
            return np.rint(values).astype(int)
        if self.dtype.kind == "c":
            # Off the real axis, where the branch cuts are.
            values = values + 1j * self.random.uniform(0.2, 0.8, shape)
        return np.asarray(values, self.dtype)

    def real(self, *shape: int, domain: Domain = REALS) -> NDArray[Any]:
        """For an argument that stays real while the others are complex."""
        return self(*shape, domain=domain).real.copy()

    def mask(self, *shape: int) -> NDArray[Any]:
        return np.asarray(self.random.random(shape) < 0.6)

    def invertible(self, *shape: int) -> NDArray[Any]:
        """Well-conditioned square matrices, in the last two axes of `shape`."""
        return self(*shape, domain=UNIT) + (shape[-1] + 1) * np.eye(shape[-1], dtype=self.dtype)

    def positive_definite(self, *shape: int) -> NDArray[Any]:
        factor = self.invertible(*shape)
        return factor @ factor.mT.conj()


class Sample(NamedTuple):
    """A sample call. Every float or complex ndarray among its arguments is differentiated."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def call(*args: Any, **kwargs: Any) -> Sample:
    return Sample(args, kwargs)


Samples = Callable[[Draw], Iterable[Sample]]


class Declaration(NamedTuple):
    # Takes tensors, and also plain arrays, for which it gives the value to expect.
    function: Callable[..., Any]
    samples: Samples
    real_only: bool


TABLE: dict[str, Declaration] = {}


def enter(name: str, function: Callable[..., Any], samples: Samples, real_only: bool) -> None:
    if name in TABLE:
        raise ValueError(f"{name} is declared twice")
    TABLE[name] = Declaration(function, samples, real_only)


def broadcasting(*domains: Domain) -> Samples:
    """Samples for an elementwise function: equal shapes, broadcasts, scalars and empty arrays."""
    layouts: Sequence[Sequence[tuple[int, ...]]] = [
        [(2, 3), (2, 3), (2, 3), (2, 3)],
        [(2, 1), (3,), (), (1, 3)],
        [(), (4,), (1,), (4,)],
        [(), (), (), ()],
        [(0, 2), (2,), (1, 2), ()],
    ]
    return lambda draw: [
        call(*(draw(*shape, domain=domain) for shape, domain in zip(shapes, domains, strict=False)))
        for shapes in layouts
    ]
