"""Ordinary scripts give the same results when only their import changes to `tapelib.numpy`."""

import array
import contextlib
import io
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy
import pandas as pd
import pytest
import scipy.integrate
import scipy.ndimage
import scipy.optimize
import scipy.sparse.linalg
from matplotlib.figure import Figure

import tapelib as tl
import tapelib.numpy as tnp
from tapelib.errors import ConversionError
from tapelib.plumbing import nest
from tests.support.numerical import assert_close

SCRIPTS = []


def script(function):
    SCRIPTS.append(function)
    return function


@script
def random_numbers(np):
    rng = np.random.default_rng(0)
    results = [rng.normal(np.zeros(3), np.ones(3)), rng.choice(np.arange(4.0), p=np.full(4, 0.25))]
    results.append(rng.multivariate_normal(np.zeros(2), np.eye(2)))
    results.append(rng.permutation(np.eye(3)))
    np.random.seed(1)
    for shuffle in (rng.shuffle, np.random.shuffle, np.random.RandomState(2).shuffle):
        rows, line = np.arange(12.0).reshape(6, 2), [1, 2, 3, 4]
        shuffle(rows)
        shuffle(line)
        results += [rows, line]
    rng.shuffle(rows, axis=1)
    kinds = isinstance(numpy.random.default_rng(), np.random.Generator), np.random.default_rng(rng)
    return results, np.random.rand(2), kinds[0], kinds[1] is rng


@script
def assertions(np):
    x = np.linspace(0, 1, 3)
    for name in ("equal", "almost_equal", "allclose", "array_equal", "array_almost_equal"):
        check = getattr(np.testing, f"assert_{name}")
        check(x, x * 1)
        check(x.sum(), 1.5)
        with np.testing.assert_raises(AssertionError):
            check(x, x + 1)
    return np.allclose(x, [0, 0.5, 1]), np.array_equal(x, x)


@script
def files(np):
    x = np.arange(6.0).reshape(3, 2)
    text, single, several = io.StringIO(), io.BytesIO(), io.BytesIO()
    np.savetxt(text, x, fmt="%.1f", header="a b")
    np.save(single, x)
    np.savez(several, x=x, names=np.array(["a"]))
    for file in (text, single, several):
        file.seek(0)
    a, b = np.loadtxt(text, unpack=True)
    a[0] = b[1]
    return text.getvalue(), a, np.load(single), dict(np.load(several))


@script
def plots(np):
    x = np.linspace(0, 1, 5)
    grid = np.meshgrid(x, x)
    z = np.sin(grid[0]) * grid[1]
    figure = Figure(figsize=(1, 1))
    axes = figure.subplots()
    [line] = axes.plot(x, np.exp(x))
    dots = axes.scatter(x, x**2, c=x, s=10 * x)
    axes.errorbar(x, x, yerr=x / 10)
    axes.fill_between(x, -x, x, where=x > 0.3)
    axes.bar(x, x, width=x[1] - x[0])
    axes.axhline(x.mean())
    axes.contourf(*grid, z)
    axes.quiver(*grid, z, z)
    image = axes.imshow(z, extent=[x.min(), x.max(), 0, 1])
    counts = axes.hist(z.ravel(), 3)[0]
    axes.set_xlim(x[0], x[-1])
    figure.savefig(io.BytesIO(), format="raw")
    return line.get_xydata(), dots.get_offsets().data, image.get_array().data, counts


@script
def solvers(np):
    t = np.linspace(0, 1, 8)
    fit = scipy.optimize.curve_fit(lambda t, a, b: a * np.exp(b * t), t, 2 * np.exp(-t), np.ones(2))
    best = scipy.optimize.minimize(lambda v: np.sum((np.array([1.0, 2.0]) - v) ** 2), np.zeros(2))
    root = scipy.optimize.fsolve(lambda v: np.array([v[0] ** 2 - 2, v[1] - 1]), np.ones(2))
    orbit = scipy.integrate.solve_ivp(lambda _, v: np.array([v[1], -v[0]]), (0, 1), t[:2], t_eval=t)
    return fit[0], best.x, root, orbit.y, scipy.optimize.brentq(lambda v: np.sum(t * v) - 1, 0, 1)


@script
def tables(np):
    x = np.linspace(1, 2, 4)
    frame = pd.DataFrame({"x": x, "label": np.where(x > 1.5, "high", "low")})
    frame["root"] = np.sqrt(frame["x"])
    frame["twice"] = 2 * x
    frame["product"] = frame["x"] * x
    frame["applied"] = frame["x"].apply(np.exp)
    frame["mean"] = float(x.mean())
    wide = pd.DataFrame(np.eye(2), columns=["a", "b"])
    means = frame.groupby("label")["root"].mean()
    rows = frame[frame.x > 1.5], frame.iloc[np.argsort(-x)]
    return str(frame), str(wide), str(means), str(rows), np.mean(frame.x), np.array(wide)


