"""Ufunc keywords, and `reduce`, `accumulate`, `reduceat`, `outer` and `at`."""

import tracemalloc

import numpy as np
import pytest

import tapelib as tl
import tapelib.numpy as tnp
from tapelib.core.overrides import UFUNCS
from tapelib.errors import ConversionError
from tests.support.like_numpy import assert_jacobian, assert_like_numpy
from tests.support.numerical import assert_close, numerical_gradient

RANDOM = np.random.default_rng(0)
TABLE = RANDOM.uniform(0.6, 1.9, (5, 3))
MASK = np.array([[1, 0, 1], [0, 0, 1], [1, 0, 1], [1, 0, 0], [0, 0, 1]], bool)
BINARY = sorted((u for u in UFUNCS if u.nin == 2 and u.__name__ in dir(np)), key=repr)
WITH_SLOPES = [u for u in BINARY if "dd->d" in u.types and not u.signature]


def methods_of(ufunc):
    # Along the first axis, because NumPy's own vectorised power and arctan2 misreduce the last.
    def at(a):
        target = a[0].copy()
        ufunc.at(target, [2, 0, 2, 2, 0], a[:, 1])
        return target

    return [
        ufunc.reduce,
        ufunc.accumulate,
        lambda a: ufunc.reduce(a, 0, keepdims=True, initial=2, where=MASK),
        lambda a: ufunc.reduceat(a, [0, 2, 1, 1, 3]),
        lambda a: ufunc.outer(a[0], a[1]),
        at,
    ]


@pytest.mark.parametrize("ufunc", BINARY, ids=repr)
@pytest.mark.parametrize("dtype", ["float64", "float32", "int8", "bool"])
def test_methods_give_what_numpy_gives(ufunc, dtype):
    table = (TABLE * (2 if dtype == "int8" else 1)).astype(dtype)
    for method in methods_of(ufunc):
        if not ufunc.signature and ufunc.nout == 1:
            assert_like_numpy(method, table)


@pytest.mark.parametrize("ufunc", WITH_SLOPES, ids=repr)
def test_methods_match_finite_differences(ufunc):
    for method in methods_of(ufunc):
        weights = np.random.default_rng(1).normal(size=method(TABLE).shape)

        def loss(a, method=method, weights=weights):
            return np.sum(method(a) * weights)

        expected = numerical_gradient(loss, TABLE, 1e-6)
        assert_close(tl.grad(loss)(TABLE), expected, 1e-6)
        assert_close(tl.jvp(loss, (TABLE,), (TABLE,))[1], np.sum(expected * TABLE), 1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: np.subtract.reduce(a, (0, 1)),
        lambda a: np.hypot.reduce(-a, None),
        lambda a: np.hypot.reduce(-a[:1], initial=None),
        lambda a: np.hypot.accumulate(-a),
        lambda a: np.logaddexp.reduce(a[:0]),
        lambda a: np.logaddexp.reduce(a, where=MASK),
        lambda a: np.logaddexp.reduce(a, ()),
        lambda a: np.add.reduce(a[:0], initial=None),
        lambda a: np.add.reduce(a[0, 0]),
        lambda a: np.divide.reduce(a[0, 0]),
        lambda a: np.maximum.reduce(a[:0]),
        lambda a: np.maximum.reduce(a, where=MASK),
        lambda a: np.fmin.reduce(np.where(MASK, a, np.nan)),
        lambda a: np.fmin.reduce(np.where(MASK, a, np.nan), initial=np.nan),
        lambda a: np.add.reduce(a, dtype=np.float32),
        lambda a: np.add.reduce(a, dtype=int),
        lambda a: np.add.reduce(a, 2),
        lambda a: np.multiply.reduce(a, 1, out=np.zeros(5, np.float32, like=a)),
        lambda a: np.multiply.accumulate(a, 1, out=a),
        lambda a: np.add.accumulate(a[0, 0]),
        lambda a: np.add.accumulate(a, None),
        lambda a: np.add.reduceat(a, [2, 0], -1, np.float32),
        lambda a: np.add.reduceat(a, np.array([], int)),
        lambda a: np.add.reduceat(a, [0, 5]),
        lambda a: np.add.reduceat(a, [-1]),
        lambda a: np.sin.reduce(a),
        lambda a: np.add(a, 1, dtype=np.float32),
        lambda a: np.add(a, 1, dtype=int),
        lambda a: np.add(a, 1, dtype=int, casting="unsafe"),
        lambda a: np.add(a, np.float32(1), casting="no"),
        lambda a: np.add(a[0], 1, out=a),
        lambda a: np.add(a, 1, out=a[0]),
        lambda a: np.add(a, 1j, out=a),
        lambda a: np.add(a[1:], a[:-1], out=a[1:]),
        lambda a: np.log(np.where(MASK, a, -1), out=a, where=MASK),
        lambda a: np.divide(a, 0, out=a, where=False),
        lambda a: np.less(a, 1, out=np.zeros((5, 3), bool), where=MASK),
        lambda a: np.divmod(a, 0.5, out=(None, a)),
        lambda a: np.subtract.outer(a[0], a[1], out=a[:3], where=MASK[:3]),
        lambda a: np.modf(np.append(-a, [np.inf, 0])),
        lambda a: np.frexp(np.append(-a, [np.inf, 0, 5e-324, 1e308])),
        lambda a: np.frexp(a.astype(np.int8)),
    ],
)
def test_keywords_and_errors(function):
    assert_like_numpy(function, TABLE)


