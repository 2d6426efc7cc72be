"""What became of a graph's ops, as text."""

import collections
from collections.abc import Iterable, Iterator, Sequence

from tapelib.native.loop_ir import statements as ir
from tapelib.native.loop_ir.loop_order import VectorLoop
from tapelib.native.loop_ir.statements import Statement


def report_on(statements: Sequence[Statement]) -> str:
    every = list(ir.all_statements(statements))
    loops = [loop for loop in every if isinstance(loop, ir.LoopNest) and loop.ops]
    fused = sum(len(loop.ops) for loop in loops)
    routines = sum(type(statement) is ir.RoutineCall for statement in every)
    in_numpy = [statement.name for statement in every if type(statement) is ir.PythonCall]
    summary = (
        f"Fused: {fused} ops in {len(loops)} loops. Routines: {routines}. "
        f"Through NumPy: {_counted(in_numpy) or 'none'}."
    )
    return "\n".join([summary, *_lines(statements, "  ")])


def _counted(names: Iterable[str]) -> str:
    counts = collections.Counter(name.lstrip("_") for name in names)
    return ", ".join(name + f" ×{count}" * (count > 1) for name, count in counts.items())


def _lines(statements: Sequence[Statement], indent: str) -> Iterator[str]:
    """Statements that are alike share a line, so an unrolled loop takes no more than its body."""
    texts: collections.Counter[tuple[str, ...]] = collections.Counter()
    for statement in statements:
        if title := _title(statement):
            inner = [line for block in statement.blocks for line in _lines(block, indent + "  ")]
            texts[title, *inner] += 1
    for (title, *inner), count in texts.items():
        yield indent + f"{count} × " * (count > 1) + title
        yield from inner


def _title(statement: Statement) -> str:
    match statement:
        case VectorLoop(shape=shape, ops=ops, chunks=chunks):
            threads = ", on threads" * (chunks > 1)
            return f"loop over {list(shape)}{threads}: {_counted(ops) or 'copy'}"
        case ir.LoopNest() if statement.ops:
            return f"scalars: {_counted(statement.ops)}"
        case ir.RoutineCall():
            return f"{statement.routine.description}: {statement.instead.name}"
        case ir.PythonCall():
            return f"NumPy: {_counted([statement.name])}"
        case ir.For():
            return f"scan of {statement.count} steps"
        case ir.While():
            return "while_loop"
        case ir.Branch():
            return "cond"
    return ""
