"""A plain array holds one value, so it cannot be left with one for each example or device."""

import numpy as np
import pytest

import tapelib as tl
from tapelib.errors import ConversionError, StateError
from tests.support.numerical import assert_close

BINS, X = np.array([2, 0, 2]), np.array([1.0, 2.0, 4.0])

WRITES = {
    "add.at": lambda a, x: np.add.at(a, BINS, x),
    "maximum.at": lambda a, x: np.maximum.at(a, BINS, x),
    "at, without a rule": lambda a, x: np.nextafter.at(a, BINS, x),
    "out": lambda a, x: np.sin(x, out=a),
    "out, by position": lambda a, x: np.cumsum(x, 0, None, a),
    "out, without a rule": lambda a, x: np.spacing(x, out=a),
    "copyto": lambda a, x: np.copyto(a, x),
    "mask": lambda a, x: np.copyto(dst=a, src=5.0, where=x > 1),
    "put": lambda a, x: np.put(a, x.astype(int) % 3, 7.0),
    "subclass": lambda a, x: np.add.at(a.view(np.recarray), BINS, x),
}


def on_two_devices(f):
    with tl.runtime.Context(cpu_devices=2), tl.runtime.ParallelDevice(["CPU:0", "CPU:1"]) as both:
        return f(both.pack([tl.constant(X), tl.constant(X + 1)]))


def for_each_example(f):
    return tl.vmap(f)(np.stack([X, X + 1]))


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("run", [for_each_example, on_two_devices])
def test_a_write_to_an_array_from_outside_is_refused_and_leaves_it_alone(write, run):
    def f(x):
        WRITES[write](target, x)
        return x

    target = np.zeros(3)
    with pytest.raises((ConversionError, StateError), match=r"(write|wrote) to a plain (nd)?array"):
        run(f)
    assert not target.any()


@pytest.mark.parametrize("write", sorted(WRITES.keys() - {"subclass"}))
def test_followed_code_can_write_to_an_array_of_its_own(write):
    def filled(x):
        target = np.zeros(3)
        WRITES[write](target, x)
        return target

    traced, expected = tl.function(filled), [filled(X), filled(X + 1)]
    assert_close([traced(X), traced(X + 1)], expected)
    assert_close(for_each_example(filled), expected)


def test_the_advice_works():
    def totals(x):
        a = tl.constant(np.zeros(3))
        np.add.at(a, BINS, x)
        return a

    assert_close(tl.function(totals)(X), [2, 0, 5])
    assert_close(tl.vmap(totals)(np.stack([X, X + 1])), [[2, 0, 5], [3, 0, 7]])


def scatter(g):
    totals = np.zeros(3)
    np.add.at(totals, BINS, g)
    return totals


GATHERS = [
    tl.primitive(lambda x: x[BINS], vjp=lambda g, out, x: [scatter(g)]),
    tl.custom_gradient(lambda x: (x[BINS], scatter)),
]


@pytest.mark.parametrize("gather", GATHERS)
def test_a_rule_that_adds_into_a_plain_array(gather):
    gradient = tl.grad(lambda x: np.sum(gather(x) ** 2))
    assert_close(tl.jacobian(gather)(X), np.eye(3)[BINS])
    assert_close(tl.vmap(gradient)(np.stack([X, X + 1])), [[2, 0, 16], [4, 0, 20]])
