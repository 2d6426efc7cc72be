"""Contexts, names, policies, and custom devices."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import tapelib as tl
from tapelib import runtime
from tapelib.errors import InvalidValueError, PlacementError, StateError
from tests.support.devices import Box, Boxes, InThread, registered, short
from tests.support.numerical import assert_close
from tests.support.scipy_checks import run_python


@pytest.fixture(autouse=True)
def three_cpus():
    with runtime.Context(cpu_devices=3) as context:
        yield context


def on(device, value=(1.0, 2.0), dtype=None):
    return tl.constant(value, dtype).to_device(device)


def test_the_runtime_is_loaded_only_on_demand():
    check = "tl.grad(lambda x: tl.constant(x).to_device('cpu'))(1.0); "
    check += "assert 'tapelib.runtime' not in sys.modules"
    subprocess.run([sys.executable, "-c", f"import sys, tapelib as tl; {check}"], check=True)


def test_ops_run_where_requested_or_else_on_the_default_and_inputs_stay():
    x = on("CPU:1")
    with tl.device("CPU:2"):
        y = x + 1
        with tl.device(None):
            z = x + 1
        made = [tl.constant(1), tl.numpy.zeros(2), tl.Variable(1.0)]
    assert list(map(short, (x, y, z, x + 1))) == ["CPU:1", "CPU:2", "CPU:0", "CPU:0"]
    assert set(map(short, made)) == {"CPU:2"}
    assert y.device == "/job:localhost/replica:0/task:0/device:CPU:2"
    assert_close(y, [2, 3])


def test_a_tensor_on_a_device_reads_like_any_other():
    x = on("CPU:1", 3)
    assert (int(x), f"{x:03d}", str(x), hash(x), [5, 6, 7, 8][x]) == (3, "003", "3", 3, 8)
    assert repr(x) == "Tensor(3, dtype=int64, device='CPU:1')"
    assert pickle.loads(pickle.dumps(x)) == 3


def test_a_variable_is_assigned_on_its_device():
    device = registered(Boxes())
    with tl.device("BOX:0"):
        w = tl.Variable([1.0, 2.0])
    with tl.device("CPU:1"):
        w.assign_add([1.0, 1.0])
    assert short(w) == "BOX:0" and "add" in device.names
    assert_close(w.assign(on("CPU:2")), [1, 2])
    assert short(w) == "BOX:0"


@pytest.mark.parametrize(
    ("policy", "dtype", "copies"),
    [
        *[(policy, float, False) for policy in ("explicit", 0, "silent_for_int32", 3)],
        *[(policy, np.int32, True) for policy in ("silent", 2, "silent_for_int32")],
        ("explicit", np.int32, False),
        ("silent_for_int32", np.int64, False),
    ],
)
def test_policies(policy, dtype, copies):
    with runtime.Context(2, policy):
        x = on("CPU:1", dtype=dtype)
        if copies:
            assert_close(x + x, [2, 4])
        else:
            with pytest.raises(PlacementError, match=r"CPU:0.*CPU:1"):
                x + x
        with tl.device("CPU:1"):
            assert_close(x * 2 + np.ones(2), [3, 5])


def test_a_policy_holds_for_scalar_tensors_too():
    x = tl.constant(1.0)
    with runtime.placement_policy("explicit"), tl.device("CPU:1"):
        assert tl.constant(1.0) * np.float64(2) == 2
        with pytest.raises(PlacementError):
            x + 1


def test_warn_copies_and_points_at_the_users_line():
    with runtime.placement_policy("warn"), pytest.warns(runtime.PlacementWarning) as seen:
        assert_close(-on("CPU:1"), [-1, -2])
    assert [warning.filename for warning in seen] == [__file__]


def test_a_threads_policy_is_its_own():
    x = on("CPU:1")
    with runtime.placement_policy("explicit"):
        assert_close(InThread(lambda: -x).result(), [-1, -2])
    with runtime.Context(2, "explicit"):
        with pytest.raises(PlacementError):
            InThread(lambda: -x).result()
        with runtime.Executor(asynchronous=True), runtime.placement_policy("silent"):
            y = -x
    assert_close(y, [-1, -2])


@pytest.mark.parametrize("policy", ["silent", "explicit"])
def test_gradients_arrive_on_their_sources_device(policy):
    sources = x, y, unused = on("CPU:1"), on("CPU:2"), on("CPU:1")
    with runtime.placement_policy(policy):
        with tl.GradientTape() as tape:
            tape.watch(sources)
            z = np.sum(x.to_device("CPU:0") ** 2 * y.to_device("CPU:0"))
        gradients = tape.gradient(z, sources, unconnected_gradients="zero")
    assert list(map(short, gradients)) == ["CPU:1", "CPU:2", "CPU:1"]
    assert_close([g.numpy() for g in gradients], [[2, 8], [1, 4], [0, 0]])
    assert short(tl.grad(lambda x: 1.0)(unused)) == "CPU:1"


def stretched(x):
    with tl.device("CPU:1"):
        y = np.sin(x) * x[::-1]
    return y.to_device("CPU:2") * 2


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: tl.jacobian(f, mode="forward"),
        lambda f: tl.jacobian(f, mode="reverse"),
        lambda f: tl.hessian(lambda x: np.sum(f(x))),
        lambda f: lambda x: tl.vmap(tl.grad(lambda x: f(x)[0]))(np.stack([x, -x])),
        lambda f: lambda x: tl.sparse_jacobian(f)(x).toarray(),
        lambda f: tl.jacobian(tl.recompute_grad(f)),
        lambda f: tl.jacobian(tl.function(f)),
        lambda f: tl.jacobian(lambda x: tl.scan(lambda s, _: (f(s), None), x, None, 4, 2)[0]),
        lambda f: tl.jacobian(
            tl.implicit_root(lambda y, x: y - f(x), lambda x: 2 * np.sin(x) * x[::-1])
        ),
    ],
)
@pytest.mark.parametrize("where", ["CPU:0", "CPU:2", "BOX:0"])
def test_transforms_work_across_devices(transform, where):
    x = np.array([0.3, 0.5, 0.7])
    expected = transform(lambda x: 2 * np.sin(x) * x[::-1])(x)
    registered(Boxes())
    with tl.device(where):
        found = transform(stretched)(x)
    assert type(found) is np.ndarray
    assert_close(found, expected, 1e-9)
    assert_close(transform(stretched)(x), expected, 1e-9)


def test_custom_rules_give_gradients_on_the_right_device():
    cube = tl.primitive(lambda x: x**3, vjp=lambda g, out, x: [3 * g * x**2])
    halved = tl.custom_gradient(lambda x: (x, lambda g: g.to_device("CPU:2") / 2))
    gradient = tl.grad(lambda x: np.sum(cube(x) + halved(x)))(on("CPU:1"))
    assert short(gradient) == "CPU:1"
    assert_close(gradient, [3.5, 12.5])


def test_a_write_does_not_reach_a_copy_or_leave_a_stale_mirror():
    registered(Boxes())
    x = tl.constant(np.zeros(8))
    for place in range(3):
        x[place] = 1
        copy = x.to_device("CPU:1")
        with tl.device("BOX:0"):
            assert x[place] == 1 and np.sum(x) == place + 1
        x[7] = 5
        assert copy[7] == 0
        x[7] = 0


def test_a_trace_keeps_devices_as_labels_and_sees_placed_tensors_change():
    scale, traces = on("CPU:1"), runtime.Reader("/tapelib/traces")
    f = tl.function(lambda x: stretched(x) * scale)
    assert {node.device for node in f.trace(np.ones(2)).nodes if node.op_type == "sin"} == {
        scale.device
    }
    before = f(np.ones(2))
    assert traces.read() == 1
    scale[...] = 2 * scale
    assert_close(f(np.ones(2)), 2 * before)


@pytest.mark.parametrize("name", ["", "BOX", "BOX:-1", "BOX:01", "/job:a/device:BOX:0", 3, "B X:0"])
def test_malformed_names(name):
    with pytest.raises(InvalidValueError, match="not the name of a device"):
        runtime.register_device(Boxes(), name)


def test_names_are_taken_once_and_known_in_both_forms(three_cpus):
    full = runtime.register_device(Boxes(), "BOX:0")
    far = runtime.register_device(Boxes(), "/job:far/replica:0/task:2/device:BOX:0")
    assert three_cpus.devices()[3:] == [on("BOX:0").device, on(far).device] == [full, far]
    for name in (full, "BOX:0", "CPU:1"):
        with pytest.raises(InvalidValueError, match="taken"):
            runtime.register_device(Boxes(), name)
    with pytest.raises(InvalidValueError, match=r"Context\(cpu_devices=4\)"):
        tl.device("CPU:3")


def test_a_device_is_closed_with_its_context():
    with runtime.Context():
        device = registered(Boxes())
        x = on("BOX:0")
    assert device.closings == 1
    with pytest.raises(StateError, match="closed"):
        x + 1
    with pytest.raises(InvalidValueError, match="no device"):
        tl.device("BOX:0")


def test_an_op_follows_its_custom_input_unless_placed_or_pinned():
    class Pinning(Boxes):
        def pin(self, operation):
            return operation.op_type == "exp"

    device = registered(Pinning())
    x = on("BOX:0")
    assert short(x * tl.constant([1.0, 1.0])) == "BOX:0"
    with tl.device("CPU:1"):
        assert [short(np.sin(x)), short(np.exp(x))] == ["CPU:1", "BOX:0"]
    assert device.names == ["multiply", "exp"]


def test_inputs_from_two_custom_devices_fail():
    registered(Boxes())
    registered(Boxes(), "BOX:1")
    x, y = on("BOX:0"), on("BOX:1")
    with pytest.raises(PlacementError, match="two custom devices"):
        x + y
    assert_close(x + y.to_device("BOX:0"), [2, 4])


def test_a_handles_shape_is_asked_for_only_when_no_rule_knows_it():
    class Counting(Boxes):
        asked = 0

        def type_of(self, handle):
            self.asked += 1
            return super().type_of(handle)

    device = registered(Counting())
    x = on("BOX:0")
    assert (x[:, None] * x).shape == (2, 2) and device.asked == 0
    assert x[x > 1].shape == (1,) and device.asked == 1


def test_the_backward_pass_runs_on_the_device_and_inputs_are_copied_once():
    device, data = registered(Boxes()), tl.constant(np.arange(5.0))
    copies = runtime.Reader("/tapelib/device_copy_bytes")
    with tl.device("BOX:0"):
        for _ in range(3):
            assert tl.grad(lambda w: np.sum(np.sin(w * data)))(0.0) == 10
    assert device.names.count("spread") == 3
    # The data, and in each step the parameter and the seed.
    assert copies.read(data.device, device.name) == 40 + 3 * 16


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_traced_function_is_one_op_and_so_is_its_gradient(jit_compile):
    device, f = registered(Boxes()), tl.function(lambda x: np.sum(np.sin(x) * x), jit_compile)
    assert_close(tl.grad(f)(on("BOX:0")), np.sin([1, 2]) + np.cos([1, 2]) * [1, 2])
    assert [name for name in device.names if name != "identity"] == ["call", "call"]


def test_a_device_may_pack_in_its_own_way():
    class Stacking(Boxes):
        def pack(self, handles):
            return Box(np.stack([handle.inside for handle in handles]))

    registered(Stacking())
    assert_close(runtime.pack([on("BOX:0"), -on("BOX:0")]), [[1, 2], [-1, -2]])


def test_packed_tensors_are_on_their_common_device_or_a_composite():
    assert short(runtime.pack([on("CPU:1"), on("CPU:1")])) == "CPU:1"
    packed = runtime.pack([on("CPU:1"), on("CPU:2")])
    assert short(packed).startswith("COMPOSITE:")
    results = runtime.unpack(tl.function(np.dot)(packed, runtime.pack([on("CPU:1"), on("CPU:2")])))
    assert [(short(y), y.item()) for y in results] == [("CPU:1", 5), ("CPU:2", 5)]


def test_bad_arguments():
    for bad in (
        lambda: runtime.Context(0),
        lambda: runtime.Context(placement_policy="loud"),
        lambda: runtime.Executor(True, -1),
        lambda: runtime.ParallelDevice("CPU:0"),
        lambda: tl.device(Boxes()),
    ):
        with pytest.raises(InvalidValueError):
            bad()


def test_a_device_that_gives_another_dtype_is_named():
    class Single(runtime.CustomDevice):
        def execute(self, operation, inputs):
            return [y.astype(np.float32) for y in operation(*inputs)]

    with tl.device(runtime.register_device(Single(), "SINGLE:0")):
        y = np.exp(tl.constant([1.0]))
    with pytest.raises(tl.errors.InvalidValueError, match=r"SINGLE:0 should hold .*float64"):
        y.numpy()


@pytest.mark.parametrize("write", [lambda t: t.fill(5.0), lambda t: t.__imul__(5.0)])
@pytest.mark.parametrize(("home", "block"), [("CPU:1", None), ("CPU:0", "CPU:1")])
def test_a_write_leaves_a_tensor_on_its_device(write, home, block):
    with runtime.Context(cpu_devices=2):
        x = tl.constant([1.0, 1.0]).to_device(home)
        with tl.device(block):
            write(x)
        assert x.device.endswith(home) and x.tolist() == [5, 5]


def test_a_tensor_that_was_written_to_in_a_block_outlives_its_device():
    x = tl.constant([1.0, 2.0])
    with runtime.Context(), tl.device(runtime.register_device(runtime.CustomDevice(), "OWN:0")):
        x[0] = 5.0
    assert x.tolist() == [5, 2]


def test_tracing_a_call_that_must_see_its_values_needs_no_copy():
    f = tl.function(lambda x: np.interp(x[0], [-3, 0, 3], x))
    with runtime.Context(cpu_devices=2, placement_policy="explicit"), tl.device("CPU:1"):
        slopes = tl.grad(f)(np.array([1.5, 1.0, 4.0]))
    np.testing.assert_allclose(slopes, [1, 0.5, 0.5])


def test_an_operator_in_place_needs_no_copy():
    with runtime.Context(cpu_devices=2, placement_policy="explicit"):
        x = tl.constant([1.0, 2.0]).to_device("CPU:1")
        x += 1
        assert x.device.endswith("CPU:1") and x.tolist() == [2, 3]


@pytest.mark.parametrize(
    "view",
    [np.transpose, np.ravel, np.atleast_3d, lambda x: np.einsum("ii->i", x), lambda x: x[::-1]],
)
@pytest.mark.parametrize(
    "block",
    [
        lambda: runtime.Executor(asynchronous=True),
        lambda: tl.device("CPU:1"),
        lambda: tl.device(runtime.register_device(runtime.CustomDevice(), "OWN:0")),
    ],
)
def test_a_view_that_is_taken_in_a_block_aliases_a_tensor_from_outside(view, block):
    def f(x):
        with block():
            view(x)[0] = 0
        return np.sum(x**2)

    x = np.array([[1.0, 2.0], [3.0, 4.0]])
    written = x.copy()
    view(written)[0] = 0
    with runtime.Context(cpu_devices=2):
        value, gradient = tl.value_and_grad(f)(x)
    assert value == np.sum(written**2)
    np.testing.assert_array_equal(gradient, 2 * written)


def test_the_runtime_steps_aside_when_nothing_is_on_a_device():
    run_python("""
