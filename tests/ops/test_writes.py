"""In-place writes. `property_tests` compares whole programs of them with NumPy."""

import enum
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tapelib as tl
from tests.support.numerical import assert_close, numerical_gradient

X = np.array([0.3, -0.7, 1.1, 0.5])


def shifted_onto_itself(x):
    x[1:] *= x[:-1]
    x[:-1] = x[1:]
    return x


def rows_of_a_transpose(x):
    matrix = np.outer(x, x)
    for row in matrix.T:
        row /= 2 + row[0]
    return matrix


def repeated_index_with_a_reversed_value(x):
    y = np.zeros_like(x)
    y[np.array([[0, 1], [0, 0]]).T] = (x**2).reshape(2, 2)[::-1].copy()
    return y


def scalars_do_not_alias(x):
    a = x[0]
    b = a
    b += x[1]
    x[0] = 5.0
    return a * b * x


def parts_of_a_complex_array(x):
    z = np.zeros(4, complex, like=x)
    z.real = x
    z.imag[::2] = x[1::2]
    return abs(z * z + 1)


def value_with_leading_ones(x):
    x[:2] = np.sin(x[None, None, 2:])
    return x


def masked_division(x):
    return np.divide(1.0, x, out=np.zeros_like(x), where=x > 0)


def swapped_rows(x):
    matrix = x.reshape(2, 2)
    matrix[[0, 1]] = matrix[[1, 0]]
    matrix[0], matrix[1] = matrix[1] * x[0], matrix[0]
    return x


def narrower_target(x):
    y = np.zeros(4, np.float32, like=x)
    y += x
    return y * 0 + x


@pytest.mark.parametrize(
    "program",
    [
        shifted_onto_itself,
        rows_of_a_transpose,
        repeated_index_with_a_reversed_value,
        scalars_do_not_alias,
        parts_of_a_complex_array,
        value_with_leading_ones,
        masked_division,
        swapped_rows,
        narrower_target,
    ],
)
def test_to_second_order(program):
    def loss(x):
        y = program(x)
        return np.sum(np.arange(1, y.size + 1).reshape(y.shape) * y**2)

    value, gradient = tl.value_and_grad(loss)(X)
    assert_close(value, loss(X.copy()))
    assert_close(gradient, numerical_gradient(loss, X), 1e-8)
    assert_close(tl.jacobian(loss, mode="forward")(X), gradient)
    expected = numerical_gradient(lambda x: tl.grad(loss)(x) @ X, X)
    assert_close(tl.hessian(loss)(X) @ X, expected, 1e-7)
    assert_close(tl.hvp(loss)(X, X), expected, 1e-7)


def test_a_work_array_kept_between_calls():
    work = tl.constant(np.zeros(4))

    def f(x):
        work[:2] = x[:2] ** 2
        work[2:] += 1
        return np.sum(work[:2] * x[2:])

    for x in (X, 2 * X):
        expected = np.concatenate([2 * x[:2] * x[2:], x[:2] ** 2])
        assert_close(tl.grad(f)(x), expected)
        assert_close(tl.jacobian(f, mode="forward")(x), expected)


@pytest.mark.parametrize("written_before", [False, True])
def test_a_tape_differentiates_by_the_value_that_it_watched(written_before):
    x = tl.constant([1.0, 2.0, 3.0])
    tail = x[1:]
    if written_before:
        x[0] = 1
    with tl.GradientTape() as whole, tl.GradientTape() as part:
        whole.watch(x)
        part.watch(tail)
        x[0] = 7
        tail[0] *= 10
        whole.watch(x)
        y = np.sum(tail**2)
    x[:] = 0
    assert part.gradient(y, tail).tolist() == [400, 6]
    assert whole.gradient(y, x).tolist() == [0, 400, 6]


def test_the_tangent_of_a_watched_view_survives_a_write_beside_it():
    x = tl.constant([1.0, 2.0, 3.0])
    tail = x[1:]
    with tl.ForwardAccumulator([x, tail], [[1, 1, 1], [10, 20]]) as acc:
        x[0] = 7
        y = 2 * x
    assert acc.jvp(y).tolist() == [0, 22, 42]


def test_an_array_updated_between_blocks_can_be_watched_again():
    x, tape = tl.constant([1.0]), tl.GradientTape(persistent=True)
    for expected in (2, 6):
        with tape:
            tape.watch(x)
            y = np.sum(x**2)
        assert tape.gradient(y, x) == expected
        x *= 3


