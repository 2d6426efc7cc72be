"""Ops that stand for a whole function: a loop, a branch, or a call back into Python.

Each can be *expanded*, into that function on tensors. So its derivatives and its batched form need
no rules of their own: they are the ordinary transforms of the expansion, as one more such op.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from tapelib.autodiff.batching.batcher import Batched, Batcher
from tapelib.autodiff.imaginary_parts import in_isolation
from tapelib.autodiff.limits.enclosure import ENCLOSURE, Enclosure, Hidden, is_differentiated
from tapelib.core.chain import EMPTY, Chain, current
from tapelib.core.dispatch import dispatch, pack, unpack
from tapelib.core.keys import Keys
from tapelib.core.op import Array, Op, Params, Plan, Saved, Values
from tapelib.core.operands import as_tensor, is_inexact
from tapelib.core.tensor import Tensor, wrap
from tapelib.graph.backends.doubts import singular_nodes
from tapelib.graph.ir.body import Body, bodies_in, held, per_body, type_of
from tapelib.ops.declaring.batching import Batch
from tapelib.ops.results.inference import ArrayType
from tapelib.plumbing.contexts import run_with
from tapelib.transforms.forward import jvp
from tapelib.transforms.reverse import vjp
from tapelib.transforms.vmap import vmap

Mask = tuple[bool, ...]
FlatFunction = Callable[..., Sequence[Array]]


class Composite(Op):
    differentiable = several_outputs = True
    # False for an op that is expanded even while tracing.
    stays_whole = True
    # True for one that a batcher has to see whole, also outside a trace.
    is_whole_for_batches = False

    def __init__(self, name: str, param_count: int) -> None:
        super().__init__(name, self._kernel, param_count)
        self.batch = self.batched
        self.infer = lambda operands, params: self.result_types([*map(type_of, operands)], params)
        self.singularity, self.is_steep = self._hidden, True

    def _hidden(self, *saved: Any) -> Hidden | None:
        return Hidden() if singular_nodes(*saved[1 : 1 + self.param_count]) else None

    def __call__(self, operands: Sequence[Array], *params: Any) -> Sequence[Tensor]:
        chain = current()
        tensors = list(map(as_tensor, operands))
        is_batched = self.is_whole_for_batches and any(type(x._value) is Batched for x in tensors)
        if not (self.stays_whole and (chain.tracer or is_batched)):
            return list(map(as_tensor, self.expand(tensors, *params)))
        values, keys = zip(*map(unpack, tensors), strict=True) if tensors else ((), ())
        return dispatch(chain, self, keys, values, params)

    def expand(self, tensors: list[Tensor], *params: Any) -> Sequence[Array]:
        raise NotImplementedError

    def result_types(self, types: list[ArrayType], params: Params) -> tuple[ArrayType, ...]:
        raise NotImplementedError

    def run(self, values: Sequence[Array], *params: Any) -> Sequence[Array]:
        """The kernel. It must not write to `values`."""
        tensors = [as_tensor(x) if type(x) is not np.ndarray else wrap(x) for x in values]
        return EMPTY.run(lambda: [as_tensor(y)._value for y in self.expand(tensors, *params)])

    def _kernel(self, *args: Any) -> Sequence[Array]:
        count = len(args) - self.param_count
        return self.run(args[:count], *args[count:])

    # What a subclass may replace with something quicker

    def gradients(self, xs: list[Array], gs: list[Array], wanted: Mask, params: Params) -> Any:
        """The cotangents of the `wanted` operands."""
        return DERIVED([*xs, *gs], "vjp", self, params, wanted)

    def tangents(self, xs: list[Array], ts: list[Array], given: Mask, params: Params) -> Any:
        return DERIVED([*xs, *ts], "jvp", self, params, given)

    def batched(self, batch: Batch) -> Any:
        return tuple(DERIVED(batch.operands, "vmap", self, batch.params, tuple(batch.mapped)))

    def meets_batcher(
        self, batcher: Batcher, outer: Chain, keys: Keys, values: Values, params: Params
    ) -> Any:
        """A rule that clips must get each example's cotangent, also of what they all share."""
        shared = [not batcher.owns(x) and is_inexact(type_of(x)) for x in values]
        if any(shared) and not batcher.in_loop and not self.has_linear_rule(values, params, ()):
            operands = chosen(list(map(pack, values, keys)), shared)
            repeated = [outer.run(batcher.whole, x) for x in operands]
            values = tuple(merged(values, shared, [batcher.example(x)._value for x in repeated]))
        return batcher.by_rule(outer, self, keys, values, params)

    def has_linear_rule(self, values: Values, params: Params, results: Values) -> bool:
        return all(map(has_linear_rules, bodies_in(params)))

    def sources(self, given: list[int], params: Params, by_derivative: bool) -> list[int] | None:
        """What each result depends on, as in `dependence.py`. None is all that the operands do."""
        return None

    # As the recorders see it

    def reads(self, position: int) -> Collection[int]:
        return ()

    def common(self, cotangents: Sequence[Array], saved: Saved) -> Any:
        # The first pull does the work, and the walk's enclosure is in force only here.
        return list(cotangents), {}, ENCLOSURE.get()

    def plan(self, tracked: Mask) -> Plan:
        def pull(position: int) -> Any:
            def share(shared: Any, saved: Saved, like: Any) -> Array:
                cotangents, found, enclosure = shared
                if not found:
                    params, xs = self._parts(saved)
                    arguments = self.gradients, xs, cotangents, tracked, params
                    gradients = run_with(ENCLOSURE, enclosure, _enclosed, *arguments)
                    found.update(zip(np.flatnonzero(tracked).tolist(), gradients, strict=True))
                return found[position]

            return share

        steps = tuple((position, pull(position)) for position, flag in enumerate(tracked) if flag)
        return Plan(steps, False, (True,) * len(tracked))

    def jvp(self, tangents: Sequence[Array | None], saved: Saved, out: Any) -> Any:
        params, xs = self._parts(saved)
        given = tuple(tangent is not None for tangent in tangents)
        return _enclosed(self.tangents, xs, chosen(tangents, given), given, params)

    def _parts(self, saved: Saved) -> tuple[Params, list[Tensor]]:
        first = 1 + self.param_count
        return saved[1:first], list(map(as_tensor, saved[first:]))


