"""One step of a loop, or one branch, followed by its backward pass, traced into a single body."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tapelib.autodiff.arguments import zeros_like
from tapelib.autodiff.limits.enclosure import Enclosure
from tapelib.autodiff.reverse.backward import backward
from tapelib.autodiff.tape import Tape
from tapelib.core.chain import current
from tapelib.core.op import Array
from tapelib.core.storage import ensure_key
from tapelib.core.tensor import Tensor
from tapelib.graph.composites.composite import Mask, chosen
from tapelib.graph.composites.replay import replay
from tapelib.graph.composites.stripping import stripped
from tapelib.graph.control.pullback import WITHIN_SWEEP
from tapelib.graph.ir.body import Body, per_body
from tapelib.graph.ir.rewriter import Rewriter
from tapelib.graph.passes.algebra import algebra
from tapelib.graph.passes.pruning import CommonSubexpressions, without_dead_code
from tapelib.graph.tracing.tracer import trace_body
from tapelib.ops.arrays.precision import widened
from tapelib.ops.results.inference import ArrayType
from tapelib.plumbing.contexts import run_with


class Taped(NamedTuple):
    # It takes the step's parameters, the seeds and the sums so far. It gives the step's results,
    # and then for each wanted parameter its cotangent, or the new sum.
    body: Body
    # The names of the nodes that belong to the step itself.
    forward: frozenset[str]
    # How many the step has.
    parameters: int
    results: int


@per_body
def taped(body: Body, wanted: Mask, seeded: Mask, sums: tuple[ArrayType | None, ...]) -> Taped:
    """`sums` has a type for each parameter whose cotangent is added to a sum of that type."""
    count, forward = len(wanted), set[str]()
    # A read of one element then adds to one element. A sum in a wider dtype is added to afterwards.
    in_walk = [like == own for like, own in zip(sums, body.parameter_types, strict=True)]

    def both(*tensors: Tensor) -> Sequence[Array]:
        xs, gs = tensors[:count], tensors[count:][: sum(seeded)]
        remaining = iter(tensors[count + len(gs) :])
        totals = [like and next(remaining) for like in sums]
        tape, keys = Tape(), list(map(ensure_key, chosen(xs, wanted)))
        for key in keys:
            tape.watch(key)
        ys = tape.around(lambda xs: replay(body, xs), xs)
        tracer: Any = current().tracer
        forward.update(node.name for node in tracer.nodes)
        targets = map(ensure_key, [*chosen(xs, in_walk), *chosen(ys, seeded)])
        seeds = list(zip(targets, [*chosen(totals, in_walk), *gs], strict=True))
        found = Enclosure().run(backward, tape.entries(), seeds, keys) if keys else []
        results = []
        for g, x, total, is_added in zip(
            found, *(chosen(items, wanted) for items in (xs, totals, in_walk)), strict=True
        ):
            if total is not None and not is_added:
                g = total if g is None else total + widened(g)
            results.append(zeros_like(x) if g is None else g)
        return [*ys, *results]

    types = [*body.parameter_types, *chosen(body.output_types, seeded), *filter(None, sums)]
    whole = run_with(WITHIN_SWEEP, True, lambda: trace_body(both, types, every_rule=True))
    whole = Rewriter(stripped(whole), [algebra, CommonSubexpressions()]).run()
    return Taped(without_dead_code(whole), frozenset(forward), count, len(seeded))
