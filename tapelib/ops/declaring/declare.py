"""Declaring an op: its kernel, its derivative and the inputs to test it on, in one place.

Each function here returns the op as a callable, which takes the operands and then the params.
Given no Tensor it is just the kernel, so rules can call ops without knowing what they hold.
`rules` says how to write the formulas, and `batching` has the rules to choose from for `batch`,
where None means a loop over the examples. Sparse Jacobians take an op's pattern from that rule too,
unless it states a `reach`. The rules for `result`, which give the shapes and dtypes of the results,
are in `tapelib.ops.results`.

An op with an infinite slope somewhere gives a `singularity`, and one with a corner a `kink`: a
function of `(out, *params, *operands)` from `elementwise.singularities`. For `selects` and
`traits`, see `core.op`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tapelib.core.chain import current
from tapelib.core.dispatch import apply, entry_point
from tapelib.core.op import Op, Reach, Traits
from tapelib.core.operands import SCALARS
from tapelib.core.overrides import OPS, UFUNCS
from tapelib.core.tensor import Tensor
from tapelib.ops.declaring.batching import BatchRule, broadcasting_rule
from tapelib.ops.declaring.registry import register
from tapelib.ops.declaring.rules import Elementwise, Formula, General, Linear, Partial, Signature
from tapelib.ops.declaring.table import REALS, Domain, Samples, broadcasting, enter
from tapelib.ops.declaring.zero_wins import over, times
from tapelib.ops.kernels.blocks import for_large_arrays
from tapelib.ops.results.basic import each_element
from tapelib.ops.results.inference import ResultRule

Rules = Formula | Sequence[Formula | None]
OpFunction = Callable[..., Any]

_RAW = SCALARS | {np.ndarray}


def elementwise(
    function: Any,
    *partials: Partial,
    domain: Domain | Sequence[Domain] = REALS,
    real_only: bool = False,
    kernel: Formula | None = None,
    promote: bool = True,
    singularity: Formula | None = None,
    kink: Formula | None = None,
    selects: bool = False,
    traits: Traits = (),
) -> OpFunction:
    """Declare a function of `x`, `y` and `z` by its partial derivative in each.

    A ufunc is hooked up to tensors as well. `kernel` is a quicker way to compute the same values,
    such as an operator, which on scalars is ten times as fast as the ufunc. Unless `promote` is
    off, a formula gets its arguments in the output's dtype.
    """
    op = Elementwise(function.__name__, kernel or function, partials, (times, over), promote)
    op.singularity, op.is_steep, op.selects = singularity or kink, bool(singularity), selects
    op.traits = traits
    if isinstance(function, np.ufunc) and len(partials) <= 2:
        op.kernel = for_large_arrays(function, op.kernel)
        if len(partials) == 1 and kernel is None:
            # These are costly enough to be worth the check wherever their operand came from.
            op.small_kernel = op.kernel
    domains = [domain] * len(partials) if isinstance(domain, Domain) else domain
    declared = _hook_up(function, op, len(partials))
    enter(op.name, declared, broadcasting(*domains), real_only)
    return declared


def constant_valued(
    function: Any,
    operand_count: int,
    kernel: Formula | None = None,
    batch: BatchRule | None = broadcasting_rule,
    result: ResultRule | None = None,
    name: str | None = None,
    has_effects: bool = False,
    traits: Traits = (),
) -> OpFunction:
    """Declare a function without params whose result carries no derivative, such as `less`.

    It is taken to work element by element, unless `batch` and `result` say otherwise.
    """
    op = Op(name or function.__name__, kernel or function)
    op.batch, op.has_effects, op.traits = batch, has_effects, traits
    register(op, result or each_element(), operand_count)
    return _hook_up(function, op, operand_count)


def linear(
    name: str,
    kernel: Formula,
    signature: str,
    *,
    transpose: Rules,
    result: ResultRule,
    batch: BatchRule | None,
    samples: Samples,
    reach: Reach | None = None,
    real_only: bool = False,
    hands_down: int | None = None,
    keeps_shape: bool = False,
    several_outputs: bool = False,
    traits: Traits = (),
) -> OpFunction:
    """Declare a linear op by its transpose (for complex arrays, its adjoint) in each operand.

    None marks an integer or boolean operand. The formulas take the cotangent first. For
    `hands_down`, see `Op`; `keeps_shape` promises that the transpose keeps shape and dtype.
    """
    names = Signature(signature)
    op = Linear(name, kernel, names, _each(transpose))
    op.hands_down, op.batch, op.several_outputs = hands_down, batch, several_outputs
    op.reach, op.traits = reach, traits
    if keeps_shape:
        op.shortcuts = [op.pull(0)]
    return _declare(op, names, result, samples, real_only)


def general(
    name: str,
    kernel: Formula,
    signature: str,
    *,
    vjp: Rules,
    jvp: Rules,
    result: ResultRule,
    batch: BatchRule | None,
    samples: Samples,
    reach: Reach | None = None,
    common: Formula | None = None,
    real_only: bool = False,
    several_outputs: bool = False,
    ufunc: np.ufunc | None = None,
    singularity: Formula | None = None,
    kink: Formula | None = None,
    selects: bool = False,
    traits: Traits = (),
) -> OpFunction:
    """Declare an op by both rules for each operand. They take the cotangent or tangent first.

    `common` does the work that the reverse rules share, and they get its result in place of the
    cotangent. With `several_outputs`, `out`, the cotangent and the forward results are tuples.
    """
    names = Signature(signature)
    op = General(name, kernel, names, _each(vjp), _each(jvp), common)
    op.several_outputs, op.batch, op.reach, op.traits = several_outputs, batch, reach, traits
    op.singularity, op.is_steep, op.selects = singularity or kink, bool(singularity), selects
    if ufunc is not None:
        _hook_up(ufunc, op, ufunc.nin)
    return _declare(op, names, result, samples, real_only)


def _each(rules: Rules) -> Sequence[Formula | None]:
    return [rules] if callable(rules) else rules


def _declare(
    op: Op, names: Signature, result: ResultRule, samples: Samples, real_only: bool
) -> OpFunction:
    operand_count = None if names.variadic else len(names.operands)
    register(op, result, operand_count, names.params)
    function = _callable(op, operand_count)
    enter(op.name, function, samples, real_only)
    return function


def _hook_up(function: Any, op: Op, operand_count: int) -> OpFunction:
    if not isinstance(function, np.ufunc):
        return _callable(op, operand_count)
    UFUNCS[function] = entry_point(op, operand_count) if operand_count <= 2 else partial(apply, op)
    OPS[function] = op
    return function


def _callable(op: Op, operand_count: int | None) -> OpFunction:
    kernel = op.kernel
    if op.several_outputs or not (
        operand_count == 1 or (operand_count == 2 and not op.param_count)
    ):
        return partial(apply, op)
    recorded = entry_point(op, operand_count)
    if operand_count == 1 and op.differentiable:
        return lambda x, *params: (
            current().entrance.unary(op, x, params) if isinstance(x, Tensor) else kernel(x, *params)
        )
    if operand_count == 1:
        return lambda x, *params: (recorded if isinstance(x, Tensor) else kernel)(x, *params)
    return lambda x, y: (kernel if type(x) in _RAW and type(y) in _RAW else recorded)(x, y)
