"""Functions that ask about an array. Their answers carry no derivative, so any tensor will do."""

from typing import Any

import numpy as np

from tapelib.core.opaque import Opaque
from tapelib.core.operands import as_array, holds_tensor
from tapelib.core.overrides import FUNCTIONS
from tapelib.core.storage import layout_of
from tapelib.core.tensor import Tensor
from tapelib.numpy._dispatch.declare import DERIVATIVE_FREE, derivative_free

derivative_free(
    *(
        getattr(np, name)
        for name in """
            all allclose any argmax argmin argpartition argsort argwhere array2string array_equal
            array_equiv array_repr array_str count_nonzero diag_indices_from digitize flatnonzero
            isclose iscomplex isin isneginf isposinf isreal lexsort min_scalar_type nanargmax
            nanargmin nonzero packbits ravel_multi_index searchsorted tril_indices_from
            triu_indices_from unpackbits unravel_index
        """.split()  # noqa: SIM905
    ),
    np.linalg.matrix_rank,
)
derivative_free(np.busday_count, np.busday_offset, np.datetime_as_string, np.is_busday)
# These write values out on purpose, as printing does.
derivative_free(np.format_float_positional, np.format_float_scientific)
WRITE_FILES = (np.save, np.savetxt, np.savez, np.savez_compressed)
derivative_free(*WRITE_FILES)


def _described(argument: Any) -> Any:
    """A stand-in with the argument's shape and dtype. An outdated value does as well as any."""
    if not holds_tensor(argument):
        return argument
    value = as_array(argument)._value
    return np.broadcast_to(value.dtype.type(0), value.shape) if isinstance(value, Opaque) else value


def _declare_description(function: Any) -> None:
    DERIVATIVE_FREE.add(function)
    FUNCTIONS[function] = lambda *args, **kwargs: function(
        *map(_described, args), **{name: _described(value) for name, value in kwargs.items()}
    )


def _has_own_storage(a: Any) -> bool:
    return type(a) is Tensor and layout_of(a).flags.writeable


def _declare_overlap_test(function: Any) -> None:
    def overlap(a: Any, b: Any, /, *args: Any, **kwargs: Any) -> bool:
        arrays = [as_array(x) if holds_tensor(x) else x for x in (a, b)]
        layouts = list(map(layout_of, arrays))
        # A copy may use its original's memory until one of them is written to, and is no alias.
        storages = [getattr(getattr(x, "_view", None), "storage", None) for x in arrays]
        if storages[0] is not storages[1] and any(map(_has_own_storage, arrays)):
            return False
        return function(*layouts, *args, **kwargs)

    DERIVATIVE_FREE.add(function)
    FUNCTIONS[function] = overlap


for _name in """
    shape ndim size result_type can_cast common_type iscomplexobj isrealobj
""".split():  # noqa: SIM905
    _declare_description(getattr(np, _name))
_declare_overlap_test(np.shares_memory)
_declare_overlap_test(np.may_share_memory)
