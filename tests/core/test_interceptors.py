"""The chain serves handlers that change how ops run, with the same rules and recorders."""

import numpy as np
import pytest

import tapelib as tl
from tapelib.core.chain import Interceptor, current
from tapelib.core.opaque import Opaque
from tapelib.core.tensor import wrap
from tests.support.numerical import assert_close


class Sealed(Opaque):
    """A value that lives elsewhere. NumPy can do nothing with it."""

    __array_ufunc__ = None

    def __init__(self, array, owner):
        self.array, self.shape, self.dtype, self.owner = array, array.shape, array.dtype, owner
        self.scalar, self.data, self.key = isinstance(array, np.generic), None, None

    def layout(self):
        return np.empty_like(self.array)


class Elsewhere(Interceptor):
    """Ends the chain, and keeps every result sealed."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def process(self, outer, op, keys, values, params):
        self.ops.append(op.name)
        result = op.kernel(*(getattr(value, "array", value) for value in values), *params)
        return (
            tuple(wrap(Sealed(r, self)) for r in result)
            if op.several_outputs
            else wrap(Sealed(result, self))
        )


def program(x):
    matrix = np.outer(x, x) + np.eye(3)
    return np.max(np.tanh(x[::-1] / 2) @ matrix) + np.linalg.slogdet(matrix)[1] * np.prod(x)


@pytest.mark.parametrize("transform", [tl.grad, tl.hessian, lambda f: lambda x: tl.hvp(f)(x, x)])
def test_rules_never_touch_a_value_directly(transform):
    x, device = np.array([0.3, -0.5, 0.9]), Elsewhere()
    result = current().extended([device]).run(transform(program), tl.constant(x))
    assert_close(result._value.array, transform(program)(x))
    assert {"tanh", "cosh"} <= set(device.ops)
