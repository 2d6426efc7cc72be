"""The parallel device, its collectives, and `data_parallel`."""

import threading

import numpy as np
import pandas as pd
import pytest

import tapelib as tl
from tapelib import runtime
from tapelib.errors import CancelledError, InvalidValueError, PlacementError, StateError
from tapelib.runtime import all_gather, all_reduce, data_parallel
from tests.support.devices import LONG, Boxes, Gated, InThread, on_host, registered, short
from tests.support.numerical import assert_close, numerical_gradient

CPUS = ["CPU:0", "CPU:1"]


@pytest.fixture(autouse=True)
def three_cpus():
    with runtime.Context(cpu_devices=3):
        yield


@pytest.fixture
def both():
    return runtime.ParallelDevice(CPUS)


def assert_components(device, tensor, expected):
    for part, wanted in zip(device.unpack(tensor), expected, strict=True):
        assert_close(part, wanted)


def test_each_component_runs_each_op_once_on_its_own_thread():
    devices = [registered(Boxes(), f"BOX:{number}") for number in range(2)]
    both = runtime.ParallelDevice(["BOX:0", "BOX:1"])
    y = np.exp(both.pack([0.0, 1.0]) * 2)
    assert [device.names for device in devices] == [["multiply", "exp"]] * 2
    threads = [set(device.threads) for device in devices]
    assert threads[0].isdisjoint(threads[1] | {threading.current_thread()})
    assert list(map(short, both.unpack(y))) == ["BOX:0", "BOX:1"] and y.device == both.name
    assert_components(both, y, [1, np.exp(2)])


def test_pack_and_unpack_take_nests(both):
    values = [{"a": 1.0, "b": (np.arange(2),)}, {"a": 2.0, "b": (np.arange(2, 4),)}]
    found = on_host(both.unpack(both.pack(values)))
    assert [(part["a"], list(part["b"][0])) for part in found] == [(1, [0, 1]), (2, [2, 3])]
    assert_components(both, both.device_ids, [0, 1])


def test_what_pack_refuses(both):
    for values, words in (
        ([1.0], "one value for each of the 2"),
        ([1.0, 2], "one dtype"),
        ([both.device_ids, 1], "ordinary tensors"),
        ([{"a": 1}, {"b": 1}], "mirror the first"),
    ):
        with pytest.raises(InvalidValueError, match=words):
            both.pack(values)


def test_copying_on_replicates_and_copying_off_fails(both):
    x = tl.constant([1.0, 2.0]).to_device(both.name)
    assert_components(both, x, [[1, 2]] * 2)
    for copy_off in (x.numpy, x.tolist, lambda: bool(x[0]), lambda: x.to_device("CPU:0")):
        with pytest.raises(PlacementError, match="unpack"):
            copy_off()
    with tl.device("CPU:1"), pytest.raises(PlacementError, match="a parallel Tensor"):
        x + 1
    assert "components: [1. 2.], [1. 2.]" in repr(x)


def test_in_its_scope_ops_are_replicated_and_variables_are_per_component(both):
    ordinary = tl.Variable(0.0)
    with both:
        w = tl.Variable(1.0)
        assert (tl.constant(1.0) + 1).device == both.name
        w.assign_add(both.device_ids)
        with tl.GradientTape() as tape:
            y = w * w
        w.assign_sub(tape.gradient(y, w))
    assert_components(both, w, [-1, -2])
    with pytest.raises(PlacementError, match="a parallel Tensor"):
        ordinary.assign(y)


@pytest.mark.parametrize("scoped", [False, True])
def test_the_gradient_of_a_replicated_operand_is_the_sum(both, scoped):
    x, w = both.pack([1.0, 2.0]), tl.constant(3.0)
    with tl.device(both if scoped else None):
        with tl.GradientTape() as tape:
            tape.watch([x, w])
            y = x * w**2 + w
        by_x, by_w = tape.gradient(y, [x, w])
    assert by_w.item() == 3 * 6 + 2
    assert_components(both, by_x, [9, 9])


def test_custom_rules_are_summed_once(both):
    x = both.pack([1.0, 2.0])
    for times in (
        tl.custom_gradient(lambda w, x: (w * x, lambda g: (g * x, g * w))),
        tl.recompute_grad(lambda w, x: w * x),
        tl.primitive(lambda w, x: w * x, vjp=lambda g, out, w, x: (g * x, g * w)),
        tl.function(lambda w, x: w * x),
    ):
        assert tl.grad(lambda w, times=times: sum(both.unpack(times(w, x))))(5.0) == 3


