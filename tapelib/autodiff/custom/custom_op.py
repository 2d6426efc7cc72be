"""`CustomOp`: one call of something whose rules the user wrote.

`record_operation`, `custom_gradient`, `primitive` and `recompute_grad` all come down to this.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any
from weakref import ref

import numpy as np

from tapelib.autodiff.arguments import zeros_like
from tapelib.autodiff.batching.batcher import Batcher
from tapelib.autodiff.batching.per_example import batcher_of, joined, results_per_example
from tapelib.autodiff.custom.linearity import Audit, Derivatives, Trial, filled, is_linear
from tapelib.autodiff.reverse.backward import backward
from tapelib.autodiff.tape import Tape
from tapelib.autodiff.user_state.past import NoAssignments, Past
from tapelib.core.chain import Chain, current
from tapelib.core.conversions import DIFFERENTIATING_RULE, is_tracked
from tapelib.core.devices import IN_USE, devices, key_for
from tapelib.core.dispatch import dispatch, pack, unpack
from tapelib.core.keys import Key, Keys, lineage
from tapelib.core.op import Array, Op, Params, Plan, Pull, Saved, Values
from tapelib.core.operands import as_tensor, is_inexact
from tapelib.core.storage import ensure_key
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import ConversionError, InvalidTypeError, InvalidValueError, NoRuleError
from tapelib.ops.arrays.fitting import fit_tangent
from tapelib.plumbing import nest
from tapelib.plumbing.contexts import run_with

# rule(op, derivatives, saved) takes a Tensor or None per output and returns a derivative or None
# per input, or the other way round for forward mode.
CustomRule = Callable[["CustomOp", list[Any], Saved], Sequence[Any]]
# A derivative, or None, for each input or for each output.
Found = list[Tensor | None]


class CustomOp(Op):
    """Either rule may be None, and is then derived from the other.

    `written` holds the user's own functions behind the rules, whose state is kept as at the call.
    `function` holds the one that computed the results, and its arguments.
    """

    differentiable = several_outputs = custom = True

    def __init__(
        self,
        name: str,
        backward: CustomRule | None,
        forward: CustomRule | None,
        reads_values: bool = False,
        written: Sequence[Any] = (),
        function: Sequence[Any] = (),
    ) -> None:
        super().__init__(name, _no_kernel)
        self.backward, self.forward = backward and devices().guarded_rule(backward), forward
        self.reads_values = reads_values
        self.inputs: list[Key] = []
        self.written, self._function, self.past = written, function, Past([])
        # Those of the outputs and of the inputs.
        self._ids: tuple[list[int], list[int]] = ([], [])
        # If a slope may have been computed out of the recorders' sight: the inputs, and the test
        # of whether it was for those at some positions. See `hidden_slopes`.
        self.suspicion: tuple[list[Any], Callable[[list[int]], bool]] | None = None

    def record(self, outputs: Sequence[Array], inputs: Sequence[Array]) -> tuple[Tensor, ...]:
        """Tell the recorders that `inputs` gave `outputs`, and return those under new keys."""
        if not outputs:
            return ()
        try:
            results = tuple(as_tensor(output)._value for output in outputs)
        except InvalidTypeError as error:
            raise InvalidTypeError(
                f"Every output of {self.name} must be an array. {error}"
            ) from None
        unpacked = list(map(unpack, inputs))
        values, keys = tuple(pair[0] for pair in unpacked), [pair[1] for pair in unpacked]
        self.inputs = [key_for(x if hasattr(x, "shape") else np.asarray(x)) for x in values]
        self.origins = [ref(y._key) if isinstance(y, Tensor) and y._key else None for y in outputs]
        # Only a tape runs a rule later.
        recorders = current().active_recorders() if self.written and any(keys) else ()
        if any(isinstance(recorder, Tape) for recorder in recorders):
            self.past = Past.for_rule(*self.written, function=self._function)
        self._function = ()
        self.kernel = lambda *_: results
        try:
            recorded: tuple[Tensor, ...] = dispatch(current(), self, keys, values, ())
        finally:
            # The tape keeps this op, which must not keep the results.
            self.kernel = _no_kernel
        self._ids = [y._key.id for y in recorded if y._key], [key.id for key in keys if key]
        return recorded

    def meets_batcher(
        self, batcher: Batcher, outer: Chain, keys: Keys, values: Values, params: Params
    ) -> Any:
        """To the recorders outside, a batch of calls is one call whose rules are batched."""
        results = self.kernel()
        # A call that the examples share is made once, and gets the sum of their cotangents. For a
        # rule that clips, that does not give the sum of what it gives each of them.
        if not any(map(batcher.owns, (*values, *results))) and (
            not is_differentiated_outside(batcher, outer, keys)
            or self.has_linear_rule(values, params, results)
        ):
            return dispatch(outer, self, keys, values, params)

        def batched(rule: Callable[..., Any], likes: Sequence[Key]) -> CustomRule:
            def on_examples(op: CustomOp, derivatives: list[Any], saved: Saved) -> list[Any]:
                wholes = (derivatives, saved)
                examples = map(batcher.example, _own(nest.leaves(wholes)))
                found = batcher.run(rule, *nest.rebuild(wholes, examples))
                return [
                    batcher.whole(result) if result is not None and is_inexact(like) else None
                    for result, like in zip(found, likes, strict=True)
                ]

            return on_examples

        outputs = [Key(result.shape, result.dtype) for result in results]
        whole = CustomOp(
            self.name,
            self.backward and batched(self.vjp, self.inputs),
            self.forward and batched(functools.partial(self.jvp, out=outputs), outputs),
            self.reads_values,
        )
        # Even a shared input is repeated, so that the rule gives each example's share of it.
        arrays = [list(map(wrap, results)), list(map(pack, values, keys))]
        return batcher.examples(
            outer.run(lambda: whole.record(*[list(map(batcher.whole, part)) for part in arrays]))
        )

    def has_linear_rule(self, values: Values, params: Params, results: Values) -> bool:
        if self.backward is None:
            return True
        saved = (tuple(map(wrap, results)), *[pack(x, None) for x in values])
        chain = functools.reduce(Chain.without, current().active_recorders(), current())
        try:
            with self.rehearsal():
                return chain.extended([NoAssignments()]).run(
                    is_linear,
                    lambda gradients: self.vjp(gradients, saved),
                    list(map(key_for, results)),
                    len(values),
                )
        except Exception:  # The backward pass will raise that, if it needs the rule.
            return False

    def rehearsal(self) -> contextlib.AbstractContextManager[None]:
        return Past.rehearsal(*self.written)

    def reads(self, position: int) -> Collection[int]:
        return ()

    def plan(self, tracked: tuple[bool, ...]) -> Plan:
        keep = self.reads_values
        return Plan(super().plan(tracked).steps, keep, (keep,) * len(tracked))

    def pull(self, position: int) -> Pull:
        return lambda gradients, saved, like: gradients[position]

    def common(self, cotangents: Sequence[Array], saved: Saved) -> list[Array]:
        pairs = zip(self.vjp(cotangents, saved), self.inputs, strict=True)
        results = [g if g is None else devices().arrived(g, key) for g, key in pairs]
        if current().observed():
            return results
        # As views, which nobody takes for arrays that the walk made and may give away.
        return [None if result is None else result._value[...] for result in results]

    def vjp(self, cotangents: Sequence[Array], saved: Saved) -> Found:
        if self.backward is not None:
            return self._guarded(self._pull(cotangents, saved))
        outputs = [Key(out.shape, out.dtype) for out in saved[0]]
        return self._transposed(
            Tape(), lambda ts: self._push(ts, saved, outputs), self.inputs, _own(cotangents)
        )

    def jvp(self, tangents: Sequence[Array | None], saved: Saved, out: Any) -> Found:
        return self._guarded(self._push(tangents, saved, out))

    def jvp_from_backward(
        self, tape: Tape, tangents: Derivatives, saved: Saved, outputs: list[Key]
    ) -> Found:
        if IN_USE:
            # Their own keys learn where they are only when all the recorders are done.
            outputs = [key_for(as_tensor(y)._value) for y in saved[0]]
        return self._transposed(tape, lambda gs: self._pull(gs, saved), outputs, tangents)

    def _pull(self, gs: Sequence[Array], saved: Saved) -> Found:
        self.past.leave_names_of(*self._ids)
        return self.past.run_rule(self._call, self.backward, gs, saved, self.inputs, "input")

    def _push(self, ts: Sequence[Array], saved: Saved, out: Any) -> Found:
        return self.past.run_rule(self._call, self.forward, ts, saved, out, "output")

    def zeros_for_absent(self, tangents: Derivatives) -> Found:
        """`tangents`, in which every float or complex input has one."""
        return [
            zeros_like(like) if t is None and is_inexact(like) else t
            for t, like in zip(tangents, self.inputs, strict=True)
        ]

    def _guarded(self, results: Found) -> Found:
        """The results plus a zero, whose derivative raises if theirs would be wrong."""
        if self.suspicion is None:
            return results
        inputs, is_hidden = self.suspicion
        places = [n for n, x in enumerate(inputs) if isinstance(x, Tensor) and is_tracked(x._key)]
        if not places:
            return results

        @functools.cache
        def refuse_if_hidden() -> None:
            if is_hidden(places):
                raise NoRuleError(
                    f"The rule of {self.name} uses numbers that were computed from its arguments "
                    "outside tapelib, after .numpy() say. They would pass for constants, and this "
                    "higher derivative would be wrong. Compute the slope in the rule, from the "
                    "Tensors themselves, with a tl.primitive for any step that needs plain arrays."
                )

        def checking(count: int) -> CustomRule:
            return lambda op, derivatives, saved: refuse_if_hidden() or [None] * count

        guard = CustomOp(self.name, checking(len(places)), checking(1))
        [zero] = guard.record([np.float16(0)], [inputs[n] for n in places])
        return [y + zero if y is not None and is_inexact(y) else y for y in results]

    def _call(
        self, rule: Any, given: Values, saved: Saved, likes: Sequence[Key], role: str
    ) -> Found:
        recorders = current().active_recorders()
        batcher = batcher_of((given, saved)) if current().interceptor else None
        try:
            # The rule may write to what it is given, and may have to be given it again.
            returned = run_with(DIFFERENTIATING_RULE, recorders, rule, self, _own(given), saved)
        except Exception:
            # Code for plain arrays fails on a batched tensor in any number of ways.
            if batcher is None:
                raise
            returned = None
        if returned is None:
            assert batcher is not None
            return self._call_per_example(rule, (given, saved), likes, role, batcher)
        kind = "gradient" if role == "input" else "tangent"
        if len(returned) != len(likes):
            raise InvalidValueError(
                f"The rule of {self.name} returned {len(returned)} {kind}s for {len(likes)} "
                f"{role}s. Return one for each, with None for those that have none."
            )
        results = [None if result is None else as_tensor(result) for result in returned]
        for position, (result, like) in enumerate(zip(results, likes, strict=True)):
            if result is not None and result.shape != like.shape and is_inexact(like):
                raise InvalidValueError(
                    f"The rule of {self.name} returned a {kind} of shape {result.shape} for "
                    f"{role} {position}, which has shape {like.shape}. They must be equal."
                    + (" Sum it over the axes that were broadcast." if role == "input" else "")
                )
        return results

    def _call_per_example(
        self, rule: CustomRule, arguments: Any, likes: Sequence[Key], role: str, batcher: Batcher
    ) -> Found:
        def call(example: Any) -> Found:
            return self._call(rule, example[0], example[1], likes, role)

        rows = results_per_example(f"The rule of {self.name}", call, arguments, batcher)
        return [
            joined(self.name, [zeros_like(like) if x is None else x for x in column], batcher)
            if is_inexact(like) and any(x is not None for x in column)
            else None
            for column, like in zip(zip(*rows, strict=True), likes, strict=True)
        ]

    def _transposed(
        self, tape: Tape, rule: Callable[..., Found], likes: Sequence[Key], seeds: Derivatives
    ) -> Found:
        """Apply the transpose of `rule` to `seeds`, which turns either mode into the other.

        A rule is linear in the derivatives that it is given, and the gradient of a linear function
        is its transpose, at whatever point it is taken. So this takes it at dummy ones.
        """
        dummies, audit = [filled(like, 1) for like in likes], Audit()
        keys = [ensure_key(dummy) for dummy in dummies]
        tape.watch(*keys)
        try:
            results = tape.around(audit.run, rule, dummies)
        except (ConversionError, NoRuleError) as error:
            raise self._underivable("cannot be differentiated") from error

        pairs = [
            (ensure_key(result), fit_tangent(seed, ensure_key(result)))
            for result, seed in zip(results, seeds, strict=True)
            if result is not None and seed is not None and is_inexact(seed) and is_inexact(result)
        ]
        transposed = backward(tape.take_entries(), pairs, keys)
        if not audit.is_linear:
            with self.rehearsal():
                trial = Trial(rule, likes, [seed is not None for seed in seeds])
                passes = trial.is_linear() and trial.is_transposed(seeds, transposed)
            # A trace must also hold for other values than those at hand.
            if not passes or (current().tracer and trial.is_blind()):
                raise self._underivable(
                    "is not linear in the derivative it is given, or detaches it"
                )
        return self._guarded(transposed)

    def _underivable(self, reason: str) -> NoRuleError:
        given, missing = ("reverse", "forward") if self.forward is None else ("forward", "reverse")
        return NoRuleError(
            f"{self.name} has no {missing} rule, and none can be derived from its {given} rule, "
            f"which {reason}. Write that rule with NumPy functions on the tensors themselves, or "
            "give both rules: tl.primitive(fn, vjp=..., jvp=...)."
        )


def is_differentiated_outside(batcher: Batcher, outer: Chain, keys: Keys) -> bool:
    """Whether a recorder around the batch, or around a graph of it, may want a derivative."""
    if batcher.in_loop:
        return False
    handlers = current().handlers
    # A rerun has to repeat the first run, whose own op has been batched if that was needed.
    inside = handlers[handlers.index(batcher) :] if batcher in handlers else ()
    if any(getattr(handler, "repeats", False) for handler in inside):
        return False
    recorders = outer.active_recorders()
    known = [behind for key in keys for behind in lineage(key)]
    return outer.tracer is not None or any(r.tracks(key) for r in recorders for key in known)


def _no_kernel(*values: Array) -> Any:
    raise AssertionError("a custom op is recorded once, by CustomOp.record")


def _own(derivatives: Sequence[Array | None]) -> list[Any]:
    """Tensors that a rule may write to without harm to anybody else's."""
    return [
        x if x is None else as_tensor(x) if isinstance(x, Tensor) else wrap(x) for x in derivatives
    ]
