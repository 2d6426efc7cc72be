"""The passes, users' passes, and printing, on bodies of traced functions."""

import itertools
import warnings

import numpy as np
import pytest
import scipy.special

import tapelib as tl
from tapelib.core.dispatch import apply
from tapelib.core.op import Op
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.graph.ir.body import CONSTANT, PARAMETER, Body, Node, constant, new_value, type_of
from tapelib.graph.ir.printing import as_dot, as_text
from tapelib.graph.passes.flags import Flag, checked_flags
from tapelib.graph.passes.optimizer import generation, optimise, register_pass
from tapelib.graph.tracing.tracer import trace_body
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.zero_wins import over, times

X = np.array([[0.0, -0.0, 1.5], [np.inf, -np.inf, np.nan]])
X32, Z = X.astype(np.float32), np.array([complex(np.inf, 0), complex(-0.0, -0.0)])
SMALL_INTEGERS = np.array([1, 200, 0], np.uint8)


def traced(function, *args):
    def listed(*tensors):
        results = function(*tensors)
        return list(results) if isinstance(results, tuple) else [results]

    return trace_body(listed, [type_of(arg) for arg in args])


def run(body, *args):
    values = {node.outputs[0]: arg for node, arg in zip(body.parameters, args, strict=True)}
    for node in body.nodes[len(args) :]:
        operands, params = node.arguments([values[value] for value in node.inputs])
        out = apply(node.op, *operands, *params)
        values.update(zip(node.outputs, out if node.op.several_outputs else [out], strict=True))
    return [values[value] for value in body.outputs]


def ops(body):
    return " ".join(n.op_type for n in body.nodes if n.op not in (PARAMETER, CONSTANT))


def node_of(op, sources, name, params=(), like=None):
    inputs = tuple(source.outputs[0] for source in sources)
    return Node(op, inputs, params, (new_value(),), (like,) if like else sources[0].types, name)


def body_of(*nodes, results=1):
    return Body(nodes, tuple(node.outputs[0] for node in nodes[-results:]))


def op_of(function):
    return traced(function, X).nodes[-1].op


def on(device, body, op_type):
    nodes = (n._replace(device=device) if n.op_type == op_type else n for n in body.nodes)
    return Body(tuple(nodes), body.outputs)


def assert_same_bits(got, expected):
    np.testing.assert_array_equal(np.asarray(got), expected, strict=True)
    for part in (np.real, np.imag):
        a, b = part(np.asarray(got)), part(np.asarray(expected))
        assert np.array_equal(np.signbit(a) & (a == 0), np.signbit(b) & (b == 0))


ALGEBRA = [
    (lambda x: 1 * x * 1.0 / 1 - 0.0 + -0.0, X, ""),
    (lambda x: x * np.ones(3), X, ""),
    (lambda x: x * np.ones((2, 2, 3)), X, "multiply"),
    (lambda x: x * np.float64(1), X32, "multiply"),
    (lambda x: x + 0.0, X, "add"),
    (lambda x: x - -0.0, X, "subtract"),
    (lambda x: x * 0, X, "multiply"),
    (lambda x: 1 / x, X, "divide"),
    (lambda x: x * 1 + -0.0, Z, "multiply add"),
    (lambda x: x / 1, SMALL_INTEGERS, "divide"),
    (lambda x: x * 1 + 0, SMALL_INTEGERS, ""),
    (lambda x: -(x * -1), X, ""),
    (lambda x: np.sin(x) + -x, X, "sin subtract"),
    (lambda x: -x + np.sin(x), X, "sin subtract"),
    (lambda x: np.sin(x) - -x, X, "sin add"),
    (lambda x: 0.5 + -x, SMALL_INTEGERS, "negative add"),
    (lambda x: -x * 3.0 / -np.exp(x), X, "multiply exp negative divide"),
    (lambda x: -x * -np.exp(x), X, "exp multiply"),
    (lambda x: x.reshape(6).reshape(3, 2).reshape(2, 3).T.T.copy()[:, ...], X, ""),
    (lambda x: x[None].transpose(1, 2, 0).transpose(0, 2, 1), X, "getitem transpose"),
    (lambda x: x[::-1], X, "getitem"),
    (lambda x: np.stack([np.sin(x), x])[-1], X, ""),
    (lambda x: x.astype(float).astype(np.float32), X32, ""),
    (lambda x: x.astype(np.float32).astype(float), X, "cast cast"),
    (lambda x: x + np.broadcast_to(np.broadcast_to(x[0], (1, 3)), (2, 3)), X, "getitem add"),
    (lambda x: over(times(x, np.float64(3)), 2), np.where(np.isnan(X), 1, X), "multiply divide"),
    (lambda x: times(x, np.float64(0)), X, "times"),
    (lambda x: times(x, np.float64(np.inf)), X, "times"),
    (lambda x: over(x, 1e-300), X32, "over"),
    (lambda x: shapes.stop_gradient(shapes.identity(x)) * x, X, "_stop_gradient multiply"),
]


