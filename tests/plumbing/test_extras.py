"""NumPy is the only required package: the others load late, and are named when they are missing."""

import tomllib
from pathlib import Path

from tapelib.plumbing import extras
from tests.support.scipy_checks import run_python

PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"


def test_the_advice_is_what_the_extras_install():
    declared = tomllib.loads(PYPROJECT.read_text())["project"]["optional-dependencies"]
    for_the_repository = {"bench", "dev", "docs", "examples"}
    assert {k: v for k, v in declared.items() if k not in for_the_repository} == extras.REQUIREMENTS


def test_importing_loads_no_other_package_and_none_of_the_lazy_parts():
    run_python(
        """
        import sys
        import numpy

        before = set(sys.modules)
        import tapelib

        lazy = {"debug", "graph", "runtime", "scipy", "testing"}
        assert lazy < set(dir(tapelib))
        added = set(sys.modules) - before
        packages = {name.partition(".")[0] for name in added} - sys.stdlib_module_names
        assert packages == {"numpy", "tapelib"}, packages
        assert not added & {f"numpy.{name}" for name in ("fft", "ma", "polynomial", "random")}
        assert not added & {f"tapelib.{name}" for name in [*lazy, "numpy.linalg"]}
        """
    )


def test_the_lazy_parts_load_from_several_threads_at_once():
    run_python(
        """
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor
        import tapelib

        names = ["runtime", "function", "debug", "scan", "testing", "graph"]
        start = threading.Barrier(len(names))
        sys.setswitchinterval(1e-5)

        def use(name):
            start.wait()
            return getattr(tapelib, name).__name__.removeprefix("tapelib.")

        assert list(ThreadPoolExecutor(len(names)).map(use, names)) == names
        """
    )


def test_with_numpy_alone():
    run_python((Path(__file__).parents[1] / "support" / "numpy_alone.py").read_text())
