"""Collectives. They are ordinary ops on the components, and need no rules of their own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from tapelib.core.chain import current
from tapelib.core.keys import lineage
from tapelib.core.opaque import Opaque
from tapelib.core.tensor import Tensor
from tapelib.errors import InvalidValueError, StateError
from tapelib.plumbing import nest
from tapelib.plumbing.contexts import context_variable, run_with
from tapelib.plumbing.nest import Nest
from tapelib.runtime.devices.device import CustomDevice
from tapelib.runtime.devices.moves import is_parallel, moved, packed, unpacked
from tapelib.runtime.devices.values import home_of
from tapelib.runtime.execution.scope import current_scope
from tapelib.runtime.parallel.device import own_tensor, refuse_in_trace
from tapelib.transforms.calling import like

Combine = Callable[[list[Tensor]], Any]

# True in the rule of an op that ran on a component.
_IN_A_COMPONENTS_RULE = context_variable("tapelib.in_a_components_rule", False)


def total_of(parts: Sequence[Tensor]) -> Tensor:
    """Always in one order, so that it is the same from run to run."""
    if len(shapes := dict.fromkeys(part.shape for part in parts)) > 1:
        raise InvalidValueError(
            f"Cannot add up components of different shapes: {list(shapes)}. Reduce each over its "
            "own rows first, or use all_gather."
        )
    if parts[0].dtype.kind in "biu":
        # As np.sum does, so that True + True is 2 and bytes do not wrap round.
        wide = np.sum(np.zeros(0, parts[0].dtype)).dtype
        parts = [part.astype(np.result_type(part.dtype, wide), copy=False) for part in parts]
    return functools.reduce(np.add, parts)


def all_reduce(x: Nest, reduction: Literal["sum", "mean"] = "sum") -> Nest:
    """The "sum" or "mean" of `x` over the components, on each of them. It is differentiable.

    `x` is a parallel tensor, or a component's own in `data_parallel` or `start_execute`, or a nest
    of those. Outside all of these there is one component, and `x` comes back as it is.

    >>> x = tl.runtime.pack([tl.constant(1.0), tl.constant(2.0)])
    >>> [y.item() for y in tl.runtime.unpack(tl.runtime.all_reduce(x, "mean"))]
    [1.5, 1.5]
    """
    if reduction not in ("sum", "mean"):
        raise InvalidValueError(f"The reduction must be 'sum' or 'mean', not {reduction!r}.")
    combine = total_of if reduction == "sum" else lambda parts: total_of(parts) / len(parts)
    return _collective(f"all_reduce ({reduction})", combine, x)


def all_gather(x: Nest) -> Nest:
    """The components of `x` joined along axis 0, on each of them. Scalars make a vector.

    It is differentiable, and `x` is as for `all_reduce`.

    >>> x = tl.runtime.pack([tl.constant([1.0]), tl.constant([2.0, 3.0])])
    >>> tl.runtime.unpack(tl.runtime.all_gather(x))[0]
    Tensor([1., 2., 3.], dtype=float64)
    """
    return _collective("all_gather", lambda parts: np.concatenate([*map(np.atleast_1d, parts)]), x)


def _collective(name: str, combine: Combine, x: Nest) -> Nest:
    refuse_in_trace(name)
    return like(x, [_of_leaf(name, combine, own_tensor(leaf)) for leaf in nest.leaves(x)])


def _of_leaf(name: str, combine: Combine, x: Tensor) -> Tensor:
    scope, device = current_scope(), home_of(x._value)
    parallel: Any = device if is_parallel(device) else scope.device
    if is_parallel(parallel):
        total = combined_on(parallel._components[0], combine, unpacked(x, parallel))
        return packed([total] * len(parallel._components), parallel)
    if scope.member is None:
        if _IN_A_COMPONENTS_RULE.get():
            raise StateError(
                f"{name} cannot be called in the backward pass, which takes the shards one at a "
                "time. Call it outside custom_gradient, primitive, recompute_grad or a scan with "
                "checkpoints: it has a derivative of its own."
            )
        return combined_on(device, combine, [x])
    team, number = scope.member
    _refuse_private(name, x, team.chain.handlers)

    def for_all(parts: list[Tensor]) -> list[Tensor]:
        total = combined_on(team.components[0], combine, parts)
        return [own_tensor(moved(total, component)) for component in team.components]

    return team.meet(number, name, x, functools.partial(team.chain.run, for_all))[number]


def refusing_collectives(rule: Callable[..., Any]) -> Callable[..., Any]:
    """A user's rule, in which a collective will not take this component for the only one."""
    guarded = functools.partial(run_with, _IN_A_COMPONENTS_RULE, True, rule)
    return rule if current_scope().member is None else guarded


def combined_on(device: CustomDevice, combine: Combine, parts: Sequence[Tensor]) -> Tensor:
    scope = current_scope()._replace(device=device, policy="silent")
    return scope.run(combine, [moved(part, device) for part in parts])


def _refuse_private(name: str, x: Tensor, shared: Sequence[Any]) -> None:
    """A recorder of one component's own would miss what the others add to the derivative."""
    own = [recorder for recorder in current().active_recorders() if recorder not in shared]
    value = x._value
    if any(recorder.tracks(key) for recorder in own for key in lineage(x._key)) or (
        isinstance(value, Opaque) and value.owner not in (None, *shared)
    ):
        raise StateError(
            f"{name} cannot be differentiated or mapped from inside one component. Put the "
            "transform or the tape outside: tl.grad(data_parallel(f, devices)). That goes for "
            "recompute_grad and a scan with checkpoints too, which each have a tape of their own."
        )
