"""Giving derivative rules to code that runs on plain arrays."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.autodiff.custom.custom_gradient import accepts, as_sequence
from tapelib.autodiff.custom.custom_op import CustomOp
from tapelib.autodiff.custom.hidden_slopes import constants_move
from tapelib.autodiff.user_state import body_scope
from tapelib.autodiff.user_state.body_scope import BodyScope, StandIn, frozen, name_of
from tapelib.autodiff.user_state.reach import Reach, SearchOptions
from tapelib.core.chain import Chain, Recorder, current, hushed
from tapelib.core.conversions import is_tracked
from tapelib.core.dispatch import unpack
from tapelib.core.elsewhere import interceptor_for
from tapelib.core.op import OUT, Saved
from tapelib.core.opaque import HiddenValueError, is_hidden
from tapelib.core.operands import as_tensor, is_numeric
from tapelib.core.tensor import Tensor
from tapelib.errors import ConversionError, InvalidValueError, NoRuleError
from tapelib.following.entry import run_followed
from tapelib.numpy._labelled.relabelling import rebuilt
from tapelib.ops.arrays.shapes import stop_gradient
from tapelib.plumbing import nest
from tapelib.plumbing.frames import user_line
from tapelib.plumbing.nest import Nest
from tapelib.plumbing.wrappers import wraps


def primitive(
    fn: Callable[..., Any],
    vjp: Callable[..., Any] | None = None,
    jvp: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Make `fn`, which works on plain arrays, differentiable by the rules that you give.

    `vjp(g, out, *args)` returns one gradient or None per argument. `jvp(tangents, out, *args)`
    returns the output's tangent, given one per argument (zeros where there is none). One rule is
    enough if it is written with NumPy functions that tapelib can differentiate: the other mode and
    higher derivatives follow from it.

    `fn` gets copies of the arrays. So do the rules, except for the arrays by which they are being
    differentiated, which are Tensors. Keywords are not differentiated, and go to `fn` and to each
    rule that accepts them. Under `vmap`, `fn` runs once for each example. A rule is first tried on
    the whole batch, as Tensors, and is run for each example if that fails.

    >>> import math
    >>> erf = tl.primitive(
    ...     np.vectorize(math.erf),
    ...     vjp=lambda g, out, x: [g * 2 / np.sqrt(np.pi) * np.exp(-x * x)],
    ... )
    >>> print(tl.grad(erf)(0.0).round(6))
    1.128379
    """
    name = name_of(fn)
    # `fn` can leave a slope for its rules only in something that they share.
    may_leave_slope = functools.cache(
        lambda: Reach([fn], SearchOptions()).shares_data_with(Reach([vjp, jvp], SearchOptions()))
    )
    # The positions of the arguments by which it has been found to leave none.
    cleared: set[int] = set()

    def leaves_slope(args: Any, kwargs: Any, inputs: list[Any], places: list[int]) -> bool:
        def again(others: Any) -> Any:
            return with_rules(*others, **kwargs)

        if not cleared.issuperset(places):
            if constants_move(again, args, inputs, places, (fn, vjp, jvp)):
                return True
            cleared.update(places)
        return False

    @wraps(fn, primitive, fn, vjp, jvp)
    def with_rules(*args: Any, **kwargs: Any) -> Any:
        body_scope.refuse_tracked_keywords(name, kwargs, allow_variables=False)
        if (interceptor := interceptor_for((args, kwargs))) is None:
            return called(None, args, kwargs)
        is_traced = interceptor is current().tracer
        if not (is_traced and (vjp or jvp)) or may_leave_slope():
            return interceptor.call_elsewhere(with_rules, (args, kwargs), None)
        # A graph calls a node again for its derivative, so the function gets a node of its own.
        fixed = nest.map_leaves(lambda x: stop_gradient(x) if isinstance(x, Tensor) else x, args)
        outputs = interceptor.call_elsewhere(with_rules, (fixed, kwargs), None)
        return interceptor.call_elsewhere(given, ((outputs, args, kwargs), {}), None)

    def given(*arguments: Any) -> Any:
        if (interceptor := interceptor_for((arguments, {}))) is None:
            return called(*arguments)
        return interceptor.call_elsewhere(given, (arguments, {}), None)

    def called(known: Nest, args: Any, kwargs: Any) -> Any:
        """`known` is the function's result, or None."""
        args, kwargs = nest.map_leaves(_present, (args, kwargs))
        inputs = list(filter(is_numeric, nest.leaves(args)))
        tensors = [leaf for leaf in inputs if isinstance(leaf, Tensor)]
        if vjp is None and jvp is None and any(is_tracked(tensor._key) for tensor in tensors):
            raise NoRuleError(
                f"{name} got a tracked Tensor, but has no derivative rule. Give it one with "
                "tl.primitive(fn, vjp=...), or use tl.stop_gradient on its arguments."
            )
        if (outputs := nest.map_leaves(_plain, known)) is None:
            with hushed() if tensors else contextlib.nullcontext():
                outputs = _call_opaque(name, fn, args, kwargs, copy=bool(tensors))
        if not tensors:
            return outputs
        call = _RuleArguments(name, args, kwargs, outputs)
        op = CustomOp(
            name,
            vjp and functools.partial(call.backward, vjp),
            jvp and functools.partial(call.forward, jvp),
            reads_values=True,
            written=(vjp, jvp, call.objects()),
            function=(fn, args, kwargs),
        )
        keyed = [n for n, x in enumerate(inputs) if isinstance(x, Tensor) and x._key]
        if not cleared.issuperset(keyed) and may_leave_slope():
            op.suspicion = inputs, functools.partial(leaves_slope, args, kwargs, inputs)
        return rebuilt(outputs, op.record(nest.leaves(outputs), inputs))

    given.__name__ = name
    return with_rules


