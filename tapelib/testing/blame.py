"""Narrowing a fault down: to one entry of a higher derivative, and to one op."""

import bisect

import numpy as np

from tapelib.testing.inside import Step, differing_constants, first_steps, steps_at
from tapelib.testing.packing import Vector, flatten
from tapelib.testing.search import Probe
from tapelib.testing.subject import BlackBox, Subject, halves
from tapelib.testing.verdict import Finding, judge

Path = list[tuple[str, Vector]]


def path_to(subject: Subject) -> Path:
    """The modes and seeds that lead from the user's function to this derivative of it."""
    return [*path_to(subject.origin[0]), subject.origin[1:]] if subject.origin else []


def with_single_entries(fault: Finding) -> Finding:
    """The same fault with one entry in each seed, so that its numbers are partial derivatives."""
    path = path_to(fault.subject)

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
    original = fault.subject.original
    steps = steps_at(original, original.point)
    traits = {trait for step in steps for trait in step.op.traits}
    if "stairs" in traits:
        # The estimate came from steps up to thirty times as long as its shortest.
        moved = original.point + 30 * fault.step * fault.direction[: len(original.point)]
        here, there = (
            flatten([y for step in run if "stairs" in step.op.traits for y in step.results])
            for run in (steps, steps_at(original, moved) if _is_defined(original, moved) else [])
        )
        if not np.array_equal(here, there, equal_nan=True):
            return True
    step = culprit(fault)[0] if "saw" in traits else None
    return step is not None and "saw" in step.op.traits


def _is_defined(subject: Subject, point: Vector) -> bool:
    return bool(np.isfinite(subject.value(point)).any())


def culprit(fault: Finding) -> tuple[Step | None, bool]:
    """The first op whose result has the fault, and whether one of its operands was detached.

    If no op has it, the derivative was lost after the last one that carried it.
    """
    original = fault.subject.original
    steps = steps_at(original, original.point)
    if isinstance(original, BlackBox):
        return None, False

    def has_fault(number: int) -> bool:
        subject, random = first_steps(original, number + 1), np.random.default_rng(0)
        for mode, seed in path_to(fault.subject):
            own_seed = seed if mode == "forward" else subject.random_seed(mode, random)
            subject = subject.derivative(mode, own_seed)
        findings = Probe(subject, [fault.mode], fault.direction).findings()
        return any(found.is_fault for found in findings)

    number = bisect.bisect_left(range(len(steps)), True, key=has_fault)
    if number == len(steps):
        return None, True
    moved = original.point + 1e-6 * fault.direction[: len(original.point)]
    others = steps_at(original, moved)[number:] if _is_defined(original, moved) else []
    return steps[number], bool(others) and differing_constants(steps[number], others[0])
