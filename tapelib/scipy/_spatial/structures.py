"""Trees, hulls and triangulations of tracked points.

SciPy builds them from the values. Their indices have no derivative, and what they measure is
computed again from the points.
"""

import functools
import math
from typing import Any

import numpy as np
from scipy import spatial

from tapelib.core.op import Array
from tapelib.following.stakes import is_at_stake, resolved
from tapelib.following.tables import METHOD_PREPARERS, Arguments, Keywords, Prepared
from tapelib.scipy._declare import refusal, stock
from tapelib.scipy._spatial.distances import minkowski
from tapelib.scipy._values import StandIn, detached, double, has_floats


class _Structure(StandIn):
    def __init__(self, plain: Any, points: Array) -> None:
        self._original, self._plain, self.points = type(plain), plain, points

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)

        def without_floats(found: Any) -> Any:
            if has_floats(found) or (hasattr(found, "dtype") and found.dtype.kind in "fV"):
                raise refusal(f"{self._original.__name__}.{name}")
            return found

        def method(*args: Any, **kwargs: Any) -> Any:
            args = tuple(x._plain if isinstance(x, _Structure) else x for x in args)
            return without_floats(found(*detached(args), **detached(kwargs)))

        found = getattr(self._plain, name)
        return method if callable(found) else without_floats(found)


class _Tree(_Structure):
    @property
    def data(self) -> Array:
        return self.points

    def query(self, x: Any, k: Any = 1, eps: Any = 0.0, p: Any = 2.0, *args: Any, **kw: Any) -> Any:
        x = double(x)
        _, indices = self._plain.query(detached(x), k, eps, p, *args, **kw)
        x = x[..., None, :] if np.ndim(indices) == x.ndim else x
        # SciPy marks a missing neighbour with an index past the end.
        is_found = indices < len(self.points)
        steps = self.points[np.where(is_found, indices, 0)] - x
        if (box := self._plain.boxsize) is not None:
            steps = steps - box * np.rint(steps / np.where(box > 0, box, np.inf))
        return np.where(is_found, minkowski(steps, 0, p), np.inf)[()], indices


class _Hull(_Structure):
    @property
    def volume(self) -> Array:
        centre = detached(self.points)[self._plain.vertices].mean(0)
        cones = np.linalg.det(self.points[self._plain.simplices] - centre)
        return np.sum(abs(cones)) / math.factorial(len(centre))

    @property
    def area(self) -> Array:
        corners = self.points[self._plain.simplices]
        edges = corners[:, 1:] - corners[:, :1]
        return np.sum(np.sqrt(np.linalg.det(edges @ edges.mT))) / math.factorial(edges.shape[1])


def _built(kind: Any, original: type, *args: Any, **kwargs: Any) -> _Structure:
    points, *rest = args or [kwargs.pop("data" if kind is _Tree else "points")]
    if is_at_stake(kwargs.get("boxsize")):
        raise refusal(f"{original.__name__} with a tracked boxsize")
    points = double(points).copy()
    return kind(original(detached(points), *rest, **kwargs), points)


for _original, _kind in {
    spatial.KDTree: _Tree,
    spatial.cKDTree: _Tree,
    spatial.ConvexHull: _Hull,
    spatial.Delaunay: _Structure,
}.items():
    stock(_original)(functools.partial(_built, _kind, _original))


def _of_plain_tree(method: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    if not is_at_stake((args, kwargs)):
        return None
    tree = _Tree(method.__self__, method.__self__.data)
    return functools.partial(getattr(tree, method.__name__), *resolved(args), **resolved(kwargs))


METHOD_PREPARERS[spatial.cKDTree] = _of_plain_tree
