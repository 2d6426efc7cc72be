"""`call`, written out for the three commonest calls outside a trace.

Nothing here is needed to understand following. The general way takes as long as a small op does.
"""

import types
from functools import partial
from typing import Any

import numpy as np

from tapelib.core.chain import current
from tapelib.core.operands import SCALARS
from tapelib.core.overrides import UFUNCS
from tapelib.core.tensor import Tensor
from tapelib.following.calls import prepare
from tapelib.following.copies import KNOWN
from tapelib.following.tables import PREPARERS, VERSIONS, Arguments, Prepared

_FUNCTION, _UFUNC, _DISPATCHER = types.FunctionType, np.ufunc, type(np.sum)
_HOOK = Tensor.__array_function__
_are_simple = (SCALARS | {Tensor, type(None)}).issuperset


def call_by_position(function: Any, args: Arguments) -> Prepared:
    kind, chain = type(function), current()
    if chain.journal is not None or not args:
        pass
    elif kind is _FUNCTION:
        copies = KNOWN.get(id(function.__code__))
        if copies is not None and copies.quick_count == len(args):
            return _FUNCTION(copies.eager, function.__globals__, None, args, function.__closure__)
    elif type(args[0]) is not Tensor or chain.tracer is not None:
        pass
    elif kind is _UFUNC:
        # Without NumPy's search for a hook, which would find just the tensor's.
        if len(args) == 1 == function.nin and function in UFUNCS:
            return partial(UFUNCS[function], args[0])
    elif kind is _DISPATCHER and function not in VERSIONS and function not in PREPARERS:
        is_short = len(args) == 1 or (len(args) == 2 and type(args[1]) is int)
        if is_short or _are_simple(map(type, args)):
            return partial(_HOOK, args[0], function, (), args, {})
    return prepare(function, args, {})
