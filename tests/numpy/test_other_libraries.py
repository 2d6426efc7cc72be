"""Another library's array means what it means there, or is refused."""

import dask.array
import numpy as np
import pandas as pd
import pint
import pytest
import scipy.special
import xarray as xr

import tapelib as tl
import tapelib.numpy as tnp
from tapelib.errors import (
    ConversionError,
    InvalidTypeError,
    InvalidValueError,
    NoRuleError,
    StateError,
)
from tests.support.numerical import assert_close

UNITS = pint.UnitRegistry()
DATA = {
    "df": pd.DataFrame({"x": [1.0, 2.0, 4.0, 7.0], "y": [2.0, np.nan, 5.0, 3.0]}, list("pqrs")),
    "s": pd.Series([3.0, 1.0, 2.0, 5.0], list("sqpr")),
    "short": pd.Series([2.0, 6.0, 1.0], list("rpz")),
    "counts": pd.Series([1, 5, 2], [2, 0, 1]),
    "da": xr.DataArray([[1.0, 2.0], [np.nan, 4.0]], {"lat": [10, 20], "lon": [1, 2]}),
    "angle": np.array([30.0, 45.0]) * UNITS.degree,
    "length": np.array([300.0, 800.0]) * UNITS.meter,
    "km": UNITS.kilometer,
    "lazy": dask.array.arange(3.0, chunks=2),
}
NAMES = {"np": np, "tnp": tnp, "xr": xr, "special": scipy.special, **DATA}


def accumulated(a, s):
    total = a * 0
    total += s
    total *= a
    array = a * np.ones(4)
    array *= s
    return total.std() + np.sum(array)


def edited(a, df, s):
    frame = a * df
    frame["z"] = a * a * s
    frame.loc["q", "y"] = a**3
    column = frame.z
    column[column.index > "q"] = 1.0
    return frame.std().sum() + (frame.z * df.x).sum() + column.var()


NAMES |= {"accumulated": accumulated, "edited": edited}

PROGRAMS = [
    "((df.y - a * df.x) ** 2).mean()",
    "np.sum((df.y - np.exp(-a * df.x)) ** 2) + np.mean(df.y / a) + tnp.mean(a * df.y)",
    "np.sum(a * s * df.x) + np.sum(short * a - s**a) + tnp.multiply(a, s).std()",
    "(a * s).std() + np.std(a * df.y) + (a * df.y).var(ddof=2) + (a * df.y).median()",
    "(a * df.y).max() * (a * df.y).min() * (a * df.y).prod() / (a * df.y).count()",
    "(a * df.y).cumsum().sum() + np.cumprod(a * df.y)['s'] + (a * s).cummax().sum()",
    "(a * s)['p'] + (a * s).iloc[0] * (a * counts)[0] + (a * s).loc[['r', 'q']].diff().sum()",
    "((a * s).shift(1) * df.x).sum() + (a * s).sort_index().head(2).sum()",
    "(a * df).mean().std() + (a * df).sum(axis=1)['q'] + (a * df).T['r'].y",
    "((a * df - df.mean()[::-1]) ** 2).sum().sum() + (a * df).sub(s, axis=0).x['p']",
    "(a * df).fillna(0).T.dot(s).sum() + (a * s) @ df.x + ((a * df[['x']]) @ np.ones(1))['r']",
    "(np.stack([a, a * a]) @ df.fillna(1).T).std()",
    "np.maximum(a * s, df.x).std() + np.hypot(s, a).std() + (a % s).std() + divmod(s, a)[1].std()",
    "special.xlogy(a, df.y).mean() + special.erf(a * df.y).mean() + special.jv(1, a * s).std()",
    "special.eval_legendre(2, s).sum() * special.gammainc(s, a).std()",
    "(a * s).where(df.x > 1.5).mean() + (a * df.y).clip(3, s).sum()",
    "np.clip(df.y, a * 2, 9).sum() + np.clip(a * np.ones(4), 0, s).std()",
    "np.where(s > 2, a * s, df.x).std() + np.dot(a * s, df.x) + np.linalg.norm(a * s)",
    "(a * s).to_numpy().std() + (a * s > 3).mean() + sum(a * s) + len(a * s)",
    "accumulated(a, s)",
    "edited(a, df, s)",
]
OTHER_PROGRAMS = [
    "((a * da - da.T) ** 2).sum() + (da * a).mean('lat').std()",
    "np.exp(-a * da).sel(lat=10).sum() * np.dot(da[0], np.stack([a, a]))",
    "(a * da).shift(lat=1).sum() + (a * da).weighted(da.fillna(0)).mean()",
    "np.sum(np.sin(a * angle))",
    "np.sum((a * length + a**2 * km).m_as('km'))",
    "np.sum(np.where(np.array([True, False]), a * length, length).m_as('km'))",
    "np.sum(a * lazy) ** 2",
    "(xr.DataArray(np.arange(4.0), dims='t') * a).rolling(t=2).mean().sum()",
]


