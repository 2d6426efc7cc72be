"""The rules for `scan`, `while_loop` and `cond`. A loop's state stays in one set of buffers."""

from tapelib.graph.ir.body import PARAMETER, Body, Node
from tapelib.native.llvm.value import BOOL, I64
from tapelib.native.loop_ir.expressions import Buffer, as_index
from tapelib.native.loop_ir.statements import Branch, For, While
from tapelib.native.loop_ir.views import Composed, LazyView, Strided, row
from tapelib.native.lowering.body import Lowering, rule


def _row(x: LazyView, counter: Strided) -> Strided:
    return row(x, as_index(counter.element(())), counter)  # type: ignore[return-value]


def _computed_once(outer: Lowering, shared: list[LazyView]) -> list[LazyView]:
    return [outer.copied(x) if type(x) is Composed else x for x in shared]


@rule("scan")
def _scan(outer: Lowering, node: Node, *operands: LazyView) -> list[LazyView] | None:
    body, carried, scanned, length, _ = node.params
    if not length:
        return None
    state = [outer.to_overwrite(node, position) for position in range(carried)]
    rest = outer.operands(node)[carried:]
    rest[scanned:] = _computed_once(outer, rest[scanned:])
    counter = outer.new_array((), I64)
    ys = [outer.new_array(*like) for like in node.types[carried:]]
    arguments = [*state, *[_row(x, counter) for x in rest[:scanned]], *rest[scanned:]]
    inner = Lowering(outer.module, body, arguments, *state)
    for value, y, result in zip(node.outputs[carried:], ys, inner.results[carried:], strict=True):
        if value not in outer.dying:
            inner.write(_row(y, counter), result.element)
    inner.deliver(state, inner.results[:carried])
    outer.schedule.add(For(counter, length, inner.finished()))
    return [*state, *ys]


@rule("while_loop")
def _while_loop(outer: Lowering, node: Node, *operands: LazyView) -> list[Strided]:
    condition, body = node.params
    state = [outer.to_overwrite(node, position) for position in range(len(body.outputs))]
    arguments = [*state, *_computed_once(outer, outer.operands(node)[len(state) :])]
    flag = outer.new_array((), BOOL)
    test = Lowering(outer.module, condition, arguments)
    test.deliver([flag], test.results)
    inner = Lowering(outer.module, body, arguments, *state)
    inner.deliver(state, inner.results)
    outer.schedule.add(While(flag, test.finished(), inner.finished()))
    return state


@rule("cond")
def _cond(outer: Lowering, node: Node, flag: LazyView, *operands: LazyView) -> list[Strided]:
    flag, targets, lent = outer.copied(flag), [], dict[Buffer, Strided]()
    for like, position in zip(node.types, _origins(node), strict=True):
        target = None if position is None else outer.overwritable(node, position)
        if target is None or target.buffer in lent:
            target = outer.new_array(*like)
        else:
            lent[target.buffer] = target
        targets.append(target)
    blocks = []
    for body in node.params:
        inner = Lowering(outer.module, body, outer.operands(node)[1:], *lent.values())
        inner.deliver(targets, inner.results)
        blocks.append(inner.finished())
    outer.schedule.add(Branch(flag, *blocks))
    return targets


def _origins(node: Node) -> list[int | None]:
    """For each result, the operand whose memory it is best to have, if any."""
    if node.op.name in ("setitem", "additem"):
        return [1]
    if node.op.name == "cond":
        pairs = zip(*map(_origins_in, node.params), strict=True)
        return [next((1 + place for place in pair if place is not None), None) for pair in pairs]
    carried = node.params[1] if node.op.name == "scan" else 0
    carried = len(node.outputs) if node.op.name == "while_loop" else carried
    return [place if place < carried else None for place in range(len(node.outputs))]


def _origins_in(body: Body) -> list[int | None]:
    if "origins" not in body.cache:
        found: dict[int, int | None] = {}
        for place, node in enumerate(body.nodes):
            if node.op is PARAMETER:
                found[node.outputs[0]] = place
            else:
                for value, position in zip(node.outputs, _origins(node), strict=True):
                    found[value] = None if position is None else found.get(node.inputs[position])
        body.cache["origins"] = [found.get(value) for value in body.outputs]
    return body.cache["origins"]