def test_entries_left_out_by_where_get_no_derivative():
    def safe_reciprocal(x):
        return np.divide(1, x, out=3 * x, where=x != 0)

    assert_jacobian(safe_reciprocal, [0, 2], np.diag([3, -0.25]))


@pytest.mark.parametrize("ufunc", [np.maximum, np.fmax])
def test_a_running_maximum_splits_ties_evenly(ufunc):
    expected = [
        [1, 0, 0, 0, 0],
        [0, 1, 0, 0, 0],
        [0, 1 / 2, 1 / 2, 0, 0],
        [0, 1 / 2, 1 / 2, 0, 0],
        [0, 1 / 3, 1 / 3, 0, 1 / 3],
    ]
    assert_jacobian(ufunc.accumulate, [1, 2, 2, 0, 2], expected)
    assert_jacobian(ufunc.reduce, [1, 2, 2, 0, 2], expected[-1])


def test_fmax_passes_over_nans():
    assert_jacobian(
        lambda x: np.fmax.accumulate(x)[1:], [np.nan, 1, np.nan, 2], np.eye(4)[[1, 1, 3]]
    )


def test_logaddexp_passes_over_impossible_terms():
    x = [-np.inf, -np.inf, 0, np.log(3)]
    assert_jacobian(np.logaddexp.reduce, x, [0, 0, 0.25, 0.75])


def test_hypot_is_smooth_past_leading_zeros():
    assert_close(tl.hessian(np.hypot.reduce)(np.array([0.0, 0, 2])), np.diag([0.5, 0.5, 0]))


@pytest.mark.parametrize("length", range(1, 10))
def test_cumprod_of_every_length_with_a_zero(length):
    x = np.arange(length) - 2.0
    expected = [
        [np.prod(np.delete(x[: k + 1], j)) if j <= k else 0 for j in range(length)]
        for k in range(length)
    ]
    assert_jacobian(np.cumprod, x, expected)


def test_cumprod_of_zeros_to_third_order():
    def total(x):
        return np.sum(np.cumprod(x))

    assert_close(tl.hessian(total)(np.array([0.0, 0, 5])), [[0, 6, 0], [6, 0, 0], [0, 0, 0]])
    assert_close(tl.grad(lambda x: tl.hessian(total)(x)[0, 1])(np.zeros(3)), [0, 0, 1])


def test_a_later_infinity_does_not_spoil_earlier_products():
    assert_jacobian(lambda x: np.cumprod(x)[1], [2, 3, np.inf, np.nan], [3, 2, 0, 0])