def test_disagreeing_dimensions_are_unknown_and_everything_still_works(both):
    parts = [np.arange(6.0).reshape(3, 2), np.array([[1.0, 5.0]])]
    x = both.pack(parts)
    assert (x.shape, x.ndim, x.T.shape, np.sum(x, 0).shape) == ((None, 2), 2, (2, None), (2,))

    def f(w, x):
        return (
            np.mean(np.tanh(x @ w)) + np.var(x[:, 0] * w[0]) + np.sum((x * w)[x > 2]) * np.size(x)
        )

    w = np.array([0.1, -0.2])
    gradient, by_x = tl.grad(lambda *a: sum(both.unpack(f(*a))), (0, 1))(w, x)
    assert_close(gradient, numerical_gradient(lambda w: sum(f(w, x) for x in parts), w), 1e-8)
    assert_close(both.unpack(by_x)[1], numerical_gradient(lambda x: f(w, x), parts[1]), 1e-8)
    assert_components(both, tl.grad(lambda x: 0.0)(x), [0 * part for part in parts])
    assert_components(both, tl.function(np.var)(x), map(np.var, parts))
    for refused in (lambda: len(x), lambda: x.__setitem__(0, 1), lambda: np.copyto(x, 0)):
        with pytest.raises(ValueError, match=r"parallel Tensor|read-only"):
            refused()


def test_a_mask_may_make_components_ragged(both):
    x = both.pack([np.array([1.0, -1.0]), np.array([2.0, 3.0])])
    assert_components(both, x[x > 0], [[1], [2, 3]])
    assert_components(both, np.unique(abs(x)), [[1], [2, 3]])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: tl.scan(lambda total, item: (total + item, None), 0.0, x),
        tl.vmap(np.sin),
        tl.jacobian(np.cumsum, mode="forward"),
        tl.jacobian(np.cumsum, mode="reverse"),
        tl.hessian(lambda x: np.sum(x**3)),
    ],
)
def test_what_needs_one_length_refuses_ragged_components(both, f):
    with pytest.raises(PlacementError, match="parallel Tensor whose components"):
        f(both.pack([np.ones(3), np.ones(2)]))


@pytest.mark.parametrize(
    "square",
    [tl.recompute_grad(np.square), tl.custom_gradient(lambda x: (x * x, lambda g: 2 * g * x))],
)
def test_custom_rules_take_ragged_components(both, square):
    gradient = tl.grad(lambda x: np.sum(square(x)))(both.pack([np.arange(3.0), np.ones(2)]))
    assert_components(both, gradient, [[0, 2, 4], [2, 2]])


def test_disagreeing_ranks_have_no_shape_but_ops_run(both):
    x = both.pack([np.float64(2), np.ones(3)])
    with pytest.raises(PlacementError, match="number of axes"):
        _ = x.shape
    assert_components(both, np.sum(x * 2), [4, 6])


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_traced_function_is_one_op_on_each_component(jit_compile):
    devices = [registered(Boxes(), f"BOX:{number}") for number in range(2)]
    both = runtime.ParallelDevice(["BOX:0", "BOX:1"])
    f = tl.function(lambda x: tl.while_loop(lambda y: y < 10, lambda y: y * x, x), jit_compile)
    assert_components(both, f(both.pack([2.0, 5.0])), [16, 25])
    assert [device.names for device in devices] == [["call"]] * 2
    assert_components(both, tl.grad(f)(both.pack([2.0, 5.0])), [32, 10])


def test_eager_control_flow_lets_each_component_go_its_way(both):
    x = both.pack([2.0, 5.0])
    assert_components(both, tl.while_loop(lambda y: y < 10, lambda y: y * x, x), [16, 25])
    assert_components(both, tl.cond(x > 3, np.negative, np.square, x), [4, -5])


