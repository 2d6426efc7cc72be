"""A body as a program to read, and as a picture."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tapelib.core.op import Op
from tapelib.core.storage import Window
from tapelib.graph.ir.body import CONSTANT, PARAMETER, Body, Node, bodies_in, type_of
from tapelib.graph.ir.constants import Constants
from tapelib.numpy._dispatch.names import op_name
from tapelib.ops.results.inference import ArrayType
from tapelib.plumbing.dot import Digraph, Dot

_MOST_ELEMENTS = 8
_PLAIN_NAME = re.compile(r"(?!(?:True|False|None|nan|inf)\Z)[^\W\d][\w/]*")
_FORMS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "matmul": "{} @ {}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "greater": "{} > {}",
    "greater_equal": "{} >= {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "negative": "-{}",
    "_squared": "{} ** 2",
}
# The NumPy functions that these stand in for take other arguments, or treat 0 * inf differently.
_OWN_NAMES = frozenset({"times", "over", "times_ratio", "times_matrix", "spread", "_squared"})


class _Verbatim(str):
    """Text among the params that is not to be quoted."""

    __slots__ = ()


def call_name(op: Op) -> str:
    return op.name.lstrip("_") if op.name in _OWN_NAMES else op_name(op)


def type_text(like: ArrayType) -> str:
    lengths = ",".join("?" if length is None else str(length) for length in like.shape)
    return f"{like.dtype}[{lengths}]" if like.shape else str(like.dtype)


def _name(text: str) -> str:
    return text if _PLAIN_NAME.fullmatch(text) else repr(text)


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)


def _elements(array: Any) -> str:
    return f"[{', '.join(map(_elements, array))}]" if array.ndim else str(array[()])


def _param(param: Any) -> str:
    if type(param) is _Verbatim:
        return param
    if isinstance(param, (np.ndarray, np.generic)):
        if not param.ndim:
            return f"{param.dtype}({_elements(param)})"
        if 0 < param.size <= _MOST_ELEMENTS:
            return _elements(param)
        fill = Constants().fill(param)
        return f"<{type_text(type_of(param))}{'' if fill is None else f' of {fill}'}>"
    if type(param) is ArrayType:
        return type_text(param)
    if type(param) is Window:
        like = type_text(ArrayType(param.shape, param.dtype))
        return f"view({like}, offset={param.offset}, strides={param.strides})"
    if isinstance(param, (tuple, list)):
        return f"({', '.join(map(_param, param))}{',' * (len(param) == 1)})"
    if type(param) is slice:
        bounds = (param.start, param.stop, param.step)[: 2 + (param.step is not None)]
        return ":".join("" if bound is None else str(bound) for bound in bounds)
    if param is ...:
        return "..."
    if isinstance(param, np.dtype):
        return str(param)
    if param is None or isinstance(param, (int, float, complex, str)):
        return repr(param)
    if type(param) is Body:
        return "<body>"
    name = param.name if isinstance(param, Op) else getattr(param, "__name__", type(param).__name__)
    # The repr of most objects has an address in it, which differs from run to run.
    return f"<{_printable(str(name))}>"


def _expression(node: Node, inputs: Sequence[str]) -> str:
    if node.op is CONSTANT:
        return _param(node.params[0])
    if node.op.name in _FORMS:
        return _FORMS[node.op.name].format(*inputs)
    if not node.op.is_indexing:
        arguments = ", ".join([*inputs, *map(_param, node.params)])
        return f"{_printable(call_name(node.op))}({arguments})"
    (*value, array), (window, index, _) = node.arguments(list(map(_Verbatim, inputs)))
    parts = index if isinstance(index, tuple) and index else (index,)
    whole = array if window is None else f"{array}.{_param(window)}"
    part = f"{whole}[{', '.join(map(_param, parts))}]"
    if not value:
        return part
    return f"{array} with {part} {'=' if node.op.reach == 'write' else '+='} {value[0]}"


def _spelling(body: Body) -> tuple[dict[int, str], list[Node]]:
    """How each value is written, and the nodes to show: a number is written where it is used."""
    used = {value for node in body.nodes for value in node.inputs}.difference(body.outputs)
    names, shown = {}, []
    for node in body.nodes:
        number = node.op is CONSTANT and not node.types[0].shape and node.device is None
        if number and node.outputs[0] in used:
            names[node.outputs[0]] = _param(node.params[0])
            continue
        shown.append(node)
        for place, value in enumerate(node.outputs):
            names[value] = _name(node.name) + (f".{place}" if len(node.outputs) > 1 else "")
    return names, shown


def _lines(body: Body, title: str) -> Iterator[str]:
    names, shown = _spelling(body)

    def typed(node: Node) -> str:
        pairs = zip(node.outputs, node.types, strict=True)
        return ", ".join(f"{names[value]}: {type_text(like)}" for value, like in pairs)

    def placed(node: Node) -> str:
        return "" if node.device is None else f" on {node.device!r}"

    yield f"{title}({', '.join(typed(node) + placed(node) for node in body.parameters)}):"
    for node in shown:
        if node.op is not PARAMETER:
            expression = _expression(node, [names[value] for value in node.inputs])
            yield f"  {typed(node)}{' = ' * bool(node.outputs)}{expression}{placed(node)}"
            for inner in bodies_in(node.params):
                yield from ("    " + line for line in _lines(inner, "body"))
    yield f"  return {', '.join(names[value] for value in body.outputs)}".rstrip()


def as_text(body: Body) -> str:
    return "\n".join(_lines(body, "graph"))


def as_dot(body: Body) -> Dot:
    """A box for each node, which names the bodies it holds but does not draw them."""
    names, shown = _spelling(body)
    picture = Digraph()
    boxes = {value: box for box, node in enumerate(shown) for value in node.outputs}
    for box, node in enumerate(shown):
        label = [f"{_name(node.name)}: {', '.join(map(type_text, node.types))}"]
        if node.op is not PARAMETER:
            label.insert(0, _expression(node, [names[value] for value in node.inputs]))
        label += [f"body of {len(inner.nodes)} nodes" for inner in bodies_in(node.params)]
        label += [] if node.device is None else [f"on {node.device}"]
        colour = {PARAMETER: "lightblue", CONSTANT: "gray92"}.get(node.op, "white")
        picture.node(box, label, fillcolor=colour)
        for source in dict.fromkeys(boxes[value] for value in node.inputs if value in boxes):
            picture.edge(source, box)
    for place, value in enumerate(body.outputs):
        picture.node(f"result {place}", [f"result {place}", names[value]], fillcolor="palegreen")
        picture.edge(boxes[value], f"result {place}")
    return picture.text()
