"""Rewrites the table in coverage.md from tapelib's registry.

Usage: python docs/coverage_table.py
"""

import importlib
import re
from pathlib import Path

import numpy as np

from tapelib.core.overrides import FUNCTIONS, NUMPY_PACKAGES, OPS, SCIPY_PACKAGES, UFUNCS, load
from tapelib.following.tables import PREPARERS, VERSIONS
from tapelib.numpy._dispatch.declare import DERIVATIVE_FREE
from tapelib.scipy import special, stats

PAGE = Path(__file__).with_name("coverage.md")
STOCK = """linalg fft fftpack integrate optimize interpolate ndimage signal sparse sparse.linalg
spatial spatial.distance spatial.transform""".split()  # noqa: SIM905
TABLE = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.DOTALL)


def status(function):
    if function in DERIVATIVE_FREE or (function in OPS and not OPS[function].differentiable):
        return "Derivative-free"
    if function in FUNCTIONS or function in UFUNCS:
        return "Differentiable"
    return None


def has_version(function):
    if not callable(function):
        return False
    own = vars(function).values() if isinstance(function, type) else ()
    return any(x in VERSIONS or x in PREPARERS for x in (function, *filter(callable, own)))


def rows():
    """(module, status, names) for each row of the table."""
    for name in (NUMPY_PACKAGES | SCIPY_PACKAGES).values():
        load(name)
    for module in (np, np.linalg, np.fft, np.emath):
        found = {"Differentiable": [], "Derivative-free": [], None: []}
        # The page must hold for every NumPy, and the newest lack that alias.
        for name in sorted(set(module.__all__) - {"row_stack"}):
            if callable(function := getattr(module, name)):
                found[status(function)].append(name)
        title = "numpy.emath" if module is np.emath else module.__name__
        yield from ((title, kind, names) for kind, names in found.items() if kind and names)
    for module in (special, stats):
        yield module.__name__.removeprefix("tapelib."), "Differentiable", sorted(module.__all__)
    for name in STOCK:
        module = importlib.import_module(f"scipy.{name}")
        # The first is an old alias, and the second serves only as a preconditioner.
        public = set(module.__all__) - {"solve_lyapunov", "spilu"}
        names = [name for name in public if has_version(getattr(module, name))]
        yield module.__name__, "Differentiable", sorted(names)


def main():
    table = "| Module | Kind | Names |\n|---|---|---|\n"
    for module, kind, names in rows():
        table += f"| `{module}` | {kind} ({len(names)}) | {', '.join(names)} |\n"
    PAGE.write_text(TABLE.sub(table, PAGE.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    main()
