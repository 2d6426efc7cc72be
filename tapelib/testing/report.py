"""Putting a finding into words."""

import math

import numpy as np

from tapelib.numpy._dispatch.names import op_name
from tapelib.testing.blame import culprit, with_single_entries
from tapelib.testing.differences import MARGIN
from tapelib.testing.packing import Packing, Vector
from tapelib.testing.subject import SEED, BlackBox, unit
from tapelib.testing.verdict import Finding, Kind

_DETACHING = "stop_gradient, .numpy() or an assignment to a Variable"


class _Derivative:
    """The partial derivative that a finding is about, and the factor that its numbers include."""

    def __init__(self, found: Finding) -> None:
        subject, weights = found.subject, unit(found.output, len(found.subject.centre))
        subject, weights = subject.terms or (subject, weights)
        self.factor = 1.0
        self.by: list[str] = []
        self.places: list[int] = []
        # Forward mode keeps the outputs. Reverse mode uses them up, and returns one per input.
        self._add_input(subject.inputs, found.direction)
        while subject.origin:
            subject, mode, seed = subject.origin
            self._add_input(subject.inputs, seed if mode == "forward" else weights)
            weights = weights if mode == "forward" else seed
        self.of = self._name(subject.outputs, weights)
        self.at = [
            f"{subject.inputs.name(place)} = {float(subject.point[place])!r}"
            for place in dict.fromkeys(self.places)
            if place < len(subject.point)
        ]

    def _add_input(self, inputs: Packing, direction: Vector) -> None:
        self.by.insert(0, self._name(inputs, direction))
        if np.count_nonzero(direction) == 1:
            self.places.insert(0, int(np.flatnonzero(direction)[0]))

    def _name(self, packing: Packing, vector: Vector) -> str:
        places = np.flatnonzero(vector).tolist()
        if len(places) == 1:
            self.factor *= vector[places[0]]
            return packing.name(places[0])
        return f"a random mix of {packing.name(places[0])} to {packing.name(places[-1])}"

    def __str__(self) -> str:
        order = {1: "", 2: "second ", 3: "third "}.get(len(self.by), f"order-{len(self.by)} ")
        place = f", at {' and '.join(self.at)}" if self.at else ""
        return f"{order}derivative of {self.of} by {' and '.join(self.by)}{place}"

    def number(self, value: float, error: float = 0.0) -> str:
        """With no more digits than are known."""
        if abs(value) <= error:
            return "0"
        digits = np.clip(np.log10(abs(value) / error), 1, 10) if error > 0 else 10
        return f"{value / self.factor:.{int(digits)}g}"

    def estimate(self, found: Finding) -> str:
        value, error = self.number(found.expected, found.error), abs(found.error / self.factor)
        return f"finite differences give {value} ± {error:.0e}"


def _mode(found: Finding) -> str:
    if isinstance(found.subject, BlackBox):
        return "the given gradient"
    inner = [mode for mode, _ in reversed(found.subject.path)]
    return " over ".join([found.mode, *inner]) + " mode"


def describe_fault(fault: Finding) -> str:
    fault = fault if fault.subject.terms else with_single_entries(fault)
    derivative = _Derivative(fault)
    lines = [
        f"Wrong {derivative}:",
        f"  {_mode(fault)} gives {derivative.number(fault.actual)}",
        f"  {derivative.estimate(fault)}",
    ]
    if fault.subject.terms:
        lines.append("It is right for a seed of one, but this is for another.")
    if SEED in derivative.by or fault.subject.terms:
        lines.append(
            "The seed is the gradient or tangent that a rule is given. The rule must be linear "
            "in it, and must not detach it."
        )
    if fault.kind is Kind.WRONG_ONLY_HERE:
        lines.append("The function is smooth here, and the derivative is right close by.")
    if isinstance(fault.subject, BlackBox) and math.isclose(
        fault.actual, fault.expected, rel_tol=0.1
    ):
        lines.append("If the function or its gradient is solved only to a tolerance, pass rtol=.")
    seen, detached = culprit(fault)
    if seen is None and detached:
        lines.append(f"No op is at fault, so the derivative was dropped, as by {_DETACHING}.")
    elif seen is not None:
        name = op_name(seen.op)
        if detached:
            lines.append(
                f"An operand of {name} depends on the input but carries no derivative, as after "
                f"{_DETACHING}:"
            )
        else:
            kind = "the custom rule of" if seen.op.custom else "the op"
            lines.append(f"The first at fault is {kind} {name}:")
        lines.append(f"  {seen.line}")
    return "\n".join(lines)


def describe_doubt(doubt: Finding) -> str:
    subject = doubt.subject
    if doubt.kind is Kind.NOT_FINITE:
        value = subject.centre[doubt.output]
        what = "A derivative" if subject.origin else subject.outputs.name(doubt.output)
        return f"{what} is {value} here, so its derivative cannot be checked."
    derivative = _Derivative(doubt)
    estimate = derivative.estimate(doubt)
    if doubt.mode:
        estimate = f"{_mode(doubt)} gives {derivative.number(doubt.actual)} and {estimate}"
    jump = doubt.jump * np.sign(doubt.direction.sum())
    left, right = (
        derivative.number(doubt.expected + side, MARGIN * doubt.error) for side in (-jump, jump)
    )
    reason = {
        Kind.KINK: f"there is a kink, with the slope {left} on one side and {right} on the other",
        Kind.KINK_INSIDE: (
            f"{doubt.where} has a kink or a singularity here, so a convention applies: {estimate}"
        ),
        Kind.ILL_CONDITIONED: (
            "the point is ill-conditioned. The function jumps, has an infinite slope, varies too "
            f"fast or loses too much to rounding: {estimate}"
        ),
        Kind.UNDEFINED_NEARBY: (
            "the point is on the edge of the function's domain, at a singularity, or at a kink "
            "where its result changes shape"
        ),
    }[doubt.kind]
    return f"Cannot check the {derivative}: {reason}."
