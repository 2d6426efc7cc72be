"""What is inferred about an op's results is what its kernel gives."""

import contextlib
import gc
import itertools
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.sparse.linalg import splu

import tapelib as tl
from property_tests.support.op_cases import cases
from tapelib.core.chain import Interceptor, current
from tapelib.core.dispatch import dispatch
from tapelib.core.op import Op
from tapelib.core.operands import PYTHON_SCALARS
from tapelib.errors import NoRuleError
from tapelib.ops.arrays.indices import normalise_index
from tapelib.ops.declaring.registry import REGISTRY, op_named
from tapelib.ops.declaring.table import TABLE
from tapelib.ops.elementwise.doubt import beyond_doubt
from tapelib.ops.elementwise.singularities import unknown_slope
from tapelib.ops.results.inference import ArrayType, DependsOnValues, infer
from tapelib.testing.strategies import indices

DTYPES = ["bool", "uint8", "int8", "int64", "float16", "float32", "float64", "complex64"]
# The kinds of dtype for which the elements decide the type of a result.
BY_VALUES = {
    "eig": "biuf",
    "roots_of": "biufc",
    "characteristic_polynomial": "c",
    "scipy.linalg.square_root": "biuf",
    "scipy.linalg.logarithm": "biuf",
    "_share_of_maximum": "biu",
    "inverse_or_nan": "biu",
    "lower_inverse": "biu",
}
ERRORS = (np.linalg.LinAlgError, IndexError, ValueError, TypeError, OverflowError, RuntimeError)


def type_of(x):
    return x if type(x) in PYTHON_SCALARS else ArrayType(x.shape, x.dtype)


def types_of_results(op, result):
    results = result if op.several_outputs else [result]
    return tuple(ArrayType(np.shape(y), np.result_type(y)) for y in results)


def outcome(function):
    try:
        return function()
    except ERRORS as error:
        return next(kind for kind in ERRORS if isinstance(error, kind))
    except DeprecationWarning as warning:
        # Older NumPy only warns of such an index when the result has no elements.
        if "Out of bound index" in str(warning):
            return IndexError
        raise


def by_kernel(op, values, params):
    with np.errstate(all="ignore"):
        return outcome(lambda: types_of_results(op, op.kernel(*values, *params)))


def assert_like_kernel(op, values, params):
    inferred = outcome(lambda: infer(op, list(map(type_of, values)), params))
    assert inferred == by_kernel(op, values, params), (op, values, params)


class Spy(Interceptor):
    """Keeps one example of each different use of an op, with the types of its results."""

    def __init__(self):
        super().__init__()
        self.uses = {}

    def process(self, outer, op, keys, values, params):
        result = dispatch(outer, op, (None,) * len(keys), values, params)
        if not op.custom:
            key = (op, *[type(x) if type(x) is float else type_of(x) for x in values])
            results = result if op.several_outputs else [result]
            types = tuple(ArrayType(y.shape, y.dtype) for y in results)
            self.uses.setdefault((key, types), (op, values, params, types))
        return result


def differentiate(case):
    """Runs the function and both of its rules."""
    inputs = [tl.constant(x) for x in case.inputs]
    with tl.GradientTape() as tape, tl.ForwardAccumulator(inputs, inputs):
        tape.watch(inputs)
        outputs = [y for y in case(*inputs) if isinstance(y, tl.Tensor)]
    if outputs:
        tape.gradient(outputs, inputs, output_gradients=outputs)


def through_sparse_matrices(x):
    a, factors = sparse.diags_array(x, format="csc"), splu(sparse.eye_array(3, format="csc"))
    return factors.solve(splu(a).solve(a @ x)).sum()


@pytest.fixture(scope="module")
def uses():
    spy = Spy()
    chain = current().extended([spy])
    for name, declared in TABLE.items():
        # The quick profile leaves the rules and other dtypes of composites to the ops in them.
        briefly = name not in REGISTRY and settings().max_examples < 1000
        dtypes = ["float64", "float32", "complex128"][: 1 if briefly else 3 - declared.real_only]
        for case in [case for dtype in dtypes for case in cases(name, dtype) if case.inputs]:
            if briefly:
                chain.run(case, *map(tl.constant, case.inputs))
            else:
                chain.run(differentiate, case)
    x = np.arange(24.0).reshape(2, 3, 4)
    for query in (np.all, np.any, np.count_nonzero, np.argmax, np.nanargmin):
        chain.run(tl.vmap(lambda x, query=query: query(x, axis=-1, keepdims=True)), x)
    chain.run(tl.vmap(lambda x: (np.argsort(x), np.isclose(x, 1), np.searchsorted([1], x))), x)
    for mark in (beyond_doubt, unknown_slope):
        chain.run(mark, tl.constant(x))
    chain.run(tl.grad(through_sparse_matrices), np.arange(1.0, 4))
    return list(spy.uses.values())


def fixed(uses):
    for op, values, params, types in uses:
        if np.result_type(*values).kind not in BY_VALUES.get(op.name, ""):
            yield op, values, params, types


@pytest.fixture(scope="module")
def one_use_each(uses):
    """For each op, the use with the most axes."""
    ordered = sorted(uses, key=lambda use: sum(np.ndim(x) for x in use[1] if np.size(x)))
    return [use[:3] for use in {use[0]: use for use in ordered}.values()]


