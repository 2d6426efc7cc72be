"""A traced function as one op, for the tapes, accumulators and batchers around its call.

Each of its rules is again such an op, whose body is traced when it is first needed. So every order
and every mix of transforms runs on the function's back end.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapelib.autodiff.batching.batcher import Batcher
from tapelib.autodiff.custom.fingerprints import Fingerprinting
from tapelib.autodiff.custom.recompute import FirstRun, Rerun
from tapelib.autodiff.limits.enclosure import Enclosure, Hidden, is_differentiated
from tapelib.autodiff.limits.forward import LimitAccumulator
from tapelib.autodiff.tape import Tape
from tapelib.core.chain import Chain, Recorder, current
from tapelib.core.dispatch import dispatch, pack, unpack
from tapelib.core.keys import Key, Keys, SiblingKey, lineage
from tapelib.core.op import Array, Op, Params, Plan, Pull, Saved, Values
from tapelib.core.opaque import Opaque
from tapelib.core.tensor import Tensor, wrap
from tapelib.graph.backends.doubts import singular_nodes
from tapelib.graph.backends.numpy_backend import Program
from tapelib.graph.calling.preparation import lowered
from tapelib.graph.composites import dependence, derivatives
from tapelib.graph.composites.callbacks import LIBRARY_CALL
from tapelib.graph.composites.composite import Mask, calls_back, chosen, has_linear_rules, merged
from tapelib.graph.composites.custom_rules import CUSTOM
from tapelib.graph.composites.dependence import as_mask, through, union
from tapelib.graph.composites.replay import as_batched_function, replay
from tapelib.graph.control.eager_control import chosen_examples
from tapelib.graph.ir.body import Body
from tapelib.graph.ir.control import LoopOp, has_open_loop
from tapelib.graph.tracing.traced import value_in
from tapelib.graph.tracing.tracer import trace_body
from tapelib.ops.arrays import shapes
from tapelib.ops.results.inference import ArrayType
from tapelib.plumbing import forking
from tapelib.plumbing.contexts import QUIET

_MOST_REMEMBERED = 64
_forgetting = forking.new_lock()


class LazyProgram:
    """A body as a function of plain arrays, which is lowered when it is first called."""

    def __init__(self, body: Body, flags: Any, back_end: str) -> None:
        self.body, self.flags, self.back_end = body, flags, back_end
        self._program: Program | None = None

    def __call__(self, *values: Array) -> Sequence[Array]:
        if self._program is None:
            self._program = QUIET.copy().run(lowered, self.body, self.flags, self.back_end)
        return QUIET.copy().run(self._program, *values)


class _Rule(NamedTuple):
    op: "GraphOp"
    # Its operands, as places among the function's results, its operands and the seeds.
    places: tuple[int, ...]
    # Which of the derivatives it gives. The others are None.
    exists: Mask

    def __call__(self, offered: Sequence[Array]) -> list[Any]:
        operands = [offered[place] for place in self.places]
        found: Sequence[Array] = ()
        if True in self.exists:
            raw = Tensor not in map(type, operands)
            found = self.op.kernel(*operands) if raw else self.op(operands)
        return merged([None] * len(self.exists), self.exists, found)


def can_stay_whole(body: Body) -> bool:
    """False if a derivative would have to call into Python again, where a tape keeps the result."""
    return not calls_back(body) and not any(
        node.op is LIBRARY_CALL and any(like.dtype.kind in "fc" for like in node.types)
        for node in body.all_nodes()
    )


class GraphOp(Op):
    """There is one for each body. It has no params, and its kernel says what it runs."""

    differentiable = several_outputs = selective = True
    kernel: LazyProgram
    # So many of its results, at the end, are only for a tape to save.
    residual_count = 0
    # The operands that those are for. If each rule that read them was by all of these, it has dealt
    # with the singular points, and a zero in a residual's cotangent is structural.
    _taped: Mask = ()
    _has_seen_all = True

    def __init__(self, body: Body, flags: Any, back_end: str) -> None:
        super().__init__("call", LazyProgram(body, flags, back_end))
        self.body = body
        self.infer = lambda operands, params: body.output_types
        nodes = [node for node in body.all_nodes() if node.inputs]
        self.custom = any(node.op is CUSTOM for node in nodes)
        self._has_open_loop = has_open_loop(body)
        self.is_short = not any(isinstance(node.op, LoopOp) for node in nodes)
        sizes = (math.prod(y.shape) for n in nodes if n.op.name != "transpose" for y in n.types)
        self.working_size = max(sizes, default=0)
        if singular := singular_nodes(body):
            self.is_steep = any(node.op.is_steep for node in singular)
            self.singularity = Hidden
        self._remembered: dict[Any, Any] = {}
        # If its last result says which branches were taken: the sources of all, given that.
        self._on_path: Callable[[bytes], list[int]] | None = None

    def __call__(self, operands: Sequence[Array]) -> list[Tensor]:
        chain = current()
        recorders = chain.active_recorders()
        if chain.tracer or chain.monitor or any(r.needs_each_op for r in recorders):
            return self._replayed(operands)
        # For the examples that do not take the branch that calls it, its loop might never end.
        if self._has_open_loop and chosen_examples():
            return self._replayed(operands)
        values, keys = zip(*map(unpack, operands), strict=True) if operands else ((), ())
        if _are_troubled(recorders, keys):
            return self._replayed_for_limit(operands, recorders)
        tracked = _tracked(recorders, keys)
        op: GraphOp | None = self
        # A tape outside an interceptor meets another op, which gets residuals of its own.
        tapes = [r for r, _ in chain.recorders if _counts_as_tape(r) and r in recorders]
        if True in (taped := tracked if tapes == recorders else _tracked(tapes, keys)):
            op = self._known(self._with_residuals, taped, examples=values)
        if op is None:
            return self._replayed(operands)
        if not self.body.outputs:
            # There is nothing to record, and the body runs for its checks alone.
            keys = (None,) * len(keys)
        results = dispatch(chain, op, keys, values, ())
        if _are_troubled(recorders, [y._key for y in results]):
            return self._replayed_for_limit(operands, recorders)
        # Recorders track all the results of an op, but some of these may be constants to them.
        pairs = zip(results, self._known(self._connected, tracked), strict=False)
        return [y if connected else wrap(y._value) for y, connected in pairs]

    def _replayed(self, operands: Sequence[Array]) -> list[Tensor]:
        with np.errstate(all="ignore"):
            return replay(self.body, operands)

    def _replayed_for_limit(
        self, operands: Sequence[Array], recorders: Sequence[Recorder]
    ) -> list[Tensor]:
        for recorder in recorders:
            if isinstance(recorder, Fingerprinting):
                recorder.is_comparable = False
        return self._replayed(operands)

    def unfold(self, recorder: Recorder, operands: Sequence[Array]) -> list[Tensor]:
        return recorder.around(self._replayed, operands)

    def _known(self, make: Callable[..., Any], *masks: Any, examples: Any = None) -> Any:
        """`make(*masks)`, once. What is traced must not depend on the caller's context."""
        try:
            return self._remembered[make.__name__, masks]
        except KeyError:
            pass
        more = () if examples is None else (list(map(value_in, examples)),)
        made = QUIET.copy().run(make, *masks, *more)
        with _forgetting:
            if len(self._remembered) >= _MOST_REMEMBERED:
                del self._remembered[next(iter(self._remembered))]
            return self._remembered.setdefault((make.__name__, masks), made)

    def _of(self, body: Body) -> "GraphOp":
        return GraphOp(body, self.kernel.flags, self.kernel.back_end)

    def _rule(self, derivative: derivatives.Derivative) -> _Rule:
        body, places = derivatives.from_results(self.body, derivative)
        return _Rule(self._of(body), places, derivative.exists)

    def _connected(self, tracked: Mask) -> Mask:
        return as_mask(through(self.body, tracked, by_derivative=True))

    def has_linear_rule(self, values: Values, params: Params, results: Values) -> bool:
        return has_linear_rules(self.body)

    def operands_behind(self, outputs: Sequence[bool]) -> Mask:
        reached = union(chosen(dependence.sources_of_results(self.body, True), outputs))
        return tuple(bool(reached >> place & 1) for place in range(len(self.body.parameters)))

    # Reverse mode

    def _with_residuals(self, wanted: Mask, examples: Values) -> "GraphOp | None":
        """None if the rules cannot be traced. Op by op, they fail only if they are needed."""
        seeded = self._connected(wanted)
        try:
            useful = self._useful(wanted, seeded)
            derivative = Enclosure().run(derivatives.reverse, self.body, useful, seeded, examples)
        except Exception:
            return None
        predicates = dependence.deciding_predicates(self.body)
        body, derivative = derivatives.with_loops_ahead(self.body, derivative)
        op = self._of(derivatives.with_residuals(body, derivative, predicates))
        op.residual_count, op._taped = len(op.body.outputs) - len(self.body.outputs), wanted
        if predicates:
            op._on_path = functools.lru_cache(
                functools.partial(dependence.sources_on_path, op.body, predicates)
            )
        # This is the likeliest request, and need not be traced again.
        seeded += (False,) * (len(op.body.outputs) - len(seeded))
        op._remembered[op._reverse.__name__, (wanted, seeded, False, 0)] = op._rule(derivative)
        return op

    def _useful(self, wanted: Mask, seeded: Mask) -> Mask:
        return tuple(map(min, wanted, self.operands_behind(seeded)))

    def _reverse(
        self, wanted: Mask, seeded: Mask, again: bool, trusted: int, examples: Values
    ) -> _Rule:
        """For `again` and `trusted`, which only matter at singular points, see `Enclosure`."""
        arguments = self.body, self._useful(wanted, seeded), seeded, examples
        enclosure = Enclosure(again, is_inspected=True, trusted_seeds=trusted)
        return self._rule(enclosure.run(derivatives.reverse, *arguments))

    def plan(self, tracked: Mask) -> Plan:
        return self._known(self._plan, tracked)

    def _plan(self, tracked: Mask) -> Plan:
        steps = tuple((place, _share_at(place)) for place, flag in enumerate(tracked) if flag)
        return Plan(steps, True, (True,) * len(tracked))

    def common(self, cotangents: Sequence[Array | None], saved: Saved, steps: Any) -> list[Any]:
        results, *operands = saved
        wanted = [False] * len(operands)
        for place, _ in steps:
            wanted[place] = True
        seeded = tuple([g is not None for g in cotangents])
        again, trusted = False, 0
        if self.singularity is not None:
            again = is_differentiated()
            self._has_seen_all &= not again or tuple(wanted) == self._taped
            trusted = sum(seeded[len(seeded) - self.residual_count :]) * self._has_seen_all
        rule = self._known(self._reverse, tuple(wanted), seeded, again, trusted, examples=operands)
        shares = rule([*results, *operands, *chosen(cotangents, seeded)])
        if self._on_path is None or isinstance(outcomes := value_in(results[-1]), Opaque):
            return shares
        # What only the other branch uses is unconnected, though the rule has to give it zeros.
        reached = union(chosen(self._on_path(outcomes.tobytes()), seeded))
        return [share if reached >> place & 1 else None for place, share in enumerate(shares)]

    # Forward mode

    def _forward(self, seeded: Mask, again: bool, examples: Values) -> _Rule:
        arguments = self.body, seeded, self._connected(seeded), examples
        enclosure = Enclosure(again, is_inspected=True, seeds_may_be_lost=False)
        return self._rule(enclosure.run(derivatives.forward, *arguments))

    def jvp(self, tangents: Sequence[Array | None], saved: Saved, out: Any) -> Any:
        results, *operands = saved
        seeded = tuple([tangent is not None for tangent in tangents])
        again = self.singularity is not None and is_differentiated()
        rule = self._known(self._forward, seeded, again, examples=operands)
        return rule([*results, *operands, *chosen(tangents, seeded)])

    # Batching

    def _batched(self, given: Mask, size: int, examples: Values) -> tuple["GraphOp", Mask]:
        made = as_mask(through(self.body, given, by_derivative=False))
        types = [
            ArrayType((size, *like.shape), like.dtype) if flag else like
            for like, flag in zip(self.body.parameter_types, given, strict=True)
        ]
        whole = as_batched_function(self.body, given, made, size)
        return self._of(trace_body(whole, types, examples, every_rule=True)), made

    def meets_batcher(
        self, batcher: Batcher, outer: Chain, keys: Keys, values: Values, params: Params
    ) -> Any:
        """Unlike a batching rule, this leaves a result that the examples share as it is."""
        given = tuple(map(batcher.owns, values))
        operands = [
            wrap(value.data, value.key) if flag else pack(value, key)
            for value, key, flag in zip(values, keys, given, strict=True)
        ]
        op, made = self, (False,) * len(self.body.outputs)
        if True in given:
            op, made = self._known(self._batched, given, batcher.size, examples=operands)
        # The recorders outside must not meet the keys of the family that is made here.
        results = [
            batcher.example(y) if flag else y if y._key is None else outer.run(shapes.identity, y)
            for y, flag in zip(outer.run(op, operands), made, strict=True)
        ]
        if any(y._key for y in results):
            family = tuple(y._key or Key(y.shape, y.dtype) for y in results)
            for position, y in enumerate(results):
                y._key = SiblingKey(family, position)
        return tuple(results)


def _are_troubled(recorders: Sequence[Recorder], keys: Keys) -> bool:
    """Whether a tangent comes from a singular point. Only op by op can its limit be taken."""
    return any(
        recorder.trouble(known) is not None
        for recorder in recorders
        if isinstance(recorder, LimitAccumulator) and recorder.troubles is not None
        for key in keys
        for known in lineage(key)
    )


def _counts_as_tape(recorder: Recorder) -> bool:
    """A run that is compared with one on a tape must meet the same op, with the same residuals."""
    return isinstance(recorder, (Tape, FirstRun, Rerun)) or (
        isinstance(recorder, Fingerprinting) and recorder.mirrors_tape
    )


def _share_at(place: int) -> Pull:
    return lambda shares, saved, like: shares[place]


def _tracked(recorders: Sequence[Recorder], keys: Keys) -> Mask:
    found = [False] * len(keys)
    for recorder in recorders:
        for place, key in enumerate(keys):
            if key is not None and not found[place]:
                found[place] = recorder.tracks(key) or (
                    key.behind is not None and any(map(recorder.tracks, lineage(key)))
                )
    return tuple(found)
