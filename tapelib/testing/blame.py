"""Narrowing a fault down: to one entry of a higher derivative, and to one op."""

import bisect

import numpy as np

from tapelib.core.op import Array
from tapelib.testing.inside import SeenOp, first_ops, ops_at
from tapelib.testing.packing import Vector, flatten
from tapelib.testing.search import Probe
from tapelib.testing.subject import BlackBox, Subject, halves
from tapelib.testing.verdict import Finding, judge


def with_single_entries(fault: Finding) -> Finding:
    """The same fault with one entry in each seed, so that its numbers are partial derivatives."""
    path = fault.subject.path

    def subject_for(level: int, seed: Vector) -> Subject:
        subject = fault.subject.original
        for mode, part in (*path[:level], (path[level][0], seed), *path[level + 1 :]):
            subject = subject.derivative(mode, part)
        return subject

    def gap(subject: Subject) -> float:
        expected = subject.ladder(fault.direction, [fault.output]).estimate().slope[0]
        actual = subject.slope(fault.mode, subject.point, fault.direction, fault.output)
        return float(np.nan_to_num(abs(actual - expected), nan=np.inf))

    for level, (mode, seed) in enumerate(path):
        while parts := halves(seed):
            gaps = [gap(subject_for(level, part)) for part in parts]
            seed = parts[int(np.argmax(gaps))]
        found = judge(subject_for(level, seed), fault.mode, fault.direction, fault.output)
        if found and found.is_fault:
            fault, path[level] = found, (mode, seed)
    return fault


def is_on_a_staircase(fault: Finding) -> bool:
    """Whether a step function's steps are too fine to see. From 2**52 on, `floor(x)` is `x`."""
    ops = ops_at(fault.subject.original)
    traits = {trait for seen in ops for trait in seen.op.traits}
    if "stairs" in traits:
        # The estimate came from steps up to thirty times as long as its shortest.
        here, there = (
            [y for seen in run if "stairs" in seen.op.traits for y in seen.results]
            for run in (ops, _ops_beside(fault, 30 * fault.step))
        )
        if _differ(here, there):
            return True
    seen = culprit(fault)[0] if "saw" in traits else None
    return seen is not None and "saw" in seen.op.traits


def _ops_beside(fault: Finding, distance: float) -> list[SeenOp]:
    """The ops that the user's function runs this far along the fault's direction, if it can."""
    original = fault.subject.original
    moved = original.point + distance * fault.direction[: len(original.point)]
    return ops_at(original, moved) if np.isfinite(original.value(moved)).any() else []


def _differ(ours: list[Array], theirs: list[Array]) -> bool:
    return not np.array_equal(flatten(ours), flatten(theirs), equal_nan=True)


def culprit(fault: Finding) -> tuple[SeenOp | None, bool]:
    """The first op whose result has the fault, and whether one of its operands was detached.

    If no op has it, the derivative was lost after the last one that carried it.
    """
    original = fault.subject.original
    if isinstance(original, BlackBox):
        return None, False

    def has_fault(number: int) -> bool:
        subject, random = first_ops(original, number + 1), np.random.default_rng(0)
        for mode, seed in fault.subject.path:
            own_seed = seed if mode == "forward" else subject.random_seed(mode, random)
            subject = subject.derivative(mode, own_seed)
        findings = Probe(subject, [fault.mode], fault.direction).findings()
        return any(found.is_fault for found in findings)

    ops = ops_at(original)
    number = bisect.bisect_left(range(len(ops)), True, key=has_fault)
    if number == len(ops):
        return None, True
    # A detached operand carries no derivative, and yet changes with the input.
    seen, again = ops[number], _ops_beside(fault, 1e-6)[number:]
    is_same_op = bool(again) and again[0].op.name == seen.op.name
    return seen, is_same_op and _differ(seen.constants, again[0].constants)
