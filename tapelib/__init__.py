"""tapelib differentiates NumPy code as it is written."""

import typing as _typing

from tapelib import errors as errors
from tapelib import nest as nest
from tapelib import numpy as numpy  # Importing it is also what hooks NumPy up to tensors.
from tapelib.autodiff import imaginary_parts as _imaginary_parts  # noqa: F401
from tapelib.autodiff.batching import per_example as _per_example  # noqa: F401
from tapelib.core.overrides import load as _load
from tapelib.core.tensor import Tensor, constant, device
from tapelib.core.variable import Variable
from tapelib.following.entry import follow
from tapelib.plumbing import extras as _extras
from tapelib.transforms.reverse import grad, value_and_grad, vjp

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

# The import loads what `grad` needs, and the rest is loaded on first use.
_LAZY_MODULES = ("debug", "graph", "runtime", "scipy", "testing")
_LAZY_NAMES = {
    "ForwardAccumulator": ("autodiff.forward", "forward_accumulator"),
    "GradientTape": ("autodiff.reverse", "gradient_tape"),
    "cond": ("graph", "control.control_flow"),
    "custom_gradient": ("autodiff.custom", "custom_gradient"),
    "function": ("graph", "calling.function"),
    "hessian": ("transforms", "jacobian"),
    "hvp": ("transforms", "forward"),
    "implicit_root": ("transforms.implicit", "rules"),
    "jacobian": ("transforms", "jacobian"),
    "jvp": ("transforms", "forward"),
    "primitive": ("autodiff.custom", "primitive"),
    "recompute_grad": ("autodiff.custom", "recompute"),
    "record_operation": ("autodiff.custom", "custom_gradient"),
    "scan": ("graph", "control.control_flow"),
    "sparse_hessian": ("transforms.sparse", "derivatives"),
    "sparse_jacobian": ("transforms.sparse", "derivatives"),
    "stop_gradient": ("autodiff.custom", "custom_gradient"),
    "vmap": ("transforms", "vmap"),
    "while_loop": ("graph", "control.control_flow"),
}

if _typing.TYPE_CHECKING:
    from tapelib import debug as debug
    from tapelib import graph as graph
    from tapelib import runtime as runtime
    from tapelib import scipy as scipy
    from tapelib import testing as testing
    from tapelib.autodiff.custom.custom_gradient import (
        custom_gradient,
        record_operation,
        stop_gradient,
    )
    from tapelib.autodiff.custom.primitive import primitive
    from tapelib.autodiff.custom.recompute import recompute_grad
    from tapelib.autodiff.forward.forward_accumulator import ForwardAccumulator
    from tapelib.autodiff.reverse.gradient_tape import GradientTape
    from tapelib.graph.calling.function import function
    from tapelib.graph.control.control_flow import cond, scan, while_loop
    from tapelib.transforms.forward import hvp, jvp
    from tapelib.transforms.implicit.rules import implicit_root
    from tapelib.transforms.jacobian import hessian, jacobian
    from tapelib.transforms.sparse.derivatives import sparse_hessian, sparse_jacobian
    from tapelib.transforms.vmap import vmap
else:
    # A type checker that saw this would accept any name, however misspelt.
    def __getattr__(name: str) -> object:
        if name in _LAZY_MODULES:
            return _load(name)
        if name in _LAZY_NAMES:
            package, module = _LAZY_NAMES[name]
            # The package first, or two threads could each wait for the other's half of it.
            _load(package)
            globals()[name] = getattr(_load(f"{package}.{module}"), name)
            return globals()[name]
        raise AttributeError(f"module 'tapelib' has no attribute {name!r}")


def __dir__() -> list[str]:
    # help() gets each of these, so none may raise.
    lazy = [name for name in _LAZY_MODULES if name != "scipy" or _extras.is_installed("scipy")]
    return [*__all__, "__version__", "errors", "nest", "numpy", *lazy]
