"""The strategies keep their promises, also for the values that shrinking passes through."""

import dataclasses
import functools

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import find as find_with
from hypothesis import strategies as st

import tapelib as tl
from tapelib.errors import TapelibError
from tapelib.testing import strategies as ts

SEEDED = settings(
    max_examples=300,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate, Phase.shrink],
    suppress_health_check=list(HealthCheck),
)
FEW = settings(SEEDED, max_examples=12)
find = functools.partial(find_with, settings=SEEDED)


def simplest(strategy, promise, wanted):
    """The simplest value that is `wanted`. Every value on the way must keep the `promise`."""
    return find(strategy, lambda value: promise(value) or wanted(value))


@pytest.mark.parametrize(
    ("domain", "dtype", "holds", "least"),
    [
        ("real", "float64", lambda x: abs(x) <= 10, 0),
        ("positive", "float32", lambda x: (x >= 0.1) & (x <= 10), 1),
        ("nonzero", "complex128", lambda x: abs(x) >= 0.1, 1),
        ("unit", "complex64", lambda x: (x >= 0.05) & (x <= 0.95), 0.5),
        ((2, np.inf), "float16", lambda x: (x >= 2) & np.isfinite(x), 2),
        ((0.1, 0.10000002), "float32", lambda x: (x >= 0.1) & (x <= 0.10000002), 0.1),
    ],
)
def test_tensors_stay_in_their_domain(domain, dtype, holds, least):
    def promise(x):
        assert (type(x), x.dtype) == (tl.Tensor, dtype)
        assert np.all(holds(x.numpy().real.astype(float)))

    found = simplest(ts.tensors(dtype=dtype, domain=domain), promise, lambda x: x.size > 1)
    np.testing.assert_allclose(found, [least, least], rtol=1e-6)


@FEW
@given(ts.tensors(st.sampled_from([0, (), [40, 40]]), st.sampled_from(["f4", complex])))
def test_tensors_can_be_watched_and_differentiated(x):
    assert x.shape in [(0,), (), (40, 40)]
    with tl.GradientTape() as tape:
        tape.watch(x)
        y = np.sum(3 * x.real)
    assert np.all(tape.gradient(y, x) == 3)
    assert np.all(tl.grad(lambda x: np.sum(3 * x.real))(x) == 3)


def test_groups_broadcast():
    def promise(group):
        assert np.all(group[0] + group[1] + group[2] >= 5.1 - 10)
        assert np.all(group[2] >= 5)

    groups = ts.broadcastable_tensors(3, domain=["real", "positive", (5, 6)])
    found = simplest(groups, promise, lambda group: group[0].size < group[1].size)
    assert [x.size for x in found[:2]] == [1, 2]


@dataclasses.dataclass
class Layer:
    weights: object
    bias: object


@FEW
@given(st.data())
def test_tangents_mirror_a_nest(data):
    primals = {"a": Layer(tl.Variable(np.ones((2, 1), "f4")), 1j), "b": (np.ones(3), None, 2)}
    with tl.GradientTape() as tape:
        tangents = data.draw(ts.tangents_like(primals))
    layer, (vector, nothing, count) = tangents["a"], tangents["b"]
    assert (type(layer.weights), layer.weights.shape) == (tl.Tensor, (2, 1))
    assert (layer.weights.dtype, type(layer.bias)) == ("f4", np.complex128)
    assert (type(vector), vector.shape, nothing, count) == (np.ndarray, (3,), None, 0)
    assert not tape.watched_variables()
    assert tl.jvp(lambda layer: 2 * layer.bias, (primals["a"],), (layer,))[1] == 2 * layer.bias


@pytest.mark.parametrize(
    ("shape", "dtype", "limit"),
    [(3, "float64", 10), ((2, 2, 3), "complex64", 1.5), ((3, 2), "float32", 1e9), (1, "f8", 2)],
)
def test_well_conditioned_matrices(shape, dtype, limit):
    @FEW
    @given(ts.well_conditioned_matrices(shape, dtype, limit))
    def check(a):
        assert (a.shape, a.dtype) == (shape if np.iterable(shape) else (shape, shape), dtype)
        values = np.linalg.svd(a.numpy().astype(complex), compute_uv=False)
        assert np.all(values[..., 0] <= limit * values[..., -1])
        assert np.all(np.diff(values) < -0.01)

    check()


