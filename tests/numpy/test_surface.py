"""No public name of NumPy, and no keyword of a supported one, drops a derivative silently."""

import ast
import contextlib
import inspect
import io
import itertools
import textwrap
import warnings

import numpy as np
import pytest

import tapelib as tl
import tapelib.numpy
import tapelib.numpy.polynomial
from tapelib.core.overrides import FUNCTIONS
from tapelib.numpy._dispatch.declare import DERIVATIVE_FREE, qualified_name
from tapelib.plumbing import nest
from tests.support.depth import DEEP
from tests.support.numerical import directional_derivative

# These act on files or on NumPy's settings, or return uninitialised memory. `bmat` returns None
# for whatever it does not know.
NOT_CALLED = {
    *("save", "savez", "savez_compressed", "savetxt", "load", "loadtxt", "genfromtxt", "fromfile"),
    *("fromregex", "memmap", "test", "info", "show_config", "show_runtime", "set_printoptions"),
    *("seterr", "seterrcall", "setbufsize", "empty", "empty_like", "ndarray", "recarray", "bmat"),
}

MODULES = [
    (np, tapelib.numpy),
    (np.linalg, tapelib.numpy.linalg),
    (np.fft, tapelib.numpy.fft),
]
NAMES = [
    pytest.param(original, drop_in, name, id=f"{original.__name__}.{name}")
    for original, drop_in in MODULES
    for name in sorted(set(original.__all__) - NOT_CALLED)
    if callable(getattr(original, name))
]

SCALAR, VECTOR = np.array(0.37), np.array([0.21, 0.43, 0.74])
MATRIX = np.array([[2.3, 0.4, -0.6], [0.2, 1.7, 0.3], [-0.1, 0.8, 3.4]])
KINDS = [SCALAR, VECTOR, MATRIX, 2, [0, 2, 1]]
PATTERNS = [
    *itertools.product(KINDS[:3]),
    *itertools.product(KINDS, repeat=2),
    *itertools.product(KINDS[:2] + KINDS[3:], repeat=3),
]
# Printing an array takes longer than most of these calls.
LABELS = list(map(str, PATTERNS))


def floats_in(result):
    return [
        leaf
        for leaf in nest.leaves(result)
        if isinstance(leaf, (float, complex))
        or (isinstance(leaf, (tl.Tensor, np.ndarray, np.generic)) and leaf.dtype.kind in "fc")
    ]


def calling(function, pattern):
    """`function` of the pattern's float arrays. Its arguments count as results, for writes."""

    def call(*arrays):
        remaining = (array.copy() for array in arrays)
        args = [next(remaining) if isinstance(kind, np.ndarray) else kind for kind in pattern]
        args = [arg[()] if getattr(arg, "ndim", 1) == 0 else arg for arg in args]
        return floats_in([function(*args), args])

    return call


def accepted(functions, pattern, xs, vs):
    """The outputs and tangents of each function that takes tensors in this pattern."""
    for function in functions:
        try:
            yield tl.jvp(calling(function, pattern), xs, vs)
        except (TypeError, ValueError):
            continue


@pytest.mark.parametrize(("original", "drop_in", "name"), NAMES)
def test_a_call_that_succeeds_has_the_right_derivative(original, drop_in, name):
    random = np.random.default_rng(0)
    stock, own = getattr(original, name), getattr(drop_in, name)
    for number, (pattern, label) in enumerate(zip(PATTERNS, LABELS, strict=True)):
        xs = [
            np.asarray(kind * random.uniform(0.9, 1.1))
            for kind in pattern
            if isinstance(kind, np.ndarray)
        ]
        vs = [np.asarray(random.normal(size=x.shape)) for x in xs]
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            try:
                plain = calling(stock, pattern)
                values, slopes = plain(*xs), directional_derivative(plain, xs, vs, 1e-6)
            except Exception:
                continue
            if isinstance(stock, type) and issubclass(stock, np.inexact):
                # A cast is affine, while small differences of a float16 or float32 would be noise.
                slopes = list(map(np.subtract, plain(*vs), plain(*map(np.zeros_like, vs))))
            if name == "polydiv" and pattern[-1] is KINDS[-1]:
                continue  # A divisor that starts with zero, for which NumPy's result is noise.
            functions = [stock] if own is stock else [stock, own][:: -1 if number % 2 else 1]
            # Where both accept a call they run the same version, so by default they take turns.
            found = itertools.islice(accepted(functions, pattern, xs, vs), None if DEEP else 1)
            for outputs, tangents in found:
                assert len(outputs) == len(values), pattern
                for output, value, tangent, slope in zip(
                    outputs, values, tangents, slopes, strict=True
                ):
                    np.testing.assert_allclose(output, value, 1e-9, 1e-12, err_msg=label)
                    finite = np.isfinite(slope)
                    tangent, slope = np.where(finite, tangent, 0), np.where(finite, slope, 0)
                    np.testing.assert_allclose(tangent, slope, 1e-5, 1e-6, err_msg=label)


# These cannot change a result: `out` is handled by the declaration, tensors have no subclasses
# and one device, and permission to overwrite or to leave unsorted need not be used. A write to
# windows raises, whatever was asked for.
MAY_GO_UNUSED = {"out", "subok", "device", "like", "overwrite_input", "sorted", "writeable"}


@pytest.mark.parametrize(
    "function", sorted(FUNCTIONS.keys() - DERIVATIVE_FREE, key=qualified_name), ids=qualified_name
)
def test_no_keyword_is_accepted_and_then_ignored(function):
    implementation = inspect.unwrap(FUNCTIONS[function])
    if not inspect.isfunction(implementation) or implementation.__name__ == "<lambda>":
        return
    [definition] = ast.parse(textwrap.dedent(inspect.getsource(implementation))).body
    used = {
        node.id
        for statement in definition.body
        for node in ast.walk(statement)
        if isinstance(node, ast.Name)
    }
    assert inspect.signature(implementation).parameters.keys() - used <= MAY_GO_UNUSED
