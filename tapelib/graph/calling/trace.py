"""Tracing one call of a function into a graph."""

import re
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tapelib.core.op import Array
from tapelib.core.opaque import refuse_traced_text
from tapelib.core.operands import is_numeric
from tapelib.core.tensor import Tensor, wrap
from tapelib.core.variable import Variable
from tapelib.errors import InvalidTypeError, StateError
from tapelib.following.entry import run_followed
from tapelib.graph.backends.doubts import may_doubt
from tapelib.graph.calling.arguments import Namesakes, StandIns, containers_in, has_identity
from tapelib.graph.calling.graph import Graph
from tapelib.graph.calling.outside import Advanced, Outside
from tapelib.graph.calling.signature import is_traced, signature_of
from tapelib.graph.composites.callbacks import Placeholder
from tapelib.graph.composites.custom_rules import orders_of_rules
from tapelib.graph.ir.interface import Interface
from tapelib.graph.open_arrays.base import OpenArray
from tapelib.graph.passes import optimizer
from tapelib.graph.tracing.data_errors import run_only_for_errors
from tapelib.graph.tracing.tracer import Tracer
from tapelib.numpy._labelled.relabelling import opened, traits_of
from tapelib.plumbing import nest
from tapelib.plumbing.nest import Nest
from tapelib.transforms.calling import like

# More rounds than this would take minutes to unroll, only to meet the same error.
_MOST_UNROLLED = 100_000


class Trace(NamedTuple):
    graph: Graph
    # False if it serves this call alone.
    reusable: bool
    # If the function is the reason for that: what it does, and whether that is to change state.
    obstacle: str
    is_stateful: bool
    # With more recorders than this around a call, the Python function runs instead.
    most_recorders: float
    generation: int
    may_doubt: bool
    # True if the function catches errors of its ops, or does something before they are raised.
    meets_errors: bool
    # Makes things as they were before the trace, so that the function could run instead, if it can.
    undo: Callable[..., bool]
    # True if it has a recorder or a monitor look at an argument.
    needs_tensors: bool
    namesakes: Namesakes | None


def is_result(leaf: Any) -> bool:
    return isinstance(leaf, (Tensor, np.ndarray, np.generic)) and is_numeric(leaf)


def _parameters(tracer: Tracer, arguments: Nest, arrays: list[Array]) -> list[Any]:
    """The leaves of the arguments, with a parameter in the place of each that is traced."""
    paths = [*nest.paths(arguments[0], "arg"), *nest.paths(arguments[1], "arg")]
    values, given = iter(arrays), []
    for leaf, path in zip(nest.leaves(arguments), paths, strict=True):
        if is_traced(leaf):
            array, name = next(values), "_".join(re.findall(r"\w+", path))
            value = array._read()._value if isinstance(array, Tensor) else array
            leaf = wrap(
                tracer.parameter_like(leaf if type(leaf) in (float, complex) else value, name)
            )
        given.append(leaf)
    return given


