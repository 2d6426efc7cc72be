"""The densities of a `gaussian_kde`. SciPy's code for its bandwidth is followed."""

import math
from typing import Any

import numpy as np
from scipy.stats import gaussian_kde

from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.errors import InvalidValueError
from tapelib.scipy import linalg, special
from tapelib.scipy._declare import stock
from tapelib.scipy._values import attributes


@stock(gaussian_kde.logpdf)
def logpdf(self: Any, x: Any) -> Array:
    data, weights, factor = attributes(self, "dataset weights cho_cov")
    points, dimensions = np.atleast_2d(as_array(x)), len(data)
    if points.shape == (1, dimensions):
        points = points.T
    if len(points) != dimensions:
        raise InvalidValueError(
            f"The points have {len(points)} dimensions, and the data {dimensions}."
        )
    data, points = (linalg.solve_triangular(factor, a, lower=True) for a in (data, points))
    squares = sum((a[:, None] - b) ** 2 for a, b in zip(points, data, strict=True))
    volume = np.sum(np.log(np.diagonal(factor))) + dimensions / 2 * math.log(2 * math.pi)
    return special.logsumexp(-squares / 2, 1, weights) - volume


@stock(gaussian_kde.evaluate)
def evaluate(self: Any, points: Any) -> Array:
    return np.exp(logpdf(self, points))
