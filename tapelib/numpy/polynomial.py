"""A drop-in for `numpy.polynomial`, most of whose functions NumPy does not hand over."""

import sys as _sys
from types import ModuleType as _ModuleType

import numpy.polynomial as _original

from tapelib.numpy._dispatch import namespace as _namespace
from tapelib.numpy._math import polynomial_series as _polynomial_series

_namespace.mirror(_original, globals())


def _add_submodule(original: _ModuleType) -> None:
    name = original.__name__.rpartition(".")[2]
    module = _ModuleType(f"{__name__}.{name}", f"A drop-in for `{original.__name__}`.")
    _namespace.mirror(original, vars(module))
    # The entry in sys.modules is what lets `import` find it, as it finds os.path.
    globals()[name] = _sys.modules[module.__name__] = module


for _family in _polynomial_series.FAMILIES:
    _add_submodule(_family)
