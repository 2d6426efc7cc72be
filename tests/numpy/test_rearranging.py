"""Creating, rearranging and writing into arrays: the edge cases, with NumPy as the reference."""

import inspect
import tracemalloc

import numpy
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tapelib as tl
import tapelib.numpy as tnp
from tapelib.errors import ConversionError
from tapelib.plumbing import nest
from tests.support.numerical import assert_close, numerical_gradient

VALUES = numpy.array([[3.0, -1.5, 4.25, 1.0], [-5.0, 9.5, 2.0, 6.75], [5.5, -3.0, 8.0, 7.0]])
INDICES = numpy.array([[2, 0, 0, -1]])

# Each is an expression in `np` and the 3 by 4 array `x`.
CALLS = """
np.array(x)
np.array(x, order="F", ndmin=3)
np.array([[x[0, 0], 1], x[1, :2], range(2)])
np.array((x[0], x[1]), complex)
np.array(x[0, 0])
np.array(x, copy=False)
np.asarray(x)
np.asarray(x.T, order="C")
np.asarray(x[0, 0])
np.ascontiguousarray(x[:, ::2])
np.asfortranarray(x)
np.require(x, requirements="C")
np.require(x[::2], None, ["F", "W"])
np.require(np.broadcast_to(x, (2, 3, 4)), requirements="W")
np.full((2, 4), x[0])
np.full(2, x[0, 0], order="F")
np.full_like(x.T, x[0, 0])
np.full_like(x, 2, shape=(2,))
np.zeros_like(a=x.T)
np.fromiter((v * v for v in x[0]), float)
np.fromiter(x, (float, 4), count=2)
np.fromfunction(lambda i, j: i * x[0, 0] + j, (2, 2))
np.arange(x[0, 1], 2.3, x[0, 0] / 4)
np.arange(x[0, 0] + 0.5)
np.arange(x[0, 0], step=-0.7, stop=0)
np.linspace(x[0, 0], 1, 0)
np.linspace(x[0, 0], x[1], 3, axis=1)
np.linspace([x[0, 0], 2], 7, 4, False, True)
np.linspace(x[0, 0], 1, 1, retstep=True)
np.linspace(x[0, 0], x[0, 0], 3)
np.logspace(0, 1, 3, base=x[0, 0])
np.logspace(x[0, :2] / 9, 1, 3, base=[[2], [3]], axis=-1)
np.geomspace(x[0, 0], 1000, 4)
np.geomspace(x[1, 0], -1, 1)
np.geomspace(x[0, 0], 1j, 3)
np.meshgrid(x[0], [1, 2], x[:, 0], sparse=True)
np.meshgrid(x[0], x[1], copy=False)
np.meshgrid(x)
np.mgrid[x[0, 0] : 9 : 3j, 0:2]
np.ogrid[0 : x[0, 0] : 3j, x[0, 1] : 1.7]
np.r_[x[0], 0, x[1, 1], 1:3, [x[0, 0]]]
np.r_[x[0, 0], 2.5]
np.r_["1,2,0", x[0], x[1]]
np.r_[x[0, 0] : 9 : 4j]
np.c_[x, np.ones(3), x[:, 0]]
np.block([[x, x[:, :1]], [x[0], 2]])
np.block([[[x[0, 0]], [1]]])
np.block(x)
np.concatenate(x)
np.concatenate([x])
np.concatenate([x, x], dtype=complex)
np.tile(x, 1)
np.tile(x[0, 0], 3)
np.tile(x.T, (2, 0, 1))
np.tile(x, ())
np.repeat(x, 1, 0)
np.repeat(x.T, [2], -1)
np.repeat(x[0, 0], 2, 0)
np.repeat(x, np.array([0, 3, 1]), 0)
np.resize(x, (3, 4))
np.resize(x, 0)
np.resize(x[:0], (2, 2))
np.delete(x, [], 0)
np.delete(x, x[0] > 2.1, 1)
np.delete(x.T, -1, 0)
np.insert(x, 1, x[0], 0)
np.insert(x.T, 4, x[:2, :3], 0)
np.insert(x, [1], x[:, :2], 1)
np.insert(x, [3, 0, -1], x[:, :3], 1)
np.insert(x, [], 1, 1)
np.insert(x, 2, [x[0, 0], 1])
np.insert(x, slice(1, 2), x[:2], 0)
np.insert([1.0, 2.0], 1, x[0, 0])
np.rot90(x)
np.rot90(x, 4)
np.rot90(x, -5, (1, 0))
np.fliplr(x)
np.flipud(x)
np.permute_dims(x, (1, 0))
np.diagflat(x[:2, :2], 1)
np.lib.stride_tricks.sliding_window_view(x.T, 2, 0)
np.lib.stride_tricks.sliding_window_view(x, (3, 4))
np.lib.stride_tricks.sliding_window_view(x, 0, 1)
np.take(x.T, [-1, 5, 5])
np.take(x, 1, 0)
np.take(x, 5)
np.take(x, [], 1)
np.take(x, [True, False], 1)
np.take(x, [[-9, 9]], -1, mode="clip")
np.take(x, np.argsort(x[0]), 1)
np.take([x[0, 0], 2], [1, 0])
np.take_along_axis(x, INDICES, 0)
np.take_along_axis(x, np.argsort(x, 1), 1)
np.compress(x[0, :2] > 0, x, 1)
x.compress([0, 1, 1], 0)
np.extract(x - x * (x > 2.1), x.T)
np.choose(INDICES % 2, [x, 1])
np.choose(1, x)
np.choose(x > 0, [x[0], -x])
np.choose([0, 1], [x[0, 0], x[0, 1]])
np.select([x > 5, x > 0], [x * x, 2], x[0])
np.select([True], [x])
np.piecewise(x, [x < 0, x > 5], [np.square, x[0, 0], lambda v: v - v.max()])
np.piecewise(x[0], x[0] > 2.1, [lambda v, k: v * k], 2)
np.piecewise(x[0, 0], x[0, 0] > 0, [np.square, 0])
np.piecewise(np.arange(3.0), [[True, False, True]], [lambda v: v * (x[0, 0] + 0.0)])
np.apply_along_axis(lambda r: np.outer(r, r), 0, x)
np.apply_along_axis(lambda r: r @ x[0], 1, VALUES * 0.5)
np.apply_along_axis(lambda r: [r[0], 1], 1, x)
np.apply_along_axis(np.argmax, 1, x)
np.apply_over_axes(np.sum, x, 1)
np.vectorize(lambda a, b: a * b if a > 2.5 else -a + 0.0)(x.T, b=[1, 2, 3])
np.vectorize(lambda a: (a * x[0, 0], a > 1))([1.0, 2.0])
np.vectorize(lambda a, p: a * p[0], excluded=[1])(x, x[0])
np.vectorize(lambda a: a * a.sum(), signature="(n)->(n)")(x)
np.vectorize(otypes=[complex])(lambda a: a * a)(x[0, 0])
np.clip(x, 5.1, 2.1)
np.clip(x, None, x[0] + 0.1)
np.clip(x, min=2.5)
np.clip(x[0, 0], 0, 1)
np.clip(x, None, None)
np.clip([1, 8], x[0, 0] + 0.5, None)
np.pad(x, 0)
np.pad(x.T, 1)
np.pad(x[0, 0], 1)
np.pad(x[:0], ((0, 0), (1, 2)), "edge")
np.pad(x[:0], 1, constant_values=(x[0, 0], 2))
np.pad(x, [[1], [2]], "linear_ramp", end_values=[[x[0, 0], 1], [2, 3]])
np.pad(x, 2, "minimum", stat_length=((1, 2), (9, 3)))
np.pad(x, (1, 0), "mean")
np.pad(x, 1, "median", stat_length=3)
np.pad(x[:1], 2, "reflect", reflect_type="odd")
np.pad(x, (9, 5), "reflect", reflect_type="odd")
np.pad(x, (4, 11), "symmetric", reflect_type="odd")
np.pad(x, (9, 5), "reflect")
np.pad(x, (4, 11), "wrap")
np.pad(x, 1, lambda line, widths, axis, options: line[:1].fill(line[2] * options["k"]), k=2)
x.flat[5]
x.T.flat[2::3]
x.flat[[[1, -1]]]
x.flat[x.ravel() > 2.1]
list(x.T.flat)[4]
x.view()
x[0, 0].copy()
""".strip().splitlines()

