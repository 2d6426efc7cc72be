"""The GPU device, above all where CuPy by itself would do otherwise than NumPy."""

import threading

import numpy as np
import pytest
import scipy.linalg
import scipy.special

import tapelib as tl
import tapelib.numpy as tnp
import tapelib.scipy.linalg
from tapelib import runtime
from tapelib.errors import CancelledError, InvalidTypeError, InvalidValueError
from tests.support import cupy_stand_in
from tests.support.devices import InThread, on_host, short
from tests.support.gpus import (
    CPU,
    GPU,
    cards,  # noqa: F401
    copies_to_host,
    instead_of_cupy,
    on_gpu,
    staying_on_the_card,
)
from tests.support.numerical import assert_close, numerical_gradient
from tests.support.scipy_checks import run_python

with_cards = pytest.mark.usefixtures("cards")
RANDOM = np.random.default_rng(0)
SQUARE = RANDOM.normal(size=(4, 4))
LARGE = RANDOM.normal(size=(90, 90)) / 30


def test_importing_the_runtime_does_not_import_cupy():
    run_python(
        """
        import sys, tapelib, tapelib.runtime
        with tapelib.device("CPU:0"):
            tapelib.constant(1.0) + 1
        assert not [name for name in sys.modules if "cupy" in name or "_gpu." in name]
        """
    )


def test_without_cupy_the_error_names_the_extra():
    with (
        instead_of_cupy({"cupy": None}),
        pytest.raises(ImportError, match=r"GPU:0 needs the extra `gpu`"),
    ):
        tl.device("GPU:0")


def test_without_a_driver_the_error_gives_cudas_reason(monkeypatch):
    def count():
        raise RuntimeError("cudaErrorInsufficientDriver")

    monkeypatch.setattr(cupy_stand_in.cupy.cuda.runtime, "getDeviceCount", count)
    with (
        instead_of_cupy(cupy_stand_in.MODULES),
        pytest.raises(InvalidValueError, match=r"no device GPU:0.*InsufficientDriver"),
    ):
        tl.constant(1.0).to_device("GPU:0")


def test_a_card_that_is_not_there(cards):  # noqa: F811
    with pytest.raises(InvalidValueError, match=f"GPU:{cards}: CuPy finds {cards} card"):
        tl.device(f"GPU:{cards}")


# Placement


@with_cards
def test_results_and_gradients_are_where_their_operands_are():
    x, on_cpu = on_gpu(SQUARE), tl.constant(SQUARE)
    with tl.GradientTape() as tape:
        tape.watch([x, on_cpu])
        y = np.sum(np.sin(x) * on_cpu)
    gradients = tape.gradient(y, [x, on_cpu])
    assert [t.device for t in (y, *gradients)] == [GPU, GPU, CPU]
    assert_close(on_host(gradients), [np.cos(SQUARE) * SQUARE, np.sin(SQUARE)])


@with_cards
def test_training_a_variable_moves_no_array():
    features, wanted = RANDOM.normal(size=(200, 3)), np.array([1.0, -2.0, 0.5])
    data, targets = on_gpu((features, features @ wanted))
    moved = runtime.Reader("/tapelib/device_copy_bytes")
    with staying_on_the_card():
        w = tl.Variable(np.zeros(3))
        for _ in range(30):
            with tl.GradientTape() as tape:
                loss = np.mean((data @ w - targets) ** 2)
            w.assign_sub(0.4 * tape.gradient(loss, w))
    assert w.device == GPU and moved.read(CPU, GPU) < features.nbytes
    assert_close(w.numpy(), wanted, 1e-6)


@with_cards
def test_the_gradient_of_a_slice_starts_from_zeros_made_on_the_card():
    x, moved = on_gpu(np.ones(1000)), runtime.Reader("/tapelib/device_copy_bytes")
    gradient = tl.grad(lambda x: np.sum(x[1:3] ** 2))(x)
    assert moved.read(CPU, GPU) < 100
    assert gradient.tolist() == [0, 2, 2] + [0] * 997


@with_cards
def test_a_round_trip_is_counted():
    x, moved = on_gpu(SQUARE), runtime.Reader("/tapelib/device_copy_bytes")
    y = np.spacing(x)
    assert y.device == GPU and moved.read(GPU, CPU) == moved.read(CPU, GPU) == SQUARE.nbytes


@with_cards
def test_other_threads_and_executors():
    x = on_gpu(SQUARE)
    with runtime.Executor(asynchronous=True):
        later = np.exp(x)
    assert_close(InThread(lambda: np.log(later).numpy()).result(), SQUARE)


