"""The tests of the GPU run twice: on a stand-in for CuPy, and under the marker `gpu` on a card."""

import contextlib
import functools
import sys

import pytest

import tapelib as tl
from tapelib import runtime
from tapelib.plumbing import nest
from tests.support import cupy_stand_in

CPU, GPU = (f"/job:localhost/replica:0/task:0/device:{kind}:0" for kind in ("CPU", "GPU"))


def _uses_cupy(name):
    return name.startswith("tapelib.runtime.gpu.") or name in cupy_stand_in.MODULES


@contextlib.contextmanager
def instead_of_cupy(modules):
    """tapelib's GPU modules are imported anew in this block, and find these."""
    before = {name: sys.modules.pop(name) for name in list(sys.modules) if _uses_cupy(name)}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in list(filter(_uses_cupy, sys.modules)):
            del sys.modules[name]
        sys.modules.update(before)


@functools.cache
def real_cards():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount()
    except (ImportError, RuntimeError):
        return 0


@pytest.fixture(scope="module", params=["stand-in", pytest.param("card", marks=pytest.mark.gpu)])
def cards(request):
    """The number of GPUs."""
    if request.param == "stand-in":
        with instead_of_cupy(cupy_stand_in.MODULES):
            yield cupy_stand_in.CARDS
    else:
        yield real_cards() or pytest.skip("it needs CuPy and a card")


def on_gpu(arrays, name="GPU:0"):
    return nest.map_leaves(lambda x: tl.constant(x).to_device(name), arrays)


def copies_to_host():
    """A function that gives their number since this call."""
    return functools.partial(runtime.Reader("/tapelib/device_copies").read, GPU, CPU)


@contextlib.contextmanager
def staying_on_the_card():
    copies = copies_to_host()
    with tl.device("GPU:0"):
        yield
    assert copies() == 0
