"""The three kinds of differentiable op, and how each gets both modes from its formulas.

Rules are plain NumPy that never branches on values. They get raw arrays when nobody else is
recording and Tensors otherwise, which is all that higher derivatives take.

A rule's parameter names say what it is given, and so what the tape must keep: any of the op's
operands and params by name, `out`, and two that cost nothing to keep:

- `like` has the `shape` and `dtype` of the array whose derivative the rule computes;
- `position` is the number of the operand that the rule is for.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from tapelib.core.dispatch import apply
from tapelib.core.keys import Key
from tapelib.core.op import Array, Op, Pull, Saved, picker
from tapelib.core.tensor import Tensor

Formula = Callable[..., Any]


class Signature:
    """The names of an op's arguments, from text such as "x; axes, keepdims" or "*xs; axis"."""

    def __init__(self, text: str) -> None:
        operands, _, params = text.replace(",", " ").partition(";")
        self.operands, self.params = operands.split(), params.split()
        self.variadic = self.operands[0].startswith("*")
        names = ["out", *self.params, *self.operands]
        self.places = {name: place for place, name in enumerate(names)}
        self.places.update(like=-2, position=-1)


class Rule:
    """A formula, with the places in `saved` of the arguments that it names."""

    def __init__(self, formula: Formula, signature: Signature, skip: int = 1) -> None:
        code = formula.__code__
        places = [signature.places[name] for name in code.co_varnames[skip : code.co_argcount]]
        self.formula = formula
        self.reads = [place for place in places if place >= 0]
        self.pick = picker(places) if places != [-1] else lambda saved: saved[-1:]

    def for_operand(self, position: int) -> Pull:
        formula, pick = self.formula, self.pick
        return lambda g, saved, like: formula(g, *pick((*saved, like, position)))


def conjugate(x: Array) -> Array:
    """`np.conj(x)`, at no cost for a real `x`."""
    if isinstance(x, (Tensor, np.ndarray, np.generic)):
        return np.conj(x) if x.dtype.kind == "c" else x
    return x.conjugate()


class General(Op):
    """An op with a reverse and a forward rule for each operand."""

    differentiable = True

    def __init__(
        self,
        name: str,
        kernel: Formula,
        signature: Signature,
        vjps: Sequence[Formula | None],
        jvps: Sequence[Formula | None] = (),
        common: Formula | None = None,
    ) -> None:
        super().__init__(name, kernel, len(signature.params))
        self.variadic = signature.variadic
        self.vjps = [formula and Rule(formula, signature) for formula in vjps]
        self.jvps = [
            formula and Rule(formula, signature).for_operand(position)
            for position, formula in enumerate(jvps)
        ]
        self.common_reads: list[int] = []
        if common is not None:
            rule = Rule(common, signature)
            self.common = lambda g, saved: rule.formula(g, *rule.pick(saved))
            self.common_reads = rule.reads

    def _vjp(self, position: int) -> Rule | None:
        return self.vjps[0 if self.variadic else position]

    def pull(self, position: int) -> Pull | None:
        rule = self._vjp(position)
        assert rule is not None, "an operand without a rule is an integer, which is never tracked"
        return rule.for_operand(position)

    def reads(self, position: int) -> Collection[int]:
        rule = self._vjp(position)
        return [*self.common_reads, *(rule.reads if rule else ())]

    def jvp(self, tangents: Sequence[Array | None], saved: Saved, out: Any) -> Any:
        terms = [
            rule(tangent, saved, out)
            for rule, tangent in zip(self.jvps, tangents, strict=True)
            if rule is not None and tangent is not None
        ]
        if self.several_outputs:
            return [sum(parts[1:], parts[0]) for parts in zip(*terms, strict=True)]
        return sum(terms[1:], terms[0])


class Linear(General):
    """An op that is linear in the operands that have a transpose. It is its own forward rule."""

    def jvp(self, tangents: Sequence[Array | None], saved: Saved, out: Any) -> Any:
        first_operand = 1 + self.param_count
        operands = list(tangents)
        for position, tangent in enumerate(tangents):
            if tangent is None:
                value = saved[first_operand + position]
                operands[position] = _zeros_like(value) if self._vjp(position) else value
        return apply(self, *operands, *saved[1:first_operand])


def _zeros_like(value: Array) -> Array:
    return np.zeros(value.shape, value.dtype) if hasattr(value, "shape") else type(value)(0)


class Elementwise(Op):
    """An op with one partial derivative per operand: a formula, or a number if it is constant.

    A real function of a complex `z`, such as `abs`, gives the `p` for which df = Re(p dz).
    """

    differentiable = True

    def __init__(
        self,
        name: str,
        kernel: Formula,
        partials: Sequence[Formula | complex],
        times: Formula,
        promote: bool,
    ) -> None:
        super().__init__(name, kernel)
        signature = Signature("x y z"[: 2 * len(partials)])
        self._reads: list[Collection[int]] = []
        self._pulls: list[Pull | None] = []
        self._pushes: list[Pull | None] = []
        for partial in partials:
            if callable(partial):
                rule = Rule(partial, signature, skip=0)
                self._reads.append(rule.reads)
                pull, push = _varying(rule, times, promote and len(partials) > 1)
                self._pulls.append(pull)
                self._pushes.append(push)
            else:
                self._reads.append(())
                self._pulls.append(_scaling(partial.conjugate()))
                self._pushes.append(_scaling(partial))

    def pull(self, position: int) -> Pull | None:
        return self._pulls[position]

    def reads(self, position: int) -> Collection[int]:
        return self._reads[position]

    def jvp(self, tangents: Sequence[Array | None], saved: Saved, out: Any) -> Any:
        total = None
        for push, term in zip(self._pushes, tangents):  # noqa: B905 (a keyword slows zip down)
            if term is not None:
                if push is not None:
                    term = push(term, saved, out)
                total = term if total is None else total + term
        return total


def _scaling(factor: complex) -> Pull | None:
    if factor == 1:
        return None
    if factor == -1:
        return lambda g, saved, like: -g
    if factor == 0:
        return lambda g, saved, like: np.zeros(like.shape, like.dtype)[()]
    return lambda g, saved, like: g * factor


def _varying(rule: Rule, times: Formula, promote: bool) -> tuple[Pull, Pull]:
    formula, pick = rule.formula, rule.pick

    def promoted(saved: Saved, dtype: np.dtype[Any]) -> Array:
        # The kernel computed in the output's dtype, and so must the formula: 1 / 0 raises for
        # Python numbers, y - 1 wraps round for unsigned ones, and log(-2.0) needs to be complex.
        return formula(*[_cast(value, dtype) for value in pick(saved)])

    def pull(g: Array, saved: Saved, like: Key) -> Array:
        slope = promoted(saved, g.dtype) if promote else formula(*pick(saved))
        if like.dtype.kind == "c" or g.dtype.kind == "c":
            slope = conjugate(slope)
        return times(g, slope)

    def push(tangent: Array, saved: Saved, out: Key) -> Array:
        return times(tangent, promoted(saved, out.dtype) if promote else formula(*pick(saved)))

    return pull, push


def _cast(value: Array, dtype: np.dtype[Any]) -> Array:
    if not hasattr(value, "dtype"):
        return dtype.type(value)
    return value if value.dtype is dtype else value.astype(dtype)
