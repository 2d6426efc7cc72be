"""Taking a loop's state from one step to the next, and collecting what the steps give.

A step may write to what it gets, so every array that it gets is the loop's own.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.autodiff.user_state.body_scope import frozen
from tapelib.core.chain import current
from tapelib.core.op import Array
from tapelib.core.operands import PYTHON_SCALARS, as_tensor, is_numeric
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import InvalidValueError
from tapelib.following.entry import run_followed
from tapelib.graph.control.loop_arguments import Nesting, common_dtype, next_leaf, state_and_y
from tapelib.ops.arrays import shapes
from tapelib.ops.arrays.indexing import read_part
from tapelib.plumbing import nest
from tapelib.plumbing.nest import Nest

Leaves = list[Any]
# Is shown the number of steps so far, the state, whose leaves it may replace, and the last y.
Visit = Callable[[int, Leaves, Leaves], None]

# A row that waits to be stacked can take twenty times the memory that it does afterwards.
_ROWS_AT_ONCE = 256


def wants_tensors(arguments: Nest) -> bool:
    """Whether a body should get tensors for plain arrays, to be able to write tensors into them."""
    return current().observed() or any(isinstance(x, Tensor) for x in nest.leaves(arguments))


def own(leaf: Any, as_tensors: bool) -> Any:
    """A copy that shares no writes with `leaf`. For a tensor that costs nothing until one comes."""
    if isinstance(leaf, Tensor):
        present = leaf if type(leaf) is Tensor and leaf._view is None else leaf._read()
        return wrap(present._value, present._key)
    if isinstance(leaf, np.ndarray):
        return as_tensor(leaf) if as_tensors and is_numeric(leaf) else leaf.copy(order="K")
    return leaf


def row_of(rows: Array, index: int, as_tensors: bool = False) -> Array:
    """`rows[index]`, sharing no writes with `rows`."""
    if type(rows) is Tensor:
        return read_part(rows, None, index, False)
    return rows[index] if rows.ndim == 1 else own(rows[index], as_tensors)


class EagerLoop:
    """The state of a loop, as a list of leaves."""

    def __init__(self, init: Nest, as_tensors: bool) -> None:
        self.nesting, self.as_tensors = Nesting(init, "state", "init"), as_tensors
        self.init = self.copy(self.nesting.numbers(init))

    def copy(self, state: Leaves) -> Leaves:
        return [own(leaf, self.as_tensors) for leaf in state]

    def carry(self, state: Leaves, returned: Nest) -> Leaves:
        """The state that follows `state`, from what the step returned for it."""
        leaves, given = self.nesting.leaves(returned), None
        for position, leaf in enumerate(leaves):
            before = state[position]
            if type(leaf) is Tensor is type(before) and leaf._view is None:
                # The commonest case, written out for speed.
                old, new = before._value, leaf._value
                if new.dtype is old.dtype and new.shape == old.shape:
                    leaves[position] = wrap(new, leaf._key)
                    continue
            leaf = next_leaf(before, leaf, self.nesting, position)
            given = set(map(id, state)) if given is None else given
            # An array that comes back is not copied, or filling it would take quadratic time.
            leaves[position] = leaf if id(leaf) in given else own(leaf, self.as_tensors)
            given.discard(id(leaf))
        return leaves


class EagerScan(EagerLoop):
    def __init__(self, step: Callable[[Any, Any], Any], init: Nest, xs: Nest, length: int) -> None:
        super().__init__(init, wants_tensors((init, xs)))
        self.function, self.length = step, length
        self.x_nesting = Nesting(xs, "xs", "xs")
        self.xs = [as_tensor(x) if isinstance(x, Tensor) else x for x in nest.leaves(xs)]
        self.y_nesting: Nesting | None = None

    def freeze(self) -> None:
        """Prepare to be run again when the caller may have changed `xs`."""
        self.xs = [x if isinstance(x, Tensor) else frozen(x) for x in self.xs]

    def step(self, state: Leaves, index: int) -> tuple[Leaves, Nest]:
        """Run one step, which uses up `state`. Returns the next state, and y."""
        x = self.x_nesting.template
        if self.x_nesting.single:
            x = row_of(self.xs[0], index, self.as_tensors)
        elif self.xs:
            x = self.x_nesting.build([row_of(rows, index, self.as_tensors) for rows in self.xs])
        before = state[0] if self.nesting.single else self.nesting.build(state)
        pair = run_followed(self.function, before, x)
        returned, y = pair if type(pair) is tuple and len(pair) == 2 else state_and_y(pair)
        if type(returned) is Tensor is type(before) and returned._view is None:
            # As in `carry`, whose loop takes as long as an op does.
            old, new = before._value, returned._value
            if new.dtype is old.dtype and new.shape == old.shape:
                return [wrap(new, returned._key)], y
        return self.carry(state, returned), y

    def y_leaves(self, y: Nest) -> Leaves:
        if self.y_nesting is None:
            self.y_nesting = Nesting(y, "y", "the y of the first step")
        nesting = self.y_nesting
        if y is None is nesting.template:
            return []
        if nesting.single and type(y) is Tensor:
            return [own(y, False)]
        return [own(nesting.numeric(leaf, n), False) for n, leaf in enumerate(nesting.leaves(y))]

    def run(self, visit: Visit | None = None) -> tuple[Leaves, Leaves]:
        """The final state and the stacked ys."""
        state, rows, chunks = self.copy(self.init), [], []
        if visit is not None:
            visit(0, state, [])
        for index in range(self.length):
            state, y = self.step(state, index)
            rows.append(self.y_leaves(y))
            if visit is not None:
                visit(index + 1, state, rows[-1])
            if len(rows) == _ROWS_AT_ONCE or index == self.length - 1:
                chunks.append([self._stacked(x, n) for n, x in enumerate(zip(*rows, strict=True))])
                rows.clear()
        return state, [self._joined(x, n) for n, x in enumerate(zip(*chunks, strict=True))]

    def _stacked(self, rows: tuple[Array, ...], position: int) -> Array:
        dtype = common_dtype(rows)
        arrays = [np.asarray(x, dtype) if type(x) in PYTHON_SCALARS else x for x in rows]
        self._check_shapes([array.shape for array in arrays], position)
        return shapes.stack(*arrays, 0)

    def _joined(self, chunks: tuple[Array, ...], position: int) -> Array:
        self._check_shapes([chunk.shape[1:] for chunk in chunks], position)
        return chunks[0] if len(chunks) == 1 else shapes.concatenate(list(chunks), 0)

    def _check_shapes(self, found: list[tuple[int, ...]], position: int) -> None:
        first, *others = dict.fromkeys(found)
        if others:
            assert self.y_nesting is not None
            raise InvalidValueError(
                f"scan cannot stack {self.y_nesting.path(position)}, which has shape {first} in "
                f"one step and {others[0]} in another. Give it the same shape in all."
            )

    def results(self, state: Leaves, ys: Leaves) -> tuple[Nest, Nest]:
        assert self.y_nesting is not None
        return self.nesting.build(state), self.y_nesting.build(ys)
