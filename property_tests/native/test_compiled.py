"""Machine code gives what the eager function gives, also at inputs that it was not traced on."""

import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tapelib as tl
from property_tests.graph.test_tracing import (
    DEPENDS_ON_DATA,
    assert_same,
    elsewhere,
    with_derivatives,
)
from property_tests.support.budget import share
from property_tests.support.op_cases import IS_DEEP, has_reference, some_cases
from tapelib.errors import ConversionError
from tapelib.native import program as native_program
from tapelib.native.loop_ir import fusion, loop_order, recomputation
from tapelib.native.math.elements import ELEMENTS
from tapelib.ops.declaring.registry import REGISTRY
from tapelib.ops.declaring.table import TABLE
from tapelib.plumbing import nest
from tapelib.testing import strategies as ts

SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan]
DTYPES = ["float64", "float32", "complex128"]


@pytest.fixture(autouse=True, scope="module")
def compiled_even_if_that_is_slower():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native_program, "gain", lambda statements: 0)
        yield


def compiled(f):
    return tl.function(f, jit_compile=True)


def turns(name):
    """A composite reaches the back end as its parts, and most special functions as a call of SciPy.

    So the quick profile tries only a few of those.
    """
    turn = zlib.crc32(name.encode())
    if IS_DEEP:
        return DTYPES
    has_own_code = name in ELEMENTS and ELEMENTS[name].cost < 500
    if name not in REGISTRY or (name.startswith("scipy.special.") and not has_own_code):
        return DTYPES[turn % 24 :][:1]
    return ["float64", *DTYPES[1:][turn % 4 :][:1]]


EVERY_OP = [
    (name, dtype)
    for name in TABLE
    for dtype in turns(name)
    if has_reference(name, dtype)
    # Rounding decides the length of NumPy's remainder.
    and (name, dtype) != ("numpy.polydiv", "float32")
]


def spoilt(x, random):
    special = np.asarray(random.choice(SPECIAL, np.shape(x)), x.dtype)
    x = np.array(x)
    np.copyto(x, special, where=random.random(x.shape) < 0.3)
    return x


def outcome(f, *xs):
    try:
        with np.errstate(all="ignore"):
            return f(*xs)
    except (ValueError, IndexError, OverflowError) as error:
        return type(error).__name__


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::scipy.linalg.LinAlgWarning")
@pytest.mark.parametrize(("name", "dtype"), EVERY_OP)
def test_every_op_and_its_rules(name, dtype):
    random, tolerance = np.random.default_rng(0), 1e-3 if dtype == "float32" else 1e-9
    cases = [case for case in some_cases(name, dtype) if case.inputs]
    for case in cases if IS_DEEP else cases[len(name) % max(1, len(cases)) :][:1]:
        f = with_derivatives(case, random)
        try:
            graph = (function := compiled(f)).trace(*case.inputs)
        except ConversionError:
            assert name in DEPENDS_ON_DATA
            continue
        others = [np.asarray(0.97 * x) for x in case.inputs]
        assert_same(graph(*others), f(*others), tolerance)
        # Which part of a complex result is infinite and which NaN depends even on its layout.
        if name in REGISTRY and dtype != "complex128":
            others = [spoilt(x, random) for x in others]
            # Where the graph itself marks a pole with NaN, the function gives the infinite slope.
            got, wanted = outcome(function, *others), outcome(f, *others)
            if type(wanted) is str:
                assert got == wanted
            else:
                assert_same(got, wanted, tolerance)


SETTINGS = ["as tuned", "in small pieces"]


@pytest.fixture(params=SETTINGS)
def limits(request, monkeypatch):
    """With low limits, small arrays meet the threads and the cuts that are meant for large ones."""
    if request.param == "in small pieces":
        monkeypatch.setattr(loop_order, "_LEAST_WORK_TO_SHARE", 16)
        monkeypatch.setattr(loop_order, "_WORK_OF_A_CHUNK", 8)
        monkeypatch.setattr(fusion, "_MOST_COST", 12)
        monkeypatch.setattr(recomputation, "_LARGE", 2)


def in_quick_runs(setting):
    """The quick profile is seeded, so both settings would compile the very same programs."""
    return pytest.mark.parametrize("limits", SETTINGS if IS_DEEP else [setting], indirect=True)


