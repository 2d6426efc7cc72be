"""Calls that have to see the elements of their arguments, when some of those are opaque."""

from typing import Any

import numpy as np

from tapelib.core.causes import cause_and_remedy
from tapelib.core.chain import current
from tapelib.core.conversions import INTO_ARRAY
from tapelib.core.devices import IN_USE, Elsewhere, devices
from tapelib.core.opaque import Opaque
from tapelib.errors import ConversionError
from tapelib.plumbing import nest

_WRITE_TO_FIRST = (np.copyto, np.fill_diagonal, np.place, np.put, np.put_along_axis, np.putmask)


def interceptor_for(arguments: Any) -> Elsewhere | None:
    """The innermost interceptor that hides any of these values, or else a parallel device."""
    if current().interceptor is None and not IN_USE:
        return None
    tensors = [leaf for leaf in nest.leaves(arguments) if hasattr(leaf, "_read")]
    values = [tensor._read()._value for tensor in tensors]
    owners = {value.owner for value in values if isinstance(value, Opaque)}
    chain = current()
    found = (
        h for h in reversed(chain.interceptors()) if h in owners or (owners and h is chain.tracer)
    )
    return next(found, None) or devices().components_for(values)


def call_anyway(function: Any, args: Any, kwargs: Any, error: Exception) -> Any:
    """Serve the call of NumPy or SciPy that raised `error` for an opaque value, or raise that."""
    interceptor = interceptor_for((args, kwargs))
    if interceptor is None:
        raise error
    targets = nest.leaves(kwargs.get("out"))
    if function in _WRITE_TO_FIRST or getattr(function, "__name__", None) == "at":
        targets += args[:1] or [kwargs.get(name) for name in ("a", "arr", "dst")]
    if any(isinstance(target, np.ndarray) for target in targets):
        raise plain_target_error() from None
    return interceptor.call_elsewhere(function, (args, kwargs), error)


def plain_target_error() -> ConversionError:
    """No `HiddenValueError`, for which the write would be tried again where the values are seen."""
    return ConversionError(
        "Cannot write to a plain ndarray with a Tensor that is traced, parallel or under vmap: "
        + cause_and_remedy(INTO_ARRAY.remedy)
    )
