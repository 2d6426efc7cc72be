"""Custom gradients in a graph: a node that holds the rules, traced like any other function."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tapelib.autodiff.arguments import zeros_like
from tapelib.autodiff.custom.custom_op import CustomOp
from tapelib.autodiff.custom.linearity import is_linear
from tapelib.core.chain import EMPTY
from tapelib.core.dispatch import pack
from tapelib.core.keys import Key, Keys
from tapelib.core.op import Array, Params, Values
from tapelib.core.operands import as_tensor, is_inexact
from tapelib.core.tensor import Tensor, wrap
from tapelib.core.variable import Variable
from tapelib.errors import NoRuleError
from tapelib.graph.composites.composite import Composite, check_types, chosen, merged
from tapelib.graph.composites.dependence import union
from tapelib.graph.composites.replay import replay
from tapelib.graph.ir.body import Body, bodies_in, type_of
from tapelib.graph.tracing.traced import Traced
from tapelib.graph.tracing.tracer import Tracer
from tapelib.ops.results.inference import ArrayType

# A rule is None if it is to be derived from the other one, and text that says why if it could not
# be traced. Otherwise it is its body, the places among the node's operands of what the body takes
# after the derivatives, and which of its results are not None.
Rule = tuple[Body, tuple[int, ...], tuple[bool, ...]] | str | None


class _Custom(Composite):
    """Its operands are the call's results, its inputs, and whatever else the rules use.

    Its params are the name, the numbers of results and of inputs, and the two rules.
    """

    stays_whole = False

    def run(self, values: Sequence[Array], *params: Any) -> Sequence[Array]:
        return values[: params[1]]

    def expand(self, tensors: list[Tensor], *params: Any) -> Sequence[Array]:
        name, result_count, input_count, backward, forward = params
        results, inputs = tensors[:result_count], tensors[result_count:][:input_count]

        def replaying(rule: Rule, likes: list[Tensor]) -> Any:
            def run(op: CustomOp, derivatives: list[Any], saved: Any) -> list[Any]:
                if not isinstance(rule, tuple):
                    raise NoRuleError(f"This graph cannot be differentiated through {name}: {rule}")
                body, places, present = rule
                given = [
                    zeros_like(x) if d is None else d
                    for d, x in zip(derivatives, likes, strict=True)
                ]
                found = replay(body, [*given, *[tensors[place] for place in places]])
                return merged([None] * len(present), present, found)

            return None if rule is None else run

        op = CustomOp(name, replaying(backward, results), replaying(forward, inputs), True)
        return op.record(results, inputs)

    def result_types(self, types: list[ArrayType], params: Params) -> tuple[ArrayType, ...]:
        _, result_count, input_count, backward, forward = params
        results, inputs = types[:result_count], types[result_count:][:input_count]
        for rule, given, made in ((backward, results, inputs), (forward, inputs, results)):
            if isinstance(rule, tuple):
                body, places, present = rule
                taken = [*given, *[types[place] for place in places]]
                check_types(taken, body.parameter_types, self.name)
                shapes = [like.shape for like in chosen(made, present)]
                check_types(shapes, [like.shape for like in body.output_types], self.name)
        return tuple(results)

    def has_linear_rule(self, values: Values, params: Params, results: Values) -> bool:
        _, result_count, _, backward, _ = params
        if not isinstance(backward, tuple):
            return True
        body = backward[0]
        types = body.parameter_types
        # What the rule reads besides the cotangents is not known yet, and need only not be zero.
        others = [wrap(np.full(like.shape, 0.5).astype(like.dtype)[()]) for like in types]
        try:
            return EMPTY.run(
                is_linear,
                lambda gradients: replay(body, [*gradients, *others[result_count:]]),
                [Key(*like) for like in types[:result_count]],
                len(body.outputs),
            )
        except Exception:  # The rule may refuse those values.
            return False

    def sources(self, given: list[int], params: Params, by_derivative: bool) -> list[int] | None:
        _, result_count, input_count, _, _ = params
        return [union(given[result_count:][:input_count])] * result_count if by_derivative else None


CUSTOM = _Custom("custom_gradient", 5)


def _trace_custom_op(tracer: Tracer, op: CustomOp, keys: Keys, values: Values) -> Any:
    results = op.kernel()
    if not any(map(tracer.is_unknown, (*values, *results), (*keys, *[None] * len(results)))):
        return tuple(map(wrap, results))
    inputs = [as_tensor(x) for x in map(pack, values, keys)]
    operands = [*map(wrap, results), *inputs]
    saved = (tuple(operands[: len(results)]), *inputs) if op.reads_values else (None,)
    outputs = [Key(result.shape, result.dtype) for result in results]

    def traced(rule: Any, given: Sequence[Any], made: Sequence[Any]) -> Rule:
        if not tracer.rule_depth:
            return "its rules were not traced to so high an order."
        inner = Tracer(rule_depth=tracer.rule_depth - 1)
        seeds = [wrap(inner.parameter(type_of(like), "seed")) for like in given]

        def outputs_of_rule() -> list[int | None]:
            found = zip(rule(seeds), made, strict=True)
            return [
                inner.value_of(y) if y is not None and is_inexact(like) else None
                for y, like in found
            ]

        try:
            found = inner.run(outputs_of_rule)
        except Exception as error:  # It may never be needed.
            return f"its rule cannot be traced. {error}"
        if inner.assigned():
            return "its rule assigns to a Variable."
        first = len(operands)
        for x in inner.captured():
            operands.append(tracer.read_variable(x, wrap(None)) if isinstance(x, Variable) else x)
        body = inner.body([value for value in found if value is not None])
        return body, tuple(range(first, len(operands))), tuple(v is not None for v in found)

    def both() -> tuple[Rule, Rule]:
        return (
            op.backward and traced(lambda gs: op.vjp(gs, saved), outputs, op.inputs),
            op.forward and traced(lambda ts: op.jvp(ts, saved, outputs), op.inputs, outputs),
        )

    params = (op.name, len(results), len(inputs), *tracer.chain(for_user=True).run(both))
    types = list(map(type_of, results))
    made = tracer.add(CUSTOM, list(map(tracer.value_of, operands)), params, types)
    found = [
        Traced(tracer, v, type_of(y)).resembling(y) for v, y in zip(made, results, strict=True)
    ]
    return tuple(wrap(y.as_numpy_scalar()) for y in found)


Tracer.trace_custom_op = _trace_custom_op


def orders_of_rules(body: Body) -> float:
    """How many times the body can be differentiated before a rule that was not traced is needed."""
    orders = float("inf")
    for node in body.nodes:
        if node.op is CUSTOM:
            for rule in filter(None, node.params[3:]):
                orders = min(orders, 0 if isinstance(rule, str) else 1 + orders_of_rules(rule[0]))
        else:
            orders = min([orders, *map(orders_of_rules, bodies_in(node.params))])
    return orders
