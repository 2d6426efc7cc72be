"""Those of `statistics` that compute with exact fractions, which cannot carry a derivative."""

import statistics
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.following.tables import PREPARERS, VERSIONS
from tapelib.following.versions.math_functions import from_vectors, vector_of, with_items_read
from tapelib.following.versions.scalars import converted
from tapelib.ops.arrays.reductions import exact_sum


def _declare(function: Callable[..., Any], formula: Callable[..., Array]) -> None:
    def version(data: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
        (vector, items), centres = vector_of(data), [*args, *kwargs.values()]
        # For its errors, which depend only on how many there are of each.
        function([0.0] * len(vector), *[0.0] * len(args), **dict.fromkeys(kwargs, 0.0))
        given = [converted(centre, float) for centre in centres if centre is not None]
        return from_vectors(formula(vector, *given), items, centres)

    VERSIONS[function], PREPARERS[function] = version, with_items_read


def _mean(x: Array) -> Array:
    return exact_sum(x, (0,)) / len(x)


def _deviations(x: Array, *centre: Array) -> Array:
    return x - (centre[0] if centre else _mean(x))


def _declare_spread(variance: Any, deviation: Any, lost: int) -> None:
    _declare(variance, lambda x, *c: np.sum(_deviations(x, *c) ** 2) / (len(x) - lost))
    _declare(deviation, lambda x, *c: np.linalg.norm(_deviations(x, *c)) / np.sqrt(len(x) - lost))


_declare(statistics.mean, _mean)
_declare_spread(statistics.variance, statistics.stdev, 1)
_declare_spread(statistics.pvariance, statistics.pstdev, 0)
# Their own code can be followed.
PREPARERS.update(
    dict.fromkeys([statistics.fmean, statistics.geometric_mean, statistics.median], with_items_read)
)