def trace_call(
    f: Any,
    arguments: Nest,
    arrays: list[Array],
    advanced: Advanced,
    flags: Any,
    back_end: str,
    may_roll: bool = True,
) -> Trace | str:
    """If the function has to run as Python for this very call, the result is the reason."""
    generation, tracer = optimizer.generation(), Tracer()
    outside, tracer.collector.may_roll = Outside(tracer, advanced), may_roll
    tracer.collector.is_native = back_end == "llvm"
    leaves = _parameters(tracer, arguments, arrays)
    order = [node.outputs[0] for node in tracer.parameters]

    def run() -> tuple[Nest, list[int]]:
        given = StandIns(arguments, leaves)
        try:
            outside.begin(f, given)
            returned = run_followed(f, *given.arguments[0], **given.arguments[1])
            tracer.run_checks()
            returned = nest.map_leaves(_as_array, returned)
            results = nest.leaves(returned)
            outputs = [tracer.value_of(leaf) for leaf in results if is_result(leaf)]
            places = like(returned, [Placeholder() if is_result(y) else _plain(y) for y in results])
        except BaseException as error:
            outside.abandon(error, given)
            raise
        outside.end(
            given, returned, any(given.changed()) and _has_other_signature(given, arguments)
        )
        return places, outputs

    try:
        results, outputs = tracer.run(run)
    except BaseException as error:
        # Such as state that an eager derivative has left behind.
        if tracer.wrote_outside and isinstance(error, StateError) and outside.undo():
            return "writes to a Tensor that outlives it"
        # What a rolled loop has computed is traced, and later code may have to see it.
        is_unrollable = 0 < tracer.collector.rounds_rolled <= _MOST_UNROLLED
        if is_unrollable and isinstance(error, Exception) and outside.undo():
            found = trace_call(f, arguments, arrays, advanced, flags, back_end, may_roll=False)
            if isinstance(found, Trace):
                found.graph._notes = [f"All loops are unrolled: {str(error).partition(chr(10))[0]}"]
            return found
        if not (outside.needs_python and outside.undo()):
            outside.tidy_up()
            raise
        return str(outside.journal.unrepeatable)
    if outside.needs_python and outside.undo():
        return str(outside.journal.unrepeatable)
    journal, effects, collector = outside.journal, outside.effects, tracer.collector
    captured, assigned = tuple(tracer.captured()), tuple(tracer.assigned())
    guards = collector.guards(outside.guards, [x for x in captured if not isinstance(x, Variable)])
    outputs += outside.outputs
    assignments = [tracer.variables[variable].value.id for variable in assigned]
    checked = run_only_for_errors(tracer.nodes, [*outputs, *assignments])
    effects.count += len(checked)
    order += outside.parameters
    order += [node.outputs[0] for node in tracer.parameters if node.outputs[0] not in order]
    body = tracer.body([*outputs, *checked, *assignments], order)

    template = nest.map_leaves(
        lambda x: Placeholder(traits_of(x)) if is_traced(x) else x, arguments
    )
    unread = frozenset(v for v in assigned if not tracer.variables[v].is_read)
    interface = Interface(template, results, captured, assigned, unread)
    obstacle = journal.unrepeatable or ""
    # Compiling does not pay for one call, whose guards need not hold any more.
    graph = Graph(
        body,
        interface,
        flags,
        "numpy" if obstacle else back_end,
        None if obstacle else guards,
        effects,
    )
    graph._notes = [
        f"Unrolled: the loop at {where}, since {why}" for where, why in collector.unrolled.items()
    ]
    is_sensitive = journal.asks_identity or any(
        effects.steps or obstacle or has_identity(x) for x in containers_in(arguments)
    )
    return Trace(
        graph,
        reusable=guards is not None and not obstacle,
        obstacle=obstacle,
        is_stateful=journal.is_stateful,
        most_recorders=-1 if collector.debugged else orders_of_rules(body),
        generation=generation,
        may_doubt=may_doubt(body),
        meets_errors=journal.catches
        or journal.may_have_changed_state()
        or collector.rounds_rolled > 0
        or collector.is_strict
        or bool(effects.steps or effects.feeds or obstacle),
        undo=outside.undo if obstacle else lambda keep_new=False: True,
        needs_tensors=collector.debugged
        or any(type(x) is Tensor and x._key is not None for x in leaves),
        namesakes=Namesakes(journal.outside.values(), journal.asks_identity)
        if is_sensitive
        else None,
    )


def _has_other_signature(given: StandIns, arguments: Nest) -> bool:
    """Whether the next call, with the same objects, would be traced again."""
    try:
        now = like(given.arguments, nest.leaves(given.arguments))
        return signature_of(*now)[0] != signature_of(*arguments)[0]
    except InvalidTypeError:
        return True


def _as_array(leaf: Any) -> Any:
    return leaf.ordinary() if isinstance(leaf, OpenArray) else opened(leaf)


def _plain(leaf: Any) -> Any:
    """A result that is no array is the same in every call, so it must not be able to hold one."""
    if not isinstance(leaf, (int, float, complex, str, bytes, type, np.dtype, types.EllipsisType)):
        raise InvalidTypeError(
            f"A traced function must return arrays, numbers or text, in tuples, lists, dicts or "
            f"dataclasses, but it returned a {type(leaf).__name__}."
        )
    refuse_traced_text(leaf)
    return leaf