@pytest.mark.parametrize(
    ("write", "error", "words"),
    [
        (lambda y: y.__setitem__(9, 1.0), IndexError, "out of bounds"),
        (lambda y: y.__setitem__([0, 9], 1.0), IndexError, "out of bounds"),
        (lambda y: y.__setitem__(slice(2), np.ones(3)), ValueError, "could not broadcast"),
        (lambda y: y.__iadd__(np.ones((2, 4))), ValueError, "does not fit"),
        (lambda y: y.__imul__(1j), TypeError, "Cannot cast"),
        (lambda y: np.broadcast_to(y, (2, 4)).__setitem__(0, 1.0), ValueError, "read-only"),
        (lambda y: y[0].__setitem__((), 1.0), TypeError, "item assignment"),
    ],
)
def test_a_failed_write_changes_nothing(write, error, words):
    def f(x):
        x[0] = x[1]
        with pytest.raises(error, match=words):
            write(x)
        return np.sum(x**2)

    assert_close(tl.grad(f)(X), [0, 4 * X[1], 2 * X[2], 2 * X[3]])


def test_threads_can_fill_parts_of_one_array():
    y = tl.constant(np.zeros(400))

    def fill(start):
        for i in range(start, 400, 8):
            y[i] = i
            assert np.sum(y) >= i

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(fill, range(8)))
    assert y.tolist() == list(range(400))


@pytest.mark.parametrize(
    "derive",
    [tl.grad, lambda f: lambda x: tl.hvp(f)(x, x), lambda f: tl.grad(lambda x: tl.grad(f)(x)[0])],
)
def test_a_write_keeps_no_copy_of_the_array(derive):
    def recurrence(x):
        y = np.zeros_like(x).reshape(-1, 100).T
        for i in range(1, 60):
            y[i, :2] = np.sin(y[i - 1][:2]) * x[i]
        return np.sum(y)

    x = np.ones(200_000)
    tracemalloc.start()
    try:
        derive(recurrence)(x)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20 * x.nbytes


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("write", [False, True])
def test_views_taken_before_the_watch_are_views_of_the_watched_array(order, write):
    x = tl.constant(np.ones((2, 2), order=order))
    row = x[0]
    with tl.GradientTape() as tape, tl.ForwardAccumulator(x, np.eye(2)) as acc:
        tape.watch(x)
        if write:
            row *= 2
        y = np.sum(x) + (0 if write else np.sum(row))
    assert (tape.gradient(y, x).tolist(), acc.jvp(y)) == ([[2, 2], [1, 1]], 3)


def test_a_watched_view_follows_an_update_of_its_array():
    x = tl.constant([1.0, 2.0, 3.0])
    head = x[:2]
    with tl.GradientTape() as tape:
        tape.watch(head)
        x *= 2
        y = np.sum(head)
    assert tape.gradient(y, head).tolist() == [2, 2]


def test_intermediate_sources_that_are_written_to():
    x = tl.constant([1.0, 2.0, 3.0])
    with tl.GradientTape(persistent=True) as tape:
        tape.watch(x)
        h = 2 * x
        head, tail = h[:2], h[1:]
        tape.watch(head)
        y = np.sum(head)
        h[2] = 0
        y = y + np.sum(head) + 10 * tail[0] + 100 * h[0]
    assert tape.gradient(y, head).tolist() == [102, 12]
    assert tape.gradient(y, h).tolist() == [101, 11, 0]
    with pytest.raises(ValueError, match="watch the view before"):
        tape.gradient(y, tail)


def test_an_enum_is_an_integer_index():
    Species = enum.IntEnum("Species", "HARE LYNX", start=0)

    def f(x):
        x[Species.LYNX][0] = 0
        return np.sum(x)

    assert tl.grad(f)(np.ones((2, 2))).tolist() == [[1, 1], [0, 1]]


@pytest.mark.parametrize("through_view", [False, True])
def test_add_at_broadcasts_a_vector_over_a_2d_index(through_view):
    target = tl.constant(np.zeros(3))
    np.add.at(target[:2] if through_view else target, np.array([[0, 1], [1, 1]]), [1.0, 10.0])
    assert target.tolist() == [1, 21, 0]
