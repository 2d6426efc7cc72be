"""tapelib leaves its process alone, and a function reuses its memory all the same."""

import gc
import platform
import sys
import sysconfig
import warnings

import numpy as np
import pytest

import tapelib as tl
from tests.support.scipy_checks import run_python

PRELUDE = """
import gc
import resource
import numpy as np
import tapelib as tl
from tapelib.plumbing.reserve import Reserve

def loss(x):
    for _ in range(20):
        x = np.sin(x)
    return np.sum(x)

def faults(job):
    for _ in range(8):
        job()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    job()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

x = np.ones(30_000)
pages = 20 * x.nbytes // resource.getpagesize()

def memory_goes_back():
    return faults(lambda: [x + 1 for _ in range(20)]) > pages // 2

def holds_room():
    # Whether the heap then shrinks depends on what else the interpreter has put there.
    return any(type(x) is Reserve and x._roof is not None for x in gc.get_objects())
"""

on_glibc = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
    reason="arrays come from another allocator than glibc's",
)


@on_glibc
def test_the_tapes_of_a_variable_reuse_their_memory_until_it_is_dropped():
    run_python(f"""{PRELUDE}
assert memory_goes_back()
w = tl.Variable(x)

def on_a_tape():
    with tl.GradientTape() as tape:
        y = loss(w)
    tape.gradient(y, w)

assert faults(on_a_tape) < pages // 10
del w
assert not holds_room()
""")


@on_glibc
def test_a_repeated_gradient_reuses_its_memory_until_it_is_dropped():
    run_python(f"""{PRELUDE}
assert memory_goes_back()
gradient = tl.grad(loss)
assert faults(lambda: gradient(x)) < pages // 10
assert holds_room()
del gradient
assert not holds_room()
""")


def test_compiling_changes_neither_the_collector_nor_the_warning_filters():
    def compiled():
        return tl.function(tl.grad(lambda x: np.sum(np.log(2 + 0 * x) * x)))(np.ones(2))

    compiled()  # The packages that it imports may add filters of their own.
    seen, before = set(), (True, len(warnings.filters))
    sys.setprofile(lambda *_: seen.add((gc.isenabled(), len(warnings.filters))))
    try:
        gradient = compiled()
    finally:
        sys.setprofile(None)
    np.testing.assert_allclose(gradient, np.log([2, 2]))
    assert seen == {before}