def test_collectives_and_their_gradients(both):
    x = both.pack([np.array([1.0, 2.0]), np.array([3.0, 4.0])])
    assert_components(both, all_reduce(x), [[4, 6]] * 2)
    assert_components(both, all_reduce({"a": x}, "mean")["a"], [[2, 3]] * 2)
    assert_components(both, all_gather(x), [[1, 2, 3, 4]] * 2)
    assert_components(both, all_gather(x[0]), [[1, 3]] * 2)
    weights = both.device_ids + 1
    for collective, share in (
        (all_reduce, 3),
        (lambda x: all_reduce(x, "mean"), 1.5),
        (all_gather, 3),
    ):
        gradient = tl.grad(lambda x, c=collective: np.sum(c(x) * weights))(x)
        assert_components(both, gradient, [[share] * 2] * 2)
    assert_components(both, tl.function(lambda x: 2 * all_reduce(x))(x), [[8, 12]] * 2)
    assert all_reduce(tl.constant(2.0)) == 2
    with both:
        assert_components(both, all_reduce(2.0), [4, 4])
    with pytest.raises(InvalidValueError, match="'sum' or 'mean'"):
        all_reduce(x, "max")


def test_start_and_join_alternate_and_the_step_id_reaches_every_component():
    devices = [registered(Gated(), f"BOX:{number}") for number in range(2)]
    both, joining = runtime.ParallelDevice(["BOX:0", "BOX:1"]), threading.Event()
    x = both.pack([0.0, 1.0])
    both.start_execute(np.sin, x, step_id=7)
    assert all(device.reached.wait(LONG) for device in devices)
    second = InThread(lambda: (both.start_execute(np.negative, x), joining.is_set())[1])
    for device in devices:
        device.gate.set()
    joining.set()
    assert_components(both, both.join(), [0, np.sin(1)])
    assert second.result()
    assert_components(both, both.join(), [0, -1])
    assert [[op.step_id for op in device.operations] for device in devices] == [[7, None]] * 2
    with pytest.raises(StateError, match="nothing to join"):
        both.join()


def test_one_failure_cancels_the_siblings_and_is_the_error_raised(both):
    waiting, ended = threading.Event(), []

    def job(number):
        try:
            if number == 0:
                waiting.set()
                return all_reduce(number)
            assert waiting.wait(LONG)
            raise KeyError("planted")
        except BaseException as error:
            ended.append(type(error))
            raise

    both.start_execute(job, both.device_ids)
    with pytest.raises(KeyError, match="planted"):
        both.join()
    assert ended == [KeyError, CancelledError]
    assert_components(both, both.device_ids + 1, [1, 2])


def test_an_asynchronous_parallel_device_does_not_wait_and_reports_failures():
    devices = [registered(Gated(), f"BOX:{number}") for number in range(2)]
    both = runtime.ParallelDevice(["BOX:0", "BOX:1"], asynchronous=True, in_flight_limit=4)
    y = np.sin(x := both.pack([1.0, 2.0])) * 2
    np.tan(x)
    assert y.shape == () and devices[0].names == []
    for device in devices:
        device.gate.set()
    with pytest.raises(ZeroDivisionError, match="planted"):
        both.wait()
    both.wait()
    assert_components(both, y, 2 * np.sin([1, 2]))


def normalised_loss(params, x, y):
    count = all_reduce(float(len(x)))
    h = x @ params["w"]
    mean = all_reduce(np.sum(h, 0)) / count
    variance = all_reduce(np.sum((h - mean) ** 2, 0)) / count
    return np.sum((np.tanh((h - mean) / np.sqrt(variance)) @ params["v"] - y) ** 2) / count


@pytest.mark.parametrize("rows", [8, 7])
def test_synchronised_batch_normalisation_gives_the_full_batchs_gradient(rows):
    random = np.random.default_rng(0)
    w, v, x, y = (random.normal(size=shape) for shape in [(3, 2), 2, (rows, 3), rows])

    def full(w):
        h = x @ w
        return np.mean((np.tanh((h - h.mean(0)) / h.std(0)) @ v - y) ** 2)

    g = data_parallel(normalised_loss, [*CPUS, "CPU:2"])
    value, gradient = tl.value_and_grad(g)({"w": w, "v": v}, x, y)
    assert_close(value, full(w))
    assert_close(gradient["w"], numerical_gradient(full, w), 1e-8)
    assert_close(tl.hessian(lambda w: g({"w": w, "v": v}, x, y))(w), tl.hessian(full)(w), 1e-9)


