"""`ForwardAccumulator`: the accumulator as users hold it."""

import functools
from typing import Any, Self

from tapelib.autodiff import arguments
from tapelib.autodiff.accumulator import BUSY, IDLE
from tapelib.autodiff.arguments import Unconnected, tensors_in, unconnected_filler
from tapelib.autodiff.forward.batched_accumulator import BatchedAccumulator
from tapelib.autodiff.forward.fast_accumulator import FastAccumulator
from tapelib.core.absent import gaps_in, refuse_gap
from tapelib.core.causes import surface_refusal
from tapelib.core.chain import CURRENT, current
from tapelib.core.keys import Key
from tapelib.core.losses import refuse_if_lost
from tapelib.core.operands import as_array, is_inexact
from tapelib.core.storage import ensure_key
from tapelib.core.tensor import Tensor
from tapelib.errors import InvalidTypeError, InvalidValueError, StateError
from tapelib.ops.aliasing.watching import key_to_watch, watch_aliases, watching
from tapelib.plumbing import nest
from tapelib.plumbing.nest import Nest


class ForwardAccumulator:
    """Computes Jacobian-vector products as the ops inside its `with` block run.

    `tangents` mirrors the nest `primals`, in shapes and dtypes too. Each tangent is freed with its
    tensor, so memory does not grow with the number of ops. If `batched`, every tangent has one
    more axis in front, and all those directions are computed in one pass.

    >>> x = tl.constant([1.0, 2.0])
    >>> with tl.ForwardAccumulator(x, np.array([1.0, 0.0])) as acc:
    ...     y = x**3
    >>> acc.jvp(y)
    Tensor([3., 0.], dtype=float64)
    """

    def __init__(self, primals: Nest, tangents: Nest, batched: bool = False) -> None:
        # The shape that tangents have before their primal's.
        self._batch = (_batch_size(primals, tangents),) if batched else ()
        self._accumulator = BatchedAccumulator(*self._batch) if batched else FastAccumulator()
        self._accumulator.belong_to_this_thread()
        # For each push_state: the depth of the state stack before it, and whether it had to put
        # the accumulator back into the chain.
        self._pushes: list[tuple[int, bool]] = []
        self.watch(primals, tangents)

    def __enter__(self) -> Self:
        self._accumulator.belong_to_this_thread()
        self._accumulator.enter()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        try:
            self._accumulator.exit()
        except BaseException:
            # Ctrl-C may have cut it short.
            self._accumulator.exit()
            raise
        surface_refusal(error)

    def watch(self, primals: Nest, tangents: Nest) -> None:
        """Give tensors their tangents. One that has a tangent already gets the sum."""
        leaves = tensors_in(primals, "primals", InvalidValueError)
        if len(set(map(id, leaves))) < len(leaves):
            raise InvalidValueError(
                "A tensor appears more than once among the primals. Pass it once, with the sum "
                "of its tangents."
            )
        # A tape that starts to watch a tangent later must still recognise it.
        for tangent in nest.leaves(tangents):
            if isinstance(tangent, Tensor):
                ensure_key(tangent)
        likes = nest.rebuild(primals, map(self._like_tangent, leaves))
        for primal, tangent in zip(leaves, arguments.tangents_for(likes, tangents), strict=True):
            if is_inexact(primal):
                arguments.refuse_if_batched_inside(primal, self._accumulator)
                with watching(primal):
                    self._accumulator.watch(key_to_watch(primal), tangent)
                    watch_aliases(primal, functools.partial(self._carry, tangent))

    def _like_tangent(self, primal: Tensor) -> Key:
        return Key((*self._batch, *primal.shape), primal.dtype)

    def _carry(self, tangent: Tensor, carrier: Tensor) -> None:
        self._accumulator.watch(ensure_key(carrier), tangent)

    def jvp(self, outputs: Nest, unconnected_gradients: Unconnected = "none") -> Nest:
        """The tangents of `outputs`, in a nest like it. This only looks them up.

        An output that depends on no primal gets None, or zeros if `unconnected_gradients` is
        "zero".
        """
        fill = unconnected_filler(unconnected_gradients)
        if outputs is None:
            raise InvalidTypeError(
                "The output is None. If it is an earlier derivative, that one was unconnected: "
                "pass unconnected_gradients='zero' there to get zeros instead."
            )
        leaves = tensors_in(outputs, "outputs")
        # In a forward rule, the accumulator's own tangents are batched.
        for leaf in leaves if self._accumulator.states == [IDLE] else ():
            arguments.refuse_if_batched_inside(leaf, self._accumulator)
        keys = list(map(arguments.present_key, leaves))
        refuse_if_lost(self._accumulator, keys)
        for gap in gaps_in(self._accumulator, keys):
            refuse_gap(gap)
        tangents = list(map(self._accumulator.final_tangent, keys))
        return nest.rebuild(outputs, map(fill, tangents, map(self._like_tangent, leaves)))

    def should_record(self, inputs: Nest) -> bool:
        """Whether an op on these inputs would get a tangent: whether one of them has one.

        While the accumulator is busy with a custom forward rule, the answer is no. While it is
        deriving a forward rule from a backward one, the temporary tape of that work answers.
        """
        state = self._accumulator.states[-1]
        decider = self._accumulator if isinstance(state, str) else state
        keys = [
            arguments.present_key(leaf) for leaf in nest.leaves(inputs) if isinstance(leaf, Tensor)
        ]
        return state != BUSY and any(decider.tracks(key) for key in keys if key is not None)

    def push_state(self) -> None:
        """Become idle until `pop_state`, so that ops inside a custom rule get tangents too."""
        accumulator, chain = self._accumulator, current()
        hidden = accumulator.entered and accumulator not in chain.handlers
        self._pushes.append((len(accumulator.states), hidden))
        accumulator.states.append(IDLE)
        if hidden:
            CURRENT.set(chain.extended([accumulator]))

    def pop_state(self) -> None:
        """Return to the state before the latest `push_state`."""
        accumulator = self._accumulator
        # A rule that raised between its push and its pop has had its states removed for it.
        while self._pushes and self._pushes[-1][0] >= len(accumulator.states):
            self._pushes.pop()
        if not self._pushes or self._pushes[-1][0] != len(accumulator.states) - 1:
            raise StateError("pop_state was called without a push_state to undo.")
        _, hidden = self._pushes.pop()
        accumulator.states.pop()
        if hidden:
            CURRENT.set(current().without(accumulator))


def _batch_size(primals: Nest, tangents: Nest) -> int:
    leaves = tensors_in(primals, "primals", InvalidValueError)
    given = nest.leaves_like(primals, tangents, "tangents", "the primals")
    shape: Any = as_array(given[0]).shape if given and given[0] is not None else ()
    if not leaves or len(shape) != leaves[0].ndim + 1:
        raise InvalidValueError(
            "With batched=True there must be a primal, and each tangent must have its primal's "
            f"shape after one more axis in front, but the first has the shape {shape}."
        )
    return shape[0]
