"""`tl.nest`, and the parameters that people keep in nests."""

import collections
import dataclasses
import math

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize

import tapelib as tl
from tapelib.errors import InvalidTypeError, InvalidValueError

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Layer:
    w: np.ndarray
    b: float


def test_map_matches_dicts_by_key_and_lists_with_tuples():
    first = {"a": Layer(np.ones(2), 1.0), "b": [2.0, None], "c": Pair(1.0, 2.0)}
    second = {"c": (3.0, 4.0), "b": (5.0, None), "a": Layer(np.arange(2.0), 7.0)}
    found = tl.nest.map(lambda x, y, z: x + y * z, first, second, second)
    assert (list(found["a"].w), found["a"].b) == ([1, 2], 50)
    assert (found["b"], found["c"], type(found["c"])) == ([27, None], (10, 18), Pair)


def test_map_names_the_place_at_which_nests_differ():
    with pytest.raises(InvalidValueError, match=r"nest 2\['a'\] must mirror the first"):
        tl.nest.map(np.add, {"a": [1.0, 2.0]}, {"a": [1.0]})


def test_a_mapped_function_is_followed():
    def f(p):
        return sum(tl.nest.map(lambda x: math.sin(x), p))

    assert tl.grad(f)([0.0, np.pi]) == [1, -1]


def test_flatten_and_back_keeps_shapes_dtypes_and_structure():
    params = {
        "w": np.arange(6, dtype="f4").reshape(3, 2).T,
        "z": [1 + 2j, np.empty((0, 2))],
        "b": 0.5,
    }
    vector, unflatten = tl.nest.flatten(params)
    assert list(vector) == [0, 2, 4, 1, 3, 5, 1, 2, 0.5]
    back = unflatten(vector)
    vector[:] = 0
    np.testing.assert_array_equal(back["w"], params["w"], strict=True)
    assert (back["z"][0], back["z"][1].shape, back["b"]) == (1 + 2j, (0, 2), 0.5)
    assert unflatten(list(range(9)))["b"] == 8


def test_a_pandas_leaf_and_an_empty_nest():
    vector, unflatten = tl.nest.flatten([pd.Series([1.0, 2.0]), None])
    assert list(unflatten(vector)[0]) == [1, 2]
    assert tl.nest.flatten({})[0].shape == (0,)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: tl.function(f, jit_compile=True)])
def test_scipy_minimises_over_a_dict_with_a_complex_leaf(wrap):
    def loss(p):
        return (
            np.sum((p["layer"].w - [1, 2]) ** 2) + (p["layer"].b + 3) ** 2 + abs(p["z"] - 2j) ** 2
        )

    start, unflatten = tl.nest.flatten({"layer": Layer(np.zeros(2), 0.0), "z": 1 + 0j})
    both = wrap(tl.value_and_grad(lambda v: loss(unflatten(v))))
    np.testing.assert_allclose(minimize(both, start, jac=True).x, [1, 2, -3, 0, 2], atol=1e-5)
    np.testing.assert_allclose(
        tl.nest.flatten(tl.grad(loss)(unflatten(start)))[0], [-2, -4, 6, 2, -4]
    )


def test_flatten_inside_a_transform():
    gradient = tl.grad(lambda p: np.sum(tl.nest.flatten(p)[0] ** 2))(
        {"a": 3.0, "z": np.array([1j])}
    )
    assert (gradient["a"], gradient["z"][0]) == (6, 2j)


def test_what_cannot_be_flattened_is_named():
    @dataclasses.dataclass
    class Derived:
        w: float

        def __post_init__(self):
            self.twice = 2 * self.w

    with pytest.raises(InvalidTypeError, match=r"params\['n'\] must hold floats"):
        tl.nest.flatten({"w": 1.0, "n": 3})
    with pytest.raises(InvalidTypeError, match=r"Derived\.twice is no field"):
        tl.nest.flatten(Derived(1.0))
    with pytest.raises(InvalidValueError, match="real vector of length 2"):
        tl.nest.flatten(np.ones(2))[1](np.ones(3))


def test_an_instance_of_an_ordinary_class_is_told_to_become_a_dataclass():
    class Model:
        def __init__(self):
            self.w = np.ones(2)

    with pytest.raises(InvalidTypeError, match=r"instance of Model.*Make that class a dataclass"):
        tl.grad(lambda model: np.sum(model.w))(Model())


@pytest.mark.parametrize("wrap", [lambda f: f, tl.function])
def test_grad_takes_an_output_with_one_element(wrap):
    value, gradient = wrap(tl.value_and_grad(lambda x: x[None] @ x[:, None]))(np.arange(3.0))
    assert (value.tolist(), list(gradient)) == ([[5]], [0, 2, 4])
    assert tl.hvp(lambda x: x**3)(np.array([2.0]), np.ones(1)) == 12