WRITES = """
np.copyto(x, y)
np.copyto(x[1:], x[:-1])
np.copyto(x.T, y[:3], where=x.T > 2.1)
np.copyto(x, 2, where=[True, False, False, True])
np.copyto(x[0, 0, ...], y[1], where=numpy.True_)
np.put(x.T, [0, 5, 0, -1, 7], y[:2])
np.put(x[:, 1], [4, -5], y, mode="wrap")
np.put(x, [1], [])
np.put(x, [], y)
np.put(x[1, 1, ...], 0, y[0])
x.put([13, -2], [y[0], 1], mode="clip")
np.put_along_axis(x, INDICES, y, 0)
np.put_along_axis(x.T, INDICES.T, y[:, None], 1)
np.putmask(x.T, x > 2.1, y[:3])
np.putmask(x, x > 2.1, x[::-1])
np.putmask(x, x > 2.1, y[0])
np.place(x[::2], x[::2] > 2.1, y[:3])
np.place(x, x > 99, [])
np.fill_diagonal(x, y)
np.fill_diagonal(x.T, y[:2], wrap=True)
np.fill_diagonal(x.reshape(6, 2), y, wrap=True)
np.fill_diagonal(x[:0], 1)
np.take(y, [3, 3, 0], out=x[:, 0])
np.concatenate([y[:2], y[:2]], out=x[1])
x.clip(y[0], 5.1, out=x)
x.T.flat[::2] = y
x.flat[3] = y[1]
x.flat[[1, 1]] = y[:2]
x.flat[x.flat > 2.1] = y.flat
x[:, ::2].flat = y[:3]
x.view()[0] = y
x.T[1:].sort()
x.sort(axis=0)
x[:, 1].partition(1)
x[1:].base[0] = y
v = x[1:]; v.shape = (2, 2, 2); v[1] = y.reshape(2, 2)
v = x[1:]; x.shape = -1; v[0] = y; x[0] = x[5]; x.shape = (3, 4)
w = np.lib.stride_tricks.sliding_window_view(x[0], 2); x[0] = y; x[1, :3] = w.prod(1)
x[0] = y; x[1, :3] = np.lib.stride_tricks.sliding_window_view(x[0], 2).prod(1)
""".strip().splitlines()

