"""Sparse derivatives equal dense ones, and the two graph algorithms meet their definitions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import tapelib as tl
from property_tests.support.budget import share
from property_tests.support.op_cases import cases, table
from tapelib.plumbing import nest
from tapelib.testing import strategies as ts
from tapelib.transforms.sparse.colouring import FORWARD, REVERSE, colourings
from tapelib.transforms.sparse.graph import ElementGraph, Pattern
from tests.support.numerical import assert_close


def flat(f):
    return lambda x: np.concatenate([np.zeros(0), *map(np.ravel, nest.leaves(f(x)))])


def assert_sparse_is_dense(f, x, sparse=None):
    dense = tl.jacobian(flat(f), mode="reverse")(x)
    found = (sparse or tl.sparse_jacobian(f))(x)
    assert_close(found.toarray(), dense.reshape(len(dense), x.size), 1e-9)
    return found


def of_one_vector(case):
    """The case as a function of all its numbers, and the vector of those."""
    cuts = np.cumsum([x.size for x in case.inputs[:-1]], dtype=int)

    def f(vector):
        pieces = zip(np.split(vector, cuts), case.inputs, strict=True)
        return case(*[piece.reshape(x.shape) for piece, x in pieces])

    return f, np.concatenate([x.real.ravel() for x in case.inputs], dtype=float)


def is_elementwise(function):
    return isinstance(function, np.ufunc) and function.signature is None


@table("float64", turn=1)
def test_the_pattern_of_every_op_covers_its_jacobian(name, dtype):
    # The large samples are there for kernels that work in blocks.
    small = [case for case in cases(name, dtype) if 0 < sum(x.size for x in case.inputs) <= 100]
    # Composites and elementwise functions have no pattern rules of their own.
    derived = name.startswith(("numpy.", "scipy.s")) or is_elementwise(vars(np).get(name))
    for case in small[:1] if derived else small:
        assert_sparse_is_dense(*of_one_vector(case))


@share(0.15)
@given(ts.programs())
def test_programs_at_one_input_after_another(program):
    """At the other inputs, branches, masks and sort orders change."""
    x = program.input

    def f(x):
        return program.variables(np.copy(x, "K"))

    sparse = tl.sparse_jacobian(f)
    found = assert_sparse_is_dense(f, x, sparse)
    assert_close(tl.sparse_jacobian(f, sparsity=found)(x).toarray(), found.toarray())
    for other in (-x, np.flip(x)):
        with np.errstate(all="ignore"):
            try:
                program(other)
            except (ValueError, IndexError):
                continue
            assert_sparse_is_dense(f, other.copy("K"), sparse)


@share(0.1)
@given(ts.programs())
def test_hessians_of_programs(program):
    x = program.input
    dense = tl.hessian(program)(x).reshape(x.size, x.size)
    assert_close(tl.sparse_hessian(program)(x).toarray(), dense, 1e-8)


MASKS = arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=14))


@share(0.25)
@given(MASKS, st.booleans())
def test_a_given_pattern_gives_the_matrix_or_raises(mask, arrowhead):
    if arrowhead:
        mask[0] = mask[:, 0] = True
    matrix = mask * (1.0 + np.arange(mask.size).reshape(mask.shape))
    x = np.ones(mask.shape[1])
    assert_close(tl.sparse_jacobian(lambda x: matrix @ x, sparsity=mask)(x).toarray(), matrix)
    if mask.any():
        mask[tuple(np.argwhere(mask)[mask.sum() // 2])] = False
        with pytest.raises(ValueError, match="lacks an entry"):
            tl.sparse_jacobian(lambda x: matrix @ x, sparsity=mask)(x)


@share(0.25)
@given(MASKS, st.sampled_from([(REVERSE,), (FORWARD,), (REVERSE, FORWARD)]))
def test_each_entry_is_alone_in_its_pass(mask, modes):
    pattern = Pattern(mask.shape, *np.nonzero(mask))
    covered = np.zeros(mask.sum(), int)
    for part in colourings(pattern, modes):
        seeds = part.colours == np.arange(part.passes)[:, None]
        counts = seeds.astype(int) @ (mask if part.mode == REVERSE else mask.T)
        assert part.mode in modes and (counts.take(part.places) == 1).all()
        covered[part.entries] += 1
    assert (covered == 1).all()


@share(0.25)
@given(arrays(bool, (16, 16)), st.integers(1, 4), st.integers(1, 4))
def test_contracting_a_graph_keeps_its_paths(edges, inputs, outputs):
    edges = np.tril(edges, -1)
    edges[:inputs] = edges[:, -outputs:] = False
    graph = ElementGraph()
    nodes = graph.nodes((16,), chained=True)
    graph.link(*nodes[np.array(np.nonzero(edges))])
    paths = np.linalg.matrix_power(edges | np.eye(16, dtype=bool), 16)[-outputs:, :inputs]
    np.testing.assert_array_equal(graph.pattern(outputs, inputs)[1:], np.nonzero(paths))
