"""A user's program, which passes `mypy --strict` and runs.

`assert_type` pins the types that come through. Under `mistakes`, each ignored error must be
reported, since the strict mode refuses an ignore that is not needed.
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, assert_type

import numpy as np
import scipy.optimize  # type: ignore[import-untyped, unused-ignore]
from numpy.typing import NDArray

import tapelib as tl
import tapelib.numpy as tnp
from tapelib import runtime
from tapelib.scipy import special

Floats = NDArray[np.float64]
Array = Floats | tl.Tensor

TIMES = np.linspace(0.0, 2.0, 8)
COUNTS = 3.0 * np.exp(-0.5 * TIMES)


def decay(params: Array, times: Array) -> Array:
    return params[0] * np.exp(-params[1] * times)


def misfit(params: Array, times: Array, counts: Array) -> Any:
    return np.sum((decay(params, times) - counts) ** 2)


def fit() -> Floats:
    found = scipy.optimize.minimize(
        tl.value_and_grad(misfit),
        np.ones(2),
        args=(TIMES, COUNTS),
        jac=True,
        hessp=tl.hvp(misfit),
        method="trust-ncg",
    )
    best: Floats = found.x
    covariance = np.linalg.inv(tl.hessian(misfit)(best, TIMES, COUNTS))
    assert covariance.shape == (2, 2)
    return best


def transforms(best: Floats) -> None:
    assert_type(tl.value_and_grad(misfit)(best, TIMES, COUNTS), tuple[Any, Any])
    by_params, by_times = tl.grad(misfit, argnums=(0, 1))(best, TIMES, COUNTS)
    assert (by_params.shape, by_times.shape) == ((2,), (8,))
    dense = tl.jacobian(decay, mode="forward")(best, TIMES)
    assert np.allclose(tl.sparse_jacobian(decay)(best, TIMES).toarray(), dense)
    _, tangent = tl.jvp(decay, (best, TIMES), (np.ones(2), np.zeros(8)))
    _, pullback = tl.vjp(decay, best, TIMES)
    assert np.isclose(np.sum(pullback(np.ones(8))[0]), np.sum(tangent))
    assert tl.vmap(tl.grad(misfit), in_axes=(None, 0, 0))(best, TIMES, COUNTS).shape == (8, 2)
    root = tl.implicit_root(lambda x, p: x * x - p, np.sqrt)
    assert np.isclose(tl.grad(root)(4.0), 0.25)
    assert tl.grad(np.sin)(0.0) == 1


def tensors() -> None:
    x, w = tl.constant([1.0, 2.0]), tl.Variable([0.5, 0.5], name="w")
    assert_type(2 * x + w / 3.0 - x**2 @ np.eye(2), tl.Tensor)
    assert_type((1.0 - x)[::-1].reshape(2, 1).T.sum(axis=0).mean(), tl.Tensor)
    assert_type(x.numpy(), NDArray[Any])
    assert_type(x.shape, tuple[int, ...])
    mixed: Array = np.ones(2) * x + np.float64(2) * np.sin(w)
    assert tl.constant(mixed).numpy().shape == (2,)
    x[0] = np.sum(w)
    x[x > 1] *= 2
    x += np.cos(w)
    assert [float(element) > 0 for element in x] == [True, True]


def cubes(x: tl.Tensor) -> tl.Tensor:
    return (x**3).sum()


def recorders() -> None:
    assert tl.grad(cubes)(np.ones(2)).tolist() == [3, 3]
    x, w = tl.constant([[1.0, 2.0]]), tl.Variable([1.0, 1.0])
    with tl.GradientTape(persistent=True) as tape:
        tape.watch(x)
        rows = np.sin(w * x)
        loss = np.sum(rows) + misfit(w, TIMES, COUNTS)
    assert_type(tape.gradient(loss, w), tl.Tensor | Any)
    assert_type(w.assign_sub(0.1 * tape.gradient(loss, w)), tl.Variable)
    dx, dw = tape.gradient(loss, [x, w], unconnected_gradients="zero")
    assert (dx.shape, dw.shape, tape.batch_jacobian(rows, x).shape) == ((1, 2), (2,), (1, 2, 2))
    assert tl.debug.summary(tape).ops > 0
    assert_type(tl.debug.explain(tape, loss, x), str)

    with tl.ForwardAccumulator(w, np.array([1.0, 0.0])) as accumulator:
        y = np.exp(w)
    assert accumulator.jvp(y).numpy()[1] == 0


@tl.custom_gradient
def softplus(x: Array) -> tuple[Array, Any]:
    return np.log1p(np.exp(x)), lambda g: g * special.expit(x)


@tl.recompute_grad
def block(x: Array) -> Array:
    return softplus(tl.stop_gradient(TIMES) * x)


def own_rules() -> None:
    assert_type(softplus(TIMES), Array)
    assert_type(block(TIMES), Array)
    cube_root = tl.primitive(np.cbrt, vjp=lambda g, out, x: [g / (3 * out**2)])
    with tl.debug.check_numerics():
        assert tl.grad(cube_root)(1.0) > 0
    tl.testing.check_grads(softplus, (TIMES,), order=1)


def rotated(angle: float, point: Floats) -> Floats:
    """Written for NumPy, and typed for it."""
    cos, sin = tnp.cos(angle), tnp.sin(angle)
    result = tnp.zeros(2, dtype=tnp.float64)
    result[:] = tnp.array([[cos, -sin], [sin, cos]]) @ point
    return result / tnp.linalg.norm(point)


@tl.function
def diffuse(u: Array, steps: int = 3) -> Array:
    def step(state: Array, _: None) -> tuple[Array, None]:
        state[1:-1] += 0.25 * np.diff(state, 2)
        return state, None

    last: Array = tl.scan(step, u, length=steps)[0]
    return last


@tl.function(jit_compile=True)
def shifted(x: tl.Tensor, by: float) -> tl.Tensor:
    return x + by


class Model:
    def __init__(self, weights: Floats) -> None:
        self.weights = tl.Variable(weights)

    @tl.function
    def predict(self, times: Array) -> Array:
        return decay(self.weights, times)


def graphs(best: Floats) -> None:
    assert_type(diffuse(COUNTS, steps=2), Array)
    assert_type(shifted(tl.constant(1.0), 2.0), tl.Tensor)
    assert tl.function(decay)(best, TIMES).shape == (8,)
    fast = tl.function(tl.value_and_grad(misfit), passes={"algebra": tl.graph.Flag.OFF})
    assert_type(fast(best, TIMES, COUNTS), tuple[Any, Any])
    graph = assert_type(diffuse.trace(COUNTS), tl.graph.Graph)
    assert "scan" in [node.op_type for node in graph.nodes]
    with tempfile.TemporaryDirectory() as folder:
        graph.save(Path(folder, "diffuse.tlg"))
        assert tl.graph.load(Path(folder, "diffuse.tlg")).input_types[0].shape == (8,)
    assert tl.graph.infer_shapes("sum", tl.graph.ArrayType((None, 3), TIMES.dtype))[0].shape == ()
    assert tl.cond(best[0] > 0, np.sqrt, np.negative, 4.0) == 2
    assert tl.while_loop(lambda n: n < 5, lambda n: 2 * n, 1) == 8


class Logging(runtime.CustomDevice):
    def __init__(self) -> None:
        self.seen: list[str] = []

    def execute(self, operation: runtime.Operation, inputs: Sequence[Any]) -> Sequence[Any]:
        self.seen.append(operation.op_type)
        return operation(*inputs)


def devices(best: Floats) -> None:
    copies = runtime.Reader("/tapelib/device_copies")
    with runtime.Context(cpu_devices=2, placement_policy="silent") as context:
        total = runtime.data_parallel(misfit, context.devices())
        assert tl.grad(total)(best, TIMES, COUNTS).shape == (2,)
        with tl.device("CPU:1"), runtime.Executor(asynchronous=True) as executor:
            x = tl.constant(TIMES) + 1
            executor.wait()
        assert_type(x.to_device("CPU:0").device, str)
        assert copies.read(*context.devices()[::-1]) > 0
        means = runtime.all_reduce(runtime.pack([x, np.sin(x)]), "mean")
        assert_type(runtime.unpack(np.exp(means)), list[tl.Tensor])
        logging = Logging()
        with tl.device(runtime.register_device(logging, "LOG:0")):
            np.exp(x)
        assert logging.seen == ["exp"]


def mistakes(x: tl.Tensor, tape: tl.GradientTape) -> None:
    tl.gard(cubes)  # type: ignore[attr-defined]
    tl.runtime.Contxt()  # type: ignore[attr-defined]
    tl.testing.check_grad(cubes, (x,))  # type: ignore[attr-defined]
    tnp.sinus(x)  # type: ignore[attr-defined]
    x.summ()  # type: ignore[attr-defined]
    tl.grad(misfit)(x, TIMES)  # type: ignore[call-arg]
    tl.jacobian(decay, mode="backward")  # type: ignore[call-overload]
    tape.gradient(x, x, unconnected_gradients="zeros")  # type: ignore[call-overload]
    shifted(x, "one")  # type: ignore[arg-type]
    softplus(x, x)  # type: ignore[call-arg]


def main() -> None:
    best = fit()
    assert np.allclose(best, [3.0, 0.5], atol=1e-3)
    assert np.allclose(tl.jacobian(rotated)(0.0, np.array([1.0, 0.0])), [0.0, 1.0])
    assert np.allclose(assert_type(Model(best).predict(TIMES), Array), COUNTS, 1e-3)
    transforms(best)
    tensors()
    recorders()
    own_rules()
    graphs(best)
    devices(best)


if __name__ == "__main__":
    main()
