"""Sending what tapelib returns to other processes."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

import tapelib as tl
from tapelib.errors import InvalidValueError
from tapelib.scipy import linalg, special, stats
from tests.support.numerical import assert_close

X = np.array([1.0, 4.0])
picklers = pytest.mark.parametrize("pickler", [pickle, cloudpickle], ids=lambda m: m.__name__)


def cubes(x):
    return np.sum(x**3)


def steep(x):
    return x, lambda g: 7 * g


def sine_rule(g, out, x):
    return [g * np.cos(x)]


def squares_differ(x, p):
    return x * x - p


@picklers
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: tl.grad(cubes), 3 * X**2),
        (lambda: tl.value_and_grad(np.sum), None),
        (lambda: tl.jacobian(np.sin, mode="forward"), np.diag(np.cos(X))),
        (lambda: tl.hessian(cubes), np.diag(6 * X)),
        (lambda: tl.function(tl.vmap(tl.grad(cubes))), 3 * X**2),
        (lambda: tl.vmap(tl.grad(tl.custom_gradient(steep))), [7, 7]),
        (lambda: tl.grad(tl.recompute_grad(cubes)), 3 * X**2),
        (lambda: tl.jacobian(tl.primitive(np.sin, sine_rule)), np.diag(np.cos(X))),
        (lambda: tl.jacobian(tl.implicit_root(squares_differ, np.sqrt)), np.diag(0.5 / X**0.5)),
        (lambda: tl.sparse_hessian(cubes, sparsity=np.eye(2)), np.diag(6 * X)),
        (lambda: tl.function(tl.grad(cubes)).trace(X), 3 * X**2),
        (lambda: tl.grad(special.logsumexp), np.exp(X) / np.sum(np.exp(X))),
        (lambda: tl.grad(linalg.norm), X / 17**0.5),
        (lambda: tl.vmap(tl.grad(stats.norm(0, 2).logpdf)), -X / 4),
    ],
)
def test_before_and_after_a_call(make, expected, pickler):
    f = make()
    for _ in range(2):
        found = pickle.loads(pickler.dumps(f))(X)
        if expected is None:
            assert (found[0], found[1].tolist()) == (5, [1, 1])
        else:
            assert_close(found.toarray() if hasattr(found, "toarray") else found, expected)
        f(X)


@picklers
def test_hvp(pickler):
    assert_close(pickle.loads(pickler.dumps(tl.hvp(cubes)))(X, X), 6 * X**2)


@picklers
def test_data_parallel_needs_its_devices_only_when_called(pickler):
    with tl.runtime.Context(cpu_devices=2):
        sent = pickler.dumps(tl.runtime.data_parallel(np.linalg.matmul, ["CPU:0", "CPU:1"]))
    f = pickle.loads(sent)
    for _ in range(2):
        with tl.runtime.Context(cpu_devices=2):
            assert_close(tl.grad(f)(np.ones(1), X), [5])


def test_a_method_and_a_function_that_calls_itself():
    @tl.recompute_grad
    def power(x, n):
        return x * power(x, n - 1) if n else 1.0

    class Layer:
        @tl.custom_gradient
        def double(self, x):
            return 2 * x, lambda g: 3 * g

    sent_power, layer = pickle.loads(cloudpickle.dumps((power, Layer())))
    assert (tl.grad(sent_power)(2.0, 3), tl.grad(layer.double)(1.0)) == (12, 3)
    assert copy.deepcopy(power) is power


def test_a_graph_that_holds_python_code():
    graph = tl.function(tl.primitive(np.sin)).trace(X)
    with pytest.raises(InvalidValueError, match="cannot be pickled"):
        pickle.dumps(graph)


SCRIPT = """
import multiprocessing, os, joblib, numpy as np, tapelib as tl

traces = []

@tl.function
@tl.vmap
@tl.grad
def slope(x):
    traces.append(None)
    return x**3

def count_traces():
    return len(traces)

@tl.custom_gradient
def steep(x):
    return x, lambda g: 7 * g

if __name__ == "__main__":
    rows = [np.array([1.0]), np.array([2.0])]
    for method in {"spawn", "fork"} & set(multiprocessing.get_all_start_methods()):
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert np.allclose(pool.map(slope, rows, chunksize=1), [[3], [12]])
            assert pool.apply(count_traces) == 1
            assert pool.map(tl.grad(steep), [1.0]) == [7]
    jobs = [joblib.delayed(slope)(rows[1]), joblib.delayed(tl.grad(steep))(1.0)]
    assert joblib.Parallel(2)(jobs) == [12, 7]
"""


def test_decorated_functions_of_a_script_in_real_workers(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    environment = {**os.environ, "PYTHONPATH": str(Path(tl.__file__).parents[1])}
    subprocess.run([sys.executable, script], check=True, env=environment, timeout=120)
