"""`jit_compile=True`, as its user meets it."""

import functools
import gc
import math
import platform
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import tapelib as tl
from tapelib.core.devices import THIS_THREAD
from tapelib.errors import CancelledError, InvalidValueError
from tapelib.native import program
from tests.ops.test_special_values import GRADIENTS, HESSIANS, quietly
from tests.support.numerical import assert_close
from tests.support.scipy_checks import run_python


def compiled(f):
    return tl.function(f, jit_compile=True)


@pytest.mark.parametrize("name", GRADIENTS)
def test_special_gradients(name):
    f, x, expected = GRADIENTS[name]
    both = compiled(lambda x: [tl.jacobian(quietly(f), mode=m)(x) for m in ("forward", "reverse")])
    assert_close(both(np.array(x, float)), [expected] * 2)


@pytest.mark.parametrize("name", HESSIANS)
def test_special_hessians(name):
    f, x, expected = HESSIANS[name]
    assert_close(compiled(tl.hessian(quietly(f)))(np.array(x, float)), expected)


def test_inputs_as_people_give_them():
    f, x = compiled(lambda x: np.cumsum(x * x, 0)), np.arange(24.0).reshape(4, 6)
    frozen = x.copy()
    frozen.flags.writeable = False
    misaligned = np.zeros(x.nbytes + 1, np.uint8)[1:].view(float).reshape(x.shape)
    misaligned[...] = x
    for given in (frozen, misaligned, x.T, x[::-1, ::2], np.broadcast_to(x[0], (4, 6))):
        assert_close(f(given), np.cumsum(given * given, 0))
    g = compiled(lambda x: 2 * x)
    for given in (x.astype(">f8"), x.astype(np.float16), x[:0], pd.Series(x[1]), 3.0):
        assert_close(g(given), 2 * np.asarray(given))


@pytest.mark.parametrize("place", [5, -6, 2**62, -(2**63)])
def test_an_index_out_of_range_raises_and_the_function_goes_on(place):
    def write(x, i):
        y = x.copy()
        y[i] = 7
        return y

    x, read, write = np.arange(5.0), compiled(lambda x, i: x[i]), compiled(write)
    for f in (read, write):
        for index in (np.int64(place), np.array([0, place])):
            with pytest.raises(IndexError, match=f"index {place} is out of bounds"):
                f(x, index)
    assert read(x, np.int64(-1)) == 4
    assert_close(write(x, np.array([0, -1])), [7, 1, 2, 3, 7])


def test_a_huge_unsigned_index_is_out_of_range():
    with pytest.raises(IndexError, match="out of bounds for axis 0 with size 3"):
        compiled(lambda x, i: x[i])(np.ones(3), np.uint64(2**63))


def test_an_error_ends_a_loop():
    f = compiled(lambda x, i: tl.scan(lambda total, i: (total + x[i], None), 0.0, i)[0])
    with pytest.raises(IndexError, match="index 9"):
        f(np.ones(3), np.array([0, 9, 1]))
    assert f(np.ones(3), np.array([0, 2, 1])) == 3


def test_scipys_check_for_nans_is_compiled_and_still_raises():
    f, a = compiled(lambda a: tl.scipy.linalg.solve_triangular(a, np.ones(2))), 2 * np.eye(2)
    assert_close(f(a), [0.5, 0.5])
    assert "Through NumPy: none" in f.trace(a).report()
    with pytest.raises(ValueError, match="infs or NaNs"):
        f(a * np.nan)


def test_zero_wins_all_along_a_long_scalar_program():
    def f(x, slopes):
        return sum(np.where(False, x * slope, 0) + x * x for slope in slopes)

    assert compiled(tl.grad(f))(1.0, np.full(150, np.inf)) == 300


def test_integer_division_by_zero_is_numpys():
    x, y = np.array([7, -7, -(2**63), 3]), np.array([0, 2, -1, -2])
    with np.errstate(all="ignore"):
        assert_close(compiled(lambda x, y: (x // y, x % y))(x, y), (x // y, x % y))


def test_signed_and_unsigned_integers_compare_exactly():
    def f(x, y):
        tests = [np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal]
        return [(test(x, y), test(y, x)) for test in tests]

    x = np.array([-(2**63), -1, 0, 1, 2**63 - 1])[:, None]
    y = np.array([0, 1, 2**63 - 1, 2**63, 2**64 - 1], np.uint64)
    np.testing.assert_array_equal(compiled(f)(x, y), f(x, y))


def test_the_report_names_what_was_fused_and_what_was_not():
    f = compiled(lambda x: np.sum(np.exp(np.sinc(x)) * x))
    x = np.linspace(1, 0, 50)
    assert_close(f(x), np.sum(np.exp(np.sinc(x)) * x))
    report = f.trace(x).report()
    assert "loop over [50]: exp, multiply, sum_over" in report
    assert "NumPy: sinc" in report


def test_a_graph_that_would_only_call_numpy_is_left_to_it():
    f, x = compiled(lambda x: np.sin(x) * x + 1), np.linspace(0, 1, 9, dtype=np.float16)
    assert_close(f(x), np.sin(x) * x + 1)
    assert f.trace(x).report().startswith("All through NumPy: that is quicker")


def test_only_machine_code_has_a_report():
    with pytest.raises(InvalidValueError, match="jit_compile=True"):
        tl.function(np.sin).trace(1.0).report()


def test_a_primitive_runs_between_compiled_regions_and_may_keep_its_argument():
    kept = []
    keep = tl.primitive(lambda x: kept.append(x) or x + 1)
    f = compiled(lambda x: np.sum(keep(2 * x) ** 2))
    assert [f(np.full(9, x)) for x in (1.0, 2.0)] == [81, 225]
    assert_close(kept[-2], np.full(9, 2.0))


def test_variables_are_read_and_assigned():
    w = tl.Variable([1.0, 2.0])
    step = compiled(lambda: w.assign_sub(0.25 * tl.grad(lambda v: np.sum(v * v))(w))[0])
    assert [step(), step()] == [0.5, 0.25]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_long_sums_are_accurate_and_repeatable(dtype):
    x = np.random.default_rng(0).uniform(size=3_000_001).astype(dtype)
    f, exact = compiled(np.sum), math.fsum(memoryview(x))
    assert len({f(x) for _ in range(5)}) == 1
    assert abs(float(f(x)) - exact) <= np.finfo(dtype).eps * exact


@pytest.mark.parametrize("size", [50, 300_000])
def test_threads_can_share_a_function(size):
    f, base = compiled(tl.grad(lambda x: np.sum(np.sin(x - np.mean(x))))), np.linspace(0, 1, size)

    def check(scale):
        slopes = np.cos(scale * (base - 0.5))
        for _ in range(5):
            assert_close(f(scale * base), slopes - slopes.mean(), 1e-9)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(8)))


class Looks:
    """A cancellation that comes at the second look for one."""

    count = 0

    def check(self):
        self.count += 1
        if self.count == 2:
            raise CancelledError("The work was cancelled.")


def counting_to(n, x, step=lambda x: x + 1):
    return tl.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, step(s[1])), (0.0, x))[1]