@pytest.mark.parametrize("code", PROGRAMS + OTHER_PROGRAMS)
def test_value_and_derivative_are_the_librarys(code):
    f = eval(f"lambda a: {code}", NAMES)
    value = [float(f(np.float64(1.3 + step))) for step in (0, 1e-6, -1e-6)]
    wanted = [value[0], (value[1] - value[2]) / 2e-6]
    both = tl.value_and_grad(f)
    # A trace is slow to search through xarray and pint for what it closes over.
    traced = [tl.function(both)(1.3)] if code in PROGRAMS else []
    for found in (both(1.3), tl.jvp(f, (1.3,), (1.0,)), *traced):
        np.testing.assert_allclose(found, wanted, rtol=1e-6)
    np.testing.assert_allclose(tl.vmap(f)(np.array([1.3, 2.0]))[0], value[0])


def misfit(a, frame):
    return ((frame.y - a * frame["x"]) ** 2).mean() + frame.x.std()


def test_the_common_case_in_machine_code():
    df = DATA["df"]
    wanted = [misfit(2.0, df), np.nanmean(-2 * df.x * (df.y - 2 * df.x))]
    assert_close(tl.function(tl.value_and_grad(misfit), jit_compile=True)(2.0, df), wanted)


def test_arguments_keep_their_labels():
    s, df, da = DATA["s"], DATA["df"], DATA["da"]
    product = tl.function(lambda u, v: (u * v).cumsum())
    for other in (df.x, df.x[::-1], DATA["short"], df.y):
        pd.testing.assert_series_equal(product(s, other), (s * other).cumsum())
    gradient = tl.grad(lambda p: p["p"] ** 2 + (p * df.x).sum())
    for found in (gradient(s), tl.function(gradient)(s)):
        assert type(found) is np.ndarray
        assert_close(found, [7, 2, 5, 4])
    spread = tl.vmap(lambda row: row.x + row.std())
    assert_close(spread(df.dropna()), df.dropna().x + df.dropna().std(axis=1))
    assert_close(tl.function(spread)(df.dropna()), spread(df.dropna()))
    total, _ = tl.scan(lambda total, row: (total + row.std(), None), 0.0, df.dropna())
    assert_close(total, df.dropna().std(axis=1).sum())
    assert_close(tl.grad(lambda field: field.sel(lon=2).sum())(da), [[0, 1], [0, 1]])
    assert_close(tl.vmap(lambda row: row.sum("lon"))(da), [3, 4])
    with tl.runtime.Context(cpu_devices=2):
        total = tl.runtime.data_parallel(
            lambda p, rows: (p["p"] * rows.y * s).sum(), ["CPU:0", "CPU:1"]
        )
        assert_close(total(s, df), 2 * (df.y * s).sum())


