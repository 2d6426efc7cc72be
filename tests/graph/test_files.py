"""Saving graphs and loading them, and the files that are refused."""

import os
import pathlib
import stat
import struct

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tapelib as tl
from tapelib.core import overrides
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.graph import import_graph, load
from tapelib.graph.files import limits, names
from tapelib.ops.declaring.registry import REGISTRY
from tests.support import graph_fixture
from tests.support.graph_fixture import VERSION_1, Pair, Report, put_together, taken_apart

OPTIONS = {"mode": "é"}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "graph.tlg"


@pytest.fixture
def reloaded(path):
    def through_a_file(f, *args):
        tl.function(f).trace(*args).save(path)
        return load(path)

    return through_a_file


@pytest.fixture
def refused(path):
    def check(content, message):
        path.write_bytes(content)
        with pytest.raises(InvalidValueError, match=message):
            load(path)

    return check


@pytest.fixture(params=["version 1", "saved now", "saved twice"])
def example(request, path):
    if request.param == "version 1":
        return load(VERSION_1)
    (graph_fixture.traced() if request.param == "saved now" else load(VERSION_1)).save(str(path))
    return load(str(path))


@pytest.mark.parametrize(
    ("x", "takes_first_branch", "growth"), [([0.5, 2.0, -1.0], True, 4), ([-4, 0.25, 1], False, 2)]
)
def test_the_example_computes_what_numpy_does(example, x, takes_first_branch, growth):
    x = a, b, c = np.array(x)
    calls, weight = example.variables
    assert (calls.name, calls.trainable, calls.dtype) == (None, False, np.int32)
    assert (weight.name, weight.trainable) == ("weight", True)
    w = np.array([1.0, 2.0, 3.0])

    given = tl.constant(x)
    with tl.GradientTape() as tape:
        tape.watch(given)
        loss = example(given, Pair(0.0, 0.5), options=OPTIONS)["loss"]
    by_x, by_weight = tape.gradient(loss, [given, weight])
    of_scan = np.array([2 * a * b * c, (a * a + 1) * c, (a * a + 1) * b + 1])
    assert_allclose(by_x, (w if takes_first_branch else 1) + of_scan + 3 * np.cos(x) + growth)
    assert np.array_equal(by_weight, x) if takes_first_branch else by_weight is None

    results = example(x, Pair(0.0, 0.5), options=OPTIONS)
    branch = x * w if takes_first_branch else x - 0.5
    scanned = ((a * a + 1) * b + 1) * c + 1
    assert_allclose(results["loss"], np.sum(branch + np.sin(x) + growth * x) + scanned)
    assert_array_equal(results[1, "a"].low, [growth] * 3)
    assert results[1, "a"].high == (None, True, b"\x00", np.float32, np.dtype("int8"))
    assert results[2].label == "é"
    expected = graph_fixture.assorted(x, np.arange(3.0))
    for found, wanted in zip(results[2].values, expected, strict=True):
        assert_allclose(found, wanted, strict=True)
    assert_array_equal(np.signbit(results[2].values[6]), np.signbit(expected[6]))
    assert calls == 9


@pytest.mark.parametrize("back_end", ["numpy", "llvm"])
def test_a_stored_gradient_of_pythons_loops(back_end):
    graph = load(graph_fixture.VERSION_1_LOOPS).with_options(back_end=back_end)
    assert "pullback" in {node.op_type for node in graph.nodes}
    f, steps = graph_fixture.looping, 1e-6 * np.eye(7)
    for x in np.random.default_rng(0).normal(size=(3, 7)):
        value, gradient = graph(x)
        assert_allclose(value, f(x))
        assert_allclose(gradient, [(f(x + h) - f(x - h)) / 2e-6 for h in steps], atol=1e-8)
    with pytest.raises(AssertionError):
        graph(x + 200)


