"""`np.asarray` and its kin, for the arguments that do not show what is at stake in them."""

from functools import partial
from typing import Any

import numpy as np

from tapelib.core.chain import current
from tapelib.core.storage import Storage, view_of
from tapelib.core.tensor import Tensor, call_on_tensors
from tapelib.following import routines
from tapelib.following.access.items import is_open_array
from tapelib.following.calls import prepare
from tapelib.following.operands import special
from tapelib.following.tables import PREPARERS, Arguments, Keywords, Prepared, version_of
from tapelib.plumbing.weak import WeakKeys

_CONVERTERS = (np.array, np.asanyarray, np.asarray, np.ascontiguousarray, np.asfortranarray)
# Those of such as `np.zeros_like(t)`. The plain array of one would be a copy that takes no writes.
_BLANKS: WeakKeys[Storage, bool] = WeakKeys()


@version_of(np.empty, np.empty_like, np.full_like, np.ones_like, np.zeros_like, table=PREPARERS)
def _blank(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    if not current().handlers:
        return None
    is_unset = function is np.empty or function is np.empty_like
    return partial(_noted, routines.numpy_call(function, args, kwargs), is_unset)


def _noted(prepared: Prepared, is_unset: bool) -> Any:
    if type(made := prepared()) is Tensor and made.ndim:
        _BLANKS[view_of(made).storage] = True
    elif is_unset and type(made) is np.ndarray and made.dtype.kind in "fc":
        # A function that is run again has to find the same numbers in it.
        made.fill(0)
    return made


@version_of(*_CONVERTERS, table=PREPARERS)
def _conversion(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    if not args or type(args[0]) in (list, tuple):
        return None
    value, *rest = args
    if is_open_array(value) and len(rest) + len(kwargs) == len(
        [*rest[:1], *kwargs.keys() & {"dtype"}]
    ):
        kind = np.dtype(next(iter([*rest, *kwargs.values()]), None) or value.dtype)
        return lambda: (
            value if kind == value.dtype and function is not np.array else value.astype(kind)
        )
    if type(value) is Tensor:
        is_blank = value._view and function is not np.array and _BLANKS.get(value._view.storage)
        return partial(call_on_tensors, function, args, kwargs) if is_blank else None
    if isinstance(value, np.ndarray) or not (method := special(value, "__array__")):
        return None
    dtype = rest[0] if rest else kwargs.get("dtype")
    array = prepare(method, (value,) if dtype is None else (value, np.dtype(dtype)), {})()
    return prepare(function, (array, *rest), kwargs)