def _enclosed(rule: Callable[..., Any], xs: Any, seeds: Any, mask: Mask, params: Params) -> Any:
    if not singular_nodes(*params):
        return rule(xs, seeds, mask, params)
    is_inspected = (outer := ENCLOSURE.get()) is not None and outer.is_inspected
    return Enclosure(is_differentiated(), is_inspected).run(rule, xs, seeds, mask, params)


def chosen(items: Sequence[Any], mask: Sequence[bool]) -> list[Any]:
    return [item for item, flag in zip(items, mask, strict=True) if flag]


def merged(items: Sequence[Any], mask: Sequence[bool], replacements: Sequence[Any]) -> list[Any]:
    remaining = iter(replacements)
    return [next(remaining) if flag else item for item, flag in zip(items, mask, strict=True)]


def pullback_of(f: FlatFunction, xs: Sequence[Array], wanted: Mask) -> tuple[list[Array], Any]:
    """`vjp` by the wanted arguments of `f`."""
    return vjp(lambda *parts: list(f(*merged(xs, wanted, parts))), *chosen(xs, wanted))


def pulled(f: FlatFunction, xs: Sequence[Array], gs: Sequence[Array], wanted: Mask) -> list[Array]:
    """The cotangents of the wanted arguments of `f`, given one for each of its results."""
    return list(pullback_of(f, xs, wanted)[1](list(gs)))


def pushed(f: FlatFunction, xs: Sequence[Array], ts: Sequence[Array], given: Mask) -> Any:
    """The results of `f` and their tangents, from those of some of its arguments."""
    return jvp(lambda *parts: list(f(*merged(xs, given, parts))), chosen(xs, given), list(ts))


@per_body
def has_linear_rules(body: Body) -> bool:
    nodes = [node for node in body.nodes if isinstance(node.op, Composite)]
    return all(node.op.has_linear_rule((), node.params, ()) for node in nodes)


def calls_back(*params: Any) -> bool:
    """Whether these hold a call of the user's code, which need not do the same thing twice."""
    return any(
        any(calls_back(node.op, *node.params) for node in part.nodes if node.op.several_outputs)
        if isinstance(part, Body)
        else isinstance(part, Composite) and part.has_effects
        for part in held(params)
    )


def inexact(xs: Sequence[Any]) -> Mask:
    return tuple(map(is_inexact, xs))


class _Derived(Composite):
    """The "vjp", "jvp" or "vmap" of another composite, in the operands that a mask marks."""

    def expand(self, tensors: list[Tensor], *params: Any) -> Sequence[Array]:
        transform, op, its_params, mask = params
        xs, rest = tensors[: len(mask)], tensors[len(mask) :]

        def f(*operands: Tensor) -> Sequence[Array]:
            return list(in_isolation(op.expand, list(operands), *its_params))

        if transform == "vjp":
            return Enclosure().run(pulled, f, xs, rest, mask)
        if transform == "jvp":
            return Enclosure().run(pushed, f, xs, rest, mask)[1]
        return vmap(f, [0 if flag else None for flag in mask])(*xs)

    def result_types(self, types: list[ArrayType], params: Params) -> tuple[ArrayType, ...]:
        transform, op, its_params, mask = params
        xs, rest = types[: len(mask)], types[len(mask) :]
        if transform == "vmap":
            [size] = {x.shape[0] for x in chosen(xs, mask)}
            examples = [
                ArrayType(x.shape[flag:], x.dtype) for x, flag in zip(xs, mask, strict=True)
            ]
            results = op.result_types(examples, its_params)
            check_types(rest, (), self.name)
            return tuple(ArrayType((size, *y.shape), y.dtype) for y in results)
        results = op.result_types(xs, its_params)
        marked = tuple(chosen(xs, mask))
        check_types(rest, results if transform == "vjp" else marked, self.name)
        return marked if transform == "vjp" else results


DERIVED = _Derived("derived", 4)


def check_types(given: Sequence[Any], wanted: Sequence[Any], name: str) -> None:
    if list(given) != list(wanted):
        raise ValueError(f"The operands of {name} do not fit its body.")
