"""Distinct values and set operations. A value has the derivative of its first occurrence."""

from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.core.overrides import OPERATIONS
from tapelib.errors import InvalidValueError, NoRuleError
from tapelib.numpy._dispatch.arguments import flattened, in_dtype
from tapelib.numpy._dispatch.declare import as_in_numpy, axes_of, composite, on_values
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.table import Draw, Sample, call
from tapelib.plumbing.frames import is_called_by


@composite(
    np.unique,
    samples=lambda draw: [call(draw(2, 2), True, True, True), call(draw(2, 3), True, axis=-1)],
)
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    ar = as_array(ar)
    _, firsts, *extras = on_values(
        np.unique, (ar, True, return_inverse, return_counts, axis), {"equal_nan": equal_nan}
    )
    if axis is None:
        values = flattened(ar)[firsts]
    else:
        values = ar[shapes.along(axes_of(axis, ar.ndim)[0], firsts)]
    extras = [firsts, *extras] if return_index else extras
    if extras:
        return (values, *extras)
    if sorted or values.ndim > 1:
        return values
    # Where the order is left open, NumPy may give that of a hash table.
    model = on_values(np.unique, (ar,), {"equal_nan": equal_nan, "sorted": False})
    return values[np.argsort(np.argsort(model, stable=True))]


_function: Any
for _function in (np.unique_values, np.unique_all, np.unique_inverse, np.unique_counts):
    as_in_numpy(_function, samples=lambda draw: [call(draw.real(2, 2))], real_only=True)


def _pair_samples(draw: Draw) -> list[Sample]:
    return [call(draw(2, 2), draw(3)), call([draw(), 5.0, 5.0], [5.0, draw()])]


as_in_numpy(np.union1d, samples=_pair_samples, real_only=True)
as_in_numpy(np.setxor1d, samples=_pair_samples)


@composite(np.intersect1d, samples=_pair_samples)
def intersect1d(
    ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False
) -> Any:
    ar1, ar2 = as_array(ar1), as_array(ar2)
    common, first, second = on_values(np.intersect1d, (ar1, ar2, assume_unique, True), {})
    values = in_dtype(flattened(ar1)[first], common.dtype)
    return (values, first, second) if return_indices else values


@composite(np.setdiff1d, samples=_pair_samples, real_only=True)
def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Array:
    members = flattened(as_array(ar1)) if assume_unique else unique(ar1)
    return members[np.isin(members, as_array(ar2), invert=True)]


@composite(np.trim_zeros, samples=lambda draw: [call([0.0, draw(), 0.0, draw(), 0.0], "b")])
def trim_zeros(filt: Any, trim: str = "fb", axis: Any = None) -> Any:
    array, trim = as_array(filt), trim.lower()
    if trim not in ("fb", "bf", "f", "b"):
        raise InvalidValueError(f"trim must be 'f', 'b' or 'fb', not {trim!r}.")
    axes = axes_of(axis, array.ndim)
    if not axes:
        return filt
    index = [slice(None)] * array.ndim
    for along, places in enumerate(np.nonzero(array)):
        if along in axes and not len(places):
            index[along] = slice(0)
        elif along in axes:
            index[along] = slice(
                places.min() if "f" in trim else None, places.max() + 1 if "b" in trim else None
            )
    dropped = array.size - array[tuple(index)].size
    if dropped and is_called_by(np.poly1d.__init__) and not OPERATIONS.stays_zero(array[:dropped]):
        raise NoRuleError(
            "np.poly1d drops a leading coefficient of zero, and the derivative of this tracked one "
            "would be lost with it. Write np.polyval(coefficients, x)."
        )
    # A list stays a list, as in NumPy.
    return filt[index[0]] if array.ndim == 1 else array[tuple(index)]
