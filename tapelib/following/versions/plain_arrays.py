"""The methods of a plain array, when it is adopted or is given a tensor."""

from functools import partial
from typing import Any

import numpy as np

from tapelib.core.operands import NUMERIC, as_operand, as_tensor
from tapelib.following.calls import prepare
from tapelib.following.routines import with_plain_views
from tapelib.following.stakes import is_at_stake, used
from tapelib.following.tables import (
    CALLABLE_PREPARERS,
    METHOD_PREPARERS,
    Arguments,
    Keywords,
    Prepared,
    version_of,
)
from tapelib.numpy._dispatch.namespace import Ufunc
from tapelib.ops.aliasing.adoption import adopt

# These take their arguments as NumPy's functions of the same names do.
_AS_FUNCTIONS = ("choose", "dot", "put", "repeat", "searchsorted", "take")


@version_of(np.ndarray, np.generic, table=METHOD_PREPARERS)
def _of_an_array(method: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    name, array = method.__name__, method.__self__
    if isinstance(array, np.ndarray) and type(array) is not np.ndarray:
        return None
    subject, args, kwargs = used(array), used(args), used(kwargs)
    if array.dtype == object and name == "astype" and is_at_stake(array):
        subject = as_operand(array)
    elif subject is array:
        if array.dtype.kind not in NUMERIC or not is_at_stake((args, kwargs)):
            return partial(method, *args, **kwargs)
        if name in _AS_FUNCTIONS:
            return prepare(getattr(np, name), (array, *args), kwargs)
        is_write = name in ("fill", "__setitem__") or name.startswith("__i")
        subject = adopt(array) if is_write else as_tensor(array)
    if "out" in kwargs:
        kwargs = {**kwargs, "out": adopt(kwargs["out"])}
    return partial(with_plain_views, partial(getattr(subject, name), *args, **kwargs))


@version_of(Ufunc, table=CALLABLE_PREPARERS)
def _of_our_ufunc(ufunc: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    """NumPy's own does the same with a tensor, and has its plain targets adopted."""
    may_write = kwargs or len(args) > ufunc._ufunc.nin
    return prepare(ufunc._ufunc, args, kwargs) if may_write and is_at_stake(args) else None


@version_of(Ufunc, table=METHOD_PREPARERS)
def _of_its_method(method: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    is_ours = method.__name__ == "_call" and is_at_stake(args)
    return prepare(args[0], args[1:], kwargs) if is_ours else None
