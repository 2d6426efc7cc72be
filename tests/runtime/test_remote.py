"""Remote devices, on two worker processes."""

import gc
import subprocess
import sys
import threading
import traceback

import dask.array as da
import numpy as np
import pytest
import scipy.special

import tapelib as tl
from tapelib import runtime
from tapelib.core.devices import CPU
from tapelib.errors import (
    CancelledError,
    InvalidTypeError,
    InvalidValueError,
    PlacementError,
    StateError,
)
from tests.support.cluster import (
    bytes_fetched,
    eventually,
    held,
    local_cluster,
    occupied,
    on_workers,
    tasks_run,
)
from tests.support.depth import DEEP
from tests.support.devices import InThread
from tests.support.numerical import assert_close, numerical_gradient

RANDOM = np.random.default_rng(0)
X, Y, W = RANDOM.normal(size=(9001, 4)), RANDOM.normal(size=9001), RANDOM.normal(size=4)


def squares(w, x, y):
    return np.sum((x @ w - y) ** 2)


def slope_of_squares(w):
    return 2 * X.T @ (X @ w - Y)


@pytest.fixture(scope="module")
def client():
    with local_cluster() as client:
        yield client


@pytest.fixture
def devices(client):
    with runtime.Context():
        yield runtime.connect(client)
    eventually(lambda: gc.collect() is not None and held(client) == [0, 0])


def test_connect_names_a_device_for_each_worker(client, devices):
    assert devices == [f"/job:worker/replica:0/task:{n}/device:CPU:0" for n in (0, 1)]
    assert runtime.connect(client) == devices == runtime.Context.current().devices()[1:]


def test_connect_refuses_what_is_no_client():
    with pytest.raises(InvalidTypeError, match=r"connect\(Client\(address\)\)"):
        runtime.connect("tcp://127.0.0.1:1")


def test_connect_compares_versions(client, monkeypatch):
    monkeypatch.setattr(tl, "__version__", "0.0")
    with pytest.raises(StateError, match=r"needs tapelib 0\.0, but tcp://127\.0\.0\.1"):
        runtime.connect(client)


def test_the_runtime_does_not_import_dask():
    code = "import sys, tapelib.runtime; assert not {'dask', 'distributed'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_ops_do_not_wait_and_values_stay_until_freed(client, devices):
    with occupied(client), tl.device(devices[1]):
        y = np.sin(tl.constant([1.0, 2.0])) * 2
        assert (y.shape, y.dtype, y.device) == ((2,), np.float64, devices[1])
    assert_close(y.numpy(), 2 * np.sin([1.0, 2.0]))
    eventually(lambda: held(client) == [0, 1])
    del y
    eventually(lambda: held(client) == [0, 0])


def test_a_mirror_is_copied_once_between_workers_and_dropped_on_a_write(client, devices):
    a, b = devices
    copies, before = runtime.Reader("/tapelib/device_copies"), bytes_fetched(client)
    x = tl.constant(Y).to_device(a) * 1
    with tl.device(b):
        totals = [np.sum(x * n).item() for n in range(4)]
    assert_close(totals, np.arange(4) * Y.sum(), 1e-10)
    assert (copies.read(a, b), copies.read(a, CPU), x.device) == (1, 0, a)
    assert Y.nbytes <= bytes_fetched(client)[1] - before[1] < 2 * Y.nbytes
    eventually(lambda: held(client) == [1, 1])

    x[0] = 1000.0
    with tl.device(b):
        assert_close(np.sum(x).item(), 1000 + Y[1:].sum(), 1e-10)
    assert copies.read(a, b) == 2
    del x
    eventually(lambda: held(client) == [0, 0])


def test_placement_policies(devices):
    x, y = (tl.constant([1.0]).to_device(device) for device in devices)
    assert (x + y).device == devices[0]
    with runtime.placement_policy("explicit"), pytest.raises(PlacementError, match="task:1"):
        x + y
    with runtime.placement_policy("warn"), pytest.warns(runtime.PlacementWarning):
        assert (x + y).tolist() == [2.0]


def test_gradients_cross_workers_and_arrive_at_their_source(devices):
    w = tl.constant(W).to_device(devices[0])
    with tl.GradientTape() as tape, tl.device(devices[1]):
        tape.watch(w)
        loss = squares(w, X, Y)
    gradient = tape.gradient(loss, w)
    assert gradient.device == devices[0]
    assert_close(gradient.numpy(), slope_of_squares(W), 1e-10)


def test_shapes_that_depend_on_values_and_ops_of_scipy(devices):
    def f(x):
        return np.sum(scipy.special.gammaln(x[x > 1])) + np.sum(np.unique(x) ** 2)

    x = np.array([0.5, 2.0, 3.0])
    with tl.device(devices[0]):
        assert_close(tl.grad(f)(x), numerical_gradient(f, x), 1e-8)