ERRORS = """
np.array([x[0], x[1, :2]])
np.array(x.T, order="C", copy=False)
np.array(x, order="Z")
np.asarray_chkfinite(x * np.inf)
np.require(x, requirements=["C", "F"])
np.fromiter(x[0], float, 5)
np.linspace(x, 1, -1)
np.linspace(x, 1, 2.0)
np.geomspace(x - 3, 1)
np.meshgrid(x, indexing="yx")
np.block([x, [x]])
np.block([(x, x)])
np.block([[x], [x.T]])
np.concatenate([x, x], out=np.zeros((6, 4), int))
np.concatenate([x, x], out=np.zeros((6, 4)), dtype=float)
np.split(x, [1.5])
np.tile(x, -1)
np.repeat(x, -1)
np.repeat(x, [1, 2], 0)
np.resize(x, -1)
np.delete(x, 3, 0)
np.insert(x, 5, 1, 0)
np.insert(x, [0, 1], [1, 2, 3], 1)
np.rot90(x, 1, (0, -2))
np.fliplr(x[0])
np.take(x, 12)
np.take(x, [-4], 0)
np.take(x[:0], [0], 0, mode="wrap")
np.take(x, x)
np.take(x, 0, mode="fold")
np.take_along_axis(x, INDICES[0], 0)
np.take_along_axis(x, INDICES > 0, 0)
np.compress([0, 0, 0, 1], x, 0)
np.choose([0, -1], [x[0, 0], 1])
np.choose([0, 1], x)
np.select([x], [x])
np.select([x > 0], [x, x])
np.piecewise(x, [x > 0], [1, 2, 3])
np.apply_along_axis(np.sum, 1, x[:0])
np.vectorize(lambda a: a * np.ones(2))(x)
np.clip(x, 1)
np.clip(x, 1, 2, min=1)
np.pad(x, -1)
np.pad(x, 1.0)
np.pad(x, (1, 2, 3))
np.pad(x, 1, "mirror")
np.pad(x, 1, "edge", end_values=1)
np.pad(x[:0], 1, "wrap")
np.pad(x, 1, "maximum", stat_length=0)
np.lib.stride_tricks.sliding_window_view(x, 5, 0)
np.lib.stride_tricks.sliding_window_view(x, 2, 0).fill(0)
np.copyto(x, x * 1j)
np.copyto(x, 1j)
np.copyto(x, x.T)
np.copyto(x, 1, where=x)
np.copyto([1.0], x[0, 0])
np.put(x, 12, 1)
np.put(np.broadcast_to(x, (2, 3, 4)), 0, 1)
np.putmask(x, [True], 1)
np.putmask(x, x > 0, x * 1j)
np.place(x, x > 0, [])
np.fill_diagonal(x[0], 1)
np.fill_diagonal(x.reshape(2, 2, 3), 1)
x.flat[12]
x.flat[1, 2]
x.__delitem__(0)
x.sort(axis=None)
x.setflags(write=False) or x.fill(0)
""".strip().splitlines()


