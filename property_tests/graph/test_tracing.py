"""A traced function gives what the eager one gives, also at inputs that it was not traced on."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tapelib as tl
from property_tests.support.budget import share
from property_tests.support.op_cases import IS_DEEP, some_cases, table
from tapelib.errors import ConversionError
from tapelib.plumbing import nest
from tapelib.testing import strategies as ts
from tests.support.numerical import assert_close, random_like

PASSES = ["algebra", "common_subexpressions", "constant_folding", "dead_code"]
ALL_OFF = dict.fromkeys(PASSES, "off")
# Each pass alone, and all but it.
SETTINGS = [
    {**others, name: flag} for name in PASSES for others, flag in ((ALL_OFF, "on"), ({}, "off"))
]


def assert_same(actual, expected, tolerance=1e-10):
    for got, wanted in zip(nest.leaves(actual), nest.leaves(expected), strict=True):
        assert np.asarray(got).dtype == np.asarray(wanted).dtype
        assert_close(got, wanted, tolerance)


@pytest.fixture(scope="module")
def reloaded(tmp_path_factory):
    path = tmp_path_factory.mktemp("graphs") / "graph.tlg"

    def through_a_file(graph):
        graph.save(path)
        return tl.graph.load(path)

    return through_a_file


def with_derivatives(case, random):
    vs = tuple(random_like(x, random) for x in case.inputs)
    us = [random_like(y, random) for y in case(*case.inputs)]

    def f(*xs):
        return case.whole_result(*xs), tl.jvp(case, xs, vs)[1], tl.vjp(case, *xs)[1](us)

    return f if us else case.whole_result


@table("float64", "complex128", turn=0)
def test_every_op_and_its_rules(name, dtype, reloaded):
    random = np.random.default_rng(0)
    for number, case in enumerate(some_cases(name, dtype)):
        if not case.inputs:
            continue
        f = with_derivatives(case, random) if dtype == "float64" else case.whole_result
        try:
            graph = tl.function(f).trace(*case.inputs)
        except ConversionError as error:
            assert name in DEPENDS_ON_DATA and " depends on the " in str(error)
            continue
        # Not far from the sample, to keep its domain, and the order of its entries if that counts.
        others = [np.asarray(0.97 * x) for x in case.inputs]
        expected = f(*others)
        # In the quick profile the samples take turns with the settings.
        chosen = SETTINGS if IS_DEEP else [SETTINGS[(len(name) + number) % len(SETTINGS)]]
        for variant in (graph, reloaded(graph), *[graph.with_options(passes=p) for p in chosen]):
            assert_same(variant(*others), expected)


# The first five are reached only through NumPy's and SciPy's functions, which are called whole.
DEPENDS_ON_DATA = {
    "characteristic_polynomial",
    "eig",
    "roots_of",
    "scipy.linalg.square_root",
    "scipy.linalg.logarithm",
} | {
    f"numpy.{name}"
    for name in """
        bincount intersect1d setdiff1d setxor1d trim_zeros union1d unique unique_all unique_counts
        unique_inverse unique_values
    """.split()  # noqa: SIM905
}


def elsewhere(x):
    return np.asarray(np.cos(3 * x + 1))


@share(0.5)
@given(ts.programs(branches=False), st.sampled_from([{}, ALL_OFF, *SETTINGS]))
def test_programs_have_numpys_values_and_aliases(reloaded, program, passes):
    graph = tl.function(program.variables, passes=passes).trace(program.input)
    x = elsewhere(program.input)
    for variant in (graph, reloaded(graph)):
        given, written = x.copy("K"), x.copy("K")
        results = variant(given)
        assert_same(results, program.variables(written))
        # A file holds a pure function.
        assert_same([given], [written if variant is graph else x])
        # The caller owns each result.
        for result in results:
            if isinstance(result, np.ndarray):
                result[...] = np.nan
        assert_same(variant(x.copy("K")), program.variables(x.copy("K")))


@share(0.12, quick=0.06)
@given(ts.programs(branches=False), st.sampled_from([{}, ALL_OFF, *SETTINGS]))
def test_tracing_commutes_with_the_transforms(reloaded, program, passes):
    start, x = program.input, elsewhere(program.input)
    traced = reloaded(tl.function(program, passes=passes).trace(start))
    for transform in (
        tl.grad,
        lambda f: lambda x: tl.jvp(f, (x,), (x,))[1],
        lambda f: lambda x: tl.hvp(f)(x, x),
        lambda f: lambda x: tl.vmap(f)(np.stack([x, -x])),
    ):
        expected = transform(program)(x)
        assert_same(transform(traced)(x), expected, 1e-8)
        assert_same(tl.function(transform(program), passes=passes).trace(start)(x), expected, 1e-8)


@share(0.02)
@given(ts.programs(branches=False, max_statements=5), st.sampled_from([None, 2]))
def test_traced_control_flow_is_pythons(reloaded, program, checkpoints):
    def update(x, scale):
        return np.sin(x + scale * program(x))

    def in_python(x):
        ys = []
        for scale in (0.1, -0.2, 0.3):
            x = update(x, scale) if scale * np.sum(x) > 0 else 0.5 * x
            ys.append(np.sum(x))
        total = ys[0] * ys[2]
        while total < 2:
            total = total + 0.7 + program(x) ** 2
        return total

    def with_nodes(x):
        def step(x, scale):
            x = tl.cond(scale * np.sum(x) > 0, lambda x: update(x, scale), lambda x: 0.5 * x, x)
            return x, np.sum(x)

        x, ys = tl.scan(step, x, [0.1, -0.2, 0.3], checkpoints=checkpoints)
        return tl.while_loop(lambda t: t < 2, lambda t: t + 0.7 + program(x) ** 2, ys[0] * ys[2])

    start, x = program.input, elsewhere(program.input)
    graph = reloaded(tl.function(with_nodes).trace(start))
    assert_same(graph(x), in_python(x))
    for transform in (tl.grad, lambda f: lambda x: tl.hvp(f)(x, x)):
        expected = transform(in_python)(x)
        assert_same(transform(graph)(x), expected, 1e-8)
        assert_same(reloaded(tl.function(transform(with_nodes)).trace(start))(x), expected, 1e-8)
    batch = np.stack([x, -x])
    assert_same(tl.function(tl.vmap(with_nodes))(batch), np.array([in_python(x), in_python(-x)]))
