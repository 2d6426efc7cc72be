"""Nodes for what cannot be traced: a primitive, or a NumPy function that has to see the values.

Such a call is made again each time the graph runs. The types of its results come from making it
once while tracing, and are checked in every later call.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tapelib.autodiff.batching.batcher import Batched
from tapelib.autodiff.batching.per_example import guarded, was_written
from tapelib.autodiff.custom.linearity import is_linear
from tapelib.autodiff.user_state.body_scope import BodyScope, name_of
from tapelib.autodiff.user_state.past import Past
from tapelib.core.chain import EMPTY, current
from tapelib.core.devices import IN_USE
from tapelib.core.keys import Key
from tapelib.core.op import Array, Params, Values
from tapelib.core.opaque import HiddenValueError, Opaque
from tapelib.core.operands import as_tensor, is_numeric
from tapelib.core.tensor import Tensor, call_on_tensors, device, wrap
from tapelib.core.variable import Variable
from tapelib.errors import InvalidValueError
from tapelib.following.drivers.deciding import as_python_number
from tapelib.following.unsure import spare_handlers
from tapelib.graph.composites.composite import Composite, inexact, pullback_of
from tapelib.graph.ir.body import type_of
from tapelib.graph.tracing.traced import Traced
from tapelib.graph.tracing.tracer import Tracer, example_of
from tapelib.numpy._arrays.inspection import WRITE_FILES
from tapelib.ops.results.inference import ArrayType
from tapelib.plumbing import nest
from tapelib.plumbing.frames import user_line
from tapelib.plumbing.nest import Nest

_SHAPE_DEPENDS_ON_DATA = frozenset(
    """
    argwhere bincount compress extract flatnonzero intersect1d nonzero setdiff1d setxor1d
    trim_zeros union1d unique unique_all unique_counts unique_inverse unique_values where
    """.split()  # noqa: SIM905
)


class Placeholder:
    """The place of an array in a nest of arguments or results."""

    def __init__(self, labels: Any = None) -> None:
        # Those of a pandas or xarray argument, for which the graph was made.
        self.labels = labels


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, (Tensor, np.ndarray)) and is_numeric(leaf)


def filled(template: Nest, arrays: Sequence[Any]) -> Nest:
    remaining = iter(arrays)
    return nest.map_leaves(
        lambda leaf: next(remaining) if type(leaf) is Placeholder else leaf, template
    )


class _AsCalled:
    """The user's function, with what it closes over as it was at this point of the trace.

    Once the trace is over, that holds only for what the traced code itself went on to change, such
    as a loop variable. The rest it reads anew in each call.
    """

    def __init__(self, function: Any) -> None:
        self.function, self.__name__ = function, name_of(function)
        self._past = Past.for_rule(function)
        self._past.variables.clear()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._past.run_rule(functools.partial(self.function, *args, **kwargs))

    def settle(self) -> None:
        self._past.keep_only_changed()


class _Callback(Composite):
    """Its params are the function, its `(args, kwargs)` with a placeholder for each operand, the
    positions of the operands that it writes to, and the types of its results and of those operands.
    """

    def expand(self, tensors: list[Tensor], *params: Any) -> Sequence[Array]:
        function, template, written, types = params
        tensors = list(map(as_tensor, tensors))
        returned = nest.leaves(call_on_tensors(function, *filled(template, tensors)))
        results = [as_tensor(y) for y in (*returned, *[tensors[place] for place in written])]
        if (found := tuple(map(type_of, results))) != types:
            raise InvalidValueError(
                f"{name_of(function)} gave {_listed(found)}, but {_listed(types)} when it was "
                "traced. The shape and dtype of a traced result cannot depend on the data: do "
                "this step outside tl.function."
            )
        return results

    def has_linear_rule(self, values: Values, params: Params, results: Values) -> bool:
        # With a batched operand, the call is made for each example anyway.
        if self is not CALLBACK or not values or Batched in map(type, values):
            return True
        with Past.rehearsal(params[0].function):
            examples = [np.asarray(example_of(x)) for x in values]
            try:
                return EMPTY.run(self._is_linear_at, examples, params)
            except Exception:  # Then there is no derivative to get wrong.
                return True

    def _is_linear_at(self, xs: list[Array], params: Params) -> bool:
        wanted = inexact(xs)
        ys, pullback = pullback_of(lambda *parts: self.expand(list(parts), *params), xs, wanted)
        likes = [Key(y.shape, y.dtype) for y in ys]
        return is_linear(lambda gs: list(map(as_tensor, pullback(gs))), likes, sum(wanted))

    def result_types(self, types: list[ArrayType], params: Params) -> tuple[ArrayType, ...]:
        return tuple(params[3])


def _harmless(value: Array) -> Array:
    if not isinstance(value, Opaque):
        return value
    is_square = value.ndim > 1 and value.shape[-1] == value.shape[-2]
    numbers = 0.5 * np.eye(value.shape[-1]) if is_square else 0.5
    return np.full(value.shape, numbers).astype(value.dtype)[()]


def _listed(types: Sequence[ArrayType]) -> str:
    return ", ".join(f"{like.dtype} {like.shape}" for like in types)


# The user's own code, and a function of NumPy or SciPy.
CALLBACK, LIBRARY_CALL = _Callback("callback", 4), _Callback("library_call", 4)
CALLBACK.has_effects = True
LIBRARY_CALL.traits = {"raises"}


class _CallbackScope(BodyScope):
    def read_variable(self, variable: Variable, snapshot: Tensor) -> Tensor:
        if variable.trainable and self.outside:
            raise self.capture_error()
        return snapshot


def _trace_call(tracer: Tracer, function: Any, arguments: Nest, error: Exception | None) -> Any:
    """`error` is what a function of NumPy or SciPy raised, and None for the user's own."""
    leaves, name = nest.leaves(arguments), name_of(function)
    if error is not None:
        has_length = name == "bincount" and (len(arguments[0]) > 2 or "minlength" in arguments[1])
        if name in _SHAPE_DEPENDS_ON_DATA and not has_length:
            raise HiddenValueError(
                f"The shape of the result of np.{name} depends on the data, so it cannot be "
                "traced. Keep the shape fixed, with np.where(mask, x, 0) say, or do this step "
                f"outside tl.function.\n  {user_line()}"
            ) from None
        if function in WRITE_FILES or any(callable(x) and not isinstance(x, type) for x in leaves):
            raise error

    if error is None:
        function = _AsCalled(function)
        tracer.collector.at_end.append(function.settle)
    arrays = list(filter(_is_array, leaves))
    template = nest.map_leaves(lambda leaf: Placeholder() if _is_array(leaf) else leaf, arguments)
    tensors = list(map(as_tensor, arrays))
    scope = _CallbackScope(name, current().active_recorders())

    def try_on(before: list[Array]) -> tuple[Any, list[Array], list[Array]]:
        pairs = zip(before, arrays, strict=True)
        given = [wrap(x) if isinstance(array, Tensor) else guarded(x) for x, array in pairs]
        try:
            # The examples are on the host, wherever the graph will run.
            with device(None) if IN_USE else contextlib.nullcontext():
                call = (function, *filled(template, given))
                returned = EMPTY.run(scope.run, call_on_tensors, call, {})
            return returned, before, given
        except ValueError as refusal:
            raise (error if error and "read-only" in str(refusal) else refusal) from None

    try:
        returned, before, examples = try_on([example_of(tensor._value) for tensor in tensors])
    except Exception as failure:
        # In a branch that this call does not take, the values may be outside the domain.
        try:
            if not tracer.is_nested:
                raise
            returned, before, examples = try_on([_harmless(tensor._value) for tensor in tensors])
        except Exception:
            # Another call may not fail, so the graph must not be made of a handler's way on.
            spare_handlers(failure)
            raise failure from None
    if not all(map(is_numeric, nest.leaves(returned))):
        raise error or InvalidValueError(f"To be traced, {name} must return arrays or numbers.")

    written = tuple(
        place
        for place, (x, value) in enumerate(zip(examples, before, strict=True))
        if isinstance(x, Tensor) and was_written(x, value)
    )
    found = [as_tensor(y)._value for y in (*nest.leaves(returned), *[examples[p] for p in written])]
    op = CALLBACK if error is None else LIBRARY_CALL
    results = op(tensors, function, template, written, tuple(map(type_of, found)))
    for result, example in zip(results, found, strict=True):
        if type(result._value) is Traced:
            tracer.examples[result._value.id] = example_of(example)
    for place, result in zip(written, results[len(results) - len(written) :], strict=True):
        arrays[place][...] = result
        if returned is examples[place]:
            return arrays[place]
    # Such as the answer of np.allclose, which counts as an integer.
    pairs = zip(results, nest.leaves(returned), strict=False)
    return nest.rebuild(returned, [as_python_number(y) if type(x) is bool else y for y, x in pairs])


Tracer.trace_call = _trace_call
