"""Asking for the types of an op's results, and finding ops by name."""

import pathlib
import re
import subprocess
import sys

import numpy as np
import pytest
import scipy.special

from tapelib.core.op import Op
from tapelib.core.storage import Window
from tapelib.graph.shape_queries import infer_shapes
from tapelib.ops.declaring.registry import op_named, register
from tapelib.ops.results.basic import same_type
from tapelib.ops.results.inference import ArrayType, DependsOnValues, infer

F8 = np.dtype(float)
X = np.ones((2, 3, 3), "float32") + np.eye(3, dtype="float32")
SMALL = np.ones((2, 3), "int8")


def of(*shape):
    return ArrayType(shape, F8)


@pytest.mark.parametrize(
    ("function", "inputs", "attributes"),
    [
        (np.add, (SMALL, 1), {}),
        (np.abs, (X * 1j,), {}),
        (np.matmul, (X, [1, 2, 3]), {}),
        (np.frexp, (X,), {}),
        (np.divmod, (SMALL, 2.0), {}),
        (scipy.special.log1p, (SMALL,), {}),
        (np.sum, (SMALL,), {}),
        (np.sum, (X,), {"axis": (0, -1), "keepdims": True}),
        (np.mean, (SMALL,), {"axis": 0}),
        (np.max, (X,), {"axis": -2}),
        (np.any, (X,), {"axis": 1, "keepdims": True}),
        (np.argmax, (X,), {"keepdims": True}),
        (np.argsort, (X,), {"kind": "stable"}),
        (np.cumsum, (SMALL,), {}),
        (np.where, (X > 0, X, 0.0), {}),
        (np.clip, (X, 0, 1.0), {}),
        (np.transpose, (X,), {}),
        (np.transpose, (X,), {"axes": [-1, 0, 1]}),
        (np.reshape, (X, [-1, 2]), {}),
        (np.broadcast_to, (1.0,), {"shape": 3}),
        (np.concatenate, ([X, X[:1]],), {}),
        (np.concatenate, ([X, SMALL],), {"axis": None}),
        (np.stack, ([X, X],), {"axis": -1}),
        (np.copy, (X,), {}),
        (np.linalg.svd, (X[:, :2],), {"full_matrices": False}),
        (np.linalg.qr, (X[..., :2],), {}),
        (np.linalg.eigh, (X,), {"UPLO": "U"}),
        (np.linalg.inv, (X,), {}),
        (np.fft.rfft, (X,), {}),
        (np.fft.irfft, (X,), {}),
    ],
)
def test_a_numpy_call_reads_the_same_as_a_query(function, inputs, attributes):
    results = function(*inputs, **attributes)
    results = results if isinstance(results, tuple) else [results]
    assert infer_shapes(function, *inputs, **attributes) == tuple(
        (y.shape, y.dtype) for y in results
    )


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "shape"),
    [
        ("add", [of(None, 1), of(None)], {}, (None, None)),
        ("mod", [of(None, 3), of(4, None)], {}, (4, 3)),
        ("matmul", [of(None, 2, None), of(5, 7)], {}, (None, 2, 7)),
        ("solve", [of(None, None), of(3, 2)], {}, (3, 2)),
        ("cholesky", [of(None, 4)], {}, (4, 4)),
        ("reshape", [of(None, 6)], {"shape": (-1, 2)}, (None, 2)),
        ("reshape", [of(None, 6)], {"shape": (3, 4)}, (3, 4)),
        ("sum_over", [of(None, 6)], {"axes": (0,)}, (6,)),
        ("concatenate", [of(2, None), of(3, 4)], {}, (5, 4)),
        ("concatenate", [of(None, 4), of(3, 4)], {}, (None, 4)),
        ("stack", [of(2, None), of(None, 4)], {"axis": 1}, (2, 2, 4)),
        ("getitem", [of(None, 6)], {"index": np.s_[1:, None, ::2]}, (None, 1, 3)),
        ("getitem", [of(None, 6)], {"index": [0, 9]}, (2, 6)),
        ("getitem", [of(5, 6)], {"index": ArrayType([None], int)}, (None, 6)),
        ("exp", [of(10**9, 10**9)], {}, (10**9, 10**9)),
        ("irfft", [of(2, None)], {}, (2, None)),
    ],
)
def test_unknown_lengths_propagate_or_are_resolved(name, inputs, attributes, shape):
    assert infer_shapes(name, *inputs, **attributes) == (of(*shape),)


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "error", "message"),
    [
        ("add", [of(None, 2), of(3)], {}, ValueError, "broadcast"),
        ("add", [of(2)], {}, TypeError, "takes 2 input"),
        ("add", [of(2), of(2)], {"axis": 0}, TypeError, "attributes"),
        ("add", [of(-2), 1], {}, ValueError, "lengths"),
        ("exp", [ArrayType((), str)], {}, TypeError, "numbers"),
        ("matmul", [of(None, 2), of(3, None)], {}, ValueError, "not aligned"),
        ("reshape", [of(None, 5)], {"shape": (3, 4)}, ValueError, "reshape"),
        ("reshape", [of(4)], {}, TypeError, r"\['shape'\]"),
        ("sum", [of(4)], {"axis": 1}, np.exceptions.AxisError, "out of bounds"),
        ("max", [of(0, None)], {"axis": 0}, ValueError, "zero-size"),
        ("inv", [of(None, 2, 3)], {}, np.linalg.LinAlgError, "shapes"),
        ("getitem", [of(None, 2)], {"index": (0, 2)}, IndexError, "out of bounds"),
        ("getitem", [of(2)], {"index": ArrayType((2,), bool)}, DependsOnValues, "mask"),
        ("eig", [of(2, 2)], {}, DependsOnValues, "complex input"),
        ("matmull", [of(2)], {}, ValueError, "Did you mean 'matmul'"),
        (3, [of(2)], {}, TypeError, "op_type"),
    ],
)
def test_contradictions_fail(name, inputs, attributes, error, message):
    with pytest.raises(error, match=message):
        infer_shapes(name, *inputs, **attributes)


