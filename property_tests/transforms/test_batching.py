"""vmap gives what a Python loop gives, and batched derivatives are stacks of single ones."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tapelib as tl
from property_tests.support.budget import share
from property_tests.support.op_cases import some_cases, table
from tapelib.plumbing import nest
from tapelib.testing import strategies as ts
from tests.support.numerical import assert_close, random_like

# No sample has an axis of this length, so a mix-up of axes cannot go unnoticed.
SIZE = 7


def in_a_loop(f, axes, args, size):
    """The leaves of `f`'s result for each example, stacked, or None if their shapes differ."""
    rows = [
        nest.leaves(
            f(
                *[
                    x.copy() if a is None else x[i, ...].copy()
                    for x, a in zip(args, axes, strict=True)
                ]
            )
        )
        for i in range(size)
    ]
    if len({tuple(map(np.shape, row)) for row in rows}) > 1:
        return None
    return [np.stack(list(map(np.asarray, column))) for column in zip(*rows, strict=True)]


def assert_same(actual, expected, tolerance=1e-9):
    for got, wanted in zip(nest.leaves(actual), expected, strict=True):
        assert got.dtype == wanted.dtype
        assert_close(got, wanted, tolerance)


def choices_of_axes(count):
    """All arguments mapped, and each one alone."""
    alone = [[0 if i == k else None for i in range(count)] for k in range(min(count, 3))]
    return [[0] * count, *alone * (count > 1)]


@table("float64", "complex128", turn=2)
def test_every_op(name, dtype):
    variants = [some_cases(name, dtype, seed) for seed in range(2)]
    for case, other in zip(*variants, strict=True):
        if not case.inputs:
            continue
        pairs = list(zip(case.inputs, other.inputs, strict=True))
        if any(x.shape != y.shape for x, y in pairs):
            pairs = [(x, x) for x in case.inputs]
        for axes in choices_of_axes(len(pairs)):
            order = [0, 1, 1, 0, 1, 0, 0]
            args = [
                p[0] if a is None else np.stack(p)[order] for p, a in zip(pairs, axes, strict=True)
            ]
            with np.errstate(all="ignore"):
                distinct = in_a_loop(case.whole_result, axes, args, 2)
                batched = tl.vmap(case.whole_result, axes)
                if distinct is None:
                    with pytest.raises(ValueError, match="different shapes"):
                        batched(*args)
                else:
                    assert_same(batched(*args), [y[order] for y in distinct])


@table("float64", turn=3)
def test_every_ops_rules(name, dtype):
    """With batched tangents, cotangents or inputs. The last batches every op of the rules."""
    random = np.random.default_rng(0)
    for case in some_cases(name, dtype):
        xs = case.inputs
        if not (xs and (ys := case(*xs))):
            continue
        vs, us = ([np.stack([random_like(a, random)] * 2) for a in arrays] for arrays in (xs, ys))
        for array in (*vs, *us):
            array[1] *= -2

        def derivatives(xs, vs, us, case=case):
            return tl.jvp(case, tuple(xs), tuple(vs))[1], tl.vjp(case, *xs)[1](list(us))

        single = nest.leaves(derivatives(xs, [v[0] for v in vs], [u[0] for u in us]))
        expected = [np.stack([d, -2 * d]) for d in single]
        assert_same(tl.vmap(derivatives, (None, 0, 0))(xs, vs, us), expected)
        assert_same(tl.vmap(derivatives)([np.stack([x, x]) for x in xs], vs, us), expected)


def examples_for(program, size=3):
    x = program.input
    batch = np.stack([x * (1 - 0.4 * k) for k in range(size)], -1 if x.flags.fnc else 0)
    return (np.asfortranarray(batch), -1) if x.flags.fnc else (batch, 0)


def slices(batch, axis):
    return [x.copy("K") for x in np.moveaxis(batch, axis, 0)[:, None] for x in [x[0, ...]]]


@share(0.7)
@given(ts.programs(branches=False))
def test_programs_have_the_values_and_aliases_of_a_loop(program):
    batch, axis = examples_for(program)
    start = lambda x: np.copy(x, "K")  # noqa: E731
    rows = [program.variables(start(x)) for x in slices(batch, axis)]
    actual = tl.vmap(lambda x: program.variables(start(x)), axis)(batch)
    assert_same(actual, [np.stack(column) for column in zip(*rows, strict=True)])


