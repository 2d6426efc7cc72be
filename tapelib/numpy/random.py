"""A drop-in for `numpy.random`, whose `shuffle` can take a Tensor.

NumPy shuffles anything but an ndarray by swapping its items, and since rows are views, that
overwrites some of them. Draws are plain ndarrays, as libraries that are given a generator expect.
"""

import functools
from typing import Any

import numpy as _numpy
import numpy.random as _original

from tapelib.core.tensor import Tensor as _Tensor
from tapelib.numpy._dispatch import namespace as _namespace

__all__ = list(_original.__all__)
__getattr__ = _namespace.passing_through(_original, __name__)


def _shuffle(by_numpy: Any, x: Any, axis: int = 0) -> None:
    if not isinstance(x, _Tensor):
        by_numpy(x, *([axis] if axis else []))
        return
    order = _numpy.arange(x.shape[axis])
    by_numpy(order)
    x[...] = x.take(order, axis)


def shuffle(x: Any) -> None:
    """As `numpy.random.shuffle`."""
    _shuffle(_original.shuffle, x)


class _StandingIn(type):
    """Makes NumPy's own generators count as instances of those here."""

    def __instancecheck__(cls, instance: Any) -> bool:
        original = cls.__mro__[1] if cls.__module__ == __name__ else cls
        return type.__instancecheck__(original, instance)


class Generator(_original.Generator, metaclass=_StandingIn):
    """As `numpy.random.Generator`."""

    def shuffle(self, x: Any, axis: int = 0) -> None:
        _shuffle(super().shuffle, x, axis)


class RandomState(_original.RandomState, metaclass=_StandingIn):
    """As `numpy.random.RandomState`."""

    def shuffle(self, x: Any) -> None:
        _shuffle(super().shuffle, x)


@functools.wraps(_original.default_rng, assigned=["__doc__"])
def default_rng(seed: Any = None) -> Any:
    generator = _original.default_rng(seed)
    return seed if generator is seed else Generator(generator.bit_generator)


def __dir__() -> list[str]:
    return __all__
