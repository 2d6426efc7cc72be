"""`ForwardAccumulator`: the accumulator as users hold it."""

from types import TracebackType
from typing import Self

from tapelib import nest
from tapelib.autodiff.arguments import present_key, tangents_for, tensors_in, unconnected_filler
from tapelib.autodiff.fast_paths import FastAccumulator
from tapelib.core.chain import CURRENT, current
from tapelib.core.conversions import surface_refusal
from tapelib.core.operands import is_inexact
from tapelib.core.storage import carrier_for, ensure_key
from tapelib.core.tensor import Tensor
from tapelib.errors import InvalidTypeError, InvalidValueError, StateError
from tapelib.nest import Nest


class ForwardAccumulator:
    """Computes Jacobian-vector products as the ops inside its `with` block run.

    `tangents` mirrors the nest `primals`, in shapes and dtypes too. Each tangent is freed with its
    tensor, so memory does not grow with the number of ops.

    >>> x = tl.constant([1.0, 2.0])
    >>> with tl.ForwardAccumulator(x, np.array([1.0, 0.0])) as acc:
    ...     y = x**3
    >>> acc.jvp(y)
    Tensor([3., 0.], dtype=float64)
    """

    def __init__(self, primals: Nest, tangents: Nest) -> None:
        self._accumulator = FastAccumulator()
        # For each push_state: the depth of the state stack before it, and whether it had to put
        # the accumulator back into the chain.
        self._pushes: list[tuple[int, bool]] = []
        self.watch(primals, tangents)

    def __enter__(self) -> Self:
        self._accumulator.enter()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._accumulator.exit()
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
        for primal, tangent in zip(leaves, tangents_for(primals, tangents), strict=True):
            self._accumulator.watch(ensure_key(primal), tangent)
            if is_inexact(primal) and (carrier := carrier_for(primal)) is not None:
                self._accumulator.watch(ensure_key(carrier), tangent)

    def jvp(self, outputs: Nest, unconnected_gradients: str = "none") -> Nest:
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
        tangents = [self._accumulator.tangent(present_key(leaf)) for leaf in leaves]
        return nest.rebuild(outputs, map(fill, tangents, leaves))

    def should_record(self, inputs: Nest) -> bool:
        """Whether an op on these inputs would get a tangent: whether one of them has one.

        While the accumulator is busy with a custom forward rule, the answer is no. While it is
        deriving a forward rule from a backward one, the temporary tape of that work answers.
        """
        decider = self._accumulator.deciders[-1]
        keys = [present_key(leaf) for leaf in nest.leaves(inputs) if isinstance(leaf, Tensor)]
        return decider is not None and any(decider.tracks(key) for key in keys if key is not None)

    def push_state(self) -> None:
        """Become idle until `pop_state`, so that ops inside a custom rule get tangents too."""
        accumulator, chain = self._accumulator, current()
        hidden = accumulator.entered and accumulator not in chain.handlers
        self._pushes.append((len(accumulator.deciders), hidden))
        accumulator.deciders.append(accumulator)
        if hidden:
            CURRENT.set(chain.extended([accumulator]))

    def pop_state(self) -> None:
        """Return to the state before the latest `push_state`."""
        accumulator = self._accumulator
        # A rule that raised between its push and its pop has had its states removed for it.
        while self._pushes and self._pushes[-1][0] >= len(accumulator.deciders):
            self._pushes.pop()
        if not self._pushes or self._pushes[-1][0] != len(accumulator.deciders) - 1:
            raise StateError("pop_state was called without a push_state to undo.")
        _, hidden = self._pushes.pop()
        accumulator.deciders.pop()
        if hidden:
            CURRENT.set(current().without(accumulator))
