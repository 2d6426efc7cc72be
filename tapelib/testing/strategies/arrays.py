"""Tensors whose elements lie in a domain."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from numpy.typing import NDArray

from tapelib.core.keys import Shape
from tapelib.core.operands import as_tensor, is_inexact
from tapelib.core.tensor import Tensor, constant
from tapelib.errors import InvalidValueError
from tapelib.plumbing import nest
from tapelib.plumbing.nest import Nest
from tapelib.testing.strategies.arguments import DTypes, Shapes, as_dtype, as_shape, strategy_of

Interval = tuple[float, float]
Domain = str | Interval

# Each stays clear of the places where the functions that need it have poles or overflow.
_DOMAINS: dict[str, tuple[Interval, ...]] = {
    "real": ((-10, 10),),
    "positive": ((0.1, 10),),
    "nonzero": ((0.1, 10), (-10, -0.1)),
    "unit": ((0.05, 0.95),),
}
_SMALL_SHAPES = hnp.array_shapes(min_dims=0, max_dims=3, max_side=4)
# Hypothesis has room for only so many choices in one example.
_MOST_DRAWN_SINGLY = 64


def tensors(
    shape: Shapes | None = None, dtype: DTypes = np.float64, domain: Domain = "real"
) -> st.SearchStrategy[Tensor]:
    """Tensors with finite elements in `domain`. `shape` and `dtype` may be strategies.

    The domain is "real" (-10 to 10), "positive" (0.1 to 10), "nonzero" (that, with either sign),
    "unit" (0.05 to 0.95) or a closed interval `(low, high)`. It holds the real part of a complex
    element, whose imaginary part ranges as widely around zero. Without a shape there are up to
    three axes of length up to four.

    >>> from hypothesis import find
    >>> from tapelib.testing.strategies import tensors
    >>> find(tensors(2, domain="positive"), lambda x: x[1] >= 3)
    Tensor([1., 3.], dtype=float64)
    """
    shapes = strategy_of(as_shape, _SMALL_SHAPES if shape is None else shape)
    types, intervals = st.tuples(shapes, strategy_of(as_dtype, dtype)), _intervals(domain)
    return types.flatmap(lambda drawn: arrays(*drawn, intervals)).map(constant)


def broadcastable_tensors(
    count: int = 2, dtype: DTypes = np.float64, domain: Domain | Sequence[Domain] = "real"
) -> st.SearchStrategy[tuple[Tensor, ...]]:
    """Tuples of `count` tensors whose shapes broadcast together.

    `domain` is one for all, or a list with one for each. A dtype strategy is drawn for each.

    >>> from hypothesis import find
    >>> from tapelib.testing.strategies import broadcastable_tensors
    >>> pairs = broadcastable_tensors(2, domain=["real", "nonzero"])
    >>> find(pairs, lambda pair: pair[1].ndim == 1)
    (Tensor([0.], dtype=float64), Tensor([1.], dtype=float64))
    """
    if not isinstance(count, (int, np.integer)) or count < 1:
        raise InvalidValueError(f"count must be a number of tensors, 1 or more, not {count!r}.")
    several = isinstance(domain, (list, tuple)) and all(map(np.iterable, domain))
    domains = list(map(_intervals, domain if several else [domain] * count))
    if len(domains) != count:
        raise InvalidValueError(
            f"There are {len(domains)} domains for {count} tensors. Give one, or one for each."
        )
    return _groups(strategy_of(as_dtype, dtype), domains)


@st.composite
def _groups(draw: st.DrawFn, dtypes: Any, domains: list[Any]) -> tuple[Tensor, ...]:
    # Hypothesis's own broadcastable shapes get stuck at the likes of (2, 1, 1) as they shrink.
    full = draw(_SMALL_SHAPES)

    def member(intervals: tuple[Interval, ...]) -> Tensor:
        sides = full[draw(st.integers(0, len(full))) :]
        shape = tuple(1 if draw(st.integers(0, 2)) == 2 else side for side in sides)
        return constant(draw(arrays(shape, draw(dtypes), intervals)))

    return tuple(map(member, domains))


def tangents_like(primals: Nest) -> st.SearchStrategy[Nest]:
    """Nests like `primals`, in shapes and dtypes too, to serve as tangents or as seeds.

    Real and imaginary parts lie between -1 and 1. A tensor gets a tensor and anything else a NumPy
    value; integers and booleans, which cannot vary, get zeros.

    >>> from hypothesis import find
    >>> from tapelib.testing.strategies import tangents_like
    >>> find(tangents_like({"w": np.ones(2, np.float32)}), lambda t: t["w"][1] >= 1)
    {'w': array([0., 1.], dtype=float32)}
    """
    leaves = st.tuples(*map(_tangents, nest.leaves(primals)))
    return leaves.map(lambda drawn: nest.rebuild(primals, drawn))


def _tangents(primal: Any) -> st.SearchStrategy[Any]:
    # Reading a variable, as `as_tensor` does, would make an active tape watch it.
    like = primal if isinstance(primal, Tensor) else as_tensor(primal)
    if is_inexact(like):
        values = arrays(like.shape, as_dtype(like.dtype), ((-1, 1),))
    else:
        values = st.builds(np.zeros, st.just(like.shape), st.just(like.dtype))
    if isinstance(primal, Tensor):
        return values.map(constant)
    return values if isinstance(primal, np.ndarray) else values.map(lambda value: value[()])


@functools.lru_cache(maxsize=512)
def arrays(
    shape: Shape, dtype: np.dtype[Any], intervals: tuple[Interval, ...]
) -> st.SearchStrategy[NDArray[Any]]:
    elements: st.SearchStrategy[Any] = st.one_of([_floats(*ends, dtype) for ends in intervals])
    if dtype.kind == "c":
        reach = max(high for _, high in intervals) / 2 - min(low for low, _ in intervals) / 2
        elements = st.builds(complex, elements, _floats(-reach, reach, dtype))
    # Left alone, Hypothesis repeats one element, and in such an array a lost transpose is hidden.
    fill = st.nothing() if math.prod(shape) <= _MOST_DRAWN_SINGLY else elements
    return hnp.arrays(dtype, shape, elements=elements, fill=fill)


def _floats(low: float, high: float, dtype: np.dtype[Any]) -> st.SearchStrategy[float]:
    info: Any = np.finfo(dtype)
    first, last = np.clip([low, high], float(info.min), float(info.max)).astype(info.dtype)
    # The nearest float32 to 0.95, say, may lie outside the interval.
    with np.errstate(over="ignore"):
        least = float(first if float(first) >= low else np.nextafter(first, np.inf))
        most = float(last if float(last) <= high else np.nextafter(last, -np.inf))
    if least > most:
        raise InvalidValueError(f"No {info.dtype} lies between {low} and {high}. Widen the domain.")
    # Subnormal numbers have lost digits, so they are left out unless the domain ends among them.
    subnormal = any(0 < abs(end) < float(info.smallest_normal) for end in (least, most))
    return st.floats(least, most, width=info.bits, allow_subnormal=None if subnormal else False)


def _intervals(domain: Any) -> tuple[Interval, ...]:
    try:
        if isinstance(domain, str):
            return _DOMAINS[domain]
        low, high = map(float, domain)
        if low <= high:
            return ((low, high),)
    except (KeyError, TypeError, ValueError):
        pass
    raise InvalidValueError(
        f"domain must be one of {list(_DOMAINS)} or an interval (low, high), not {domain!r}."
    )
