"""Giving tensor code a gradient of your own, or none."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapelib.autodiff.custom.custom_op import CustomOp, CustomRule
from tapelib.autodiff.custom.hidden_slopes import constants_move, is_frozen_slope
from tapelib.autodiff.user_state import body_scope
from tapelib.autodiff.user_state.body_scope import BodyScope, frozen, name_of
from tapelib.autodiff.user_state.past import Past
from tapelib.core.chain import Recorder, current
from tapelib.core.conversions import is_tracked, report_cut
from tapelib.core.dispatch import unpack
from tapelib.core.keys import Key
from tapelib.core.op import Saved
from tapelib.core.operands import as_tensor, describe, is_inexact, is_numeric
from tapelib.core.tensor import Tensor
from tapelib.core.variable import Variable
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.following.entry import run_followed
from tapelib.ops.arrays import shapes
from tapelib.plumbing import nest
from tapelib.plumbing.nest import Nest
from tapelib.plumbing.signatures import Arguments, Result
from tapelib.plumbing.wrappers import wraps


def stop_gradient(value: Nest) -> Nest:
    """The same value, or nest of values, unconnected for every recorder.

    >>> tl.grad(lambda x: x * tl.stop_gradient(x))(3.0)
    np.float64(3.0)
    """
    return nest.map_leaves(_stopped, value)


def _stopped(leaf: Any) -> Any:
    result = shapes.stop_gradient(leaf)
    if isinstance(leaf, Tensor):
        report_cut(leaf._key, "tl.stop_gradient")
    return result


def record_operation(
    name: str,
    outputs: Nest,
    inputs: Nest,
    backward: Callable[..., Sequence[Any]],
    forward: Callable[..., Sequence[Any]] | None = None,
) -> Nest:
    """Tell the active recorders that `outputs` were computed from `inputs`.

    Returns the outputs as new tensors; only those carry the derivative. `backward` takes one
    gradient per output and returns one, or None, per input. `forward` takes one tangent per input
    (zeros for an input that has none) and returns one per output; without it, it is derived.

    >>> x = tl.constant(2.0)
    >>> with tl.GradientTape() as tape:
    ...     tape.watch(x)
    ...     [y] = tl.record_operation("triple", [3 * x.numpy()], [x], lambda g: [3 * g])
    >>> tape.gradient(y, x)
    Tensor(3., dtype=float64)
    """
    op = CustomOp(
        name,
        lambda op, gradients, saved: as_sequence(run_followed(backward, *gradients)),
        forward
        and (
            lambda op, given, saved: as_sequence(run_followed(forward, *op.zeros_for_absent(given)))
        ),
        written=(backward, forward),
    )
    given, results = nest.leaves(inputs), nest.leaves(outputs)
    is_tracked_input = any(isinstance(x, Tensor) and is_tracked(x._key) for x in given)
    if is_tracked_input and not any(isinstance(y, Tensor) for y in results):
        # The test has an op of its own, or this one would hold itself.
        twin = CustomOp(name, op.backward, None, written=[backward])
        twin.past = Past.for_rule(backward)
        if twin.past.holds_plain_floats():
            xs, ys = list(map(as_tensor, given)), [as_tensor(y)._value for y in results]
            twin.inputs = [Key(x.shape, x.dtype) for x in xs]
            op.suspicion = xs, lambda places: is_frozen_slope(twin, xs, ys)
    return nest.rebuild(outputs, op.record(results, given))


def as_sequence(returned: Any) -> Sequence[Any]:
    """What a rule returned, where a lone derivative counts as a sequence of one."""
    return returned if isinstance(returned, (tuple, list)) else [returned]


def accepts(rule: Callable[..., Any], keyword: str) -> bool:
    parameters = inspect.signature(rule).parameters.values()
    return any(each.name == keyword or each.kind is each.VAR_KEYWORD for each in parameters)


def custom_gradient(
    f: Callable[Arguments, tuple[Result, Callable[..., Any]]],
) -> Callable[Arguments, Result]:
    """Decorate a function that returns `(outputs, grad)`, so that `grad` is its derivative.

    `grad` takes one gradient per output and returns one, or None, per leaf of the positional
    arguments. Forward mode is derived from it, and higher derivatives differentiate it. If the
    function reads trainable variables that are not arguments, `grad` must accept `variables=`
    and return `(argument_gradients, variable_gradients)`. The arguments are read-only.

    >>> @tl.custom_gradient
    ... def softplus(x):
    ...     return np.log1p(np.exp(x)), lambda g: g / (1 + np.exp(-x))
    >>> tl.grad(softplus)(0.0)
    np.float64(0.5)
    """
    name = name_of(f)

    @wraps(f, custom_gradient, f)
    def with_custom_gradient(*args: Any, **kwargs: Any) -> Any:
        if args and getattr(getattr(type(args[0]), name, None), "__wrapped__", None) is f:
            # The `self` of a method is not among the arguments that get a gradient.
            return call(functools.partial(f, args[0]), args[1:], kwargs)
        return call(f, args, kwargs)

    def call(body: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        body_scope.refuse_tracked_keywords(name, kwargs, allow_variables=True)
        # Under new keys, the arguments can be told from the same tensors reached by a closure.
        aliases = nest.map_leaves(shapes.identity, args)
        scope = VariableScope(name, current().active_recorders())
        inputs = list(filter(is_numeric, nest.leaves(aliases)))
        for tensor in inputs:
            scope.allow(getattr(tensor, "_key", None))

        outputs, grad = _outputs_and_rule(
            name,
            scope.run(
                functools.partial(run_followed, body), *nest.map_leaves(frozen, (aliases, kwargs))
            ),
        )
        leaves = nest.leaves(outputs)
        for leaf in leaves:
            if isinstance(leaf, Variable) and leaf.trainable:
                scope.read_variable(leaf, leaf._read())
            elif isinstance(leaf, Tensor):
                scope.meet(*unpack(leaf))

        variables = [scope.variables[key_id] for key_id in sorted(scope.variables)]
        rule = _flat_rule(name, grad, nest.map_leaves(is_numeric, args), variables)
        if not any(isinstance(leaf, Tensor) for leaf in (*inputs, *variables, *leaves)):
            return nest.map_leaves(_writable, outputs)
        op = CustomOp(name, rule, None, written=[grad], function=(body, args, kwargs))
        if scope.has_detached:
            again = functools.partial(call, body, kwargs=kwargs)
            given = [*map(frozen, inputs), *variables]
            op.suspicion = given, lambda places: constants_move(again, args, given, places, body)
        recorded = op.record(leaves, [*inputs, *variables])
        op.past.variables.update(scope.values)
        return nest.rebuild(outputs, recorded)

    return with_custom_gradient


class VariableScope(BodyScope):
    has_own_rule = True

    def __init__(self, name: str, recorders: Sequence[Recorder]) -> None:
        super().__init__(name, recorders)
        self.variables: dict[int, Variable] = {}
        self.values: dict[Variable, Any] = {}
        # True once the body has taken the elements out of a tracked tensor.
        self.has_detached = False

    def allow(self, key: Key | None) -> None:
        super().allow(key)
        if key is not None and self.accounts_for(key):
            self.enrol(key)

    def note_cut(self, key: Key, how: str, rule: str = "") -> None:
        # Those that are methods, unlike tl.stop_gradient, say nothing about higher derivatives.
        self.has_detached |= how.startswith(".")

    def read_variable(self, variable: Variable, snapshot: Tensor) -> Tensor:
        if variable.trainable and is_inexact(variable):
            self.variables[variable._key.id] = variable
            self.values[variable] = snapshot._value
            self.allow(snapshot._key)
        return snapshot


def _writable(output: Any) -> Any:
    is_frozen = isinstance(output, np.ndarray) and not output.flags.writeable
    return output.copy() if is_frozen else output


def _outputs_and_rule(name: str, returned: Any) -> tuple[Nest, Callable[..., Any]]:
    if not (isinstance(returned, (tuple, list)) and len(returned) == 2 and callable(returned[1])):
        raise InvalidTypeError(
            f"{name} has a custom gradient, so it must return (outputs, grad) with a function as "
            f"grad, but it returned {describe(returned)}."
        )
    return returned[0], returned[1]


def _flat_rule(
    name: str, grad: Callable[..., Any], numeric: Nest, variables: list[Variable]
) -> CustomRule:
    """`grad` as the rule of an op. `numeric` mirrors the positional arguments."""
    if not variables:
        return lambda op, gradients, saved: _per_input(
            name, run_followed(grad, *gradients), numeric
        )

    if not accepts(grad, "variables"):
        raise InvalidTypeError(
            f"{name} reads {len(variables)} trainable variable(s) that are not among its "
            "arguments, so its grad function must accept `variables=` and return "
            "(argument_gradients, variable_gradients). Or pass the variables as arguments."
        )

    def rule(op: CustomOp, gradients: list[Any], saved: Saved) -> list[Any]:
        returned = as_sequence(run_followed(grad, *gradients, variables=list(variables)))
        if len(returned) != 2 or len(as_sequence(returned[1])) != len(variables):
            raise InvalidValueError(
                f"The grad function of {name} must return (argument_gradients, "
                f"variable_gradients), with {len(variables)} of the latter."
            )
        return [*_per_input(name, returned[0], numeric), *as_sequence(returned[1])]

    return rule


def _per_input(name: str, returned: Any, numeric: Nest) -> list[Any]:
    """The gradients of the numeric arguments, from a flat sequence or a nest like the arguments."""
    flags = nest.leaves(numeric)
    gradients = as_sequence(returned)
    if not all(gradient is None or nest.is_leaf(gradient) for gradient in gradients):
        gradients = nest.leaves_like(
            numeric, gradients, f"What the grad function of {name} returns", "its arguments"
        )
    elif len(gradients) == len(numeric) and all(flag in (True, False, None) for flag in numeric):
        flags = list(numeric)  # An argument that is None has no leaves, but may get a None.
    if len(gradients) != len(flags):
        if not flags and returned is None:
            return []
        raise InvalidValueError(
            f"The grad function of {name} returned {len(gradients)} gradients for {len(flags)} "
            "arguments. Return one, or None, for each of: "
            f"{', '.join(nest.paths(numeric, 'args'))}."
        )
    return [gradient for gradient, flag in zip(gradients, flags, strict=True) if flag]
