"""Making `import tapelib.scipy.optimize`, and the like, give SciPy's own module."""

import importlib.abc
import importlib.util
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from tapelib.plumbing import forking

_OWN = {module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])}


class _Aliases(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        parts = name.split(".")
        if parts[:2] != ["tapelib", "scipy"] or len(parts) < 3 or parts[2] in _OWN:
            return None
        original = importlib.util.find_spec(name.removeprefix("tapelib."))
        return original and ModuleSpec(name, self)

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever it finds in sys.modules afterwards.
        original = forking.import_module(module.__name__.removeprefix("tapelib."))
        sys.modules[module.__name__] = original


# First, or the usual finder would load a second copy of a nested module under the new name.
sys.meta_path.insert(0, _Aliases())