@with_cards
def test_a_backward_pass_on_one_card_starts_no_thread(monkeypatch):
    """CuPy keeps its cuBLAS handles and FFT plans for each thread."""
    x = on_gpu(np.ones((200, 200)))
    monkeypatch.delattr(threading.Thread, "start")
    assert_close(tl.grad(lambda x: np.sum(x @ x))(x), np.full(x.shape, 400))


@pytest.fixture
def two_cards(cards):  # noqa: F811
    return ["GPU:0", "GPU:1"] if cards > 1 else pytest.skip("it needs two cards")


def test_a_copy_between_cards_avoids_the_host(two_cards):
    def f(x):
        return np.sum(np.sin(x.T[::2].to_device("GPU:1")) * x[0])

    copies = copies_to_host()
    value, gradient = tl.value_and_grad(f)(on_gpu(SQUARE))
    assert (short(value), short(gradient), copies()) == ("GPU:1", "GPU:0", 0)
    assert_close(
        gradient, numerical_gradient(lambda x: np.sum(np.sin(x.T[::2]) * x[0]), SQUARE), 1e-9
    )


def test_a_parallel_device(two_cards):
    both = runtime.ParallelDevice(two_cards)
    parts = both.unpack(runtime.all_reduce(np.sin(both.pack([SQUARE, 2 * SQUARE]))))
    assert list(map(short, parts)) == two_cards
    assert_close(on_host(parts), [np.sin(SQUARE) + np.sin(2 * SQUARE)] * 2)


@pytest.mark.parametrize("traced", [False, True])
def test_data_parallel(two_cards, traced):
    def loss(w, rows):
        return np.sum(np.tanh(rows @ w))

    w = RANDOM.normal(size=90)
    total = runtime.data_parallel(tl.function(loss) if traced else loss, two_cards)
    with staying_on_the_card():
        value, gradient = tl.value_and_grad(total)(on_gpu(w), LARGE)
    assert_close(value, loss(w, LARGE))
    assert_close(gradient, LARGE.T @ np.cosh(LARGE @ w) ** -2)


@with_cards
@pytest.mark.skipif(np.dtype(np.longdouble) == float, reason="it is a double here")
def test_long_double_is_refused():
    with pytest.raises(InvalidTypeError, match="A GPU has no longdouble"):
        on_gpu(np.ones(2, np.longdouble))
    with pytest.raises(InvalidTypeError, match="A GPU has no longdouble"):
        on_gpu(np.ones(2)).astype(np.longdouble)


# Indexing


@with_cards
@pytest.mark.parametrize("place", [4, -5])
@pytest.mark.parametrize("given", [np.array, on_gpu], ids=["host", "card"])
def test_an_index_out_of_bounds_raises(place, given):
    x, index = on_gpu(SQUARE), (..., None, given(np.array([0, place])))
    for use in (x.__getitem__, lambda i: x.__setitem__(i, 1.0), lambda i: np.add.at(x, i, 1.0)):
        with pytest.raises(IndexError, match=f"index {place} is out of bounds"):
            use(index)
    assert_close(x, SQUARE)


@with_cards
def test_a_mask_of_the_wrong_shape_raises():
    with pytest.raises(IndexError, match="boolean index did not match"):
        on_gpu(SQUARE)[on_gpu(np.array([True, False]))]


@with_cards
def test_the_last_of_many_writes_wins():
    index, values = np.arange(5000) % 3 - 1, np.arange(5000.0)
    x = on_gpu(np.zeros(3))
    x[on_gpu(index)] = on_gpu(values)
    assert x.tolist() == [4999, 4997, 4998]


@with_cards
def test_an_element_that_was_read_keeps_its_value():
    x = on_gpu(np.zeros(100))
    x[0] = 1
    first, (second, *_) = x[0], x
    x[0] = 2
    assert (first.item(), second.item(), x[0].item()) == (1, 1, 2)


@with_cards
@pytest.mark.parametrize("dtype", ["int8", "bool", "complex64"])
def test_adding_at_repeated_places_in_a_dtype_without_atomics(dtype):
    expected = np.zeros(3, dtype)
    x, value = on_gpu(expected), np.array(1 + 2j if dtype == "complex64" else 1, dtype)
    for target in (x, expected):
        np.add.at(target, [0, 2, 2], value)
    np.testing.assert_array_equal(x.numpy(), expected, strict=True)