def evaluate(expression, np, x):
    return eval(expression, {**globals(), "np": np, "x": x})


def execute(statement, np, x):
    x, y = x.copy(), x[1] * x[2]
    exec(statement, {**globals(), "np": np, "x": x, "y": y})
    return x


def assert_derivatives_match(run, source):
    def loss(x, np):
        leaves = [np.ravel(leaf) for leaf in nest.leaves(run(source, np, x))]
        floats = [leaf for leaf in leaves if leaf.dtype.kind in "fc" and np.isfinite(leaf).all()]
        return x.sum() + sum(np.sum((np.cos(np.arange(v.size)) * v).real) for v in floats)

    expected = numerical_gradient(lambda x: loss(x, numpy), VALUES, 1e-4)
    assert_close(tl.grad(loss)(VALUES, tnp), expected, 1e-7)
    direction = numpy.sin(VALUES)
    slope = tl.jvp(lambda x: loss(x, tnp), (VALUES,), (direction,))[1]
    assert_close(slope, numpy.sum(expected * direction), 1e-7)


@pytest.mark.parametrize("dtype", ["float64", "float32", "int32"])
@pytest.mark.parametrize("expression", CALLS)
def test_result_is_numpys(expression, dtype):
    array = VALUES.astype(dtype)
    tensor = tl.constant(array)
    expected = evaluate(expression, numpy, array)
    with tl.GradientTape() as tape:
        tape.watch(tensor)
        actual = evaluate(expression, tnp, tensor)
    for got, wanted in zip(nest.leaves(actual), nest.leaves(expected), strict=True):
        assert numpy.asarray(got).dtype == numpy.asarray(wanted).dtype
        assert_close(got, wanted, 1e-5 if dtype == "float32" else 1e-13)
        assert tnp.isscalar(got) == numpy.isscalar(wanted)
        assert (got is tensor) == (wanted is array)
        assert numpy.shares_memory(got, tensor) == numpy.shares_memory(wanted, array)
        if numpy.size(wanted) > 1:
            assert got.flags.c_contiguous == wanted.flags.c_contiguous


@pytest.mark.parametrize("expression", CALLS)
def test_derivatives_of_calls(expression):
    assert_derivatives_match(evaluate, expression)


@pytest.mark.parametrize("statement", WRITES)
def test_writes(statement):
    assert_close(execute(statement, tnp, tl.constant(VALUES)), execute(statement, numpy, VALUES))
    assert_derivatives_match(execute, statement)


@pytest.mark.parametrize("expression", ERRORS)
def test_errors_are_numpys(expression):
    kinds = (IndexError, TypeError, ValueError)
    with pytest.raises(kinds) as expected:
        evaluate(expression, numpy, VALUES.copy())
    with tl.GradientTape() as tape, pytest.raises(kinds) as actual:
        x = tl.constant(VALUES)
        tape.watch(x)
        evaluate(expression, tnp, x)
    assert not isinstance(actual.value, ConversionError)
    assert any(isinstance(actual.value, kind) for kind in kinds if isinstance(expected.value, kind))


