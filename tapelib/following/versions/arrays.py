"""NumPy's functions that take an array apart by its memory, and have no hook."""

from typing import Any

import numpy as np
from numpy.lib import stride_tricks
from numpy.lib.array_utils import byte_bounds

from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.core.storage import View, view_of
from tapelib.errors import InvalidValueError
from tapelib.following.tables import version_of
from tapelib.numpy._dispatch.arguments import in_order
from tapelib.ops.aliasing.views import read_only, unread


@version_of(stride_tricks.as_strided)
def _as_strided(
    x: Any,
    shape: Any = None,
    strides: Any = None,
    subok: bool = False,
    writeable: bool = True,
    **options: Any,
) -> Array:
    array = as_array(x)
    if not in_order(array, "K"):
        array = np.copy(array)
    place = view_of(array._read() if type(array) is type(array[...]) else read_only(array))
    # `t.strides` are those of a copy without gaps, so nobody can tell which memory was meant.
    if not (place.template.flags.c_contiguous or place.template.strides == array.strides):
        raise InvalidValueError(
            "as_strided got a Tensor with gaps between its elements, such as a column. Take "
            "x = x.copy() first, and compute the strides from that."
        )
    template = stride_tricks.as_strided(place.template, shape, strides, False, writeable, **options)
    (low, high), (start, end) = byte_bounds(template), byte_bounds(place.storage.origin)
    steps = [step for step, n in zip(template.strides, template.shape, strict=True) if n > 1]
    if template.size and (low < start or high > end or np.any(np.fmod(steps, array.itemsize))):
        raise InvalidValueError(
            f"as_strided with shape {template.shape} and strides {template.strides} would read "
            "memory that is no element of the Tensor. Keep the view inside the array."
        )
    window = View(place.storage, template, -1).window
    if window is not None and window.may_overlap():
        template.flags.writeable = False
    return unread(place.storage, template)