def repeating(length, x, step):
    return tl.scan(lambda x, _: (step(x), None), x, length=length)[0]


NESTS = {
    "while in scan": lambda n, x: repeating(100, x, lambda x: counting_to(n * n, x)),
    "while in while": lambda n, x: counting_to(100, x, lambda x: counting_to(n * n, x)),
    "three whiles": lambda n, x: counting_to(
        100, x, lambda x: counting_to(n, x, lambda x: counting_to(n, x))
    ),
    "while in cond in scan": lambda n, x: repeating(
        100, x, lambda x: tl.cond(x >= 0, lambda x: counting_to(n * n, x), np.negative, x)
    ),
    "scans in a row": lambda n, x: functools.reduce(
        lambda x, _: repeating(10**7, x, lambda x: x + 1), range(20), x
    ),
    "callbacks": lambda n, x: repeating(3, x, tl.primitive(lambda x: x + 1)),
}


@pytest.mark.parametrize("name", NESTS)
def test_a_nest_of_short_loops_looks_for_signals_and_cancellation(name, monkeypatch):
    f = compiled(NESTS[name])
    f.trace(np.float64(1), np.float64(0)).report()
    monkeypatch.setattr(THIS_THREAD, "cancellation", Looks())
    with pytest.raises(CancelledError, match="cancelled"):
        f(np.float64(1000), np.float64(0))


def test_a_nest_does_not_return_to_python_in_every_round(monkeypatch):
    f = compiled(lambda n, x: counting_to(1000, x, lambda x: NESTS["three whiles"](n, x)))
    monkeypatch.setattr(THIS_THREAD, "cancellation", looks := Looks())
    assert f(np.float64(2), np.float64(0)) == 400_000
    assert looks.count == 0


ENDLESS = {
    "one loop": lambda n, x: tl.while_loop(lambda x: n > 0, np.sqrt, x),
    "a nest": lambda n, x: repeating(10**7, x, lambda x: counting_to(n, x)),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_ctrl_c_ends_a_loop_and_the_function_goes_on(name):
    started = threading.Event()
    announce = tl.primitive(lambda x: started.set() or x)
    f = compiled(lambda n, x: ENDLESS[name](n, announce(x)))
    assert f(np.float64(0), np.float64(0)) == 0
    started.clear()
    keyboard = threading.Thread(
        target=lambda: started.wait() and signal.raise_signal(signal.SIGINT)
    )
    with pytest.raises(KeyboardInterrupt):
        keyboard.start()
        f(np.float64(10**6), np.float64(2))
    keyboard.join()
    assert f(np.float64(0), np.float64(-1)) == -1


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="asks glibc")
def test_a_compilation_leaves_little_behind():
    run_python("""
        import ctypes, gc
        import numpy as np
        import tapelib as tl

        class Usage(ctypes.Structure):
            _fields_ = [("others", ctypes.c_int * 7), ("used", ctypes.c_int * 3)]

        def used_after(count):
            for _ in range(count):
                tl.function(np.negative, jit_compile=True)(np.ones(8))
            gc.collect()
            return ctypes.CFUNCTYPE(Usage)(("mallinfo", ctypes.CDLL(None)))().used[0]

        before = used_after(20)
        assert (each := (used_after(40) - before) / 40) < 3000, each
    """)


@pytest.mark.usefixtures("only_new_garbage")
def test_the_code_goes_with_the_function():
    f = compiled(np.sin)
    f(np.ones(20))
    engine = f.trace(np.ones(20))._program._code._engine
    gone = weakref.ref(f)
    del f
    gc.collect()
    assert gone() is None and engine.closed


def test_the_steps_of_an_unrolled_loop_share_their_code(monkeypatch):
    functions, compile_module = [], program.MachineCode

    def counting(module):
        functions.append(str(module).count("fmul <"))
        return compile_module(module)

    def f(x, steps):
        for _ in [None] * steps:  # Unlike a range, this is unrolled.
            x = 0.5 * x * np.roll(x, 1)
        return x

    monkeypatch.setattr(program, "MachineCode", counting)
    x = np.linspace(1.9, 2.0, 100)
    for steps in (3, 30):
        assert_close(compiled(f)(x, steps), f(x, steps))
    assert 0 < functions[0] == functions[1]
