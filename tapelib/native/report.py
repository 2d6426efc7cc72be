"""What became of a graph's ops, as text."""

import collections
from collections.abc import Iterable, Iterator, Sequence

from tapelib.native.loop_ir.loop_order import Kernel
from tapelib.native.loop_ir.statements import (
    Branch,
    Call,
    InPython,
    Loop,
    Repeat,
    Step,
    While,
    all_steps,
)


def report_on(steps: Sequence[Step]) -> str:
    every = list(all_steps(steps))
    loops = [step for step in every if isinstance(step, Loop) and step.ops]
    fused = sum(len(loop.ops) for loop in loops)
    routines = sum(type(step) is Call for step in every)
    in_numpy = [step.name for step in every if type(step) is InPython]
    summary = (
        f"Fused: {fused} ops in {len(loops)} loops. Routines: {routines}. "
        f"Through NumPy: {_counted(in_numpy) or 'none'}."
    )
    return "\n".join([summary, *_lines(steps, "  ")])


def _counted(names: Iterable[str]) -> str:
    counts = collections.Counter(name.lstrip("_") for name in names)
    return ", ".join(name + f" ×{count}" * (count > 1) for name, count in counts.items())


def _lines(steps: Sequence[Step], indent: str) -> Iterator[str]:
    """Steps that are alike share a line, so an unrolled loop takes no more than its body."""
    texts: collections.Counter[tuple[str, ...]] = collections.Counter()
    for step in steps:
        if title := _title(step):
            inner = [line for block in step.blocks for line in _lines(block, indent + "  ")]
            texts[title, *inner] += 1
    for (title, *inner), count in texts.items():
        yield indent + f"{count} × " * (count > 1) + title
        yield from inner


def _title(step: Step) -> str:
    match step:
        case Kernel():
            threads = ", on threads" * (step.chunks > 1)
            return f"loop over {list(step.shape)}{threads}: {_counted(step.ops) or 'copy'}"
        case Loop() if step.ops:
            return f"scalars: {_counted(step.ops)}"
        case Call():
            return f"{step.routine.description}: {step.instead.name}"
        case InPython():
            return f"NumPy: {_counted([step.name])}"
        case Repeat():
            return f"scan of {step.count} steps"
        case While():
            return "while_loop"
        case Branch():
            return "cond"
    return ""