@pytest.mark.parametrize(
    ("name", "operands", "good", "bad"),
    [
        ("sum_over", [of(2, 3)], ((1,),), ((1.0,),)),
        ("sum_over", [of(2, 3)], ((1,),), ((True,),)),
        ("sum_over", [of(2, 3)], ((1,),), ((-1,),)),
        ("transpose", [of(2, 2)], ((1, 0),), ((0, 0),)),
        ("concatenate", [of(2), of(3)], (0, (0, 2, 5)), (0, (0, 3, 5))),
        ("sinc_derivative", [of(2)], (3,), (10**9,)),
        ("round_to", [of(2)], (3,), (2 * 10**9,)),
        ("convolution", [of(3), of(5)], (1, 6), (0, 6)),
        ("einsum_diagonal", [of(2, 2)], ("ii->i",), ("ij->i",)),
        ("accumulate", [of(2)], (np.multiply, 0), (np.exp, 0)),
        *[
            ("getitem", [of(4)], (Window((2,), F8, 8, (16,)), ..., False), (window, ..., False))
            for window in [
                Window((2,), F8, 16, (16,)),
                Window((2,), F8, 8, (-16,)),
                Window((2,), np.dtype(object), 8, (16,)),
                Window((2,), F8, 8, ()),
            ]
        ],
    ],
)
def test_params_that_no_trace_makes_are_refused(name, operands, good, bad):
    infer(op_named(name), operands, good)
    with pytest.raises(ValueError, match=r"."):
        infer(op_named(name), operands, bad)


def test_a_node_cannot_have_any_number_of_results():
    with pytest.raises(ValueError, match="rows"):
        infer_shapes("unstack", of(10**12))


def test_a_name_belongs_to_one_op():
    with pytest.raises(ValueError, match="twice"):
        register(Op("add", abs), same_type(), 1)
    assert op_named("add").kernel(1, 2) == 3


_OF_GRAPHS = "cond constant custom_gradient derived library_call parameter scan while_loop".split()  # noqa: SIM905
_OF_GRAPHS += ["pullback", "upper_bound"]


def test_the_names_in_saved_graphs_stay_known_and_load_scipy_only_when_needed():
    code = """if True:
        import sys
        import tapelib.graph
        from tapelib.ops.declaring.registry import op_named
        for name in sys.stdin.read().split():
            assert op_named(name).name == name
            assert ("scipy" in sys.modules) == name.startswith("scipy."), name
    """
    pinned = (pathlib.Path(__file__).parents[1] / "data" / "names.txt").read_text()
    declared = [name for name in re.findall(r"^op (\S+)", pinned, re.M) if name not in _OF_GRAPHS]
    names = " ".join(sorted(declared, key=lambda name: name.startswith("scipy.")))
    subprocess.run([sys.executable, "-c", code], input=names, text=True, check=True)


def test_a_check_that_raises_is_an_effect():
    assert op_named("scipy.linalg.require_finite").has_effects


@pytest.mark.parametrize("pivots", [[0, 2], [-1, 1]])
def test_pivots_which_inference_cannot_see_are_checked_by_the_kernel(pivots):
    with pytest.raises(ValueError, match="row numbers"):
        op_named("scipy.linalg.swap_rows").kernel(np.eye(2), np.array(pivots), False)