@script
def printing(np):
    x = np.array([[1.0, 2.5], [1 / 3, 1e3]])
    with np.printoptions(precision=2, suppress=True):
        short = str(x)
    formats = f"{x} {x[1, 0]:.3f} {x.sum():>10.2e}", "%.2f %d" % (x[0, 1], x[0, 0])  # noqa: UP031
    return (
        short,
        formats,
        np.array2string(x),
        np.format_float_positional(x[0, 1]),
        round(x[1, 0], 2),
    )


@script
def pickling(np):
    x = np.arange(6.0).reshape(2, 3)
    copy, total, sine = pickle.loads(pickle.dumps((x.T, np.sum, np.sin)))
    copy[0] = 9
    return x, total(copy), sine(copy)


@script
def other_dtypes(np):
    x = np.array([0.5, 2.0])
    records = np.zeros(2, [("mass", float), ("name", "U3")])
    records["mass"] = x
    names = np.array(["a", "b"])
    np.putmask(names, x > 1, "z")
    days = np.arange("2020-01-01", "2020-01-03", dtype="datetime64[D]")
    arrays = [
        records,
        np.broadcast_arrays(x, None)[1],
        names[x > 1],
        days[np.argsort(-x)],
        np.array([(x[0], "a")], records.dtype),
        np.array([x[0], "a"]),
        np.array([x[0], None]),
        np.array(x, object),
        np.full(2, x[0], object),
        np.column_stack([names, x]),
        np.select([x > 1], ["big"], "small"),
        np.repeat(names, x.astype(int)),
        np.vectorize(lambda v: f"{v:.1f}")(x),
        np.apply_along_axis(lambda row: "ab", 0, np.eye(2)),
        np.ones(2, ">f8"),
        np.ma.masked_greater(x, 1).filled(0),
    ]
    return [(str(a.dtype), a.tolist()) for a in arrays]


@script
def type_checks(np):
    class Tagged(np.ndarray):
        pass

    x = np.zeros(3, dtype=np.float64)
    things = x, x[0], np.array(1.0), np.arange(2), [1.0], 1.0, np.arange(2).view(Tagged)
    return (
        [(isinstance(v, np.ndarray), isinstance(v, Tagged), np.isscalar(v)) for v in things],
        [np.iterable(v) for v in things],
        x.dtype.type is np.float64,
        np.float32(x[0]),
        np.ndarray((2, 3)).shape,
        np.sin == numpy.sin,
        math.cos(x[0]),
    )


@script
def grids_and_windows(np):
    windows = [window(4) for window in (np.hanning, np.hamming, np.bartlett, np.blackman)]
    grids = np.mgrid[0:1:3j, :2], np.ogrid[:2, :3], np.indices((2, 2), float)
    return windows, grids, np.kaiser(4, 2), np.r_[1:3, 0.5], np.c_[[1, 2], [3, 4]]


@pytest.mark.parametrize("run", SCRIPTS)
@pytest.mark.parametrize("block", [contextlib.nullcontext, tl.GradientTape])
def test_script_gives_the_same_results(run, block):
    with block():
        results = run(tnp)
    for got, wanted in zip(nest.leaves(results), nest.leaves(run(numpy)), strict=True):
        assert numpy.asarray(got).dtype == numpy.asarray(wanted).dtype
        if numpy.asarray(wanted).dtype.kind == "f":
            assert_close(got, wanted)
        else:
            assert numpy.array_equal(got, wanted)


def test_every_form_of_import():
    names = {}
    exec(
        "from tapelib.numpy import *\n"
        "from tapelib.numpy.linalg import norm\n"
        "from tapelib.numpy.random import rand\n"
        "from tapelib.numpy.testing import assert_equal\n"
        "f = lambda x: norm(array([sin(x), cos(x), 0]) * x)",
        names,
    )
    assert names.keys() >= set(numpy.__all__)
    assert_close(tl.grad(names["f"])(2.0), 1)


NEW_ARRAYS = [
    "np.zeros(2)",
    "np.array([1.0, 2.0])",
    "np.asarray([1, 2], float)",
    "np.full(2, 0.5)",
    "np.arange(2.0)",
    "np.linspace(0, 1, 2)",
    "np.hanning(2)",
    "np.indices([2], float)[0]",
    "np.mgrid[0:1:2j]",
    "np.r_[1, 2.0]",
    "np.sin([1, 2])",
    "np.fromiter(range(2), float)",
    "np.fromfunction(lambda i: i + 1, (2,))",
    "np.vectorize(float)([1, 2])",
    "np.loadtxt(['1 2'])",
]