@share(0.3, quick=0.2)
@given(ts.programs(branches=False))
def test_vmap_commutes_with_both_modes(program):
    batch, axis = examples_for(program)
    gradients = np.stack([tl.grad(program)(x) for x in slices(batch, axis)], axis)
    total = lambda xs: np.sum(tl.vmap(program, axis)(xs))  # noqa: E731
    assert_close(tl.vmap(tl.grad(program), axis, axis)(batch), gradients, 1e-9)
    assert_close(tl.grad(total)(batch), gradients, 1e-9)
    slope = np.sum(gradients * batch)
    assert_close(tl.jvp(total, (batch,), (batch,))[1], slope, 1e-9)
    assert_close(tl.vmap(lambda x: tl.jvp(program, (x,), (x,))[1], axis)(batch).sum(), slope, 1e-9)


@share(0.15, quick=0.08)
@given(ts.programs(branches=False))
def test_vmap_nests_around_and_between_derivatives(program):
    x = program.input
    grid = np.multiply.outer([[1, 0.5, 0.25], [-0.3, 0.7, 0.9]], x)

    def f(x):
        return program(np.copy(x, "C"))

    expected = np.array([[tl.hvp(f)(y, y) for y in row] for row in grid])
    assert_close(tl.vmap(tl.vmap(lambda y: tl.hvp(f)(y, y)))(grid), expected, 1e-8)
    of_rows = tl.vmap(tl.grad(lambda row: np.sum(tl.vmap(f)(row))))
    assert_close(tl.jvp(of_rows, (grid,), (grid,))[1], expected, 1e-8)


@share(0.3, quick=0.15)
@given(ts.programs())
def test_jacobians_are_stacks_of_single_derivatives(program):
    """Here the program may branch on its input, since only the derivatives are batched."""
    x = program.input

    def f(x):
        return program.variables(np.copy(x, "K"))

    units = [np.copy(unit.reshape(x.shape)) for unit in np.eye(x.size)]
    columns = [tl.jvp(f, (x,), (unit,))[1] for unit in units]
    for mode in ("forward", "reverse"):
        for block, *parts in zip(tl.jacobian(f, mode=mode)(x), *columns, strict=True):
            assert_close(block, np.stack(parts, -1).reshape(block.shape) if parts else block, 1e-9)
    products = [tl.hvp(program)(x, unit) for unit in units]
    assert_close(tl.hessian(program)(x), np.reshape(products, x.shape * 2), 1e-8)


@st.composite
def indexings(draw):
    shape = draw(st.lists(st.integers(1, 3), min_size=1, max_size=4).map(tuple))
    index = draw(ts.indices(shape))
    parts = index if isinstance(index, tuple) else (index,)
    integers = [n for n, p in enumerate(parts) if np.asarray(p).dtype.kind == "i" and np.size(p)]
    return shape, parts, draw(st.sets(st.sampled_from(integers))) if integers else set()


@given(indexings())
def test_indices_may_differ_between_the_examples(indexing):
    shape, parts, varying = indexing
    random = np.random.default_rng(0)
    xs = random.normal(size=(2, *shape))
    values = random.normal(size=(2, *xs[0][parts].shape))
    # ~i counts from the other end, so it is in range too.
    varied = [np.stack([parts[n], np.invert(parts[n])]) for n in varying]

    def f(x, value, *varied):
        given = dict(zip(varying, varied, strict=True))
        index = tuple(given.get(n, part) for n, part in enumerate(parts))
        written, added = x.copy(), x.copy()
        written[index] = value
        np.add.at(added, index, value)
        return x[index], written, added

    def with_gradients(x, value, *varied):
        def loss(x, value):
            return sum(np.sum(np.sin(y)) for y in f(x, value, *varied))

        return f(x, value, *varied), tl.grad(loss, (0, 1))(x, value)

    for first, second in itertools.product([0, None], repeat=2):
        axes = [first, second, *[0] * len(varied)]
        if 0 in axes:
            args = [xs if first == 0 else xs[0], values if second == 0 else values[0, ...], *varied]
            assert_same(
                tl.vmap(with_gradients, axes)(*args), in_a_loop(with_gradients, axes, args, 2)
            )