# Around the widths of vectors, and with the short last axes that are unrolled.
SHAPES = st.lists(st.sampled_from([1, 2, 3, 4, 5, 8, 9, 17, 33]), max_size=3).map(tuple)
PROGRAMS = SHAPES.filter(lambda shape: np.prod(shape) < 1200).flatmap(
    lambda shape: ts.programs(shape, branches=False, complex_values=False)
)


@in_quick_runs("in small pieces")
@share(0.05)
@given(st.one_of(PROGRAMS, ts.programs(branches=False)))
def test_programs_and_their_derivatives(limits, program):
    def f(x):
        return program.variables(x.copy("K")), tl.grad(program)(x), tl.jvp(program, (x,), (x,))[1]

    graph, x = compiled(f).trace(program.input), elsewhere(program.input)
    kept = x.copy()
    for _ in range(2):
        results = graph(x)
        assert_same(results, f(x), 1e-8)
        # The caller owns each result.
        for result in nest.leaves(results):
            if isinstance(result, np.ndarray):
                result[...] = np.nan
    assert (x == kept).all()


@in_quick_runs("as tuned")
@share(0.03)
@given(PROGRAMS, st.integers(0, 1000))
def test_programs_at_special_values(limits, program, seed):
    def f(x):
        return program.variables(x.copy("K")), tl.grad(program)(x)

    x = spoilt(elsewhere(program.input), np.random.default_rng(seed))
    assert_same(compiled(f).trace(program.input)(x), outcome(f, x), 1e-7)


@in_quick_runs("in small pieces")
@share(0.06)
@given(SHAPES, st.data())
def test_reads_and_writes_at_any_index(limits, shape, data):
    index = data.draw(ts.indices(shape))
    parts = index if type(index) is tuple else (index,)
    # Integers and arrays of them may be known only when the function is called.
    given_late = {
        place: np.asarray(part)
        for place, part in enumerate(parts)
        if np.asarray(part).dtype.kind == "i" and data.draw(st.booleans())
    }

    def f(x, late):
        at = tuple(late.get(place, part) for place, part in enumerate(parts))
        written, added = np.cos(x).copy(), x.copy()
        if x.ndim:
            written[at] = 2 * x[at]
            np.add.at(added, at, np.sin(written[at]))
        return x[at], written, added

    def with_gradient(x, late):
        return f(x, late), tl.grad(lambda x: sum(np.sum(y**2) for y in f(x, late)))(x)

    x = np.random.default_rng(0).normal(size=shape)
    assert_same(compiled(with_gradient)(x, given_late), with_gradient(x, given_late))


@share(0.06)
@given(SHAPES, st.sampled_from(["f8", "f4", "i8", "i4", "u1", "?"]), st.data())
def test_reductions_along_any_axes(limits, shape, dtype, data):
    axes = data.draw(hnp.valid_tuple_axes(len(shape)))
    order = data.draw(st.permutations(range(len(shape))))
    random = np.random.default_rng(data.draw(st.integers(0, 1000)))
    x = random.uniform(0.5, 1.5, shape)
    x = spoilt(x, random) if dtype[0] == "f" and data.draw(st.booleans()) else x

    def f(x):
        x = x.transpose(order)
        along = [np.argmax, np.argmin, np.cumsum] * bool(axes)
        return (
            [g(x, axes) for g in (np.sum, np.prod, np.max, np.min, np.any, np.all, np.mean)],
            [g(x, axes[0]) for g in along],
        )

    x = x.astype(dtype)
    assert_same(compiled(f)(x), outcome(f, x), 1e-3 if dtype == "f4" else 1e-10)


@in_quick_runs("as tuned")
@share(0.01)
@given(ts.programs(branches=False, max_statements=5), st.sampled_from([None, 2]))
def test_control_flow(limits, program, checkpoints):
    def f(x):
        def step(state, scale):
            x, y = state
            new = tl.cond(
                scale * np.sum(x) > 0, lambda x: np.sin(x + scale * program(x)), lambda x: x, x
            )
            return (y, new), np.sum(x)

        (x, _), ys = tl.scan(step, (x, -x), [0.1, -0.2, 0.3], checkpoints=checkpoints)
        return tl.while_loop(lambda t: t < 2, lambda t: t + 0.7 + program(x) ** 2, ys[0] * ys[2])

    def with_derivatives(x):
        return tl.value_and_grad(f)(x), tl.jvp(f, (x,), (x,))[1]

    x = elsewhere(program.input)
    assert_same(compiled(with_derivatives).trace(program.input)(x), with_derivatives(x), 1e-8)
