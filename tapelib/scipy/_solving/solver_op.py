"""The base of the ops that integrate. Their one param says what, and how."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tapelib.core.chain import EMPTY, current
from tapelib.core.dispatch import apply
from tapelib.core.op import Array, Op, Plan, Saved
from tapelib.core.operands import as_tensor, is_opaque
from tapelib.graph.composites.composite import Mask, chosen, merged
from tapelib.graph.control.control_flow import scan
from tapelib.graph.ir.body import type_of
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.batching import Batch, in_a_loop
from tapelib.ops.results.inference import ArrayType

# The first operand is the result, if SciPy has given it already, and else this.
UNKNOWN = np.False_


class SolverOp(Op):
    differentiable = stays_on_host = True

    def __init__(self, name: str) -> None:
        super().__init__(name, self._kernel, param_count=1)
        self.traits, self.batch = {"raises"}, self._batched
        self.infer = lambda xs, params: (self.result_type(params[0], list(map(type_of, xs[1:]))),)

    def __call__(self, task: Any, operands: Sequence[Array], known: Array = UNKNOWN) -> Array:
        return apply(self, shapes.stop_gradient(known), *map(as_tensor, operands), task)

    def compute(self, task: Any, values: Sequence[Array]) -> Array:
        raise NotImplementedError

    def result_type(self, task: Any, types: list[ArrayType]) -> ArrayType:
        raise NotImplementedError

    def shares(self, task: Any, out: Array, xs: list[Array], g: Array, wanted: Mask) -> list[Any]:
        """The cotangent of each operand, or None."""
        raise NotImplementedError

    def change(self, task: Any, out: Array, xs: list[Array], tangents: list[Any]) -> Array:
        raise NotImplementedError

    def _kernel(self, known: Array, *rest: Any) -> Array:
        if known.dtype != bool:
            return known.copy()
        with np.errstate(all="ignore"):
            return EMPTY.run(self.compute, rest[-1], [np.asarray(x)[()] for x in rest[:-1]])

    def _batched(self, batch: Batch) -> Array:
        """Each example takes steps of its own."""
        if current().tracer is None:
            return in_a_loop(batch)

        def one(_: None, row: list[Array]) -> Any:
            return None, apply(self, *merged(batch.operands, batch.mapped, row), *batch.params)

        return scan(one, None, chosen(batch.operands, batch.mapped), batch.size)[1]

    def reads(self, position: int) -> Collection[int]:
        return ()

    def plan(self, tracked: Mask) -> Plan:
        def pull(position: int) -> Any:
            def share(shared: Any, saved: Saved, like: Any) -> Array:
                g, found = shared
                if not found:
                    out, task, _, *xs = saved
                    found += self.shares(task, out, xs, g, tracked[1:])
                return _as_walk_has_it(found[position - 1])

            return share

        steps = tuple((position, pull(position)) for position, flag in enumerate(tracked) if flag)
        return Plan(steps, True, (False, *[True] * (len(tracked) - 1)))

    def common(self, g: Array, saved: Saved) -> Any:
        return g, []

    def jvp(self, tangents: Sequence[Array | None], saved: Saved, out: Any) -> Array:
        result, task, _, *xs = saved
        return _as_walk_has_it(self.change(task, result, xs, list(tangents[1:])))


def _as_walk_has_it(x: Any) -> Any:
    """A raw array if nobody is looking, and one that nobody takes for the walk's own."""
    if x is None or current().observed() or is_opaque(x):
        return x
    return as_tensor(x)._value[...]


def size_of(arrays: Sequence[Array]) -> Array:
    """The largest magnitude among them, as a constant to scale by. It is 1 in place of 0."""
    sizes = [np.max(abs(shapes.stop_gradient(x)), initial=0) for x in arrays if x is not None]
    size = np.max(np.stack(sizes)) if sizes else np.float64(0)
    return np.where(size > 0, size, 1.0)[()]


def inward(t: Array, toward: Array) -> Array:
    """The next float on the way, where a function that switches at `t` has its inner value."""
    fixed = shapes.stop_gradient(t)
    return t + (np.nextafter(fixed, shapes.stop_gradient(toward)) - fixed)


def parts_of(flat: Array, likes: Sequence[Array]) -> list[Array]:
    """The arrays whose elements a vector holds, one after another."""
    ends = np.cumsum([x.size for x in likes])
    parts = [flat[end - x.size : end].reshape(x.shape) for x, end in zip(likes, ends, strict=True)]
    return [y if x.dtype.kind == "c" else y.real for x, y in zip(likes, parts, strict=True)]
