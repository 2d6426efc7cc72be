"""Products with the Jacobian J of the equations at a point, and what the linear solvers share."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.errors import InvalidValueError, NoRuleError
from tapelib.plumbing import extras
from tapelib.transforms.forward import jvp
from tapelib.transforms.implicit.equations import Equations
from tapelib.transforms.reverse import vjp

# method(sides, transposed) solves J u = b or Jᵀu = b for each row b, or fails and gives None.
Method = Callable[[Array, bool], Array | None]


class Products:
    def __init__(self, f: Equations, z: Array) -> None:
        self.f, self.z = f, z

    def times(self, vector: Array, transposed: bool) -> Array:
        if transposed:
            return self._pullback(vector)[0]
        if self.has_forward:
            return jvp(self.f, (self.z,), (vector,))[1]
        # Good enough to test the root with. A derivative in forward mode fails for the lack anyway.
        length = 1e-5 * (np.max(abs(self.z)) or 1) / (np.max(abs(vector)) or 1)
        above, below = (self.f(self.z + h * vector)._peek() for h in (length, -length))
        return (above - below) / (2 * length)

    @functools.cached_property
    def _pullback(self) -> Callable[[Array], Any]:
        return vjp(self.f, self.z)[1]

    @functools.cached_property
    def has_forward(self) -> bool:
        return _has_rule(lambda: jvp(self.f, (self.z,), (np.ones_like(self.z),)))

    @functools.cached_property
    def has_reverse(self) -> bool:
        return _has_rule(lambda: self._pullback(np.ones_like(self.z)))


def _has_rule(attempt: Callable[[], Any]) -> bool:
    try:
        attempt()
    except NoRuleError:
        return False
    return True


class UnsolvableError(InvalidValueError):
    """The linear system is singular, or no method converged."""


def singular(finding: str) -> UnsolvableError:
    return UnsolvableError(
        "This solution has no derivative: the Jacobian of its equations by the unknowns "
        f"{finding}. If the equations leave something free, such as a constant or a phase, replace "
        "a redundant equation by one that fixes it."
    )


def load_scipy(module: str) -> Any:
    with extras.needed("scipy", by="For a system this large, implicit_root"):
        return importlib.import_module(f"scipy.{module}")