# Values and errors


@with_cards
@pytest.mark.parametrize(
    "function",
    [
        np.linalg.inv,
        np.linalg.cholesky,
        lambda a: np.linalg.solve(a, a),
        lambda a: tapelib.scipy.linalg.solve_triangular(a - 1, a),
    ],
)
def test_a_singular_matrix_raises(function):
    with pytest.raises(scipy.linalg.LinAlgError):
        function(on_gpu(np.ones((2, 2))))


@with_cards
def test_the_determinant_of_a_singular_matrix_has_derivatives_on_the_card():
    with staying_on_the_card():
        a = on_gpu(np.array([[1.0, 2.0], [2.0, 4.0]]))
        gradient, hessian = tl.grad(np.linalg.det)(a), tl.hessian(np.linalg.det)(a)
    assert_close(gradient, [[4, -2], [-2, 1]])
    assert_close(hessian.reshape(4, 4), np.fliplr(np.diag([1, -1, -1, 1])))


WITH_NAN = np.array([1.0, np.nan, -2.0, np.nan, 0.5])
WIDE_RANGE = np.array([1e20, 1.0, 1.0, 3.0, 1e-20, 2e-20])


@with_cards
@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: np.copysign(1.0, x), np.float64(-0.0)),
        (lambda x: (1 + 2j) / x + np.reciprocal(x), np.array([np.inf, 2j])),
        (lambda x: np.floor(x) % 10 + np.ceil(x) % 100 + np.trunc(x) % 7, np.array([2**62 + 1])),
        (lambda x: scipy.special.rel_entr(x, x[::-1]), np.array([1e300, 0.7, 0.7 + 1e-9, 1e-300])),
        (lambda x: scipy.special.rel_entr(x[:, None], x), np.r_[WITH_NAN, 0, np.inf]),
        (lambda x: scipy.special.rel_entr(0.4, x) + scipy.special.rel_entr(x, 2), WIDE_RANGE),
        (np.argmax, WITH_NAN),
        (np.sort, WITH_NAN),
        (np.max, WITH_NAN),
        (np.maximum.accumulate, WITH_NAN),
        (lambda x: np.clip(1.5, x, 2), WITH_NAN),
        (lambda x: np.convolve(x, [1.0, 2.0]), np.r_[WITH_NAN, 1, 2]),
        (lambda x: np.convolve(x, [1.0, 2.0, 3.0, 4.0], "same"), WIDE_RANGE),
        (lambda x: np.convolve(x, [np.inf, 2.0]), WIDE_RANGE),
        (lambda x: np.linalg.inv(x[:4].reshape(2, 2)), WITH_NAN),
        (lambda x: np.isclose(x, x[::-1] * np.inf, equal_nan=True), WITH_NAN),
        (lambda x: np.isclose(x, x + 1e-6), WIDE_RANGE),
        (lambda x: np.searchsorted(np.sort(x), x, "right"), WIDE_RANGE),
        (lambda x: np.count_nonzero(x > 1, keepdims=True), WIDE_RANGE),
        (lambda x: np.round(1000 * x, -2) + np.round(x, 1), SQUARE),
        (lambda x: np.fft.irfft(x * (1 + 1j), 6), SQUARE),
        (lambda x: np.sum(x.astype(np.int8) + 100), SQUARE),
    ],
)
def test_numpys_value(function, x):
    with np.errstate(all="ignore"):
        found, expected = on_host(function(on_gpu(x))), function(x)
    np.testing.assert_allclose(found, expected, 1e-12, strict=True)


@with_cards
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_quotients_at_their_edges(dtype):
    parts = [0.0, -0.0, 3, -2, np.finfo(dtype).max / 1.5, np.inf, np.nan]
    x = np.array([complex(a, b) for a in parts for b in parts], dtype)
    for divide in (lambda x: x / 0, lambda x: x[:, None] / x, lambda x: 2 / x, np.reciprocal):
        with np.errstate(all="ignore"), staying_on_the_card():
            found, expected = divide(on_gpu(x)), divide(x)
        for part in (np.real, np.imag):
            np.testing.assert_allclose(
                part(on_host(found)), part(expected), 1e-6, np.finfo(dtype).tiny, strict=True
            )


@with_cards
def test_zero_wins_on_the_card():
    weights = np.array([[1.0, np.inf], [2.0, np.nan]])

    def f(x):
        return np.sum(np.where(x > 0, np.sqrt(x), 0)) + (x @ weights)[0]

    with staying_on_the_card():
        gradient = tl.grad(f)(on_gpu(np.array([4.0, -1.0])))
    assert gradient.tolist() == [1.25, 2]


