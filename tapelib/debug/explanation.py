"""`explain`: why a gradient is None.

A tape knows the ops that it recorded and nothing of the others. So a cause is stated as a fact
only where the tape's entries or its rare events prove it, and otherwise as a suspect.
"""

from typing import Any

from tapelib.autodiff.reverse.gradient_tape import GradientTape
from tapelib.autodiff.reverse.rare_events import MOST_CUTS, MOST_WATCHES, Results
from tapelib.autodiff.tape import tracked_inputs
from tapelib.core.keys import Key
from tapelib.core.operands import describe, is_inexact
from tapelib.core.tensor import Tensor
from tapelib.core.variable import Variable
from tapelib.debug.inspection import recorder_of
from tapelib.numpy._dispatch.names import op_name, real_op
from tapelib.plumbing import nest
from tapelib.plumbing.nest import Nest

_WATCH_FIRST = "Call tape.watch(source) before its first use."
_CONNECTED = "Connected: the target depends on the source, so the gradient is not None."


class Explanation(str):
    """Text that a REPL or notebook shows without quotes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def explain(tape: GradientTape, target: Nest, source: Nest) -> str:
    """Text that says why `tape.gradient(target, source)` is None, or that it is not.

    Call it before `gradient` or after, even if that consumed the tape; it changes nothing. What
    the tape cannot prove is given as a list of possible causes. A nest of sources gets an answer
    for each.

    >>> x = tl.constant(2.0)
    >>> with tl.GradientTape() as tape:
    ...     y = x * x
    >>> tl.debug.explain(tape, y, x)
    The source was never watched by this tape. Call tape.watch(source) before ...
    """
    recorder_of(tape)
    targets, sources = nest.leaves(target), nest.leaves(source)
    if problem := _unfit_targets(targets):
        return Explanation(problem)
    if not sources:
        return Explanation("There is no source: it is None or an empty nest.")
    inquiry = _Inquiry(tape, targets)
    if nest.is_leaf(source):
        return Explanation(inquiry.answer(source))
    paths: dict[str, list[str]] = {}
    for path, leaf in zip(nest.paths(source, "source"), sources, strict=True):
        paths.setdefault(inquiry.answer(leaf), []).append(path)
    return Explanation("\n\n".join(f"{', '.join(p)}:\n{text}" for text, p in paths.items()))


def _unfit_targets(targets: list[Any]) -> str | None:
    if not targets:
        return (
            "The target is None or empty. If it is an earlier gradient, explain that one; if a "
            "function returned it, check that function's `return`."
        )
    for target in targets:
        if not isinstance(target, Tensor):
            return (
                f"The target is {describe(target)}, not a Tensor, so it carries no derivative. It "
                "was computed from plain arrays alone, or left the tape through .numpy(). Compute "
                "it from tl.constant or tl.Variable values, and keep it a Tensor."
            )
    if not any(map(is_inexact, targets)):
        return (
            f"The target has the integer or boolean dtype {targets[0].dtype}, which carries no "
            "derivative. Comparisons, argmax and casts to integers give such results; use a "
            "smooth function of floats in their place."
        )
    return None


def _key_of(tensor: Tensor) -> Key | None:
    """Bringing a view up to date would add to the tape, so its buffer answers for it."""
    view = tensor._view
    outdated = view is not None and view.version != view.storage.version
    return view.storage.buffer._key if view is not None and outdated else tensor._key


class _Inquiry:
    def __init__(self, tape: GradientTape, targets: list[Tensor]) -> None:
        self.consumed = tape._consumed
        self.tape = recorder_of(tape)
        self.events = self.tape.events
        keys = [key for key in map(_key_of, filter(is_inexact, targets)) if key is not None]
        self.keys, self.ids = keys, {key.id for key in keys}
        self.tracked = [key for key in keys if self._was_tracked(key)]
        self.upstream, _ = self._upstream(through_custom=True)
        self.surely_upstream, self.custom_rules = self._upstream(through_custom=False)

    def _upstream(self, through_custom: bool) -> tuple[set[int], dict[str, None]]:
        """The ids that the targets were computed from, and the custom ops that ended the search."""
        found, pending = set(self.ids), list(self.keys)
        stops: dict[str, None] = {}
        while pending:
            entry = self.tape.entry_of(key := pending.pop())
            if entry is None:
                continue
            op, inputs = real_op(entry[0]), tracked_inputs(entry)
            parents = list(inputs.values())
            if op.selective:
                behind = op.operands_behind([output == key.id for output in entry[4]])
                parents = [parent for position, parent in inputs.items() if behind[position]]
            if op.custom and parents and not through_custom:
                stops[op_name(entry[0])] = None
                continue
            pending += [parent for parent in parents if parent.id not in found]
            found.update(parent.id for parent in parents)
        return found, stops

    def _ever_tracked(self, key: Key | None) -> bool:
        # A key keeps its watchers when a tape is emptied.
        return key is not None and self.tape.alone[0] in key.watchers

    def _was_tracked(self, key: Key) -> bool:
        """Whether the tape tracks the value, or did when it was consumed."""
        if not self.consumed or not self._ever_tracked(key):
            return self.tape.tracks(key)
        reset_at, watches = self.events.reset_at, self.events.watches
        renewed = key.id in watches or key.id in self.tape.variables or len(watches) == MOST_WATCHES
        return reset_at is None or key.id > reset_at or renewed

    def answer(self, source: Any) -> str:
        if not isinstance(source, Tensor):
            return (
                f"The source is {describe(source)}, not a Tensor, so no tape can track it. Write "
                "x = tl.constant(x), watch that, and compute the target from it."
            )
        if not is_inexact(source):
            return (
                f"The source has the integer or boolean dtype {source.dtype}, which tapes do not "
                "track. Create it from floats: 2.0 for 2, or x.astype(float)."
            )
        key = getattr(source, "_watched_as", {}).get(self.tape.alone[0])
        if key is None or not self._was_tracked(key):
            key = _key_of(source)
        if key is not None and (verdict := self._connection(key)):
            return verdict
        if not self.tape.was_entered:
            return "The tape has never been entered. Compute the target inside `with tape:`."
        if key is None or not self._was_tracked(key):
            return self._unwatched(source, key)
        return self._unconnected(key)

    def _results_for(self, key: Key) -> Results | None:
        """The latest backward pass that settles the question for this source."""
        for results in reversed(self.events.results):
            reached = results.reached.get(key.id)
            # A gradient of several targets may have come from any one of them.
            covers = self.ids == results.targets if reached else self.ids <= results.targets
            if reached is not None and self.ids and covers:
                return results
        return None

    def _connection(self, key: Key) -> str | None:
        """The answer if there is a path from the source to a target."""
        results = self._results_for(key)
        if key.id in self.surely_upstream or (results and results.reached[key.id]):
            consumed = " The tape is consumed by now; persistent=True would allow another call."
            return _CONNECTED + consumed * self.consumed
        # A walk visits only the entries that lead to one of its sources.
        alone = results and len(results.reached) == 1 and results.targets == self.ids
        if results and results.silent_rules and (alone or key.id in self.upstream):
            return (
                "The target depends on the source, but a custom rule on the way returned None for "
                f"its input: {', '.join(results.silent_rules)}. Return a gradient there."
            )
        if key.id in self.upstream:
            return (
                "Connected, but only through ops with a custom rule, such as "
                f"{', '.join(self.custom_rules)}. The gradient is None only if such a rule returns "
                "None; call gradient() and ask again to find out."
            )
        return None

    def _unwatched(self, source: Tensor, key: Key | None) -> str:
        if self._ever_tracked(key):
            return (
                "The tape was reset, and so forgot the source. Watch it again, and compute the "
                "target again, after reset()."
            )
        if not isinstance(source, Variable):
            return (
                f"The source was never watched by this tape. {_WATCH_FIRST} Only trainable "
                "Variables are watched unasked, and `w = w - step` gives a plain Tensor, unlike "
                "w.assign_sub(step)."
            )
        if not source.trainable:
            return f"This Variable has trainable=False, and was never watched. {_WATCH_FIRST}"
        if not self.tape.watch_accessed_variables:
            return (
                "The tape has watch_accessed_variables=False, and this Variable was never watched. "
                + _WATCH_FIRST
            )
        return (
            "The source is a Variable that was never read while this tape was recording. The "
            "target does not use it, or used it outside the `with` block, under stop_recording() "
            "or in another thread with a recorder of its own."
        )

    def _unconnected(self, key: Key) -> str:
        watch = self.events.watches.get(key.id)
        was_outside = watch and not (watch.in_block or self.tape.entered)
        if watch and was_outside and watch.time > self.tape.entry_number:
            return f"The source was watched too late: the `with` block had ended. {_WATCH_FIRST}"
        # An untracked target got its id when somebody asked for it, which may be much later.
        made = max((target.id for target in self.tracked), default=None)
        if made is not None and len(self.tracked) == len(self.keys):
            if watch and made < watch.time:
                return (
                    f"The source was watched too late: the target already existed. {_WATCH_FIRST}"
                )
            if made < key.id:
                return (
                    "The source was computed after the target, or written to in place since, so "
                    "the target did not use its present value. To differentiate by the value that "
                    "it had before a write, watch it before the write."
                )
        if made is None and any(map(self._ever_tracked, self.keys)):
            return "The tape was reset after the target was computed. Compute the target again."

        results = self._results_for(key)
        if made is None:
            fact = "The tape tracks the source, but did not record the target."
        elif self.consumed and results is None:
            fact = (
                "The tape tracked both the source and the target, but it is consumed, and its "
                "one call asked for another gradient. They may well be connected: ask before "
                "gradient(), or use persistent=True. If they are not, it is for one of these."
            )
        else:
            fact = "The tape tracks both, but no recorded ops lead from the source to the target."
        suspects = self._cuts(key)
        if results and results.silent_rules and self.consumed:
            suspects.append(f"A custom rule returned None: {', '.join(results.silent_rules)}.")
        if watch and watch.earlier_ops:
            suspects.append(
                f"The source was watched late, after {watch.earlier_ops} recorded op(s). Its uses "
                "before then do not count."
            )
        if self.events.paused:
            suspects.append("The tape was paused by stop_recording(), and missed the ops in there.")
        if self.events.reset_at is not None:
            suspects.append("The tape was reset, and forgot the ops before that.")

        unseen = ["A step ran outside the `with` block."]
        if watch and not watch.earlier_ops:
            unseen.append(
                "The source was watched late, after the target's computation had used it."
            )
        unseen.append("The path goes through integers or booleans: a comparison, argmax, an index.")
        unseen += [
            f"One of the uses of {how} after the first {MOST_CUTS} cut the path."
            for how, cuts in self.events.cuts.items()
            if len(cuts) == MOST_CUTS
        ]
        unseen.append("The target does not use the source, or uses another tensor of equal value.")
        seen = _listed("Possible causes that the tape saw:", suspects)
        return fact + seen + _listed("Possible causes that a tape cannot see:", unseen)

    def _cuts(self, key: Key) -> list[str]:
        found: dict[tuple[str, Any], str] = {}
        for how, cuts in self.events.cuts.items():
            for cut in cuts:
                if cut.value_id == key.id:
                    value = "the source"
                elif key.id in cut.ancestors:
                    value = "a value computed from the source"
                elif cut.complete or cut.value_id < key.id:
                    continue
                else:
                    value = "a value that may depend on the source"
                text = f"The derivative of {value} was dropped by {how}:\n    {cut.line}"
                found.setdefault((how, cut.line), text)
        return list(found.values())


def _listed(title: str, items: list[str]) -> str:
    return "\n- ".join([f"\n{title}", *items]) if items else ""