def test_each_shard_runs_on_its_device_as_ordinary_code():
    seen = {}

    def f(w, x, scale):
        seen[short(x)] = len(x), threading.current_thread()
        x[0] = 0
        return {"total": np.sum(w * x) * scale if x[-1] > 3 else 0.0, "rows": len(x)}

    data = [1.0, 2.0, 3.0, 4.0, 5.0]
    for given in (data, np.array(data), pd.Index(data), tl.constant(data)):
        assert data_parallel(f, CPUS)(2.0, given, scale=10) == {"total": 100, "rows": 5}
        assert list(given) == [1, 2, 3, 4, 5]
    assert [seen[name][0] for name in CPUS] == [3, 2] and seen["CPU:0"][1] != seen["CPU:1"][1]


def test_data_parallel_differentiates_what_f_closes_over_and_works_in_transforms():
    x, bias = np.arange(5.0), tl.Variable(1.0)

    def outer(w):
        return data_parallel(lambda _, x: np.sum((w * x + bias) ** 2), CPUS)(None, x)

    with tl.GradientTape() as tape:
        y = outer(1.0)
    assert tape.gradient(y, bias) == 30
    assert tl.grad(outer)(1.0) == tl.function(tl.grad(outer), jit_compile=True)(1.0) == 80
    assert_close(tl.vmap(tl.grad(outer))(np.array([0.0, 1.0])), [20, 80])
    with runtime.Executor(asynchronous=True):
        assert tl.grad(outer)(1.0) == 80


def test_shards_are_placed_once_and_again_when_the_data_changes():
    devices = [registered(Boxes(), f"BOX:{number}") for number in range(2)]
    g, x = data_parallel(lambda w, x: np.sum(w * x), ["BOX:0", "BOX:1"]), np.arange(4.0)
    for given in (x, tl.constant(x)):
        before = devices[1].copied_on
        assert [g(1.0, given) for _ in range(3)] == [6] * 3
        assert devices[1].copied_on == before + 1
        given[3] = 4
        assert g(1.0, given) == 7
        given[3] = 3


def test_packed_data_and_few_rows(both):
    g = data_parallel(lambda w, x, y: np.max(w * x + y), both)
    assert g(1.0, both.pack([np.array([1.0]), np.array([2.0, 3.0])]), np.array([1, 9, 0])) == 13
    assert g(1.0, np.array([5.0]), np.array([1.0])) == 6


def test_what_data_parallel_refuses():
    x, g = np.arange(4.0), data_parallel(lambda w, *data: np.sum(data[0]), CPUS)
    for data, words in (((), "needs data"), ((x, x[1:]), "number of rows"), ((x, 2.0), "a scalar")):
        with pytest.raises(InvalidValueError, match=words):
            g(1.0, *data)
    with pytest.raises(InvalidValueError, match="different shapes"):
        data_parallel(lambda w, x: x, CPUS)(1.0, x[1:])
    with pytest.raises(StateError, match="same collectives"):
        data_parallel(lambda w, x: all_reduce(w) if x[0] else w, CPUS)(1.0, x)
    with pytest.raises(StateError, match="from inside one component"):
        data_parallel(tl.grad(lambda w, x: all_reduce(w * x[0])), CPUS)(1.0, x)
    nested = data_parallel(lambda w, x: nested(w, x), CPUS)
    with pytest.raises(StateError, match="cannot itself use"):
        nested(1.0, x)


class TestCollectivesThatWouldRunAlone:
    X = np.array([1.0, 2.0, 4.0, 8.0])

    @staticmethod
    @tl.custom_gradient
    def centred(h):
        out = h - all_reduce(np.sum(tl.stop_gradient(h))) / 4
        return out, lambda g: g - all_reduce(np.sum(g)) / 4

    @pytest.mark.parametrize("wrapper", [lambda f: f, tl.function])
    def test_in_a_rule(self, wrapper):
        def f(w, x):
            return np.sum(np.exp(self.centred(w * x)))

        with pytest.raises(StateError, match="backward pass"):
            tl.grad(data_parallel(wrapper(f), CPUS))(0.5, self.X)
        offsets = self.X - self.X.mean()
        assert_close(tl.grad(f)(0.5, self.X), offsets @ np.exp(0.5 * offsets))

    def test_in_a_function_that_is_run_again(self):
        def f(w, x):
            return np.sum(tl.recompute_grad(lambda w: w * x / all_reduce(np.sum(x)))(w))

        with pytest.raises(StateError, match="backward pass"):
            tl.grad(data_parallel(f, CPUS))(0.5, self.X)


