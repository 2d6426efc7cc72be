"""The samples of every declared op and composite, as functions of their float arrays."""

import zlib
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import settings

import tapelib as tl
from tapelib.core.overrides import FUNCTIONS, NUMPY_PACKAGES, SCIPY_PACKAGES, load
from tapelib.ops.declaring.registry import REGISTRY
from tapelib.ops.declaring.rules import General
from tapelib.ops.declaring.table import TABLE, Draw
from tapelib.plumbing import nest

for module in (NUMPY_PACKAGES | SCIPY_PACKAGES).values():
    load(module)

IS_DEEP = settings().max_examples > 1000


def is_inexact(leaf):
    return isinstance(leaf, (np.ndarray, np.generic, tl.Tensor)) and leaf.dtype.kind in "fc"


class Case(NamedTuple):
    """One sample call, as a function of its float and complex arrays."""

    function: object
    call: tuple

    @property
    def inputs(self):
        return tuple(leaf for leaf in nest.leaves(self.call) if is_inexact(leaf))

    def whole_result(self, *inputs):
        # Copies, because the function may be one that writes to its arguments.
        remaining = (x.copy() for x in inputs)
        args, kwargs = nest.map_leaves(lambda x: next(remaining) if is_inexact(x) else x, self.call)
        result = self.function(*args, **kwargs)
        return args[0] if result is None else result

    def __call__(self, *inputs):
        return [leaf for leaf in nest.leaves(self.whole_result(*inputs)) if is_inexact(leaf)]


def reaching_tensors(function):
    """NumPy's own function for plain arrays, and tapelib's wherever in the call a tensor is."""
    # Looked up here, or else each trace of `call` would search the whole of FUNCTIONS for state.
    if function not in FUNCTIONS:
        return function

    def call(*args, **kwargs):
        tensors = [leaf for leaf in nest.leaves((args, kwargs)) if isinstance(leaf, tl.Tensor)]
        if tensors:
            return tensors[0].__array_function__(function, (), args, kwargs)
        return function(*args, **kwargs)

    return call


# Where releases of NumPy or SciPy differ in something that their documentation leaves open.
SPECIFIED_PART = {"numpy.linalg.cond": np.real}


def cases(name, dtype, seed=0):
    declared = TABLE[name]
    whole, part = reaching_tensors(declared.function), SPECIFIED_PART.get(name, lambda y: y)

    def function(*args, **kwargs):
        return part(whole(*args, **kwargs))

    found = [Case(function, tuple(call)) for call in declared.samples(Draw(seed, dtype))]
    assert found, "a declaration needs at least one sample"
    return found


def some_cases(name, dtype, seed=0):
    """For laws that hold alike for all elementwise ops, and for composites through their parts.

    The quick profile gives each of those one sample per dtype, in turns, and any other op all.
    """
    found = cases(name, dtype, seed)
    if IS_DEEP or isinstance(REGISTRY.get(name), General):
        return found
    return [found[zlib.crc32(f"{name} {dtype}".encode()) % len(found)]]


def has_reference(name, dtype):
    """Whether the call on plain arrays can be compared with."""
    # SciPy warns that it is inaccurate, and gives a dtype that depends on its version.
    if name == "scipy.linalg.logm" and dtype in ("float32", "complex64"):
        return False
    return not (TABLE[name].real_only and dtype.startswith("complex"))


def is_swept(name, dtype):
    """A composite gets its dtypes from its ops, so the quick profile tries it in float64 alone."""
    return has_reference(name, dtype) and (IS_DEEP or name in REGISTRY or dtype == "float64")


def has_turn(name, turn):
    """A third of the table is the methods of distributions, which are all made from a few ops.

    In the quick profile the costly laws take a quarter of those each, half of the other composites,
    and every op. The values and first derivatives of all are checked.
    """
    turns = 1 if name in REGISTRY else 4 if name.startswith("scipy.stats.") else 2
    return IS_DEEP or zlib.crc32(name.encode()) % turns == turn % turns


def table(*dtypes, turn=None):
    names = [name for name in TABLE if turn is None or has_turn(name, turn)]
    return pytest.mark.parametrize(
        ("name", "dtype"),
        [(name, dtype) for name in names for dtype in dtypes if is_swept(name, dtype)],
    )