import gc
import numpy as np
import tapelib as tl
from tapelib.core.devices import IN_USE

gc.disable()
with tl.device("CPU:0"):
    assert IN_USE
assert not IN_USE
with tl.runtime.Context(cpu_devices=2):
    with tl.device("CPU:1"):
        slope = tl.grad(lambda x: np.sum(np.sin(x)))(np.zeros(2))
        kept = tl.constant([1.0, 2.0])
assert IN_USE
assert (kept * slope).numpy().tolist() == [1, 2]
del kept
assert not IN_USE
""")


def test_a_checkpointed_scan_whose_steps_alone_use_a_device():
    def step(x, _):
        return np.sin(x.to_device("CPU:1").to_device("CPU:0")), None

    def final(x):
        with runtime.Context(cpu_devices=2):
            return tl.scan(step, x, length=5, checkpoints=2)[0]

    assert tl.grad(final)(0.0) == 1


def test_a_closed_device_leaves_no_copy_behind():
    run_python("""
import tapelib as tl
from tapelib.core.devices import IN_USE

x = tl.constant([1.0, 2.0])
with tl.runtime.Context():
    with tl.device(tl.runtime.register_device(tl.runtime.CustomDevice(), "OWN:0")):
        x + 1
    assert IN_USE
assert not IN_USE
x[0] = 3
assert x.numpy().tolist() == [3, 2]
""")


def test_a_context_holds_for_other_threads_after_the_task_that_entered_it():
    run_python("""