@pytest.mark.parametrize("expression", [*NEW_ARRAYS, "np.take(numpy.ones(3), tl.constant([0, 1]))"])
def test_new_float_arrays_accept_tracked_values(expression):
    def f(x):
        target = eval(expression, {**globals(), "np": tnp})
        target[0] = x * x
        return target.sum()

    assert tl.grad(f)(3.0) == 6
    x = tl.constant(3.0)
    with tl.GradientTape() as tape:
        tape.watch(x)
        y = f(x)
    assert tape.gradient(y, x) == 6


@pytest.mark.parametrize(
    "expression",
    [
        *NEW_ARRAYS,
        "np.ndarray(2)",
        "np.add.outer([1.0], [2.0])",
        "np.linalg.inv([[2.0]])",
        "np.piecewise(np.ones(2), [[True, False]], [1, 2])",
        "np.apply_along_axis(sum, 0, [[1.0]])",
    ],
)
def test_new_arrays_are_ndarrays_where_nothing_records(expression):
    assert type(eval(expression, {**globals(), "np": tnp})) is numpy.ndarray


def compiled_routines(np):
    smooth, draws = np.zeros(5), np.empty(5)
    scipy.ndimage.gaussian_filter(np.arange(5.0), 1, output=smooth)
    np.random.default_rng(0).random(out=draws)
    matrix = scipy.sparse.diags(np.linspace(1, 2, 5))
    return smooth + draws + scipy.sparse.linalg.splu(matrix.tocsc()).solve(np.ones(5))


def test_compiled_routines_get_real_arrays():
    assert_close(compiled_routines(tnp), compiled_routines(numpy))


def test_a_primitive_computes_with_real_arrays():
    scaled = tl.primitive(lambda x: x * compiled_routines(tnp), lambda g, out, x: [g * out / x])
    assert_close(tl.grad(lambda x: scaled(x).sum())(numpy.ones(5)), compiled_routines(numpy))


def test_an_array_from_before_a_tape_never_loses_a_derivative():
    x, workspace = tl.constant(3.0), tnp.zeros(2)
    with pytest.raises(ValueError, match=r"tl\.constant"):
        tl.GradientTape().watch(workspace)
    with pytest.raises(ConversionError, match=r"tl\.follow"), tl.GradientTape() as tape:
        tape.watch(x)
        workspace[0] = x


def test_an_array_from_a_pause_or_another_thread_takes_tracked_values():
    def filled(target):
        target[0] = x * x
        return target.sum()

    x = tl.constant(3.0)
    with tl.GradientTape() as tape, ThreadPoolExecutor(1) as pool:
        tape.watch(x)
        with tape.stop_recording():
            workspace = tnp.zeros(2)
        y = filled(workspace) + pool.submit(lambda: filled(tnp.zeros(2))).result()
    assert tape.gradient(y, x) == 12


def test_memory_that_others_hold_stays_plain():
    class Holder:
        values = numpy.zeros(2)

        def __array__(self, dtype=None, copy=None):
            return self.values

    for owner in (numpy.zeros(2), array.array("d", [0, 0]), Holder()):
        with tl.GradientTape():
            tnp.asarray(owner)[0] = 1
            tnp.reshape(owner, (2, 1))[1] = 2
        assert numpy.asarray(owner).tolist() == [1, 2]


def test_object_arrays_keep_derivatives():
    def f(x):
        scalars = tnp.array(x, dtype=object)
        ragged = tnp.array([x, x[:1], tnp.zeros(3)], dtype=object)
        ragged[2][0] = x[1]
        mixed = tnp.array([x[0], None])
        return scalars.prod() + ragged[1][0] + ragged[2].sum() + mixed[0] + x.astype(object)[1]

    assert_close(tl.grad(f)(numpy.array([2.0, 3.0])), [5, 4])


def test_saving_and_asserting_work_on_tracked_tensors():
    file = io.StringIO()

    def f(x):
        numpy.savetxt(file, x, "%.0f")
        tnp.testing.assert_allclose(x, [1, 2])
        return x.sum()

    assert_close(tl.grad(f)(numpy.array([1.0, 2.0])), [1, 1])
    assert file.getvalue() == "1\n2\n"


def test_shuffling_keeps_derivatives():
    def f(x, np):
        x = x * 1
        np.random.default_rng(0).shuffle(x)
        return x[0].sum()

    x = numpy.arange(8.0).reshape(4, 2)
    assert numpy.sum(tl.grad(f)(x, tnp) * x) == f(x, numpy) != x[0].sum()


def test_conversions_that_would_lose_a_derivative_are_refused():
    with pytest.raises(ConversionError, match="to a plain ndarray"):
        tl.grad(lambda x: tnp.array([x, "a"]))(1.0)
    with pytest.raises(TypeError, match="Expected numbers"):
        tl.grad(lambda x: tnp.where(x > 0, x, None))(1.0)
