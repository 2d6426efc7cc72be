"""Those of `statistics` that compute with exact fractions, which cannot carry a derivative."""

import statistics
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.operands import holds_tensor
from tapelib.core.tensor import Tensor
from tapelib.following.versions.math_functions import from_vectors, vector_of
from tapelib.following.versions.scalars import converted
from tapelib.following.versions.table import VERSIONS
from tapelib.ops.arrays.reductions import exact_sum


def _declare(function: Callable[..., Any], formula: Callable[..., Array]) -> None:
    def version(data: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
        data, centres = data if isinstance(data, Tensor) else list(data), [*args, *kwargs.values()]
        if not holds_tensor([data, centres]):
            return function(data, *args, **kwargs)
        vector, items = vector_of(data)
        # For its errors, which depend only on how many there are of each.
        function([0.0] * len(vector), *[0.0] * len(args), **dict.fromkeys(kwargs, 0.0))
        given = [converted(centre, float) for centre in centres if centre is not None]
        return from_vectors(formula(vector, *given), items, centres)

    VERSIONS[function] = version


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
