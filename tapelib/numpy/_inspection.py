"""Functions that ask about an array. Their answers carry no derivative, so any tensor will do."""

from typing import Any

import numpy as np

from tapelib.core.operands import as_array
from tapelib.core.overrides import FUNCTIONS
from tapelib.core.storage import layout_of
from tapelib.core.tensor import Tensor
from tapelib.numpy._declare import DERIVATIVE_FREE, derivative_free

derivative_free(
    *(
        getattr(np, name)
        for name in """
            all allclose any argmax argmin argpartition argsort argwhere array2string array_equal
            array_equiv array_repr array_str count_nonzero diag_indices_from digitize flatnonzero
            isclose iscomplex isin isneginf isposinf isreal ix_ lexsort min_scalar_type nanargmax
            nanargmin nonzero packbits ravel_multi_index searchsorted tril_indices_from
            triu_indices_from unpackbits unravel_index
        """.split()  # noqa: SIM905
    ),
    np.linalg.matrix_rank,
)


def _layout(argument: Any) -> Any:
    if isinstance(argument, (list, tuple)):
        argument = as_array(argument)
    return layout_of(argument) if isinstance(argument, Tensor) else argument


def _described(argument: Any) -> Any:
    if isinstance(argument, (list, tuple)):
        argument = as_array(argument)
    return argument._value if isinstance(argument, Tensor) else argument


def _declare_without_reading(function: Any, stand_in: Any) -> None:
    """For questions that an outdated value answers as well as the present one."""

    def answer(*args: Any, **kwargs: Any) -> Any:
        first, *others = args or [kwargs.pop(next(iter(kwargs)))]
        others = [stand_in(other) if isinstance(other, Tensor) else other for other in others]
        return function(stand_in(first), *others, **kwargs)

    DERIVATIVE_FREE.add(function)
    FUNCTIONS[function] = answer


_function: Any
for _function in (
    np.shape,
    np.ndim,
    np.size,
    np.result_type,
    np.can_cast,
    np.common_type,
    np.iscomplexobj,
    np.isrealobj,
):
    _declare_without_reading(_function, _described)
for _function in (np.shares_memory, np.may_share_memory):
    _declare_without_reading(_function, _layout)