def test_the_names_in_files_do_not_change():
    # Saved graphs hold these names, and give the params by their order. To remove or change a line
    # needs a new version of the format, and a migration in the reader. New lines can be added.
    pytest.importorskip("scipy")
    for module in (overrides.NUMPY_PACKAGES | overrides.SCIPY_PACKAGES).values():
        overrides.load(module)
    lines = [
        *(" ".join(["op", name, *op.infer.params]) for name, op in REGISTRY.items()),
        *(f"op {name} ({op.param_count})" for name, op in names.GRAPH_OPS.items()),
        *(f"dtype {name}" for name in names.DTYPES),
        *(f"class {name}" for name in names.CLASSES),
    ]
    assert sorted(lines) == VERSION_1.with_name("names.txt").read_text().splitlines()


def test_no_function_that_takes_a_path_or_a_callable_can_be_named():
    suspicious = {"file", "fname", "fid", "func", "func1d", "function", "funclist", "formatter"}
    for name, function in names.pure_functions().items():
        code = getattr(getattr(function, "__wrapped__", function), "__code__", None)
        taken = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
        assert suspicious.isdisjoint(taken), name


# What is kept


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "u8", "f2", "f4", ">f8", "c8", "c16"])
@pytest.mark.parametrize(
    "arrange", [np.asarray, np.transpose, lambda a: a[::-1, :, ::2], lambda a: a[:, :0]]
)
def test_arrays_keep_their_elements(reloaded, dtype, arrange):
    array = arrange(np.arange(24).reshape(2, 3, 4).astype(dtype))
    assert_array_equal(reloaded(lambda: array)(), array, strict=True)


def test_a_broadcast_constant_is_not_expanded(reloaded, path):
    wide = np.broadcast_to(tl.constant([1.0, 2.0]), (100_000, 2))
    assert reloaded(lambda a: np.sum(a * wide), 1.0)(2.0) == 600_000
    assert path.stat().st_size < 2000


def test_python_numbers_stay_weak(reloaded):
    x = np.ones(2, np.float32)
    assert_array_equal(reloaded(lambda x: x * 0.1 + 2**70, x)(x), x * 0.1 + 2**70, strict=True)


def test_variables_are_new_and_have_the_values_at_saving(path):
    total = tl.Variable(1.0)
    graph = tl.function(lambda x: total.assign_add(x) * 1).trace(0.0)
    graph(2.0)
    graph.save(path)
    first, second = load(path), load(path)
    assert (first(10.0), first(10.0), second(1.0), total) == (13, 23, 4, 3)
    values = [{v for node in g.nodes for v in node.outputs} for g in (graph, first, second)]
    assert sum(map(len, values)) == len(set().union(*values))


def test_a_variable_among_the_arguments_is_the_loaded_one(reloaded):
    graph = reloaded(lambda w, x: w * x, tl.Variable(2.0), 1.0)
    [w] = graph.variables
    assert graph(w.assign(3.0), 5.0) == 15


def test_a_watched_tensor_becomes_a_constant(path):
    scale = tl.constant([2.0, 3.0])
    with tl.GradientTape() as tape:
        tape.watch(scale)
        tl.function(lambda x: x * scale).trace(1.0).save(path)
    assert_array_equal(load(path)(2.0), [4, 6])


def test_namedtuples_and_dataclasses_go_in_and_stand_ins_come_out(reloaded):
    def f(report, pair):
        return Report(report.values * pair.low, report.label), Pair(pair.high, pair.low)

    graph = reloaded(f, Report(1.0, "x"), Pair(1.0, 1.0))
    report, pair = graph(*graph(Report(2.0, "x"), Pair(3.0, 5.0)))
    assert (report.values, report.label, pair, pair.high) == (30, "x", (3, 5), 5)
    assert repr(pair).startswith("Pair(low=") and repr(report).startswith("Report(values=")
    assert tl.grad(lambda p: graph(report, p)[0].values)(pair).low == 30


def test_names_and_devices_are_kept(reloaded):
    inner, prefix = tl.function(np.sin).trace(0.0), 'a"[[\\\n\ud800' + "[" * 99
    graph = reloaded(lambda x: import_graph(inner, x, prefix=prefix, device="GPU:1"), 0.0)
    assert (graph.nodes[-1].name, graph.nodes[-1].device) == (f"{prefix}/sin", "GPU:1")