@pytest.mark.parametrize(
    "write",
    [
        lambda a, t: numpy.copyto(a, t),
        lambda a, t: numpy.copyto(a, t, where=a == 0),
        lambda a, t: numpy.put(a, [0, 3], t),
        lambda a, t: numpy.put_along_axis(a, numpy.array([[0, 1]]), t, 0),
        lambda a, t: numpy.putmask(a, a == 0, t),
        lambda a, t: numpy.place(a, a == 0, t),
        lambda a, t: numpy.fill_diagonal(a, t),
        lambda a, t: tnp.fill_diagonal(a, t),
    ],
)
def test_a_plain_target_takes_tracked_values_only_in_followed_code(write):
    def filled(t):
        target = numpy.zeros((2, 2))
        write(target, t)
        return target

    x, direction, actual = VALUES[0, :2], VALUES[1, :2], numpy.zeros((2, 2))
    assert_close(tl.jvp(filled, (x,), (direction,)), [filled(x), filled(direction)])
    with tl.GradientTape(), pytest.raises(ConversionError, match=r"a plain ndarray"):
        write(actual, tl.Variable(x))
    assert not actual.any()
    write(actual, tl.constant(x))
    assert_close(actual, filled(x))


@pytest.mark.parametrize(
    "expression",
    [
        "np.full(2, x, int)",
        "np.full_like([1, 2], x)",
        "np.insert([1, 2], 1, x)",
        "np.pad([1, 2], 1, constant_values=x)",
        "np.pad([1, 2], 2, 'linear_ramp', end_values=x)",
        "np.piecewise([1, 2], [[True, False]], [x])",
        "np.vectorize(lambda v: v * x if v else 0)([0, 1])",
        "np.apply_along_axis(lambda r: x if r[1] else 0, 1, np.eye(2, dtype=int))",
    ],
)
def test_tracked_value_is_not_rounded_into_integers_unasked(expression):
    with pytest.raises(ConversionError, match="integer"):
        tl.grad(lambda x: x * evaluate(expression, tnp, x).sum())(1.5)


def test_like_makes_tensors_of_floats_only():
    t, source = tl.constant(VALUES), numpy.ones(2)
    floats = [
        numpy.zeros(2, like=t),
        numpy.arange(2.0, like=t),
        numpy.array([1.0], like=t),
        numpy.full(2, 1j, like=t),
        numpy.require(source, like=t),
        numpy.fromiter([1], float, like=t),
        numpy.fromfunction(numpy.add, (2, 2), like=t),
        numpy.ones_like(t),
    ]
    others = [
        numpy.zeros(2, int, like=t),
        numpy.arange(2, like=t),
        numpy.array(["a"], like=t),
        numpy.full(2, None, like=t),
        numpy.zeros_like(t, bool),
        numpy.full_like(t, "a", "U1"),
    ]
    assert {type(a) for a in floats} == {tl.Tensor}
    assert {type(a) for a in others} == {numpy.ndarray}
    copy = numpy.asarray(source, like=t)
    source[0] = 7
    assert copy.tolist() == [1, 1]


def test_dropped_entries_do_not_poison_the_gradient():
    def f(x):
        with numpy.errstate(all="ignore"):
            roots = numpy.sqrt(x)
        kept = [
            numpy.select([x > 0], [roots]),
            numpy.choose(x > 0, [0, roots]),
            numpy.delete(roots, [0, 1]),
            numpy.piecewise(x, [x > 0], [numpy.sqrt]),
        ]
        return sum(part.sum() for part in kept)

    assert_close(tl.grad(f)(numpy.array([-1.0, 0.0, 4.0])), [0, 0, 1])


def test_arange_keeps_numpys_values_to_the_last_bit():
    values, slopes = tl.jvp(lambda a, h: tnp.arange(a, 9, h), (1.1, 0.1), (1.0, 2.0))
    assert values.tolist() == numpy.arange(1.1, 9, 0.1).tolist()
    assert_close(slopes, 1 + 2 * numpy.arange(len(values)))


def test_apply_along_axis_with_a_reused_work_array():
    def f(x):
        work = numpy.zeros_like(x[0])
        return numpy.apply_along_axis(lambda row: numpy.square(row, out=work), 1, x).sum()

    assert_close(tl.grad(f)(VALUES), 2 * VALUES)


def test_windows_cannot_be_written_to():
    windows = sliding_window_view(tl.constant(VALUES), 2, 0, writeable=True)
    with pytest.raises(ValueError, match="read-only"):
        windows[0] = 0


