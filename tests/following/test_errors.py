"""A refusal names one cause, one remedy and the user's line, and the remedy works."""

import functools
import importlib
import linecache
import math
import pickle
import sys
import zlib

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.optimize
import scipy.sparse.linalg
import scipy.stats
from scipy.ndimage import fourier_ellipsoid as blur
from scipy.spatial import Voronoi

import tapelib as tl
from tapelib.errors import ConversionError, NoRuleError, StateError, TapelibError
from tapelib.plumbing import sites
from tests.support.numerical import assert_close

X = np.array([1.0, 2.0, 3.0])
CUBE = np.frompyfunc(lambda value: value**3, 1, 1)


def taped(f):
    x = tl.constant(X)
    with tl.GradientTape() as tape:
        tape.watch(x)
        y = f(x)
    return tape.gradient(y, x)


def differentiated(f):
    return tl.grad(f)(X)


def traced(f):
    return tl.function(f)(X)


def batched(f):
    return tl.vmap(f)(np.stack([X, X]))


TRANSFORMS = [differentiated, traced, batched, lambda f: taped(tl.follow(f))]


def refusal(run, f, cause, kind=ConversionError):
    """The text of the error, and the line that it quotes."""
    with pytest.raises(kind, match=cause) as caught:
        run(f)
    text, line = str(caught.value).split("\n")
    assert len(text) < 350
    assert sum(remedy in text for remedy in ("tl.follow", "tl.primitive", "in a file")) <= 1
    assert not any(old in text for old in ("tapelib.scipy", "tapelib.numpy", "like="))
    return text, line