def test_labels_pass_through_rules_and_results():
    s = DATA["s"]
    double = tl.custom_gradient(lambda u: (2 * u, lambda g: 2 * g))
    centred = tl.primitive(lambda u: u - u["p"], vjp=lambda g, out, u: [g - (u == 2) * g.sum()])
    for step, slope in [
        (double, 2),
        (tl.recompute_grad(abs), 1),
        (tl.function(abs), 1),
        (centred, 1),
    ]:
        assert_close(tl.grad(lambda a, step=step: step(a * s).std())(1.0), slope * s.std())
    _, residuals = tl.grad(lambda a: (a, a * s), has_aux=True)(2.0)
    pd.testing.assert_series_equal(residuals, 2 * s)
    assert_close(tl.jacobian(lambda w: w[0] * s + w[1])(np.ones(2)), np.stack([s, s * 0 + 1], 1))


def test_a_mask_selects_rows_of_the_frame():
    df = DATA["df"]
    assert_close(tl.grad(lambda a: a * df[a * df.x > 3].y.sum())(1.0), 8)
    assert_close(tl.grad(lambda a: (a * df.y).dropna().to_numpy().sum())(1.0), 10)


@pytest.mark.parametrize("code", ["rolling(2).sum()", "sum(min_count=9)", "shift(fill_value=1)"])
def test_what_pandas_might_do_otherwise_is_refused(code):
    with pytest.raises(NoRuleError, match="to_numpy"):
        tl.grad(eval(f"lambda a: (a * s).{code}.sum()", NAMES))(1.0)


@pytest.mark.parametrize("transform", [tl.grad, tl.function])
@pytest.mark.parametrize("name", ["s", "df"])
def test_concat_names_a_remedy_that_works(transform, name):
    data = DATA[name]
    with pytest.raises(NoRuleError, match=r"pd\.concat cannot .* np\.concatenate"):
        transform(lambda a: pd.concat([data, a * data]))(np.array(2.0))
    joined = transform(lambda a: np.nansum(np.concatenate([data + a, a * data])))(np.array(2.0))
    count, total = np.sum(data.notna().to_numpy()), np.nansum(data)
    assert_close(joined, count + total if transform is tl.grad else 2 * count + 3 * total)


class Declining:
    def __array__(self, dtype=None, copy=None):
        return np.ones(2)

    def __array_ufunc__(self, *args, **kwargs):
        return NotImplemented


class Answering(Declining):
    def __array_ufunc__(self, ufunc, *args, **kwargs):
        return ufunc.__name__

    def __array_function__(self, function, *args):
        return function.__name__


class OptingOut:
    __array_ufunc__ = None

    def __rmul__(self, other):
        return "reflected"


class Decibels(np.ndarray):
    def __add__(self, other):
        return 10 * np.log10(10 ** (np.asarray(self) / 10) + 10 ** (other / 10))


def test_a_type_with_hooks_of_its_own_decides():
    t, other = tl.constant([1.0, 2.0]), Answering()
    found = [t * other, other - t, t**other, t == other, np.add(t, other, dtype=float)]
    assert found == ["multiply", "subtract", "power", "equal", "add"]
    assert (np.concatenate([t, other]), t * OptingOut()) == ("concatenate", "reflected")


@pytest.mark.parametrize(
    "other", [Declining(), np.ones(2).view(Decibels), np.ma.array([1.0, 2.0], mask=[0, 1])]
)
def test_any_other_is_refused_by_name(other):
    for run in (tl.grad(lambda a: np.sum(a + other)), lambda a: tl.function(np.sum)(other)):
        with pytest.raises(InvalidTypeError, match=type(other).__name__):
            run(1.0)


def test_units_are_never_dropped():
    length = DATA["length"]
    for run in (
        lambda: tl.grad(lambda a: np.sum(a * length))(1.0),
        lambda: tl.grad(np.sum)(length),
        lambda: tl.vmap(np.sin)(length),
        lambda: tl.function(np.sum)(length),
        lambda: tl.constant(length),
    ):
        with pytest.raises(InvalidTypeError, match=r"m_as\('meter'\)"):
            run()


