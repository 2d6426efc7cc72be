"""The versions for NumPy's subpackages load on first use, by whichever way that comes."""

import textwrap

import numpy as np
import pytest

import tapelib as tl
from tests.support.scipy_checks import run_python

PRELUDE = """
import threading
from concurrent.futures import ThreadPoolExecutor
import numpy as np, tapelib as tl
from numpy.polynomial import Polynomial

def slope(f):
    x = tl.Variable(2.0)
    with tl.GradientTape() as tape:
        y = f(x)
    return tape.gradient(y, x)

def check(*slopes):
    np.testing.assert_allclose([float(x) for x in slopes], 4.0)
"""

# Each function has the slope 4 at 2.
WAYS = {
    "NumPy's hook": """
        start = threading.Barrier(6)

        def with_the_others(f):
            start.wait()
            return slope(f)

        functions = 2 * [
            lambda x: np.linalg.det(x * np.eye(2)),
            lambda x: np.fft.fft(x * np.ones(4))[0].real,
            lambda x: np.linalg.pinv(np.eye(1) / x)[0, 0] ** 2,
        ]
        check(*ThreadPoolExecutor(6).map(with_the_others, functions))
    """,
    "following": """
        check(
            tl.grad(lambda x: np.linalg.det([[x, 0], [0, x]]))(2.0),
            tl.grad(lambda x: np.fft.fft([x, x, x, x])[0].real)(2.0),
            tl.grad(lambda x: Polynomial([0, 0, 1])(Polynomial([0, x])).coef[2])(2.0),
        )
    """,
    "the drop-in": """
        check(
            slope(lambda x: tl.numpy.linalg.det([[x, 0], [0, x]])),
            slope(lambda x: tl.numpy.fft.fft([x, x, x, x])[0].real),
            slope(lambda x: tl.numpy.polynomial.polynomial.polyval(x, [0, 0, 1])),
        )
    """,
}


@pytest.mark.parametrize("way", WAYS)
def test_the_first_call_has_its_derivative(way, tmp_path):
    # Before Python 3.13, what `python -c` runs has no source to follow.
    (script := tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(WAYS[way]))
    run_python(f"import runpy; runpy.run_path({str(script)!r})")


def test_a_graph_file_finds_its_ops(tmp_path):
    traced = tl.function(
        lambda x: np.linalg.det(x * np.eye(2)) + np.fft.fft(x * np.ones(4))[1].real
    )
    traced.trace(2.0 * np.ones(())).save(tmp_path / "graph")
    run_python(PRELUDE + f"check(slope(tl.graph.load({str(tmp_path / 'graph')!r})))")


def test_each_version_that_comes_late_is_for_a_function_that_brings_it():
    run_python(
        """
        from tapelib.core.overrides import FUNCTIONS, NUMPY_PACKAGES, UFUNCS, load

        ufuncs = set(UFUNCS)
        for package, part in NUMPY_PACKAGES.items():
            before = set(FUNCTIONS)
            load(part)
            modules = {f"{function.__module__}." for function in FUNCTIONS.keys() - before}
            assert modules and all(name.startswith(f"{package}.") for name in modules), modules
        assert set(UFUNCS) == ufuncs
        """
    )