@pytest.mark.parametrize(("function", "x", "left"), ALGEBRA)
def test_algebra_keeps_values_and_derivatives(function, x, left):
    with np.errstate(all="ignore"):
        body = optimise(traced(function, x))
        assert ops(body) == left
        assert len({node.name for node in body.nodes}) == len(body.nodes)
        assert_same_bits(run(body, x)[0], np.asarray(function(x)))
        if x.dtype.kind == "f":
            x = np.arange(1, 7, dtype=x.dtype).reshape(2, 3)
            got = tl.grad(lambda x: np.sum(run(body, x)[0]))(x)
            np.testing.assert_allclose(got, tl.grad(lambda x: np.sum(function(x)))(x), 1e-6)


def test_each_choice_of_passes_gives_the_gradient():
    x = np.array([0.5, -2.0, 3.0])
    body = traced(tl.grad(lambda x: np.sum(1 - np.sin(x) * np.sin(x)) + np.mean(x[1:])), x)
    for settings in itertools.product([True, False], repeat=4):
        flags = dict(zip(checked_flags(None)._fields, settings, strict=True))
        np.testing.assert_allclose(run(optimise(body, flags), x)[0], [0, 0.5, 0.5] - np.sin(2 * x))
    assert optimise(body, False) is body
    assert len(optimise(body).nodes) < len(body.nodes)


def test_dead_code_leaves_parameters_and_effects():
    x, y = traced(lambda x, y: x, X, X).parameters
    check, holder = Op("check", print), Op("holder", print, 1)
    check.has_effects = True
    inner = body_of(x, node_of(check, [x], "check"))
    nodes = [node_of(check, [x], name) for name in "ab"]
    nodes += [node_of(holder, [x], "c", (inner,)), node_of(holder, [x], "d", ((check,),))]
    nodes += [node_of(holder, [x], "e", (body_of(x),)), node_of(op_of(np.sin), [x], "f")]
    body = optimise(Body((x, y, *nodes), x.outputs))
    assert [node.name for node in body.nodes] == [x.name, y.name, *"abcd"]


def test_only_constants_with_the_same_bits_merge():
    large, other = np.arange(10_000.0), np.arange(10_000.0)
    other[1] = -1
    values = [0.0, -0.0, 0, False, 1, True, np.float64(0), np.float32(0), np.zeros(1), large, other]
    copies = [value.copy() if type(value) is np.ndarray else value for value in values]
    nodes = [constant(value, f"c{i}") for i, value in enumerate(values + copies)]
    body = optimise(body_of(*nodes, results=len(nodes)))
    assert body.outputs == tuple(node.outputs[0] for node in nodes[: len(values)]) * 2