@pytest.mark.parametrize(
    "index",
    [
        1,
        (1, 2),
        slice(1, None),
        ([0, 0, -5], [1, 1, 1]),
        (slice(None), [2, 2]),
        MASK,
        [],
        [7],
    ],
)
@pytest.mark.parametrize("ufunc", [np.add, np.multiply, np.minimum, np.sin])
def test_at_takes_every_kind_of_index(ufunc, index):
    def update(a):
        ufunc.at(a, index, *[a[4, 0] / 2][: ufunc.nin - 1])
        return a

    assert_like_numpy(update, TABLE)


def test_at_writes_through_a_view_with_a_tensor_index():
    def update(x):
        np.multiply.at(x[1:], tl.constant([0, 0]), x[0])
        return x

    assert_jacobian(update, [2, 3, 4], [[1, 0, 0], [12, 4, 0], [0, 0, 1]])


def test_at_applies_a_unary_ufunc_once_for_each_repeat():
    def update(x):
        np.square.at(x, [0, 1, 0])
        return x

    assert_jacobian(update, [2, 3], np.diag([32, 6]))


def test_at_splits_ties_evenly():
    def largest(x):
        target = np.zeros(1, like=x)
        np.maximum.at(target, [0, 0, 0], x)
        return target[0]

    assert_jacobian(largest, [1, 1, 1], [1 / 3] * 3)


def test_at_on_integers_rounds_after_adding():
    counts = tl.constant([1, 5])
    np.add.at(counts, [0, 1], -0.5)
    assert counts.tolist() == [0, 4]


def test_at_keeps_no_copy_of_the_target_for_each_call():
    with tl.GradientTape() as tape:
        x = tl.constant(2.0)
        tape.watch(x)
        target = np.ones(200_000, like=x)
        np.multiply.at(target, [0], x)
        tracemalloc.start()
        for place in range(5):
            np.multiply.at(target, [place, place], x)
        kept, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        first = target[0]
    assert kept < target.nbytes / 4
    assert_close(tape.gradient(first, x), 12.0)


@pytest.mark.parametrize(
    "write",
    [
        lambda plain, x: np.add.at(plain, [0, 1], x),
        lambda plain, x: np.maximum.at(plain, [0, 0], x),
        lambda plain, x: np.multiply(x, 2, out=plain),
        lambda plain, x: np.multiply(x, 2, out=plain, where=[True, False]),
        lambda plain, x: np.add.accumulate(x, out=plain),
        lambda plain, x: np.add.reduceat(x, [0, 1], out=plain),
        lambda plain, x: np.add.reduce(x[None], out=plain),
        lambda plain, x: tnp.add.at(plain, [0, 1], x),
        lambda plain, x: tnp.multiply(x, 2, plain),
    ],
)
def test_a_plain_target_takes_tracked_values_only_in_followed_code(write):
    def filled(x):
        plain = np.zeros(2)
        write(plain, x)
        return plain

    def energy(x):
        return filled(x) ** 2 @ [1.0, 3.0]

    x, target = np.array([1.0, 2.0]), np.zeros(2)
    assert_close(tl.grad(energy)(x), numerical_gradient(energy, x), 1e-9)
    with tl.GradientTape(), pytest.raises(ConversionError, match="into a plain ndarray"):
        write(target, tl.Variable(x))
    assert not target.any()
    write(target, tl.constant(x))
    assert_close(target, filled(x))


@pytest.mark.parametrize("ufunc", [np.add, np.maximum])
def test_an_integer_target_refuses_tracked_values(ufunc):
    with pytest.raises(ConversionError, match="integer"):
        tl.vjp(lambda x: ufunc.at(tl.constant([0, 0]), [0], x), np.ones(1))


def test_the_array_and_the_indices_may_be_named():
    def f(x):
        return np.add.reduceat(x, indices=[0, 2]) * np.multiply.reduce(array=x)

    x = np.array([1.0, 2.0, 4.0])
    value, tangent = tl.jvp(f, (x,), (x,))
    assert value.tolist() == [24, 32]
    assert tangent.tolist() == [96, 128]
