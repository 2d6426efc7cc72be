"""With NumPy alone the core works, and each missing extra is named when it is needed.

The tests run this script, and CI runs it again where only the wheel and NumPy are installed.
"""

import importlib
import inspect
import sys

sys.modules.update(
    dict.fromkeys(["cupy", "dask", "distributed", "hypothesis", "llvmlite", "scipy"])
)

import numpy as np  # noqa: E402

import tapelib as tl  # noqa: E402


def cubes(x):
    return np.sum(x**3)


x = np.array([1.0, 2.0])
assert tl.function(tl.grad(cubes))(x).tolist() == [3.0, 12.0]
assert tl.vmap(tl.hessian(cubes))(x).tolist() == [6.0, 12.0]
assert tl.grad(tl.implicit_root(lambda y, p: y * y - p, np.sqrt))(4.0) == 0.25
with tl.runtime.Context(cpu_devices=2), tl.debug.check_numerics():
    assert tl.runtime.data_parallel(lambda w, x: w * cubes(x), ["CPU:0", "CPU:1"])(2.0, x) == 18.0
tl.testing.check_grads(cubes, (x,))

# As help() and editors do.
assert "grad" in dict(inspect.getmembers(tl))
assert "check_grads" in dict(inspect.getmembers(tl.testing))

for extra, package, use in [
    ("cluster", "dask", lambda: tl.runtime.connect(None)),
    ("gpu", "cupy", lambda: tl.constant(x).to_device("GPU:0")),
    ("jit", "llvmlite", lambda: tl.function(cubes, jit_compile=True)),
    ("scipy", "scipy", lambda: importlib.import_module("tapelib.scipy.special")),
    ("scipy", "scipy", lambda: tl.sparse_hessian(cubes)),
    ("testing", "hypothesis", lambda: tl.testing.check_function(cubes)),
    ("testing", "hypothesis", lambda: tl.testing.strategies),
]:
    try:
        use()
        message = "Nothing was raised."
    except tl.errors.MissingExtraError as error:
        message = str(error)
    assert f"extra `{extra}`" in message and f'pip install "{package}' in message, message