def test_an_error_names_its_line_and_spoils_only_what_depends_on_it(devices):
    with tl.device(devices[0]):
        good = tl.constant(np.eye(2))
        bad = np.linalg.inv(0 * good)
        worse = (bad + 1).to_device(devices[1])
    for failed in (worse, bad):
        with pytest.raises(np.linalg.LinAlgError, match=r"bad = np.linalg.inv\(0 \* good\)"):
            failed.numpy()
    assert np.trace(good).item() == 2
    runtime.Context.current().wait()


def test_wait_raises_an_error_that_nobody_has_read_once(devices):
    np.linalg.inv(tl.constant([[0.0]]).to_device(devices[0]))
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        runtime.Context.current().wait()
    runtime.Context.current().wait()


def test_errstate_and_checks_reach_the_worker(devices):
    x = tl.constant([0.0, 1.0]).to_device(devices[0])
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError, match="divide by zero"):
        (1 / x).numpy()
    with pytest.raises(ZeroDivisionError, match="sum to zero"):
        np.average(x, weights=0 * x).item()


def test_a_failed_assignment_raises_once_and_keeps_the_old_value(devices):
    with tl.device(devices[0]):
        v = tl.Variable([[2.0]])
    v.assign_add(np.linalg.inv(0 * v))
    v.assign_add([[1.0]])
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        v.numpy()
    v.assign_add([[1.0]])
    assert (v.tolist(), v.device) == ([[3.0]], devices[0])


def test_cancellation_ends_queued_ops_and_waits(client, devices):
    x, manager = tl.constant([1.0]).to_device(devices[0]), runtime.CancellationManager()
    x.numpy()
    issued, results = threading.Event(), []

    def work():
        with manager:
            results.append(x + 1)
            issued.set()
            results[0].numpy()

    with occupied(client):
        thread = InThread(work)
        issued.wait()
        after = results[0] * 2
        manager.start_cancel()
        for read in (thread.result, after.numpy, lambda: (after + 1).numpy()):
            with pytest.raises(CancelledError, match="was cancelled"):
                read()
    assert (x + 1).tolist() == [2.0]


def test_cancellation_frees_a_worker_from_a_loop(client, devices):
    x, manager = tl.constant(1.0).to_device(devices[0]), runtime.CancellationManager()
    with manager:
        tl.function(lambda x: tl.while_loop(lambda y: y > 0, np.cos, x))(x)

    def is_looping(dask_worker):
        frames = sys._current_frames().values()
        return any(f.filename == "<graph>" for top in frames for f in traceback.extract_stack(top))

    eventually(lambda: any(client.run(is_looping).values()))
    manager.start_cancel()
    assert InThread((x + 1).item).result() == 2


def test_tensors_end_with_their_context(client):
    with runtime.Context():
        x = tl.constant(Y).to_device(runtime.connect(client)[0])
    eventually(lambda: held(client) == [0, 0])
    with pytest.raises(StateError, match="closed"):
        x + 1


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_traced_function_is_one_task_and_is_sent_once(client, devices, jit_compile):
    def chain(x):
        for _ in range(20):
            x = np.sin(x)
        return x

    def compilations():
        return on_workers(client, lambda: tl.monitoring.COMPILATIONS.cell(back_end).value)

    back_end = "llvm" if jit_compile else "numpy"
    f, x = tl.function(chain, jit_compile), tl.constant(Y).to_device(devices[1])
    compiled = compilations()
    assert_close(f(x).numpy(), chain(Y))
    before, copies = tasks_run(client), runtime.Reader("/tapelib/device_copies")
    results = [f(x) for _ in range(5)]
    runtime.Context.current().wait()
    assert np.subtract(tasks_run(client), before).tolist() == [0, 5]
    assert np.subtract(compilations(), compiled).tolist() == [0, 1]

    gradient = tl.grad(lambda x: np.sum(f(x)))(x)
    assert {y.device for y in (*results, gradient)} == {devices[1]}
    assert copies.read(devices[1], CPU) == 0
    assert_close(gradient.numpy(), np.imag(chain(Y + 1e-20j)) / 1e-20)


def test_a_result_that_is_kept_does_not_keep_what_the_tape_saved(client, devices):
    f, x = tl.function(lambda x: np.sum(np.exp(np.sin(x)))), tl.constant(Y).to_device(devices[0])
    losses = [tl.value_and_grad(f)(x)[0] for _ in range(5)]
    assert_close(losses[-1].item(), np.sum(np.exp(np.sin(Y))))

    def stored():
        return on_workers(client, lambda dask_worker: dask_worker.state.nbytes)[0]

    eventually(lambda: stored() < 2 * Y.nbytes)


