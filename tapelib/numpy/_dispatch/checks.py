"""Warnings and errors that depend on the values in an array."""

import warnings

import numpy as np

from tapelib.core.dispatch import apply
from tapelib.core.op import Array, Op
from tapelib.ops.declaring.batching import broadcasting_rule
from tapelib.ops.declaring.registry import register
from tapelib.ops.results.basic import same_type
from tapelib.ops.results.params import EXCEPTION, TEXT


def _complain(flags: Array, category: type[Exception], message: str) -> Array:
    if np.any(flags):
        if not issubclass(category, Warning):
            raise category(message)
        warnings.warn(message, category, stacklevel=2)
    return flags


_COMPLAIN = Op("complain_if", _complain, param_count=2)
_COMPLAIN.batch, _COMPLAIN.has_effects = broadcasting_rule, True
register(_COMPLAIN, same_type(EXCEPTION, TEXT), 1, ["category", "message"])


def complain_if(flags: Array, category: type[Exception], message: str) -> None:
    """Warn or raise if any flag is set. As an op, it spares the caller a branch on values."""
    apply(_COMPLAIN, flags, category, message)
