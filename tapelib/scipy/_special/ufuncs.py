"""Declaring the ufuncs of `scipy.special`, and the elementwise ops that their rules need."""

from typing import Any, NamedTuple, NoReturn

import numpy as np
import scipy.special

from tapelib.core.op import Array
from tapelib.core.operands import as_operand
from tapelib.numpy._dispatch.declare import holds_tracked
from tapelib.numpy._dispatch.namespace import Ufunc
from tapelib.ops.declaring.declare import OpFunction, elementwise, general
from tapelib.ops.declaring.rules import Formula, Reciprocal
from tapelib.ops.declaring.table import REALS, Domain, broadcasting
from tapelib.ops.declaring.zero_wins import times
from tapelib.ops.results.basic import each_element
from tapelib.scipy._declare import has_tensors, no_rule, unwrapped

# By SciPy's ufunc: its version for tensors. They join `UFUNCS` together once all are declared, so
# that no other thread can run a rule that calls one which is still missing.
DECLARED: dict[np.ufunc, OpFunction] = {}

# Orders to test on. Integers, because the tests differentiate by every float.
ORDERS = Domain(1, 4, integer=True)


class Fixed(NamedTuple):
    """In place of a partial: the argument, so described in the error, must not be tracked."""

    description: str


Partial = Formula | Reciprocal | Fixed | complex
ORDER, PARAMETER = Fixed("its order"), Fixed("a parameter")


def op(name: str, kernel: Formula, *partials: Partial, **options: Any) -> OpFunction:
    """Like `elementwise`, with a name apart from NumPy's and with `Fixed` arguments."""
    name = f"scipy.special.{name}"
    fixed = {i: p.description for i, p in enumerate(partials) if isinstance(p, Fixed)}
    rules = [_refusal(name, p.description) if isinstance(p, Fixed) else p for p in partials]
    options.setdefault("real_only", not isinstance(kernel, np.ufunc))
    declared = elementwise(kernel, *rules, name=name, **options)
    if not fixed:
        return declared

    # Raising here and not in the rule puts the user's own line in the traceback.
    def guarded(*operands: Any) -> Array:
        arrays = list(map(as_operand, operands))
        for position, description in fixed.items():
            if holds_tracked(arrays[position]):
                raise no_rule(name, description)
        return declared(*arrays)

    return guarded


def _refusal(name: str, description: str) -> Formula:
    def refuse() -> NoReturn:
        raise no_rule(name, description)

    return refuse


def ufunc(name: str, *partials: Partial, **options: Any) -> OpFunction:
    """Declare `scipy.special.<name>` by its partials. It is tested on what dtypes it takes."""
    function = unwrapped(scipy.special, name)
    DECLARED[function] = op(name, function, *partials, **options)
    return DECLARED[function]


def ufunc_of_several(name: str, slopes: Formula, domain: Domain = REALS) -> None:
    """Declare a ufunc of one argument and several results. `slopes(x, out)` has one for each."""
    function = unwrapped(scipy.special, name)
    DECLARED[function] = general(
        f"scipy.special.{name}",
        function,
        "x",
        vjp=lambda g, x, out: sum(
            times(share, slope, True) for share, slope in zip(g, slopes(x, out), strict=True)
        ),
        jvp=lambda t, x, out: [times(t, slope) for slope in slopes(x, out)],
        several_outputs=True,
        result=each_element(outputs=function.nout),
        samples=broadcasting(domain),
    )


def derivatives(name: str, kernel: Formula, domain: Domain) -> OpFunction:
    """Declare `kernel(n, x)`, the nth derivative of a real function.

    This is for functions whose closed-form slope is 0 / 0 somewhere: a patch for that point would
    be right to one order only.
    """

    def in_dtype_of_x(n: Array, x: Array) -> Array:
        value = kernel(np.asarray(n, float), np.asarray(x, float))
        return value.astype(np.result_type(x, 1.0))[()]

    nth: OpFunction = op(
        f"{name}_derivative",
        in_dtype_of_x,
        ORDER,
        lambda x, y: nth(x + 1, y),
        domain=(ORDERS, domain),
    )
    return nth


class SpecialUfunc(Ufunc):
    """A ufunc that also takes lists of tensors, and leaves plain arrays to SciPy."""

    def _call(self, method: Formula, *inputs: Any, **kwargs: Any) -> Any:
        if has_tensors(inputs, kwargs):
            return super()._call(method, *inputs, **kwargs)
        return method(*inputs, **kwargs)
