"""The walk over a body that takes its complex values apart.

Each has two forms, and either is made from the other when first wanted: its parts, and the whole,
in which they alternate as NumPy, BLAS and the FFT expect. A node without a rule gets the whole.
"""

from collections.abc import Sequence

from tapelib.graph.ir.body import PARAMETER, Body, Node, per_body
from tapelib.graph.ir.control import BranchOp, LoopOp
from tapelib.graph.ir.dead_state import without_dead_state
from tapelib.graph.passes.pruning import without_dead_code
from tapelib.native.llvm.value import has_parts
from tapelib.native.parts.forms import Forms
from tapelib.native.parts.rules import RULES


def in_parts(body: Body) -> Body:
    if not _has_complex(body):
        return body
    forms = Forms(_add)
    for node in body.nodes:
        _add(forms, node)
    return without_dead_state(without_dead_code(forms.body(list(map(forms.whole, body.outputs)))))


@per_body
def _has_complex(body: Body) -> bool:
    return any(has_parts(like.dtype) for node in body.all_nodes() for like in node.types)


def _add(forms: Forms, node: Node) -> None:
    forms.types.update(zip(node.outputs, node.types, strict=True))
    if isinstance(node.op, BranchOp | LoopOp):
        _control(forms, node)
        return
    if node.op.name in RULES and any(map(forms.is_complex, (*node.inputs, *node.outputs))):
        results = RULES[node.op.name](forms, node)
        if results is not None:
            forms.define(node.outputs, results)
            return
    forms.keep(node._replace(inputs=tuple(map(forms.whole, node.inputs))))


def _control(forms: Forms, node: Node) -> None:
    """State goes round in parts. All else goes in in both forms, and the unused one is dropped."""
    params = list(node.params)
    carried, scanned = node.op.counts(node.params) if isinstance(node.op, LoopOp) else (0, 0)
    flags = int(isinstance(node.op, BranchOp))
    flag, operands = node.inputs[:flags], node.inputs[flags:]
    state = forms.flat(operands[:carried])
    rows = _in_both_forms(forms, operands[carried : carried + scanned])
    shared = _in_both_forms(forms, operands[carried + scanned :])
    params = [_inside(param, carried) if type(param) is Body else param for param in params]
    if node.op.name == "scan":
        params[1:3] = len(state), len(rows)
    inputs = [*map(forms.whole, flag), *state, *rows, *shared]
    results = forms.add(node.op, inputs, tuple(params), forms.flat_types(node.types))
    forms.define(node.outputs, results)


def _in_both_forms(forms: Forms, values: Sequence[int]) -> list[int]:
    return [
        form
        for value in values
        for form in (
            [forms.whole(value), *forms.parts(value)]
            if forms.is_complex(value)
            else [forms.whole(value)]
        )
    ]


def _inside(body: Body, carried: int) -> Body:
    if not _has_complex(body):
        return body
    forms = Forms(_add)
    for place, node in enumerate(body.nodes):
        if node.op is not PARAMETER or not has_parts(node.types[0].dtype):
            _add(forms, node)
            continue
        forms.types[node.outputs[0]] = node.types[0]
        if place >= carried:
            forms.keep(node)
        forms.define(node.outputs, forms.parameters(forms.flat_types(node.types)))
    return forms.body(forms.flat(body.outputs))