def test_nodes_merge_by_params_and_device():
    body = traced(lambda x: (x[1:], x[1:], x[:1], x[[0, 1]], x[[0, 1]], x[[1, 0]]), X)
    assert ops(optimise(body)).count("getitem") == 4
    x, sine = traced(np.sin, X).nodes
    twin = node_of(sine.op, [x], "twin")
    assert ops(optimise(body_of(x, sine, twin, results=2))) == "sin"
    assert ops(optimise(body_of(x, sine, twin._replace(device="GPU:0"), results=2))) == "sin sin"
    assert ops(optimise(on("GPU:0", traced(shapes.identity, X), "_identity"))) == "_identity"


def test_a_users_op_is_not_taken_for_the_op_whose_name_it_has():
    @tl.custom_gradient
    def copy(x):
        return np.exp(x), lambda g: 3 * g

    graph = tl.function(lambda x: copy(x) + copy(x)).trace(0.0)
    assert (graph(0.0), tl.grad(graph)(0.0)) == (2, 6)


def test_folding_leaves_warnings_errors_and_large_results_for_the_run():
    def folded(op, value, *params, like=None):
        source = constant(value, "source")
        return optimise(body_of(source, node_of(op, [source], "node", params, like)))

    (node,) = folded(op_of(np.log), np.array([1.0, 2.0])).nodes
    assert node.params[0].tolist() == [0, np.log(2)]
    assert ops(folded(op_of(np.log), np.zeros(2))) == "log"
    assert ops(folded(op_of(lambda x: np.linalg.inv(x[:, :2])), np.zeros((2, 2)))) == "inverse"
    repeat, huge = op_of(lambda x: np.broadcast_to(x, (2, 2, 3))), type_of(np.empty((999, 999)))
    assert ops(folded(repeat, np.ones(1), huge.shape, like=huge)) == "broadcast_to"

    def warn(x):
        warnings.warn("from the kernel", stacklevel=1)
        return x

    assert ops(folded(Op("warn", warn), np.ones(2))) == "warn"
    integers = type_of(np.ones(2, int))
    truncate = op_of(lambda x: x.astype(int))
    assert ops(folded(truncate, np.ones(2), integers.dtype, like=integers)) == ""
    assert ops(folded(truncate, np.full(2, 1j), integers.dtype, like=integers)) == "truncate"
    with scipy.special.errstate(all="warn"):
        assert ops(folded(op_of(scipy.special.gamma), np.zeros(2))) == "scipy.special.gamma"


def test_folding_leaves_the_warning_filters_alone():
    """Any edit of them makes Python forget which warnings it has shown."""
    source = constant(np.ones(2), "source")
    body = body_of(source, node_of(op_of(np.log), [source], "node"))
    with warnings.catch_warnings(record=True, action="default") as shown:
        for _ in range(2):
            warnings.warn("only once", stacklevel=1)
            assert ops(optimise(body)) == ""
    assert len(shown) == 1


def test_nested_bodies_and_long_chains():
    def chain(x):
        for _ in range(1500):
            x = -x
        return x

    inner = traced(chain, X)
    x = inner.parameters[0]
    body = optimise(body_of(x, node_of(Op("call", print, 1), [x], "call", ((inner,),))))
    assert body.nodes[-1].params[0][0].nodes == (x,)
    assert as_text(body).splitlines()[2].startswith("    body(")


def test_flags():
    spellings = ["off", "OFF", False, Flag.OFF, 1]
    assert len({checked_flags({"algebra": off}) for off in spellings}) == 1
    assert checked_flags({"algebra": True, "dead_code": None}) == (0, 0, 0, 2)
    with pytest.raises(InvalidValueError, match=r"no pass named 'cse'.*common_subexpressions"):
        checked_flags({"cse": "off"})
    with pytest.raises(InvalidValueError, match='"on" or "off"'):
        checked_flags({"algebra": "no"})
    with pytest.raises(InvalidTypeError, match="setting for each pass"):
        checked_flags(["algebra"])


def use_log1p(node):
    if node.op_type == "log" and (total := node.inputs[0].producer).op_type == "add":
        one, x = total.inputs
        if one.is_all(1):
            return np.log1p(x)