def test_control_flow_custom_rules_and_second_derivatives_in_a_graph(devices):
    @tl.custom_gradient
    def cube(x):
        return x**3, lambda g: 3 * g * x**2

    def f(x):
        end, _ = tl.scan(lambda s, _: (np.sin(s) + 0.1 * cube(s), None), x, length=3)
        return tl.cond(end[0] > 0, np.sum, np.prod, end)

    def plain(x):
        for _ in range(3):
            x = np.sin(x) + 0.1 * x**3
        return np.sum(x)

    x = np.array([0.5, 0.8])
    with tl.device(devices[0]):
        gradient, hessian = tl.grad(tl.function(f))(x), tl.hessian(tl.function(f))(x)
    assert_close(gradient, numerical_gradient(plain, x), 1e-9)
    bends = (plain(x + 1e-4 * v) - 2 * plain(x) + plain(x - 1e-4 * v) for v in np.eye(2))
    assert_close(hessian, np.diag([bend / 1e-8 for bend in bends]), 1e-6)


def test_packed_inputs_and_collectives(devices):
    parts = [np.array([1.0, 2.0]), np.array([3.0])]
    x = runtime.pack([tl.constant(p).to_device(d) for p, d in zip(parts, devices, strict=True)])
    found = runtime.unpack(tl.function(lambda x: np.sum(x**2))(x))
    assert [(y.item(), y.device) for y in found] == list(zip([5, 9], devices, strict=True))
    assert runtime.unpack(runtime.all_gather(x))[1].tolist() == [1, 2, 3]

    def variance(scale, rows):
        mean = runtime.all_reduce(np.sum(scale * rows)) / 3
        return np.sum((scale * rows - mean) ** 2)

    spread = tl.value_and_grad(runtime.data_parallel(variance, devices))
    assert_close(spread(2.0, np.concatenate(parts)), (8.0, 8.0))


def as_chunks(client):
    return client.persist([da.from_array(X, (1000, 2)), da.from_array(Y, 700)])


@pytest.mark.parametrize("data", [lambda client: (X, Y), as_chunks], ids=["arrays", "chunks"])
def test_steps_move_only_parameters_and_gradients(client, devices, data):
    step = tl.value_and_grad(runtime.data_parallel(tl.function(squares), devices))
    given, w, expected = data(client), W, W
    copied = runtime.Reader("/tapelib/device_copy_bytes")
    step(w, *given)
    # Chunks never pass through this process.
    assert (copied.delta(CPU, devices[0]) < 100) == (data is as_chunks)
    copied.delta(devices[0], CPU)
    runtime.Context.current().wait()
    values, fetched, tasks = held(client), bytes_fetched(client), tasks_run(client)
    steps = 100 if DEEP else 10
    for _ in range(steps):
        w = w - 1e-6 * step(w, *given)[1]
        expected = expected - 1e-6 * slope_of_squares(expected)
    assert_close(w, expected, 1e-10)
    # The parameters and a seed go out, and the value and the gradient come back.
    assert copied.delta(CPU, devices[0]) == copied.delta(devices[0], CPU) == steps * (W.nbytes + 8)
    assert bytes_fetched(client) == fetched
    assert np.subtract(tasks_run(client), tasks).tolist() == [4 * steps] * 2
    eventually(lambda: np.all(np.less_equal(held(client), values)))


def test_a_dask_array_is_placed_again_after_a_write(devices):
    total, x = runtime.data_parallel(lambda w, x: w * np.sum(x), devices), da.ones(5, chunks=2)
    assert total(1.0, x) == 5
    x[0] = 3
    assert total(1.0, x) == 7
    with pytest.raises(InvalidValueError, match="compute_chunk_sizes"):
        total(1.0, x[x > 1])
    with pytest.raises(InvalidTypeError, match="MaskedArray"):
        total(1.0, da.ma.masked_greater(x, 1))


def test_local_devices_take_dask_arrays_too():
    with runtime.Context(cpu_devices=2) as context:
        loss = runtime.data_parallel(squares, context.devices())
        found = tl.grad(loss)(W, da.from_array(X, 1000), Y)
    assert_close(found, slope_of_squares(W), 1e-10)


def test_implicit_root_is_differentiated_on_the_host(devices):
    root = tl.implicit_root(lambda z, p: z**3 - p, np.cbrt)
    g = runtime.data_parallel(lambda w, x: root(w * np.sum(x)), devices)
    assert_close(tl.grad(g)(1.0, np.array([8.0])), 2 / 3)
    assert_close(tl.hessian(g)(1.0, np.array([8.0])), -4 / 9)