def test_inference_equals_the_kernel_for_all_samples_and_their_rules(uses):
    for op, values, params, types in fixed(uses):
        assert infer(op, list(map(type_of, values)), params) == types, (op, values, params)
    with_rules_of_their_own = {op for op in REGISTRY.values() if op.differentiable}
    # Only the tracer makes the one, for a variable that was assigned, and only a tape the other.
    unsampled = {REGISTRY["_reread"], REGISTRY["solve_by_factors"]}
    assert with_rules_of_their_own - unsampled <= {use[0] for use in uses}


def test_only_the_listed_ops_depend_on_values(uses):
    for op, values, params, _ in uses:
        if np.result_type(*values).kind in BY_VALUES.get(op.name, ""):
            with pytest.raises(DependsOnValues, match=op.name):
                infer(op, list(map(type_of, values)), params)


def test_unknown_lengths_give_consistent_results(uses):
    random = np.random.default_rng(0)

    def vague(x):
        if type(x) in PYTHON_SCALARS:
            return x
        return ArrayType(tuple(None if random.random() < 0.5 else n for n in x.shape), x.dtype)

    for op, values, params, types in fixed(uses):
        if op.name != "unstack":
            found = infer(op, list(map(vague, values)), params)
            for (shape, dtype), exact in zip(found, types, strict=True):
                assert dtype == exact.dtype, op
                assert all(n in (None, m) for n, m in zip(shape, exact.shape, strict=True)), op


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_that_a_kernel_takes(one_use_each, dtype):
    for op, values, params in one_use_each:
        if np.dtype(dtype).kind in BY_VALUES.get(op.name, "") or op.name.endswith("item"):
            continue
        with warnings.catch_warnings(action="ignore"):
            cast = [
                x.astype(dtype) if np.result_type(x).kind in "fc" and np.ndim(x) else x
                for x in values
            ]
            if type(by_kernel(op, cast, params)) is tuple:
                assert_like_kernel(op, cast, params)


@pytest.mark.parametrize("name", ["add", "divide", "power", "less", "maximum", "times", "ldexp"])
def test_promotion_with_python_numbers_scalars_and_empty_arrays(name):
    arrays = [np.ones(shape, dtype)[()] for dtype in DTYPES for shape in [(), (0,), (2, 1)]]
    for x, y in itertools.product(arrays, [*arrays[::4], True, 2, -1, 300, 0.5, 1j]):
        assert_like_kernel(op_named(name), (x, y), ())
        assert_like_kernel(op_named(name), (y, x), ())


def test_nonsense_is_refused_with_an_ordinary_error(one_use_each):
    junk = [None, -1, 10**30, 1.5, "x", (10**12,), ((),), (None,), [0], int, np.dtype(object)]
    shapes = [(), (0,), (10**9,), (10**5, 10**5), (1,) * 64]
    for op, values, params in one_use_each:
        operands = list(map(type_of, values))
        for miscounted in ([[], params], [operands, (*params, 0)]):
            with pytest.raises(TypeError, match=r"takes .*, but got"):
                infer(op, *miscounted)
        for place, value in itertools.product(range(len(params)), junk):
            with contextlib.suppress(*ERRORS):
                infer(op, operands, (*params[:place], value, *params[place + 1 :]))
        others = [10**9, *[ArrayType(shape, np.dtype(float)) for shape in shapes]]
        for place, other in itertools.product(range(len(operands)), others):
            with contextlib.suppress(*ERRORS):
                infer(op, [*operands[:place], other, *operands[place + 1 :]], params)


SHAPES = st.lists(st.integers(0, 3), max_size=4).map(tuple)


@given(st.data(), SHAPES, SHAPES, SHAPES)
def test_indexing_follows_numpy(data, shape, other_shape, value_shape):
    index, _ = normalise_index(data.draw(indices(shape)))
    x, params = np.zeros(shape, "float32"), (None, index, False)
    for array in (x, np.zeros(other_shape)):
        assert_like_kernel(op_named("getitem"), [array], params)
    for name in ("setitem", "additem"):
        for value in (1.0, np.ones(np.shape(x[index])[1:], "float32")):
            assert_like_kernel(op_named(name), [value, x], params)
    if np.size(x[index]):
        assert_like_kernel(op_named("setitem"), [np.ones(value_shape), x], params)
    if type(index) is tuple:
        vague = tuple(type_of(p) if type(p) is np.ndarray and p.dtype != bool else p for p in index)
        [found] = infer(op_named("getitem"), [type_of(x)], (None, vague, False))
        assert found.shape == np.shape(x[index])


def ops_in_memory():
    # get_objects passes over what is frozen, and tests/conftest.py freezes the modules.
    gc.unfreeze()
    ops = [x for x in gc.get_objects() if issubclass(type(x), Op) and not x.custom]
    gc.freeze()
    return ops


def test_every_op_of_numpy_and_scipy_is_registered_with_a_rule():
    packages = "autodiff", "transforms", "graph", "native", "debug", "runtime", "scipy._solving"
    elsewhere = tuple(f"tapelib.{p}" for p in packages)
    ops = ops_in_memory()
    assert op_named("sin") in ops
    for op in ops:
        if not (getattr(op.kernel, "__module__", None) or "").startswith(elsewhere):
            assert op_named(op.name) is op
            assert op.infer is not None
    with pytest.raises(NoRuleError, match="mystery"):
        infer(Op("mystery", tl.grad), [1.0], ())
