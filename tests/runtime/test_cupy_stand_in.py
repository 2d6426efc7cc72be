"""The stand-in has nothing that CuPy lacks. This needs CuPy and CUDA's libraries, but no card."""

import inspect
import types

import pytest

from tests.support.cupy_stand_in import MODULES, WITH_COMPLEX_LOOPS

pytestmark = pytest.mark.gpu


def compare(ours, theirs):
    for name, member in vars(ours).items():
        if name.startswith("_"):
            continue
        real = getattr(theirs, name)
        if isinstance(member, (types.ModuleType, types.SimpleNamespace, type)):
            compare(member, real)
        for keyword in getattr(member, "keywords", ()):
            # A compiled method has its signature in its docstring.
            signature = (
                real.__doc__ if inspect.ismethoddescriptor(real) else inspect.signature(real)
            )
            assert f"{keyword}=" in str(signature), name


@pytest.mark.parametrize("name", MODULES)
def test_names_and_keywords(name):
    compare(MODULES[name], pytest.importorskip(name, exc_type=ImportError))


def test_complex_loops():
    cupy = pytest.importorskip("cupy", exc_type=ImportError)
    for name in WITH_COMPLEX_LOOPS:
        assert any(loop.startswith("D") for loop in getattr(cupy, name).types), name
