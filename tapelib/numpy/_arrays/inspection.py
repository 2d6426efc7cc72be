"""Functions that ask about an array. Their answers carry no derivative, so any tensor will do."""

from typing import Any

import numpy as np

from tapelib.core.opaque import Opaque
from tapelib.core.operands import as_array, holds_tensor
from tapelib.core.storage import layout_of
from tapelib.core.tensor import Tensor
from tapelib.numpy._dispatch.declare import derivative_free, tensor_if_held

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


def _on_descriptions(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return function(*map(_described, args), **{name: _described(x) for name, x in kwargs.items()})


def _has_own_storage(a: Any) -> bool:
    return type(a) is Tensor and layout_of(a).flags.writeable


def _on_layouts(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    arrays = list(map(tensor_if_held, args[:2]))
    layouts = list(map(layout_of, arrays))
    # A copy may use its original's memory until one of them is written to, and is no alias.
    first, second = (getattr(getattr(x, "_view", None), "storage", None) for x in arrays)
    if first is not second and any(map(_has_own_storage, arrays)):
        return False
    return function(*layouts, *args[2:], **kwargs)


derivative_free(np.shape, np.ndim, np.size, np.iscomplexobj, np.isrealobj, by=_on_descriptions)
derivative_free(np.result_type, np.can_cast, np.common_type, by=_on_descriptions)
derivative_free(np.shares_memory, np.may_share_memory, by=_on_layouts)
