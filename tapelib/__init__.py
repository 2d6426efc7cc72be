"""tapelib differentiates NumPy code as it is written."""

from typing import Any as _Any

from tapelib import errors
from tapelib import graph as graph
from tapelib import numpy as numpy  # Importing it is also what hooks NumPy up to tensors.
from tapelib.autodiff.custom_gradient import custom_gradient, record_operation, stop_gradient
from tapelib.autodiff.forward_accumulator import ForwardAccumulator
from tapelib.autodiff.gradient_tape import GradientTape
from tapelib.autodiff.primitive import primitive
from tapelib.autodiff.recompute import recompute_grad
from tapelib.core.overrides import load as _load
from tapelib.core.tensor import Tensor, constant, device
from tapelib.core.variable import Variable
from tapelib.graph._control import cond, scan, while_loop
from tapelib.graph._function import function
from tapelib.transforms.forward import hvp, jvp
from tapelib.transforms.implicit.rules import implicit_root
from tapelib.transforms.jacobian import hessian, jacobian
from tapelib.transforms.reverse import grad, value_and_grad, vjp
from tapelib.transforms.sparse.derivatives import sparse_hessian, sparse_jacobian
from tapelib.transforms.vmap import vmap

__version__ = "0.1.0"

__all__ = [
    "ForwardAccumulator",
    "GradientTape",
    "Tensor",
    "Variable",
    "cond",
    "constant",
    "custom_gradient",
    "device",
    "errors",
    "function",
    "grad",
    "hessian",
    "hvp",
    "implicit_root",
    "jacobian",
    "jvp",
    "primitive",
    "recompute_grad",
    "record_operation",
    "scan",
    "sparse_hessian",
    "sparse_jacobian",
    "stop_gradient",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]


def __getattr__(name: str) -> _Any:
    if name in ("debug", "runtime", "scipy", "testing"):
        return _load(name)
    raise AttributeError(f"module 'tapelib' has no attribute {name!r}")