def test_small_reads_and_writes_do_not_touch_the_whole_array():
    x = tl.constant(numpy.zeros((1000, 1000))).T
    x[0, 0] = 1
    tracemalloc.start()
    try:
        numpy.put(x, [5, 70_000], numpy.take(x, [0, 1]))
        numpy.fill_diagonal(x, x.flat[5])
        numpy.put_along_axis(x, numpy.full((1, 1), 3), 2, 0)
        x.flat[7:9] = numpy.take_along_axis(x, numpy.full((1, 1), 3), 0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 20
    assert (x[9, 9], x[0, 8]) == (1, 2)


def test_every_public_name_of_ndarray_is_supported_or_refused():
    refused = set()
    tested_with_the_array_api = {"device", "to_device"}
    removed_by_numpy = {"itemset", "newbyteorder", "ptp", "tostring"}
    for name in set(dir(numpy.ndarray)) - tested_with_the_array_api - removed_by_numpy:
        if not name.startswith("_"):
            try:
                attribute = getattr(tl.constant(VALUES), name)
            except tl.errors.TapelibError as error:
                assert f"`{name}`" in str(error)
                refused.add(name)
            else:
                assert inspect.isroutine(attribute) == inspect.isroutine(getattr(VALUES, name))
    assert refused == {"ctypes", "data", "getfield", "resize", "setfield"}


@pytest.mark.parametrize(
    "expression",
    [
        "x.tobytes()",
        "x.T.tobytes('A')",
        "x.byteswap().tobytes()",
        "x.view('u8').tolist()",
        "__import__('pickle').loads(x.dumps()).tolist()",
        "x.astype(str).tolist()",
        "x[0, 0].hex()",
        "x[0, 1].as_integer_ratio()",
        "numpy.asarray(x.flat).tolist()",
    ],
)
def test_exports_work_unless_tracked(expression):
    assert evaluate(expression, tnp, tl.constant(VALUES)) == evaluate(expression, numpy, VALUES)
    with pytest.raises(ConversionError, match="Cannot convert a tracked Tensor"):
        tl.grad(lambda x: evaluate(expression, tnp, x))(VALUES)


@pytest.mark.parametrize("view", ["x", "x.T", "x[1:]", "x[:, ::2]", "x.diagonal()", "x.copy('F')"])
def test_flags_and_base(view):
    got, wanted = evaluate(view, tnp, tl.constant(VALUES)), evaluate(view, numpy, VALUES.copy())
    for flag in ("C", "F", "W", "OWNDATA"):
        assert got.flags[flag] == wanted.flags[flag]
    assert got.flags.fnc == wanted.flags.fnc
    assert (got.base is None) == (wanted.base is None)


def test_making_one_alias_read_only_leaves_the_others():
    x = tl.constant(VALUES)
    row, twin = x[0], tl.stop_gradient(x)
    x.flags.writeable = False
    row[0] = twin[0, 1] = 0
    assert x[0, :2].tolist() == [0, -1.5]
    with pytest.raises(ValueError, match="read-only"):
        x += 1


def test_a_copy_shares_no_memory():
    x = tl.constant(VALUES)
    assert not numpy.shares_memory(x, tl.constant(x))
    assert not numpy.may_share_memory(x, tl.stop_gradient(x))


def test_strides_suit_as_strided():
    def windows(column):
        return numpy.lib.stride_tricks.as_strided(column, (2, 2), column.strides * 2)

    assert tl.constant(VALUES).T.strides == VALUES.T.strides
    assert_close(windows(tl.constant(VALUES)[:, 1]), windows(VALUES[:, 1]))


def test_no_write_goes_unseen_by_a_window_from_as_strided():
    x = tl.constant([1.0, 2.0, 3.0])
    window = numpy.lib.stride_tricks.as_strided(x, (2, 2), (8, 8))
    with pytest.raises(ValueError, match="would not show the write"):
        x[1] = 10
    del window
    x[1] = 10
    assert_close(x, [1, 10, 3])


def test_a_reinterpreted_view_refuses_writes():
    with pytest.raises(ValueError, match="read-only"):
        tl.constant(VALUES).view("u8")[0] = 0


def test_is_integer_on_tracked_scalars():
    f = tl.grad(lambda x: x if x.is_integer() else -x)
    assert (f(2.0), f(2.5)) == (1, -1)