@pytest.mark.parametrize("parts", [[True, True], np.uint8([200, 200]), np.int32([2**30, 2**30])])
def test_booleans_and_small_integers_add_up_as_in_numpy(both, parts):
    for reduction, expected in (("sum", np.sum(parts)), ("mean", np.mean(parts))):
        total = both.unpack(all_reduce(both.pack(list(parts)), reduction))[0]
        assert (total.item(), total.dtype) == (expected, expected.dtype)


def test_each_shard_has_its_own_copy_of_a_keyword():
    def scaled(w, x, scale, calls):
        scale *= 2
        calls.append(len(x))
        return np.sum(w * x * scale)

    scale, calls = np.ones(1), []
    assert data_parallel(scaled, CPUS)(1.0, np.arange(4.0), scale=scale, calls=calls) == 12
    assert (scale.tolist(), calls) == ([1], [2, 2])


def test_a_list_is_data_under_any_transform():
    g, data = data_parallel(lambda w, x: np.sum(w * x), CPUS), [1.0, 2.0, 3.0]
    assert tl.function(g)(2.0, data) == 12
    assert tl.function(tl.grad(g))(2.0, data) == 6
    assert tl.grad(g, 1)(2.0, data) == [2, 2, 2]


def test_the_total_counts_once_in_a_block_of_the_device(both):
    g = data_parallel(lambda w, x: np.sum(w * x), both)
    with both:
        assert tl.grad(g)(1.0, np.ones(4)) == 4


@pytest.mark.parametrize("length", [2, 200])
def test_a_jacobian_never_adds_up_components(both, length):
    parts = [np.arange(length) + 1.0, np.arange(length) * 3.0]
    packed = both.pack(parts)
    for mode in ("auto", "forward"):
        assert_components(both, tl.jacobian(lambda w: w * packed, mode=mode)(1.0), parts)
    with pytest.raises(tl.errors.NoRuleError, match="other mode"):
        tl.jacobian(lambda w: w * packed, mode="reverse")(1.0)

    def first(x):
        return np.sum(both.unpack(x)[0])

    assert_components(both, tl.jacobian(first)(packed), [np.ones(length), np.zeros(length)])
    with pytest.raises(tl.errors.NoRuleError, match="other mode"):
        tl.jacobian(first, mode="forward")(packed)


def test_hessian_through_a_mask_of_two_dimensions():
    def f(w, x):
        h = x * w
        return np.sum(h[h > 0] ** 3)

    x = np.array([[1.0, -2.0], [3.0, 4.0], [-1.0, 2.0], [5.0, 1.0]])
    expected = np.diag(6 * np.sum(np.maximum(x, 0) ** 3, 0))
    assert_close(tl.hessian(data_parallel(f, CPUS))(np.ones(2), x), expected)


def test_a_tapes_jacobian_never_adds_up_components(both):
    w = tl.Variable([[1.0]])
    with tl.GradientTape() as tape:
        y = w * both.pack([np.ones((1, 1)), np.full((1, 1), 3.0)])
    for method in (tape.jacobian, tape.batch_jacobian):
        with pytest.raises(tl.errors.NoRuleError, match="other mode"):
            method(y, w)


def test_an_array_in_a_keyword_does_not_change_what_is_beside_it():
    def f(w, x, options):
        options["calls"].append(len(x))
        options["count"].assign_add(1.0)
        return np.sum(x) * options["column"].std()

    column = pd.Series([1.0, 3.0])
    options = {"array": np.ones(2), "calls": [], "count": tl.Variable(0.0), "column": column}
    assert_close(data_parallel(f, CPUS)(0.0, np.ones(2), options=options), 2 * column.std())
    assert (options["calls"], options["count"].item()) == ([1, 1], 2)


def test_either_rule_gives_the_other_for_each_component(both):
    @tl.custom_gradient
    def scaled(x, w):
        return x * w, lambda g: (g * w, np.sum(g * x))

    square = tl.primitive(lambda x: x * x, jvp=lambda tangents, out, x: 2 * x * tangents[0])
    x = np.array([1.0, 2.0])
    tangents = tl.jvp(lambda x: both.unpack(scaled(both.pack([x, 3 * x]), x[0])), (x,), (x**0,))[1]
    assert_close(tangents, [x + x[0], 3 * (x + x[0])])
    assert_close(
        tl.grad(lambda x: np.sum(both.unpack(square(both.pack([x, 3 * x])))[1]))(x), 18 * x
    )