def test_a_users_pass_applies_to_its_device_type_while_registered():
    body, before = traced(lambda x: np.log(1 + x) * 2, X), generation()
    with register_pass("CPU", use_log1p) as plugin:
        assert generation() == before + 1
        assert run(optimise(body), np.full((2, 3), 1e-20))[0][0, 0] == 2e-20
        assert ops(optimise(on("GPU:0", body, "log"))) == "add log multiply"
    plugin.unregister()
    assert generation() == before + 2
    assert ops(optimise(body)) == "add log multiply"
    device = "/job:CPU/replica:0/task:1/device:GPU:0"
    with register_pass("GPU", use_log1p):
        assert ops(optimise(body)) == "add log multiply"
        assert ops(optimise(on("GPU:0", body, "log"))) == "log1p multiply"
        assert optimise(on(device, body, "log")).nodes[1].device == device


def test_a_replacement_is_ordinary_numpy_and_is_not_rewritten_again():
    def rewrite(node):
        y = np.sin(node.inputs[0].T[::-1]).sum(axis=0, keepdims=True)
        y += 1
        return np.concatenate([y.T] * 3, axis=1)

    x = np.arange(6.0).reshape(2, 3)
    with register_pass("CPU", rewrite):
        body = optimise(traced(np.sin, x))
    np.testing.assert_allclose(run(body, x)[0], np.tile(np.sin(x).sum(1)[:, None] + 1, 3))
    assert len({node.name for node in body.nodes}) == len(body.nodes)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda x: x[0], r"pass 'faulty'.*float64\[2,3\].*float64\[3\]"),
        (lambda x: x.astype("f"), r"pass 'faulty'.*float32\[2,3\]"),
        (lambda x: x if x == 1 else None, r"(?s)is_all.*pass 'faulty'"),
    ],
)
def test_a_faulty_pass_is_named(answer, message):
    def faulty(node):
        return answer(node.inputs[0])

    with register_pass("CPU", faulty), pytest.raises(tl.errors.TapelibError, match=message):
        optimise(traced(np.sin, X))


def test_a_plugins_off_wins_and_its_on_does_not():
    body = traced(lambda x: x * 1, X)
    with register_pass("GPU", use_log1p, {"algebra": "off"}):
        assert ops(optimise(body, {"algebra": "on"})) == ""
    with register_pass("CPU", use_log1p, {"algebra": "on"}):
        assert ops(optimise(body, {"algebra": "off"})) == "multiply"
        with register_pass("CPU", use_log1p, {"algebra": "off"}):
            assert ops(optimise(body)) == "multiply"
            with pytest.warns(UserWarning, match="'algebra'.*'use_log1p'"):
                assert ops(optimise(body, {"algebra": "on"})) == "multiply"


def test_text():
    body = traced(lambda x: np.sum((2 * x[1:, 0] + np.ones(1)) * np.arange(20.0)), X)
    nodes = [node._replace(name=name) for node, name in zip(body.nodes, "xabcdefgh", strict=True)]
    assert as_text(on("GPU:0", Body(tuple(nodes), body.outputs), "sum_over")).splitlines() == [
        "graph(x: float64[2,3]):",
        "  a: float64[1] = x[1:, 0]",
        "  c: float64[1] = 2 * a",
        "  d: float64[1] = [1.0]",
        "  e: float64[1] = c + d",
        "  f: float64[20] = <float64[20]>",
        "  g: float64[20] = e * f",
        "  h: float64 = sum(g, (0,)) on 'GPU:0'",
        "  return h",
    ]


def test_names_stay_text():
    x, sine = traced(np.sin, X).nodes
    body = body_of(x._replace(name='a"];\n{0}'), sine)
    assert len(as_text(body).splitlines()) == 3
    assert as_dot(body).count("->") == 2
    assert 'a\\"];\\\\n{0}' in as_dot(body)