def test_calls_of_ufunc_methods_and_of_scipy(reloaded):
    linalg = pytest.importorskip("scipy.linalg")
    x = np.array([[2.0, 1.0], [0.5, 3.0]])
    graph = reloaded(lambda x: tl.scipy.linalg.eigvalsh(x, subset_by_value=(0, 9)), np.eye(2))
    assert_allclose(graph(x), linalg.eigvalsh(x))
    graph = reloaded(lambda n: np.gcd.reduce(n), np.array([1, 1]))
    assert graph(np.array([12, 18])) == 6


# What cannot be saved


@tl.primitive
def outside(x):
    return np.sin(x)


def looping(x):
    return tl.while_loop(lambda s: s < 1, lambda s: s + 1 + outside(tl.stop_gradient(s)), x)


@pytest.mark.parametrize(
    ("f", "argument", "message"),
    [
        (outside, 0.0, "Python function outside"),
        (looping, 0.0, "Python function outside"),
        (tl.grad(looping), 0.0, "Python function outside"),
        (lambda x: tl.vmap(outside)(x), np.ones(2), "Python function outside"),
        (lambda f: f(1.0), looping, "holds looping"),
        (lambda x: 1, range(3), r"the range range\(0, 3\)"),
        (lambda x: np.broadcast_to(x, 2**30), 0.0, "4,294,967,296 bytes in one array"),
    ],
)
def test_a_refusal_leaves_the_file_alone(path, f, argument, message):
    path.write_bytes(b"before")
    graph = tl.function(f).trace(argument)
    with pytest.raises(InvalidValueError, match=f"cannot be saved.*{message}"):
        graph.save(path)
    assert path.read_bytes() == b"before" and os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("limit", ["FILE_BYTES", "DESCRIPTION_BYTES", "NODES", "DEPTH"])
def test_the_writer_has_the_limits_of_the_reader(path, monkeypatch, limit):
    graph = load(VERSION_1)
    monkeypatch.setattr(limits, limit, 3)
    for attempt in (lambda: graph.save(path), lambda: load(VERSION_1)):
        with pytest.raises(InvalidValueError, match="exceeds the limit of 3 "):
            attempt()
    assert not path.exists()


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_a_failure_while_writing_leaves_nothing_behind(path, monkeypatch, step):
    def fail(*args):
        raise OSError(28, "No space left on device")

    path.write_bytes(b"before")
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(OSError, match=r"No space.*graph\.tlg"):
        load(VERSION_1).save(path)
    assert path.read_bytes() == b"before" and os.listdir(path.parent) == [path.name]


@pytest.mark.skipif(os.name != "posix", reason="permissions and links")
def test_permissions_and_links_are_as_for_any_file(path):
    graph, plain, link = load(VERSION_1), path.with_name("plain"), path.with_name("link")
    plain.touch()
    graph.save(path)
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o600)
    link.symlink_to(path)
    graph.save(link)
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o600


def test_paths_that_are_wrong(path):
    graph = load(VERSION_1)
    for attempt in (load, graph.save):
        with pytest.raises(FileNotFoundError, match="there"):
            attempt(path / "there")
        with pytest.raises(InvalidTypeError, match="path of a file"):
            attempt(None)


# What cannot be loaded


def test_damaged_files(refused):
    whole = VERSION_1.read_bytes()
    refused(b"", "not a tapelib graph")
    refused(pathlib.Path(__file__).read_bytes(), "not a tapelib graph")
    for length in (3, 20, 100, len(whole) - 1):
        refused(whole[:length], "truncated")
    refused(whole + b"\0", "damaged")
    refused(whole.replace(b"weight", b"height"), "checksum")
    refused(whole[:8] + struct.pack("<I", 2) + whole[12:], "version 2 .* newer")
    refused(whole[:20] + struct.pack("<Q", 2**40) + whole[28:], "limit of .* bytes in a file")
    refused(put_together(b"[" * 100_000), "levels of nesting")
    refused(put_together(b"{}"), "fields of a graph")