def _present(leaf: Any) -> Any:
    return as_tensor(leaf) if isinstance(leaf, Tensor) else leaf


def _plain(leaf: Any) -> Any:
    """A copy that foreign code may keep or overwrite."""
    value = leaf._peek() if isinstance(leaf, Tensor) else leaf
    return value.copy(order="K") if isinstance(value, np.ndarray) else value


def _plain_unless_tracked(leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and (is_tracked(leaf._key) or is_hidden(leaf._value)):
        return as_tensor(leaf)
    return _plain(leaf)


def _call_opaque(name: str, fn: Callable[..., Any], args: Any, kwargs: Any, copy: bool) -> Any:
    if copy or any(isinstance(leaf, Tensor) for leaf in nest.leaves(kwargs)):
        args, kwargs = nest.map_leaves(_plain, (args, kwargs))
    chain = current()
    try:
        if recorders := chain.active_recorders():
            return _call_in_scope(name, fn, args, kwargs, recorders)
        return fn(*args, **kwargs)
    except HiddenValueError as error:
        if all(error.owner_number != outer.entry_number for outer in chain.interceptors()):
            raise
        raise HiddenValueError(
            f"{name} runs on plain values, but closes over a Tensor that is traced or under vmap. "
            f"Pass it as an argument.\n  {user_line()}"
        ) from error


def _call_in_scope(name: str, fn: Any, args: Any, kwargs: Any, recorders: list[Recorder]) -> Any:
    chain = current()
    # Under vmap, `fn` may close over a batch, and the whole chain has to follow that.
    if chain.interceptor is None:
        scope: BodyScope = StandIn(name, recorders)
        chain = functools.reduce(Chain.without, recorders, chain)
    else:
        scope = BodyScope(name, recorders)
    try:
        outputs = chain.run(scope.run, fn, args, kwargs)
    except HiddenValueError:
        raise
    except ConversionError as error:
        raise scope.capture_error() from error
    for leaf in nest.leaves(outputs):
        if isinstance(leaf, Tensor):
            scope.meet(*unpack(leaf))
            if chain.interceptor is None and getattr(leaf._value, "owner", None) is not None:
                raise leaf._value.escape_error()
    return outputs


# Marks the places in a nest where the arrays go, which the tape keeps and guards.
_ARRAY = object()


class _RuleArguments:
    """What one call's rules need besides its arrays."""

    def __init__(self, name: str, args: Nest, kwargs: dict[str, Any], outputs: Nest) -> None:
        self.name = name
        self.args = nest.map_leaves(lambda leaf: _ARRAY if is_numeric(leaf) else leaf, args)
        self.kwargs = nest.map_leaves(frozen, kwargs)
        self.outputs = nest.map_leaves(lambda _: _ARRAY, outputs)

    def objects(self) -> list[Any]:
        """The arguments that are no arrays, which the rules get as they are."""
        return [leaf for leaf in nest.leaves((self.args, self.kwargs)) if not is_numeric(leaf)]

    def backward(self, vjp: Any, op: CustomOp, gradients: list[Any], saved: Saved) -> list[Any]:
        returned = as_sequence(self._run(vjp, nest.rebuild(self.outputs, gradients), saved))
        if len(returned) != len(self.args):
            raise InvalidValueError(
                f"The vjp of {self.name} returned {len(returned)} gradients for {len(self.args)} "
                "arguments. Return one for each, with None for those that have none."
            )
        flat = []
        for arg, gradient in zip(self.args, returned, strict=True):
            leaves = nest.leaves(arg)
            parts = [None] * len(leaves) if gradient is None else self._like(arg, gradient, "vjp")
            flat += [part for part, leaf in zip(parts, leaves, strict=True) if leaf is _ARRAY]
        return flat

    def forward(self, jvp: Any, op: CustomOp, tangents: list[Any], saved: Saved) -> list[Any]:
        filled = iter(op.zeros_for_absent(tangents))
        per_argument = nest.map_leaves(lambda x: next(filled) if x is _ARRAY else None, self.args)
        returned = self._run(jvp, per_argument, saved)
        if self.outputs is _ARRAY and isinstance(returned, (list, tuple)) and len(returned) == 1:
            in_a_list = np.shape(returned[0]) == saved[OUT][0].shape
            returned = returned[0] if in_a_list else returned
        return self._like(self.outputs, returned, "jvp")

    def _like(self, template: Nest, returned: Any, rule: str) -> list[Any]:
        if not nest.is_leaf(template) and isinstance(returned, (Tensor, np.ndarray)):
            returned = list(returned)
        return nest.leaves_like(
            template, returned, f"What the {rule} of {self.name} returns", "the arrays it is for"
        )

    def _run(self, rule: Callable[..., Any], derivatives: Nest, saved: Saved) -> Any:
        arrays = iter(saved[1:])
        args = nest.map_leaves(lambda leaf: next(arrays) if leaf is _ARRAY else leaf, self.args)
        given = (derivatives, nest.rebuild(self.outputs, saved[OUT]), *args)
        accepted = {name: value for name, value in self.kwargs.items() if accepts(rule, name)}
        kwargs = nest.map_leaves(_plain, accepted)
        return run_followed(rule, *nest.map_leaves(_plain_unless_tracked, given), **kwargs)
