import copy
import functools
import math
import pickle

import numpy as np
import pytest

import tapelib as tl
from tapelib.errors import ConversionError, NoRuleError


def assign(index):
    return lambda t: np.zeros(2).__setitem__(index, t[index])


FOLLOW = r"tl\.follow\(f\)"
LOSSY = [
    (lambda t: np.array([t[0], t[1]]), FOLLOW),
    (np.asarray, FOLLOW),
    (lambda t: np.ones(2).dot(t), FOLLOW),
    (assign(slice(None)), FOLLOW),
    (assign(0), FOLLOW),
    (lambda t: math.sin(t[0]), FOLLOW),
    (lambda t: float(t[0]), FOLLOW),
    (lambda t: complex(t[0]), FOLLOW),
    (lambda t: np.zeros(2).__iadd__(t), FOLLOW),
    (lambda t: np.sum(t, out=np.zeros(())), FOLLOW),
    (lambda t: np.add.at(np.zeros(2), [0, 0], t), FOLLOW),
    (lambda t: tl.constant([0, 0]).__setitem__(0, t[0]), "float dtype"),
    (pickle.dumps, r"t\.numpy"),
    (np.from_dlpack, r"t\.numpy"),
]


@pytest.mark.parametrize(("convert", "advice"), LOSSY)
def test_lossy_conversions_are_refused_only_while_a_recorder_would_miss_them(convert, advice):
    x = tl.constant([1.0, 2.0])
    tape = tl.GradientTape()
    tape.watch(x)
    for recorder in (tape, tl.ForwardAccumulator(x, [1, 1])):
        with pytest.raises(ConversionError, match=advice), recorder:
            convert(x)
        with recorder:
            convert(tl.constant([1.0, 2.0]))
        convert(x)


def test_printing_detaching_and_questions_always_work():
    x = tl.constant([1.5, 2.0])
    with tl.GradientTape() as tape:
        tape.watch(x)
        assert repr(x) == "Tensor([1.5, 2. ], dtype=float64)"
        assert f"{x} {x[0]:.2f}" == "[1.5 2. ] 1.50"
        assert (x.tolist(), x[0].item(), x[0].numpy().shape) == ([1.5, 2], 1.5, ())
        assert (int(x[0]), round(x[0]), math.ceil(x[0]), bool(x[0] < x[1])) == (1, 2, 2, True)
        assert (np.shape(x), np.argmax(x), np.allclose(x, x), 2.0 in x) == ((2,), 1, True, True)
        assert np.arange(2)[x > 1.7].tolist() == [1]
        assert (x == None) is False  # noqa: E711


def test_no_plain_array_shares_a_tensors_memory():
    source = np.ones(2)
    x = tl.constant(source)
    for array in (source, x.numpy(), np.array(x)):
        array[0] = 9
    assert not np.shares_memory(np.from_dlpack(x), x._value)
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(x)[0] = 9
    assert x.tolist() == [1, 1]


def test_dlpack_exports_a_modeunless_that_is_forbidden():
    x = tl.constant([1.0, 2.0])
    for mode in (None, True):
        assert np.from_dlpack(x[::-1], copy=mode).tolist() == [2, 1]
    assert "PyCapsule" in str(type(x.__dlpack__(stream=None)))
    with pytest.raises(BufferError, match="allow a copy"):
        np.from_dlpack(x, copy=False)
    with pytest.raises((RuntimeError, ValueError), match="stream"):
        x.__dlpack__(stream=1)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, tl.constant])
def test_copies_carry_the_derivative(duplicate):
    def f(x):
        twin = duplicate(x)
        twin[0] = 0
        return np.sum(twin * x)

    assert tl.grad(f)(np.array([1.0, 2.0])).tolist() == [0, 4]


def test_a_float_tensor_cannot_key_a_cache():
    sine = functools.cache(np.sin)
    with tl.GradientTape(), pytest.raises(TypeError, match="unhashable"):
        sine(tl.Variable(1.0) * 1)
    # Followed code goes around the cache, which has this value without its derivative.
    assert tl.grad(sine)(sine(0.0)) == 1
    assert {1: "found"}[tl.constant([1, 2])[0]] == "found"


def test_a_function_without_a_rule_works_until_a_tensor_is_tracked():
    cube = np.frompyfunc(lambda value: value**3, 1, 1)
    assert cube(tl.constant([1.0, 2.0])).tolist() == [1, 8]
    with pytest.raises(NoRuleError, match=r"<lambda>.*tl\.primitive"):
        tl.grad(lambda x: np.sum(cube(x)))(np.ones(2))
