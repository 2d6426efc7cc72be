"""`GradientTape`: the tape as users hold it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, Self, overload

import numpy as np

from tapelib.autodiff import arguments
from tapelib.autodiff.arguments import Unconnected, tensors_in, unconnected_filler
from tapelib.autodiff.reverse.backward import backward
from tapelib.autodiff.reverse.jacobians import jacobians, refuse_to_mix_components
from tapelib.autodiff.reverse.latecomers import Backdrop
from tapelib.autodiff.reverse.op_tape import OpTapeEntry, views_of
from tapelib.autodiff.reverse.rare_events import ExplainableTape, RareEvents
from tapelib.autodiff.reverse.row_jacobians import row_jacobians
from tapelib.autodiff.tape import Entry, leading_from
from tapelib.core.absent import gaps_in, refuse_gap
from tapelib.core.causes import surface_refusal
from tapelib.core.chain import EMPTY, current
from tapelib.core.keys import Key, Keys, new_id
from tapelib.core.losses import refuse_if_lost
from tapelib.core.operands import as_tensor, is_inexact
from tapelib.core.overrides import OPS
from tapelib.core.storage import ensure_key
from tapelib.core.tensor import Computed, Tensor
from tapelib.core.variable import Variable
from tapelib.errors import InvalidTypeError, InvalidValueError, StateError
from tapelib.ops.aliasing import watching
from tapelib.plumbing import nest
from tapelib.plumbing.nest import Nest


class GradientTape:
    """Records the ops on watched tensors inside its `with` block, to differentiate them in reverse.

    One call of `gradient`, `jacobian` or `batch_jacobian` consumes the tape, unless it is
    `persistent`. Trainable variables are watched when read, unless `watch_accessed_variables` is
    off. What another thread computes from a tracked tensor is recorded too, or else a derivative
    that needs it raises.

    >>> x = tl.constant([1.0, 2.0])
    >>> with tl.GradientTape() as tape:
    ...     tape.watch(x)
    ...     y = np.sum(x**3)
    >>> tape.gradient(y, x)
    Tensor([ 3., 12.], dtype=float64)
    """

    def __init__(self, persistent: bool = False, watch_accessed_variables: bool = True) -> None:
        self._tape = ExplainableTape(watch_accessed_variables)
        self._tape.belong_to_this_thread()
        self._persistent = persistent
        self._consumed = False
        self._pauses = 0

    def __enter__(self) -> Self:
        self._refuse_if_consumed()
        self._tape.was_entered = True
        self._tape.belong_to_this_thread()
        self._tape.enter()
        self._tape.recording = not self._pauses
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        try:
            self._tape.exit()
        except BaseException:
            # Ctrl-C may have cut it short.
            self._tape.exit()
            raise
        surface_refusal(error)

    def _update_recording(self) -> None:
        self._tape.recording = self._tape.entered and not (self._pauses or self._consumed)

    def _refuse_if_consumed(self) -> None:
        if self._consumed:
            raise StateError(
                "This tape was consumed by an earlier gradient or Jacobian. Create it with "
                "persistent=True to use it more than once, or call reset() and record again."
            )

    def watch(self, tensors: Nest) -> None:
        """Track a tensor, or a nest of them, from now on. Integer tensors are ignored.

        Gradients are taken with respect to the value that a tensor has now, whatever is written
        to it later. The elements of a view count also where they are read through its array.
        """
        for tensor in tensors_in(tensors, "What a tape watches", InvalidValueError):
            if isinstance(tensor, Variable):
                self._tape.note_watch(tensor._key)
                self._tape.watch_variable(tensor)
            elif is_inexact(tensor):
                arguments.refuse_if_batched_inside(tensor, self._tape)
                with watching.watching(tensor):
                    self._watch_value(tensor)

    def _watch_value(self, tensor: Tensor) -> None:
        tape, key = self._tape, watching.key_to_watch(tensor)
        if not tape.tracks(key):
            tape.note_watch(key)
            tape.watch(key)
            record_copy = partial(tape.record, EMPTY, OPS[np.positive], (key,), (None,), ())
            watching.watch_aliases(tensor, record_copy)
        elif self._pinned(tensor):
            return
        else:
            watching.keep_on_path(tensor)
        with tape.watching:
            pins = getattr(tensor, "_watched_as", {})
            alive = {watcher: pin for watcher, pin in pins.items() if watcher() is not None}
            tensor._watched_as = {**alive, tape.alone[0]: key}

    def _pinned(self, tensor: Tensor) -> Key | None:
        """The key that `tensor` had when this tape began to watch it."""
        key = getattr(tensor, "_watched_as", {}).get(self._tape.alone[0])
        return key if key is not None and self._tape.tracks(key) else None

    def watched_variables(self) -> tuple[Variable, ...]:
        """The variables that this tape watches, in the order in which they were created."""
        variables = self._tape.variables
        return tuple(variables[key_id] for key_id in sorted(variables))

    def should_record(self, inputs: Nest) -> bool:
        """Whether the tape wants an op on these inputs: one is tracked, and it is not paused."""
        keys = [
            arguments.present_key(leaf) for leaf in nest.leaves(inputs) if isinstance(leaf, Tensor)
        ]
        return not self._pauses and any(self._tape.tracks(key) for key in keys if key is not None)

    @contextmanager
    def stop_recording(self) -> Iterator[Self]:
        """A block in which this tape, and no other, records nothing.

        A write in it makes constants of the elements that it sets, and of no others.

        >>> w = tl.Variable(3.0)
        >>> with tl.GradientTape() as tape:
        ...     with tape.stop_recording():
        ...         scale = w * w
        ...     y = scale * w
        >>> tape.gradient(y, w)
        Tensor(9., dtype=float64)
        """
        try:
            self._pauses += 1
            self._tape.events.paused = True
            self._update_recording()
            yield self
        finally:
            self._pauses -= 1
            self._update_recording()

    def reset(self) -> None:
        """Forget everything that was recorded or watched. A consumed tape works again."""
        self._tape.clear()
        self._tape.variables.clear()
        self._tape.loss = None
        vars(self._tape).pop("gaps", None)
        self._tape.events = RareEvents(reset_at=new_id())
        self._consumed = False
        self._update_recording()

    @cached_property
    def _views(self) -> tuple[Mapping[int, int], Mapping[int, OpTapeEntry]]:
        return views_of(self._tape)

    @property
    def tensor_tape(self) -> Mapping[int, int]:
        """For each tracked tensor's id, the id of the op that made it, or -1 if it was watched."""
        return self._views[0]

    @property
    def op_tape(self) -> Mapping[int, OpTapeEntry]:
        """For each recorded op's id, its `OpTapeEntry`.

        >>> with tl.GradientTape() as tape:
        ...     y = np.sin(2 * tl.Variable(1.0))
        >>> [entry.op_type for entry in tape.op_tape.values()]
        ['multiply', 'sin']
        """
        return self._views[1]

    # The Any stands for None, which a caller who knows that the source is connected need not check.
    @overload
    def gradient(
        self,
        target: Nest,
        sources: Tensor,
        output_gradients: Nest = None,
        unconnected_gradients: Unconnected = "none",
    ) -> Tensor | Any: ...
    @overload
    def gradient(
        self,
        target: Nest,
        sources: Nest,
        output_gradients: Nest = None,
        unconnected_gradients: Unconnected = "none",
    ) -> Nest: ...
    def gradient(
        self,
        target: Nest,
        sources: Nest,
        output_gradients: Nest = None,
        unconnected_gradients: Unconnected = "none",
    ) -> Nest:
        """The gradient of `target` by each of `sources`, in a nest like `sources`.

        All elements of all targets are added up, weighted by `output_gradients` if it is given.
        A source that the target does not depend on gets None, or zeros if `unconnected_gradients`
        is "zero".

        >>> w, unused = tl.Variable(3.0), tl.Variable(1.0)
        >>> with tl.GradientTape() as tape:
        ...     y = w * w
        >>> tape.gradient(y, {"w": w, "unused": unused})
        {'w': Tensor(6., dtype=float64), 'unused': None}
        """
        fill = unconnected_filler(unconnected_gradients)
        targets, leaves = _targets_in(target), tensors_in(sources, "sources")
        seeds = None if output_gradients is None else _flat_seeds(target, output_gradients)
        gradients = self.compute_gradient(targets, leaves, seeds)
        return nest.rebuild(sources, map(fill, gradients, leaves))

    def compute_gradient(
        self,
        targets: Sequence[Computed],
        sources: Sequence[Computed],
        output_gradients: Sequence[Any] | None = None,
        build_default_zeros_grads: bool = True,
    ) -> list[Tensor | None]:
        """`gradient` for flat lists.

        A custom rule gets zeros for the outputs that went unused, or None if
        `build_default_zeros_grads` is off.
        """
        self._refuse_if_consumed()
        outputs, inputs = _targets_in(targets), tensors_in(sources, "sources")
        target_keys, source_keys = self._keys_of(outputs, inputs)
        given = [None] * len(outputs) if output_gradients is None else output_gradients
        if not isinstance(given, (list, tuple)):
            given = [given]
        if len(given) != len(outputs):
            raise InvalidValueError(
                f"output_gradients has {len(given)} seeds for {len(outputs)} targets. Give one "
                "for each target, or None in its place for ones."
            )
        seeds = arguments.seeds_for(outputs, given, "output_gradients")
        backdrop = Backdrop(target_keys)
        entries = self._entries(target_keys, source_keys, backdrop)
        seeded = zip(map(backdrop.key, target_keys), seeds, strict=True)
        pairs = [pair for pair in seeded if is_inexact(pair[0])]
        wanted = list(map(backdrop.key, source_keys))
        found = backward(entries, pairs, wanted, build_default_zeros_grads)
        gradients = list(map(backdrop.marked, found))
        self._tape.note_results(target_keys, source_keys, gradients)
        return gradients

    def jacobian(
        self, target: Nest, sources: Nest, unconnected_gradients: Unconnected = "none"
    ) -> Nest:
        """The derivative of each element of `target` by each element of each source.

        Its shape is the target's followed by the source's. A nest of targets gives a nest of
        nests. A complex target and a real source give ∂Re + i∂Im.

        >>> w = tl.Variable([1.0, 2.0])
        >>> with tl.GradientTape() as tape:
        ...     y = w * w[0]
        >>> tape.jacobian(y, w).tolist()
        [[2.0, 0.0], [2.0, 1.0]]
        """
        targets, leaves = _targets_in(target), tensors_in(sources, "sources")
        blocks = self._jacobians(targets, leaves, unconnected_gradients, by_rows=False)
        return nest.rebuild(target, [nest.rebuild(sources, row) for row in blocks])

    def batch_jacobian(
        self, target: Computed, source: Computed, unconnected_gradients: Unconnected = "none"
    ) -> Tensor | Any:
        """One Jacobian per row: shapes `[b, ...y]` and `[b, ...x]` give `[b, ...y, ...x]`.

        These are the diagonal blocks of `jacobian`. If the rows do not depend on each other, all
        of them cost as much as one; otherwise each costs that.

        >>> rows = tl.Variable([[1.0], [2.0]])
        >>> with tl.GradientTape() as tape:
        ...     y = rows**2
        >>> tape.batch_jacobian(y, rows).tolist()
        [[[2.0]], [[4.0]]]
        """
        if not (isinstance(target, Tensor) and isinstance(source, Tensor)):
            raise InvalidTypeError("batch_jacobian takes one Tensor as target and one as source.")
        if min(target.ndim, source.ndim) < 2 or len(target) != len(source):
            raise InvalidValueError(
                "batch_jacobian needs a target and a source of at least two dimensions, whose "
                f"first ones are equal, but got shapes {target.shape} and {source.shape}. Add an "
                "axis with x[:, None], or use jacobian."
            )
        return self._jacobians([target], [source], unconnected_gradients, by_rows=True)[0][0]

    def _jacobians(
        self, targets: list[Tensor], sources: list[Tensor], unconnected: Unconnected, by_rows: bool
    ) -> list[list[Tensor | None]]:
        fill = unconnected_filler(unconnected)
        self._refuse_if_consumed()
        target_keys, source_keys = self._keys_of(targets, sources)
        refuse_to_mix_components(targets, sources, "reverse")
        backdrop = Backdrop(target_keys)
        entries = self._entries(target_keys, source_keys, backdrop)

        def blocks_of(target: Key) -> list[Tensor | None]:
            y, xs = backdrop.key(target), list(map(backdrop.key, source_keys))
            found = [row_jacobians(entries, y, *xs)] if by_rows else jacobians(entries, [y], xs)[0]
            blocks = list(map(backdrop.marked, found))
            self._tape.note_results([target], source_keys, blocks)
            likes = [Key(y.shape + (x.shape[1:] if by_rows else x.shape), x.dtype) for x in sources]
            return list(map(fill, blocks, likes))

        return list(map(blocks_of, target_keys))

    def _keys_of(self, targets: list[Tensor], sources: list[Tensor]) -> tuple[list[Key], Keys]:
        for target in targets:
            arguments.refuse_if_batched_inside(target, self._tape)
        # A target that nobody tracks gets a key too, so that it can be its own source.
        return list(map(ensure_key, targets)), list(map(self._source_key, sources))

    def _source_key(self, source: Tensor) -> Key | None:
        if not is_inexact(source):
            return None
        if (pinned := self._pinned(source)) is not None:
            return pinned
        return source._key if source._view is None else watching.source_key(source, self._tape)

    def _entries(self, targets: list[Key], sources: Keys, backdrop: Backdrop) -> list[Entry]:
        tape, source_ids = self._tape, {key.id for key in sources if key is not None}
        refuse_if_lost(tape, targets)
        if tape.variables:
            next(iter(tape.variables.values()))._reserve.note_call()
        for gap in gaps_in(tape, targets):
            is_source = any(key.id in source_ids for key in gap.origins)
            if is_source or tape.entries_between(gap.origins, source_ids):
                refuse_gap(gap)
        tape.events.silent_rules = {}
        if not self._persistent:
            self._consumed = True
            self._update_recording()
        recorders = [recorder for recorder in current().active_recorders() if recorder.observes]
        if recorders and recorders != [tape]:
            entries = tape.entries_behind(targets)
            # The rules read these variables again.
            used = {key.id for entry in entries for key in entry[2] if key is not None}
            for key_id in sorted(used.intersection(tape.variables)):
                tape.variables[key_id]._read()
            entries = backdrop.catch_up(entries, targets, recorders)
            entries = leading_from({backdrop.key(key).id for key in sources if key}, entries)
        elif self._persistent or not tape.watches_only(sources):
            entries = tape.entries_between(targets, source_ids)
        else:
            # Every entry leads to a watched tensor, so the usual request needs no search.
            entries = tape.entries()
        if not self._persistent:
            tape.clear()
        return entries


def _targets_in(target: Nest) -> list[Tensor]:
    if target is None or (isinstance(target, (list, tuple)) and any(t is None for t in target)):
        raise InvalidTypeError(
            "The target is None. If it is an earlier gradient, that one was unconnected: pass "
            "unconnected_gradients='zero' there to get zeros instead."
        )
    return tensors_in(target, "target")


def _flat_seeds(target: Nest, seeds: Nest) -> list[Any]:
    if not isinstance(target, Tensor):
        return nest.leaves_like(target, seeds, "output_gradients", "the target")
    # A list is the seed itself, spelt out, unless it is a list of one seed.
    listed = isinstance(seeds, (list, tuple)) and len(seeds) == 1
    if listed and (seeds[0] is None or as_tensor(seeds[0]).shape == target.shape):
        return list(seeds)
    return [seeds]