class Lazy:
    def __init__(self, compute):
        self.compute = compute

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.compute(), dtype)


def boxed(value):
    box = np.empty((), object)
    box[()] = value
    return box


TRANSFORMS = {
    "grad": lambda f: tl.grad(f)(2.0),
    "aux": lambda f: tl.grad(lambda x: (f(x), "note"), has_aux=True)(2.0)[0],
    "jvp": lambda f: tl.jvp(f, (2.0,), (1.0,))[1],
    "vjp": lambda f: tl.vjp(lambda x: {"y": f(x)}, 2.0)[1]({"y": 1.0})[0],
    "forward": lambda f: tl.jacobian(f, mode="forward")(2.0),
    "reverse": lambda f: tl.jacobian(f, mode="reverse")(2.0),
    "hessian": lambda f: tl.hessian(f)(2.0),
    "hvp": lambda f: tl.hvp(f)(2.0, 1.0),
    "sparse": lambda f: tl.sparse_jacobian(lambda x: f(x[0]))(np.array([2.0])).toarray().item(),
    "batched": lambda f: tl.grad(lambda x: tl.vmap(f)(x[None])[0])(2.0),
    "rule": lambda f: tl.hessian(tl.primitive(np.sin, lambda g, y, x: [f(x) * 1 * g]))(2.0),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_result_that_holds_a_tensor(transform):
    run = TRANSFORMS[transform]
    assert_close(run(lambda x: boxed(x**3)), 12)
    assert_close(run(lambda x: (x**3 * xr.DataArray([1.0], dims="t")).sum()), 12)
    if transform != "rule":
        with pytest.raises(ConversionError, match=r"tracked Tensor|batched"):
            run(lambda x: Lazy(lambda: x**3))


def test_a_recomputed_result_that_holds_a_tensor():
    with pytest.raises(StateError, match="did not return"):
        tl.grad(tl.recompute_grad(lambda x: boxed(x**3)))(2.0)


def test_labels_pass_through_loops_and_branches():
    s, x = DATA["s"], DATA["df"].x

    def f(a):
        state, _ = tl.scan(lambda state, _: (a * state + x[state.index], None), s, length=2)
        return (tl.cond(a > 0, lambda: state, lambda: 0 * state) - a * x).std()

    def plain(a):
        return (a * (a * s + x) + x - a * x).std()

    wanted = [plain(2.0), (plain(2 + 1e-6) - plain(2 - 1e-6)) / 2e-6]
    for run in (tl.value_and_grad(f), tl.function(tl.value_and_grad(f))):
        np.testing.assert_allclose(run(2.0), wanted, rtol=1e-6)
    with pytest.raises(InvalidValueError, match="changes its labels"):
        tl.scan(lambda state, _: (state[::-1], None), s, length=2)
    with pytest.raises(InvalidValueError, match="changes its labels"):
        tl.function(lambda a: tl.cond(a > 0, lambda: a * s, lambda: a * x))(1.0)


def test_a_missing_value_of_another_kind():
    with pytest.raises(InvalidTypeError, match=r"pd\.NA"):
        tl.grad(lambda a: (a * DATA["df"].y.astype("Float64") > 3).mean())(1.0)


def test_a_saved_graph_gives_the_array_of_a_series(tmp_path):
    s = DATA["s"]
    tl.function(lambda a: a * s).trace(1.0).save(tmp_path / "graph")
    assert_close(tl.graph.load(tmp_path / "graph")(2.0), 2 * s.to_numpy())


def test_a_trace_is_for_one_set_of_labels():
    da, s = DATA["da"], DATA["s"]
    first = tl.function(lambda field: field.sel(lat=10).sum())
    assert (first(da), first(da[::-1]), first(da.T)) == (3, 3, 3)
    xr.testing.assert_identical(tl.function(lambda field: 2 * field.T)(da), 2 * da.T)
    with pytest.raises(InvalidValueError, match="other labels"):
        tl.function(lambda u: u["p"]).trace(s)(s[::-1])
