"""SciPy is optional, and its ufuncs work on tensors whatever was imported, and in what order."""

import numpy as np
import pytest
import scipy.optimize

import tapelib as tl
from tapelib.errors import ConversionError
from tests.support.depth import some_of
from tests.support.scipy_checks import run_python


@pytest.mark.parametrize(
    ("imports", "array_api"),
    some_of(
        [
            ("tapelib, scipy.special", "0"),
            ("scipy.special, tapelib", "0"),
            ("scipy.special, tapelib", "1"),
        ],
        2,
    ),
)
def test_scipys_ufuncs_find_their_rules_from_several_threads_at_once(imports, array_api):
    run_python(
        f"""
        import {imports}
        import sys, threading
        from concurrent.futures import ThreadPoolExecutor

        assert "tapelib.scipy" not in sys.modules
        start = threading.Barrier(4)

        def slope(_):
            start.wait()
            return tapelib.grad(scipy.special.expit)(0.0)

        assert list(ThreadPoolExecutor(4).map(slope, range(4))) == [0.25] * 4
        assert "scipy.stats" not in sys.modules
        """,
        **({"SCIPY_ARRAY_API": "1"} if array_api == "1" else {}),
    )


def test_nothing_else_loads_scipy():
    run_python(
        """
        import sys
        import numpy as np, tapelib as tl

        x = tl.constant([1.0])
        np.frompyfunc(abs, 1, 1)(x)
        assert not hasattr(x.__array_namespace__(), "special")
        assert "scipy" not in sys.modules
        """
    )


def test_other_names_are_scipys():
    assert tl.scipy.optimize is scipy.optimize
    assert tl.scipy.linalg.funm is scipy.linalg.funm
    with pytest.raises(ConversionError, match="has no rule"):
        tl.jacobian(tl.scipy.linalg.schur)(np.eye(2))
    for module in (tl, tl.scipy, tl.scipy.special):
        assert not hasattr(module, "no_such_name")


def test_other_subpackages_are_scipys_own():
    import scipy.spatial.distance
    from tapelib.scipy.spatial import distance
    from tapelib.scipy.spatial.distance import cdist

    assert (distance, cdist) == (scipy.spatial.distance, scipy.spatial.distance.cdist)
    with pytest.raises(ModuleNotFoundError, match=r"tapelib\.scipy\.nothing"):
        import tapelib.scipy.nothing  # noqa: F401
