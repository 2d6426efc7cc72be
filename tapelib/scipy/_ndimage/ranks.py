"""Filters that choose one sample of each window, such as the median.

They only compare. So SciPy filters the ranks of the samples, and that tells which it would choose.
"""

import functools
import inspect
from typing import Any

import numpy as np
from scipy import ndimage

from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.numpy._dispatch.arguments import in_dtype
from tapelib.numpy._dispatch.declare import unsupported
from tapelib.scipy._declare import stock
from tapelib.scipy._ndimage.filters import delivered
from tapelib.scipy._values import on_values, take

_FILTERS = """
    grey_dilation grey_erosion maximum_filter maximum_filter1d median_filter minimum_filter
    minimum_filter1d percentile_filter rank_filter
""".split()  # noqa: SIM905


def _selected(original: Any, *args: Any, **kwargs: Any) -> Array:
    options = dict(inspect.signature(original).bind(*args, **kwargs).arguments)
    if options.get("structure") is not None:
        unsupported("a structure")
    x, output = as_array(options.pop("input")), options.pop("output", None)
    if x.dtype.kind == "c":
        raise TypeError("Complex type not supported")
    shape, outside = x.shape, in_dtype(as_array(options.pop("cval", 0.0)), x.dtype)

    def places(samples: Array, options: dict[str, Any]) -> Array:
        order, ranks = np.argsort(samples, kind="stable"), np.empty(len(samples))
        ranks[order] = np.arange(len(samples))
        # A NaN stays one, so that it sways the comparisons as it would. It is sorted last.
        ranks[np.isnan(samples)] = np.nan
        chosen = original(ranks[:-1].reshape(shape), cval=ranks[-1], **options)
        return order[np.nan_to_num(chosen, nan=-1).astype(int)]

    samples = np.append(x, outside)
    result = take(samples, on_values(places, samples, options))
    return result if output is None else delivered(result, output, x)


for _filter in map(vars(ndimage).get, _FILTERS):
    stock(_filter)(functools.partial(_selected, _filter))