def gaussian_process(a):
    covariance = a @ a.T + np.eye(len(a))
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), a[0])
    return whitened @ whitened + np.linalg.slogdet(covariance)[1]


def written_through_views(a):
    b = tnp.zeros_like(a)
    b.T[::-2, 1:] = a[:2, :3] ** 2
    b.reshape(-1)[[1, 1, 5]] += a[3, :3]
    return np.sum(np.lib.stride_tricks.sliding_window_view(b, 2, 0) ** 2 * a[0, :2])


@with_cards
@pytest.mark.parametrize(
    ("f", "x"),
    [
        (gaussian_process, LARGE),
        (written_through_views, SQUARE),
        (lambda a: np.sum(np.sort(np.round(a) + a - tl.stop_gradient(a)) ** 2 * a), SQUARE),
        (lambda a: np.einsum("ii,ij,kj", a, a, np.cumsum(a, 0)).max() + np.prod(a), SQUARE),
        (lambda a: np.sum(abs(np.fft.fft2(a)) ** 2 * a) + np.linalg.norm(a, "nuc"), SQUARE),
        (lambda a: np.sum(abs(np.linalg.eigh(a + 1j * a.T)[1]) ** 2 * a), SQUARE),
        (lambda a: np.sum(tl.vmap(lambda row: row[np.argmax(row)] * row)(a) ** 2), SQUARE),
    ],
)
def test_second_derivatives_stay_on_the_card(f, x):
    with staying_on_the_card():
        found = tl.hvp(f)(on_gpu(x), on_gpu(x))
    assert_close(found, tl.hvp(f)(x, x), 1e-9)


# Traced functions


def looping(x, checkpoints):
    def step(state, row):
        state = state.copy()
        state[np.argmax(row)] += row @ state
        return tl.cond(row[0] > 0, np.sin, lambda s: 0.5 * s, state), state[0]

    state, ys = tl.scan(step, x[0], x, checkpoints=checkpoints)
    state = tl.while_loop(lambda s: s @ s < 50, lambda s: 1.5 * s + np.cos(s), state)
    return np.sum(state * ys * SQUARE[1])


@with_cards
@pytest.mark.parametrize("checkpoints", [None, 2])
def test_loops_and_branches_run_on_the_card(checkpoints):
    def f(x):
        return looping(x, checkpoints)

    compilations = runtime.Reader("/tapelib/compilations")
    with staying_on_the_card():
        value, gradient = tl.value_and_grad(tl.function(f, jit_compile=True))(on_gpu(SQUARE))
    assert compilations.read("llvm") == 0
    assert_close(value, f(SQUARE))
    assert_close(gradient, numerical_gradient(f, SQUARE, 1e-5), 1e-7)


@with_cards
def test_a_graphs_constants_are_copied_once():
    f, x = tl.function(lambda x: np.tanh(LARGE @ x)), on_gpu(LARGE[0])
    f(x)
    copies = runtime.Reader("/tapelib/device_copies")
    y = f(x)
    assert copies.read(CPU, GPU) == 0
    assert_close(y, np.tanh(LARGE @ LARGE[0]))


@with_cards
def test_a_callback_gets_numpys_arrays():
    def kernel(x):
        assert type(x) is np.ndarray
        return x**3

    cube = tl.primitive(kernel, vjp=lambda g, out, x: (3 * g * x**2,))
    gradient = tl.grad(tl.function(lambda x: np.sum(cube(2 * x))))(on_gpu(SQUARE))
    assert gradient.device == GPU
    assert_close(gradient, 24 * SQUARE**2)


@with_cards
def test_a_graph_checks_its_indices():
    f = tl.function(lambda x, i: x[i])
    assert_close(f(*on_gpu((SQUARE, np.int64(3)))), SQUARE[3])
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        f(*on_gpu((SQUARE, np.int64(4))))


@with_cards
def test_an_endless_loop_is_cancelled():
    f = tl.function(lambda x: tl.while_loop(lambda x: x > 0, np.sqrt, x))
    assert f(on_gpu(0.0)).item() == 0
    x, manager = on_gpu(2.0), runtime.CancellationManager()
    with manager, pytest.raises(CancelledError, match="was cancelled"):
        threading.Timer(0.05, manager.start_cancel).start()
        f(x)