def test_matrices_stay_well_conditioned_while_they_shrink():
    def promise(a):
        assert np.linalg.cond(a.numpy()) <= 10

    def reflects(a):
        return np.linalg.det(a) < 0

    assert reflects(simplest(ts.well_conditioned_matrices(3), promise, reflects))
    assert simplest(ts.well_conditioned_matrices(1), promise, reflects).tolist() == [[-1]]


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_matrices_stay_positive_definite_while_they_shrink(dtype):
    def promise(a):
        assert np.array_equal(a.numpy(), a.numpy().conj().T)
        values = np.linalg.eigvalsh(a.numpy())
        assert 0 < values[-1] <= 4 * values[0]

    matrices = ts.positive_definite_matrices(dtype=dtype, max_condition=4)
    assert simplest(matrices, promise, lambda a: len(a) > 1).tolist() == [[1, 0], [0, 2]]


def test_values_go_through_the_gradient_check():
    @settings(FEW, max_examples=3)
    @given(ts.positive_definite_matrices(2), ts.tensors(2, "f4", "unit"))
    def check(a, x):
        tl.testing.check_grads(lambda a, x: np.linalg.solve(a, np.log(x)), (a, x), order=1)

    check()


@pytest.mark.parametrize(
    ("kind", "holds"),
    [
        ("basic", lambda a, i: np.ndim(a[i]) == 0 or a[i].base is a),
        ("advanced", lambda a, i: all(part.dtype.kind == "i" for part in i)),
        ("mask", lambda a, i: i.dtype == bool and len(a[i]) == i.sum()),
        ("mixed", lambda a, i: {type(part) in (list, np.ndarray) for part in i} == {True, False}),
        ("repeated", lambda a, i: np.unique(a[i]).size < a[i].size),
    ],
)
def test_indices_are_of_their_kind(kind, holds):
    array = np.arange(24).reshape(2, 3, 4).copy()

    @settings(FEW, max_examples=25)
    @given(ts.indices(array.shape, kind))
    def check(index):
        array[index]
        assert holds(array, index)

    check()


@FEW
@given(ts.indices(()), ts.indices((2, 0)), ts.indices(1))
def test_indices_for_small_shapes(scalar, empty, single):
    assert np.ones(())[scalar].size <= 1
    assert np.ones((2, 0))[empty].size == 0
    assert np.all(np.ones(1)[single] == 1)


@FEW
@given(ts.programs())
def test_a_program_prints_as_a_script_that_does_the_same(program):
    script, x = {}, program.input
    exec(repr(program), script)
    assert str(program) == repr(program)
    assert script["f"](script["x"]) == program(x) == program(tl.constant(x)).item()
    assert np.array_equal(x, program.input)
    assert tl.grad(program)(x).shape == x.shape


@FEW
@given(ts.programs((2, 3), writes=False, loops=False, branches=False, complex_values=False))
def test_switches(program):
    x = program.input
    x.flags.writeable = False
    variables = program.variables(x)
    assert all(v.dtype == float for v in variables)
    statements = str(program).split("def ")[1].strip().splitlines()[1:-1]
    assert [line.split(" = ")[0] for line in statements] == [
        f"    v{number}" for number in range(1, len(variables))
    ]


@pytest.mark.parametrize(
    ("switch", "present", "absent"), [("loops", " if ", "for i"), ("branches", "for i", " if ")]
)
def test_loops_and_branches_are_switched_apart(switch, present, absent):
    def promise(program):
        assert absent not in str(program).split("def ")[1]

    found = simplest(
        ts.programs(1, max_statements=2, writes=False, complex_values=False, **{switch: False}),
        promise,
        lambda program: present in str(program),
    )
    assert len(str(found).split("def ")[1].strip().splitlines()) == 4


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ts.tensors(-1), "negative"),
        (lambda: ts.tensors(2.5), "A shape must be"),
        (lambda: ts.tensors(dtype=int), "hypothesis.extra.numpy.arrays"),
        (lambda: ts.tensors(domain="negative"), "'positive'"),
        (lambda: ts.tensors(domain=(2, 1)), "interval"),
        (lambda: find(ts.tensors(1, "f4", (0.1, 0.1)), bool), "No float32"),
        (lambda: ts.broadcastable_tensors(0), "count"),
        (lambda: ts.broadcastable_tensors(2, domain=["real"]), "1 domains for 2"),
        (lambda: ts.well_conditioned_matrices((3,)), r"\(..., m, n\)"),
        (lambda: ts.well_conditioned_matrices(max_condition=0.5), "greater than 1"),
        (lambda: ts.positive_definite_matrices((2, 3)), r"\(..., n, n\)"),
        (lambda: ts.indices(3, "fancy"), "'advanced'"),
        (lambda: ts.indices((0,), "repeated"), "needs an axis and an element"),
        (lambda: ts.programs((0, 2)), "needs an element"),
        (lambda: ts.programs(max_statements=0), "max_statements"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(TapelibError, match=message):
        call()
