"""`summary` and `to_dot`: what is on a tape, in numbers and as a picture."""

import functools
import gc
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np

from tapelib.autodiff.reverse.gradient_tape import GradientTape
from tapelib.autodiff.reverse.rare_events import ExplainableTape
from tapelib.autodiff.tape import Entry, output_ids, output_likes, tracked_inputs
from tapelib.core.chain import Recorder
from tapelib.core.operands import SCALARS, describe
from tapelib.core.tensor import Tensor
from tapelib.errors import InvalidTypeError
from tapelib.numpy._dispatch.names import array_type, op_name, real_op
from tapelib.plumbing.dot import Digraph, Dot

_CONSUMED = "The tape is consumed. Look at it before gradient(), or make it persistent."


def recorder_of(tape: GradientTape) -> ExplainableTape:
    if not isinstance(tape, GradientTape):
        raise InvalidTypeError(
            f"Expected a tl.GradientTape, but got {describe(tape)}. To look into a function that "
            "you give to tl.grad, call it under a tape that watches its arguments."
        )
    return tape._tape


@dataclass(frozen=True, repr=False)
class Summary:
    """What a tape holds, and whether it is `consumed`. It prints as a table.

    By the name of an op, `counts` has how often it is on the tape, and `bytes_by_op` the memory
    that it keeps alive.
    """

    counts: dict[str, int]
    bytes_by_op: dict[str, int]
    consumed: bool

    @property
    def ops(self) -> int:
        """The number of ops in all."""
        return sum(self.counts.values())

    @property
    def nbytes(self) -> int:
        """The bytes in all."""
        return sum(self.bytes_by_op.values())

    def __repr__(self) -> str:
        rows = [(name, f"{n:,}", f"{self.bytes_by_op[name]:,}") for name, n in self.counts.items()]
        rows = [("op", "count", "bytes"), *rows, ("total", f"{self.ops:,}", f"{self.nbytes:,}")]
        a, b, c = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = [f"{name:<{a}}  {count:>{b}}  {size:>{c}}" for name, count, size in rows]
        return "\n".join([*lines, _CONSUMED] if self.consumed else lines)


def summary(tape: GradientTape) -> Summary:
    """A table of the ops on `tape`, with the memory that they hold for the backward pass.

    The numbers are attributes too: `ops` and `nbytes` in all, and the dicts `counts` and
    `bytes_by_op`. A buffer counts once, for the first op that holds it or any view of it.

    >>> w = tl.Variable(np.ones(100))
    >>> with tl.GradientTape() as tape:
    ...     y = np.sum(np.exp(np.exp(w)))
    >>> tl.debug.summary(tape)
    op     count  bytes
    exp        2  1,600
    sum        1      0
    total      3  1,600
    """
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    seen: dict[int, Any] = {}
    for entry in recorder_of(tape).entries():
        name = op_name(entry[0])
        counts[name] += 1
        sizes[name] += sum(_new_buffers(entry, seen))
    names = sorted(counts, key=lambda name: (-sizes[name], -counts[name], name))
    return Summary({n: counts[n] for n in names}, {n: sizes[n] for n in names}, tape._consumed)


def _new_buffers(entry: Entry, seen: dict[int, Any]) -> Iterator[int]:
    """The sizes of the buffers that an entry holds, and that are not yet in `seen`."""
    op = real_op(entry[0])
    pending: list[Any] = [entry[3], op] if op.custom else [entry[3]]
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if not isinstance(item, (np.ndarray, np.generic)):
            pending += _held_by(item)
        elif item.base is not None and isinstance(owner := _owner(item.base), np.ndarray):
            pending.append(owner)
        else:
            yield item.nbytes


def _owner(base: Any) -> Any:
    # A window reaches its array through a memoryview, and as_strided through a dummy object.
    if isinstance(base, memoryview):
        return base.obj
    return base if isinstance(base, np.ndarray) else getattr(base, "base", None)


def _held_by(item: Any) -> list[Any]:
    """What a saved item holds. A custom rule keeps its arrays in closures."""
    if isinstance(item, Tensor):
        return [item._value]
    if isinstance(item, FunctionType):
        return [item.__closure__, item.__defaults__]
    if isinstance(item, (tuple, list, dict, CellType, MethodType, functools.partial)):
        return gc.get_referents(item)
    is_ours = type(item).__module__.startswith("tapelib.")
    if is_ours and not isinstance(item, (Recorder, GradientTape)):
        return list(getattr(item, "__dict__", {}).values())
    return []


def to_dot(tape: GradientTape) -> Dot:
    """The graph of `tape` as text in Graphviz's DOT language. A notebook shows it as a picture.

    Data flows downward, from the watched tensors (blue) and variables (green) to the results that
    no recorded op has used (bold). Ops with a custom rule are yellow.

    >>> w = tl.Variable([1.0, 2.0], name="w")
    >>> with tl.GradientTape() as tape:
    ...     y = np.sin(w)
    >>> tl.debug.to_dot(tape).count("->")
    1
    """
    recorder = recorder_of(tape)
    entries, graph = recorder.entries(), Digraph()
    inputs = {key.id: key for entry in entries for key in tracked_inputs(entry).values()}
    # By tensor id: its node, numbered so that equal tapes give equal text, and its edges' options.
    nodes: dict[int, tuple[int, dict[str, str]]] = {}
    watched = [key.id for key in recorder.tracked_keys() if recorder.entry_of(key) is None]
    for tensor_id in sorted(watched):
        variable = recorder.variables.get(tensor_id)
        like: Any = inputs.get(tensor_id, variable)
        title = "watched" if variable is None else str(variable.name or "Variable")
        label = [title, "unused" if like is None else array_type(like.shape, like.dtype)]
        graph.node(len(nodes), label, fillcolor="#d6e6f7" if variable is None else "#d8efd3")
        nodes[tensor_id] = (len(nodes), {})

    for entry in entries:
        op = real_op(entry[0])
        ids, node = output_ids(entry), len(nodes)
        if op.name == "_identity" and not op.custom and ids[0] in inputs:
            # It only gives a value a new key, which is nothing that the user wrote.
            nodes[ids[0]] = nodes[tracked_inputs(entry)[0].id]
            continue
        style = {"fillcolor": "#fdf0c4"} if op.custom else {}
        if not any(tensor_id in inputs for tensor_id in ids):
            style["penwidth"] = "2.5"
        outputs = [array_type(out.shape, out.dtype) for out in output_likes(entry)]
        label = [op_name(op) + _constants(entry), *outputs[:4], *["..."] * (len(outputs) > 4)]
        graph.node(node, label, **style)
        for key in tracked_inputs(entry).values():
            tail, options = nodes[key.id]
            graph.edge(tail, node, **options)
        for position, tensor_id in enumerate(ids):
            nodes[tensor_id] = (node, {"label": f" [{position}]"} if len(ids) > 1 else {})
    if not nodes:
        graph.node(0, ["consumed tape" if tape._consumed else "empty tape"], shape="plain")
    return graph.text()


def _constants(entry: Entry) -> str:
    """A short list of the operands, if some are constants: `(·, 2.0)`, where · is an arrow."""
    op, steps, keys, saved = entry[:4]
    if op.name == "_squared":
        return "(·, 2)"
    if len(steps) == len(keys) or len(keys) > 3:
        return ""
    tracked = tracked_inputs(entry)
    operands = [
        "·" if position in tracked else f"{value:.4g}" if type(value) in SCALARS else "const"
        for position, value in enumerate(saved[1 + op.param_count :])
    ]
    return f"({', '.join(operands)})"
