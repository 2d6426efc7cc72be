"""In a trace a Python number is Python's under operators, and a NumPy scalar to NumPy."""

import numpy as np
import pytest

import tapelib as tl
import tapelib.numpy as tnp
from tapelib.errors import InvalidTypeError, InvalidValueError

HALF, BYTES = np.ones(2, np.float16), np.array([1, 200], np.uint8)


def on_numbers(expression):
    """A function of a float, from which it makes a bool and an int that are traced too."""

    def f(a):
        names = {"np": np, "tl": tl, "tnp": tnp, "half": HALF, "small": BYTES}
        names |= {"a": a, "yes": a > 0, "n": tl.cond(a > 0, lambda: 3, lambda: 4)}
        result = eval(expression, names)
        return None if result is None else HALF * result

    return f


@pytest.mark.filterwarnings("ignore:Bitwise inversion")
@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize(
    "expression",
    [
        *("abs(a)", "np.abs(a)", "tnp.abs(a)", "a**2", "np.power(a, 2)", "np.negative(a)"),
        *(
            "np.mean(a)",
            "np.quantile(half, a)",
            "np.dot(a, half)",
            "np.multiply(a, half)",
            "np.where(yes, a, half)",
        ),
        *(
            "divmod(a, 0.1)[1]",
            "np.divmod(a, 0.1)[1]",
            "a.real",
            "(a * 1j).imag",
            "1j * a",
            "a.conjugate()",
        ),
        *("round(a, 1)", "np.round(a, 1)", "round(n * 5, -1)", "pow(n, 100, 7)"),
        *("yes + yes", "np.add(yes, yes)", "~yes", "np.invert(yes)", "-yes", "yes & yes"),
        *("small < 100 * n", "small / (100 * n)", "small + n", "np.hypot(small, 100 * n)"),
    ],
)
def test_the_value_and_dtype_are_those_of_the_plain_call(expression, jit_compile):
    f = on_numbers(expression)
    np.testing.assert_array_equal(tl.function(f, jit_compile)(0.15), f(0.15), strict=True)


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize(
    ("expression", "error", "message"),
    [
        ("1 / (a - 0.15)", ZeroDivisionError, "zero"),
        ("1j / (a - 0.15)", ZeroDivisionError, "zero"),
        ("7 // (n - 3)", ZeroDivisionError, "zero"),
        ("a % (a < 0)", ZeroDivisionError, "zero|modulo"),
        ("(a - 0.15) ** -1", ZeroDivisionError, "negative power"),
        ("1 << -n", ValueError, "negative shift"),
        ("small + 100 * n", OverflowError, "out of bounds"),
        ("tl.constant(small).__setitem__(0, 100 * n)", OverflowError, "out of bounds"),
    ],
)
def test_what_python_refuses_is_refused(expression, error, message, jit_compile):
    f = on_numbers(expression)
    for call in (f, tl.function(f, jit_compile)):
        with pytest.raises(error, match=message):
            call(0.15)


def test_a_power_that_python_would_make_complex():
    root = tl.function(lambda a: a**0.5)
    assert root(4.0) == 2
    with pytest.raises(InvalidValueError, match=r"\(a \+ 0j\)"):
        root(-4.0)


def test_a_modulus_is_for_pythons_integers():
    with pytest.raises(InvalidTypeError, match="% modulus"):
        pow(tl.constant(5), 2, 3)


def test_a_numpy_function_of_a_number_keeps_the_derivative():
    def slope(a):
        with tl.GradientTape() as tape:
            tape.watch(a)
            y = np.multiply(np.sin(a), a)
        return tape.gradient(y, a)

    assert tl.function(slope)(2.0) == pytest.approx(np.sin(2) + 2 * np.cos(2))


@pytest.mark.parametrize("transform", [tl.function, lambda f: lambda x: tl.vmap(f)(x[None])[0]])
def test_item_and_tolist_give_pythons_numbers(transform):
    def f(x):
        [[a, _], [_, d]] = x.tolist()
        assert type(a) is float and type(x.argmax().item()) is int
        return HALF * x.item(2), np.float64(a / 3 + d)

    x = np.float32([[1, 2], [3, 4]])
    assert transform(lambda x: f(x)[0])(x).dtype == np.float16
    assert transform(lambda x: f(x)[1])(x) == 1 / 3 + 4
