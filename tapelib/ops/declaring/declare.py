"""Declaring an op: its kernel, its derivative and the inputs to test it on, in one place.

Each function here returns the op as a callable, which takes the operands and then the params.
Given no Tensor it is just the kernel, so rules can call ops without knowing what they hold.
`rules` says how to write the formulas. The rules for `result`, which give the shapes and dtypes of
the results, are in `tapelib.ops.results`. All the functions take `Options` as further keywords.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypedDict, Unpack

import numpy as np

from tapelib.core.chain import current
from tapelib.core.dispatch import apply, entry_point
from tapelib.core.op import Op, Reach, Traits
from tapelib.core.operands import SCALARS
from tapelib.core.overrides import OPS, UFUNCS
from tapelib.core.tensor import Tensor
from tapelib.ops.declaring.batching import BatchRule, implied_by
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


class Options(TypedDict, total=False):
    # One of the rules in `batching`, or None for a loop over the examples. Most ops need none; see
    # `batching.implied_by`. Sparse Jacobians take the op's pattern from this rule too, unless it
    # states a `reach`.
    batch: BatchRule | None
    # For an op with an infinite slope somewhere, and for one with a corner: a function of
    # `(out, *params, *operands)` from `elementwise.singularities`.
    singularity: Formula | None
    kink: Formula
    # These are explained in `core.op`.
    reach: Reach
    traits: Traits
    selects: bool
    several_outputs: bool
    has_effects: bool
    hands_down: int
    in_machine_code: Callable[..., Any]


def elementwise(
    function: Any,
    *partials: Partial,
    name: str | None = None,
    domain: Domain | Sequence[Domain] = REALS,
    real_only: bool = False,
    kernel: Formula | None = None,
    promote: bool = True,
    **options: Unpack[Options],
) -> OpFunction:
    """Declare a function of `x`, `y`, `z` and `w` by its partial derivative in each.

    A ufunc is hooked up to tensors as well, unless the op has a `name` of its own. `kernel` is a
    quicker way to compute the same values, such as an operator, which on scalars is ten times as
    fast as the ufunc. Unless `promote` is off, a formula gets its arguments in the output's dtype.
    A ufunc that has no complex loop is `real_only` without saying so.
    """
    op = Elementwise(
        name or function.__name__, kernel or function, partials, (times, over), promote
    )
    _set_options(op, options)
    ufunc = function if isinstance(function, np.ufunc) and not name else None
    if ufunc and len(partials) <= 2:
        op.kernel = for_large_arrays(ufunc, op.kernel)
        if len(partials) == 1 and kernel is None:
            # These are costly enough to be worth the check wherever their operand came from.
            op.small_kernel = op.kernel
    if isinstance(function, np.ufunc):
        real_only |= not any("D->" in loop for loop in function.types)
    domains = [domain] * len(partials) if isinstance(domain, Domain) else domain
    declared = hook_up(ufunc, op) if ufunc else _callable(op, len(partials))
    enter(op.name, declared, broadcasting(*domains), real_only)
    return declared


def constant_valued(
    function: Any,
    operand_count: int,
    *params: str,
    name: str | None = None,
    kernel: Formula | None = None,
    result: ResultRule | None = None,
    **options: Unpack[Options],
) -> OpFunction:
    """Declare a function whose result carries no derivative, such as `less`.

    It is taken to work element by element, unless `result` says otherwise.
    """
    op = Op(name or function.__name__, kernel or function, len(params))
    declared = _declare(op, result or each_element(), operand_count, params, options)
    return hook_up(function, op) if isinstance(function, np.ufunc) else declared


def linear(
    name: str,
    kernel: Formula,
    signature: str,
    *,
    transpose: Rules,
    result: ResultRule,
    samples: Samples,
    real_only: bool = False,
    keeps_shape: bool = False,
    **options: Unpack[Options],
) -> OpFunction:
    """Declare a linear op by its transpose (for complex arrays, its adjoint) in each operand.

    None marks an integer or boolean operand. The formulas take the cotangent first. `keeps_shape`
    promises that the transpose keeps shape and dtype.
    """
    names = Signature(signature)
    op = Linear(name, kernel, names, _each(transpose))
    if keeps_shape:
        op.shortcuts = [op.pull(0)]
    declared = _declare(op, result, names.operand_count, names.params, options)
    enter(name, declared, samples, real_only)
    return declared


def general(
    name: str,
    kernel: Formula,
    signature: str,
    *,
    vjp: Rules,
    jvp: Rules,
    result: ResultRule,
    samples: Samples | None,
    real_only: bool = False,
    common: Formula | None = None,
    **options: Unpack[Options],
) -> OpFunction:
    """Declare an op by both rules for each operand. They take the cotangent or tangent first.

    `common` does the work that the reverse rules share, and they get its result in place of the
    cotangent. With `several_outputs`, `out`, the cotangent and the forward results are tuples.

    Operands that must fit together, such as a matrix and its eigenvectors, cannot be varied one at
    a time. Such an op has no `samples`: the second derivatives of the ops that use it test it.
    """
    names = Signature(signature)
    op = General(name, kernel, names, _each(vjp), _each(jvp), common)
    declared = _declare(op, result, names.operand_count, names.params, options)
    if samples is not None:
        enter(name, declared, samples, real_only)
    return declared


def _each(rules: Rules) -> Sequence[Formula | None]:
    return [rules] if callable(rules) else rules


def _set_options(op: Op, options: Options) -> None:
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"{op.name} is declared with the unknown options {unknown}")
    op.is_steep = options.get("singularity") is not None
    for name, value in options.items():
        setattr(op, "singularity" if name == "kink" else name, value)


def _declare(
    op: Op, result: ResultRule, operand_count: int | None, params: Sequence[str], options: Options
) -> OpFunction:
    op.batch = implied_by(result)
    _set_options(op, options)
    register(op, result, operand_count, params)
    return _callable(op, operand_count)


def hook_up(ufunc: np.ufunc, op: Op) -> OpFunction:
    """Have the ufunc run this op when it is given a tensor."""
    UFUNCS[ufunc] = entry_point(op, ufunc.nin) if ufunc.nin <= 2 else partial(apply, op)
    OPS[ufunc] = op
    return ufunc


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