def with_node_changed(op, field, change):
    description, data = taken_apart(VERSION_1.read_bytes())
    node = next(node for node in description["bodies"][-1][0] if node[0] == op)
    node[field] = change(node[field])
    return put_together(description, data)


@pytest.mark.parametrize(
    ("op", "field", "change", "message"),
    [
        ("sin", 0, lambda _: "callback", "no op named 'callback'"),
        ("sin", 1, lambda _: [60], "defined before"),
        ("sin", 1, lambda _: [-1], "defined before"),
        ("sin", 3, lambda _: [1], "types are not those"),
        ("sin", 4, lambda _: "weight", "same name"),
        ("sin", slice(2), lambda _: ["parameter", []], "parameters must come first"),
        ("setitem", 2, lambda p: [*p[:2], True], "flag must be off"),
        ("setitem", 2, lambda p: [[*p[0][:2], 8, p[0][3]], *p[1:]], "reaches outside"),
        ("getitem", 1, lambda inputs: inputs * 2, "do not fit its index"),
        ("cond", 2, lambda p: [p[0], ["body", 8]], "defined before"),
        ("cond", 2, lambda p: [p[0], ["body", 2]], "do not fit"),
        ("derived", 2, lambda p: [p[0], ["op", "sin"], *p[2:]], "malformed"),
        ("complain_if", 2, lambda p: [["class", "SystemExit"], p[1]], "not a class"),
        ("library_call", 2, lambda p: [["function", "numpy.save"], *p[1:]], "not a function"),
        ("library_call", 2, lambda p: [["function", "os.getcwd"], *p[1:]], "not a function"),
        ("library_call", 1, lambda inputs: inputs * 2, "wrong number of arrays"),
    ],
)
def test_nodes_that_the_tracer_could_not_have_made(refused, op, field, change, message):
    refused(with_node_changed(op, field, change), message)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("captured", [1, 0], "wrong type"),
        ("unread", [1], "do not agree"),
        ("results", ["hole"], "wrong number of arrays"),
        ("arguments", None, "arguments of a call"),
        ("results", ["dataclass", "A", "x=print()", 1], "ordinary names"),
    ],
)
def test_an_interface_that_does_not_fit(refused, field, value, message):
    description, data = taken_apart(VERSION_1.read_bytes())
    refused(put_together(description | {field: value}, data), message)


def file_of(bodies, types):
    empty = {name: [] for name in ("arrays", "variables", "captured", "assigned", "unread")}
    arguments = ["tuple", ["tuple", ["hole"]], ["dict"]]
    return put_together(
        {"types": types, "bodies": bodies, "arguments": arguments, "results": ["hole"], **empty}
    )


def node(op, inputs=(), params=(), like=0, name=None):
    return [op, inputs, params, [like], name or op, None]


def branches(depth, doubling):
    """Each body holds the one before it."""
    start = node("parameter")
    bodies = [[[start], [0]]]
    for last in range(depth):
        both = [["body", last], ["body", last * doubling]]
        bodies.append([[start, node("cond", [0, 0], both)], [1]])
    return file_of(bodies, [["bool", []]])


def test_bodies_may_be_shared_and_nested_within_the_limits(path, refused):
    path.write_bytes(branches(5, True))
    load(path).save(path)
    first, second = load(path).nodes[-1].params
    assert first is second
    path.write_bytes(branches(32, False))
    assert load(path)(np.True_)
    refused(branches(33, False), "32 levels of nesting")
    refused(branches(30, True), "limit of 1,000,000 nodes")


def test_looking_at_a_loaded_graph_runs_nothing(path, monkeypatch):
    one = node("constant", params=[["scalar", "uint8", "01"]])
    path.write_bytes(
        file_of([[[node("parameter"), one, node("invert", [1])], [2]]], [["uint8", []]])
    )
    graph, calls = load(path), []
    monkeypatch.setattr(REGISTRY["invert"], "kernel", calls.append)
    assert "invert" in str(graph) and not calls