def imported(folder, name, source, monkeypatch):
    (folder / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.delitem(sys.modules, name, raising=False)
    return importlib.import_module(name)


WITHOUT_RULE = [
    (lambda x: scipy.optimize.linprog(x).fun, "scipy.optimize.linprog has no"),
    (lambda x: blur(x, 3).sum(), "scipy.ndimage.fourier_ellipsoid has no rule"),
    (
        lambda x: Voronoi(np.stack([x, x**2], 1)).vertices,
        "scipy.spatial.Voronoi is compiled code",
    ),
    (lambda x: zlib.crc32(x), "zlib.crc32 is compiled code"),
    (lambda x: np.random.default_rng(0).gamma(x), r"default_rng\(0\).gamma is compiled code"),
    (lambda x: pd.Series(x).sum(), "pandas.Series has no rule"),
]


@pytest.mark.parametrize(("f", "cause"), WITHOUT_RULE)
@pytest.mark.parametrize("run", TRANSFORMS)
def test_the_function_without_a_rule_is_named(run, f, cause):
    if "has no" in cause and "scipy" in cause and run in (traced, batched):
        # Where no derivative is wanted, SciPy's functions are simply called. A solver such as
        # linprog is not.
        assert "linprog" in cause or np.all(run(f) == f(X))
        assert f'"{__file__}", line' in refusal(run, tl.grad(f), cause)[1]
        return
    text, line = refusal(run, f, cause)
    assert text.endswith("Give it one with tl.primitive.")
    assert f'"{__file__}", line {f.__code__.co_firstlineno},' in line


@pytest.mark.parametrize("routine", [zlib.crc32, np.random.default_rng(0).gamma, blur])
def test_a_routine_that_a_transform_is_given_itself(routine):
    f = functools.partial(routine, size=3) if routine is blur else routine
    _, line = refusal(differentiated, f, f"{routine.__name__} has no rule")
    assert "tl.grad(f)(X)" in line


def test_a_refusal_that_a_compiled_routine_garbles():
    refusal(differentiated, lambda x: scipy.linalg.blas.dnrm2(x), "dnrm2")


def test_a_ufunc_without_a_rule():
    _, line = refusal(differentiated, lambda x: CUBE(x).sum(), "tl.primitive", NoRuleError)
    assert "CUBE(x)" in line


def test_a_library_is_named_by_the_function_that_the_user_called(tmp_path, monkeypatch):
    source = "import zlib\ndef outer(x): return inner(x)\ndef inner(x): return zlib.crc32(x)\n"
    library = imported(tmp_path, "checksums", source, monkeypatch)
    monkeypatch.setattr(sites, "_library_folders", lambda: (str(tmp_path),))
    text, line = refusal(differentiated, lambda x: library.outer(x), "zlib.crc32 is compiled")
    assert "Give one to checksums.outer" in text and "library.outer(x)" in line


def filled(x):
    a = np.zeros(2)
    a[0] = x[0] ** 2
    return a.sum()


def accumulated(x):
    a = np.zeros(3)
    a += x * [2, 0, 0]
    return a.sum()


@pytest.mark.parametrize(
    ("f", "cause", "slope"),
    [
        (lambda x: np.asarray(x)[0], "numpy.asarray is called from code that", 1),
        (lambda x: math.sin(x[0]), "math.sin is called from code that", math.cos(1)),
        (lambda x: scipy.integrate.simpson(x * [1, 0, 0]), "scipy.integrate.simpson is", 1 / 3),
        (filled, "does not follow", 2),
        (accumulated, "does not follow", 2),
    ],
)
def test_code_under_a_tape_is_told_to_follow(f, cause, slope):
    text, line = refusal(taped, f, cause)
    assert "tl.follow(f)" in text and __file__ in line
    assert_close(taped(tl.follow(f)), [slope, 0, 0])


def test_a_rule_is_followed_too():
    sine = tl.primitive(math.sin, lambda g, out, x: [g * math.cos(x)])
    assert_close(tl.grad(tl.grad(sine))(1.0), -math.sin(1))


def test_following_is_not_advised_where_it_cannot_help():
    text, _ = refusal(taped, WITHOUT_RULE[0][0], "linprog has no rule")
    assert "tl.follow" not in text


def test_a_tensor_without_a_derivative_only_needs_following():
    solver = scipy.sparse.linalg.splu(scipy.sparse.csc_array(np.diag(X)))

    def f(x):
        ones = tl.constant(np.ones(3))
        return x @ solver.solve(ones)

    assert "tl.follow" in refusal(taped, f, "solver.solve")[0]
    assert_close(taped(tl.follow(f)), 1 / X)


@pytest.mark.parametrize("run", TRANSFORMS)
def test_a_function_without_source(run):
    names = {"math": math}
    exec("def sine(x): return math.sin(x[0])", names)
    refusal(run, lambda x: names["sine"](x), "sine has no source.* Define it in a file")


def test_a_function_that_was_edited(tmp_path, monkeypatch):
    source = "import math\ndef wave(x): return math.sin(x[0])\n"
    module = imported(tmp_path, "waves", source, monkeypatch)
    (tmp_path / "waves.py").write_text(source.replace("sin", "cosh"))
    linecache.checkcache()
    _, line = refusal(differentiated, module.wave, "wave was edited after.* Reload its module")
    assert "cosh" not in line
    assert_close(differentiated(importlib.reload(module).wave), [math.sinh(1), 0, 0])


def rounded(x):
    counts = np.zeros(2, int)
    counts[:] = x[:2]
    return x[0] * counts.sum()


def test_a_write_into_integers():
    _, line = refusal(differentiated, rounded, "integer.* a float dtype")
    assert "counts[:] = x[:2]" in line


def test_an_array_of_text():
    refusal(differentiated, lambda x: np.array([x[0], "a"]), "text.* an array of their own")


def test_an_export():
    refusal(differentiated, lambda x: pickle.dumps(x), r"export t\.numpy\(\)")


@pytest.mark.parametrize("run", TRANSFORMS)
def test_a_librarys_own_error_gets_a_note(run):
    with pytest.raises(TypeError, match="No matching signature") as caught:
        run(tl.grad(lambda x: scipy.stats.weightedtau(x, x)[0]))
    [note] = caught.value.__notes__
    assert "scipy.stats.weightedtau" in note


def one_argument(x):
    raise TypeError(f"expected an ndarray, not {type(x).__name__}")


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: one_argument(x), "expected an ndarray"),
        (lambda x: one_argument(x, x), "positional argument"),
        (lambda x: np.sum(x, axes=0), "axes"),
        (lambda x: np.sin(x, x, x), "sin"),
        (lambda x: getattr(X, x), "must be string"),
        (lambda x: x + np.ones(2), "broadcast"),
        (lambda x: scipy.integrate.simpson(x, x=np.ones(2)), "length of x"),
        (lambda x: x * scipy.optimize.brentq(math.exp, 0, 1), "different signs"),
    ],
)
def test_an_error_that_the_plain_call_has_too_is_left_alone(f, message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        differentiated(f)
    assert not isinstance(caught.value, ConversionError)
    assert not hasattr(caught.value, "__notes__")


@pytest.mark.parametrize("run", [traced, batched])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: tl.primitive(lambda y: y * x)(x),
        lambda x: tl.primitive(lambda y: x)(x),
        lambda x: tl.primitive(lambda y: y * np.asarray(x))(x),
        lambda x: tl.primitive(lambda y: y * math.sin(x[0]))(X),
    ],
)
def test_a_primitive_that_closes_over_a_hidden_value(run, f):
    refusal(run, f, "closes over .* as an argument", TapelibError)


def test_a_value_that_has_outlived_its_trace_is_told_apart():
    kept = []
    # What it has taken from the iterator cannot be put back, so it cannot run again as Python.
    names = {"keep": kept.append, "factors": iter([2])}
    tl.function(eval("lambda x: keep(x * next(factors))", names))(X)
    with pytest.raises(StateError, match="after its trace had ended"):
        kept[0] + 1