import asyncio
import threading
import tapelib as tl

async def set_up():
    tl.runtime.Context(asynchronous=True).__enter__()

asyncio.run(set_up())
y = tl.constant(1.0) + 1
assert "tapelib executor" in [thread.name for thread in threading.enumerate()]
assert y == 2
""")


def test_a_sparse_jacobian_through_a_checkpoint_that_uses_a_device():
    with runtime.Context():
        name = runtime.register_device(Boxes(), "OWN:0")
        block = tl.recompute_grad(lambda x: np.sin(x.to_device(name)).to_device("CPU:0"))
        np.testing.assert_allclose(tl.sparse_jacobian(block)(np.zeros(2)).toarray(), np.eye(2))


@pytest.mark.parametrize("x", [0.0, 4.0])
def test_a_graph_on_a_device_is_looked_into_only_at_a_singular_point(x):
    ops = []

    class Listing(runtime.CustomDevice):
        def execute(self, operation, inputs):
            ops.append(operation.op_type)
            return operation(*inputs)

    with runtime.Context():
        name, graph = (
            runtime.register_device(Listing(), "OWN:0"),
            tl.function(lambda x: np.sqrt(x) ** 2),
        )

        def f(x):
            with tl.device(name):
                return graph(x)

        assert tl.grad(f)(x) == 1
    assert (ops == ["call", "call"]) == (x > 0)
