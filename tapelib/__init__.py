"""tapelib differentiates NumPy code as it is written."""

import typing as _typing

from tapelib import errors as errors
from tapelib import nest as nest
from tapelib import numpy as numpy  # Importing it is also what hooks NumPy up to tensors.
from tapelib.autodiff import imaginary_parts as _imaginary_parts  # noqa: F401
from tapelib.autodiff.custom.custom_gradient import custom_gradient, record_operation, stop_gradient
from tapelib.autodiff.custom.primitive import primitive
from tapelib.autodiff.custom.recompute import recompute_grad
from tapelib.autodiff.forward.forward_accumulator import ForwardAccumulator
from tapelib.autodiff.reverse.gradient_tape import GradientTape
from tapelib.core.overrides import load as _load
from tapelib.core.tensor import Tensor, constant, device
from tapelib.core.variable import Variable
from tapelib.following.entry import follow
from tapelib.plumbing import extras as _extras
from tapelib.transforms.forward import hvp, jvp
from tapelib.transforms.jacobian import hessian, jacobian
from tapelib.transforms.reverse import grad, value_and_grad, vjp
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
    "follow",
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

# These are slow to import or need an extra, and are loaded on first use.
_LAZY_MODULES = ("debug", "graph", "runtime", "scipy", "testing")
_LAZY_FUNCTIONS = {
    "cond": ("graph", "control.control_flow"),
    "function": ("graph", "calling.function"),
    "implicit_root": ("transforms.implicit", "rules"),
    "scan": ("graph", "control.control_flow"),
    "sparse_hessian": ("transforms.sparse", "derivatives"),
    "sparse_jacobian": ("transforms.sparse", "derivatives"),
    "while_loop": ("graph", "control.control_flow"),
}

if _typing.TYPE_CHECKING:
    from tapelib import debug as debug
    from tapelib import graph as graph
    from tapelib import runtime as runtime
    from tapelib import scipy as scipy
    from tapelib import testing as testing
    from tapelib.graph.calling.function import function
    from tapelib.graph.control.control_flow import cond, scan, while_loop
    from tapelib.transforms.implicit.rules import implicit_root
    from tapelib.transforms.sparse.derivatives import sparse_hessian, sparse_jacobian
else:
    # A type checker that saw this would accept any name, however misspelt.
    def __getattr__(name: str) -> object:
        if name in _LAZY_MODULES:
            return _load(name)
        if name in _LAZY_FUNCTIONS:
            package, module = _LAZY_FUNCTIONS[name]
            # The package first, or two threads could each wait for the other's half of it.
            _load(package)
            globals()[name] = getattr(_load(f"{package}.{module}"), name)
            return globals()[name]
        raise AttributeError(f"module 'tapelib' has no attribute {name!r}")


def __dir__() -> list[str]:
    # help() gets each of these, so none may raise.
    lazy = [name for name in _LAZY_MODULES if name != "scipy" or _extras.is_installed("scipy")]
    return [*__all__, "__version__", "errors", "nest", "numpy", *lazy]
