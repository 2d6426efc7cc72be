"""The three kinds of differentiable op, and how each gets both modes from its formulas.

Rules are plain NumPy that never branches on values. They get raw arrays when nobody else is
recording and Tensors otherwise, which is all that higher derivatives take.

A rule's parameter names say what it is given, and so what the tape must keep: any of the op's
operands and params by name, `out`, and two that cost nothing to keep:

- `like` has the `shape` and `dtype` of the array whose derivative the rule computes;
- `position` is the number of the operand that the rule is for.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from tapelib.core.dispatch import apply
from tapelib.core.op import Array, Op, Pull, Saved
from tapelib.core.operands import PYTHON_SCALARS
from tapelib.ops.declaring.batching import broadcasting_rule
from tapelib.ops.declaring.registry import register
from tapelib.ops.results.basic import each_element
from tapelib.plumbing.frames import RULE_FILENAME

Formula = Callable[..., Any]

_IDENTITY = (lambda x: x).__code__.co_code


class Signature:
    """The names of an op's arguments, from text such as "x; axes, keepdims" or "*xs; axis"."""

    def __init__(self, text: str) -> None:
        operands, _, params = text.replace(",", " ").partition(";")
        self.params = params.split()
        self.operand_count = None if operands.startswith("*") else len(operands.split())
        names = ["out", *self.params, *operands.split()]
        self.places = {name: place for place, name in enumerate(names)}


class Rule:
    """A formula, and how to call it with the arguments that it names."""

    def __init__(self, formula: Formula, signature: Signature, skip: int = 1) -> None:
        code = formula.__code__
        names = code.co_varnames[skip : code.co_argcount]
        self.formula = formula
        # A partial such as `lambda y: y` need not be called.
        self.is_operand = not skip and code.co_code == _IDENTITY
        self.reads = [signature.places[name] for name in names if name not in ("like", "position")]
        self._arguments = [
            f"saved[{signature.places[name]}]" if name in signature.places else name
            for name in names
        ]

    def call(self, each: str = "{}", first: str = "") -> str:
        """The source of a call of the formula, such as `formula(g, saved[2], like)`."""
        arguments = first + ", ".join(map(each.format, self._arguments))
        return arguments if self.is_operand else f"formula({arguments})"

    def compile(self, source: str, **names: Any) -> Formula:
        """A lambda around such a call.

        Spelling the call out, as `dataclasses` does, makes it five times as fast as picking the
        arguments each time.
        """
        return eval(_lambda_code(source), {"formula": self.formula, **names})

    @functools.cached_property
    def _at_position(self) -> Callable[[int], Pull]:
        return self.compile(f"position: lambda g, saved, like=None: {self.call(first='g, ')}")

    def for_operand(self, position: int) -> Pull:
        return self._at_position(position)


@functools.cache
def _lambda_code(source: str) -> CodeType:
    return compile(f"lambda {source}", RULE_FILENAME, "eval")


def conjugate(x: Array) -> Array:
    """`np.conj(x)`, at no cost for a real `x`."""
    return x.conjugate() if type(x) in PYTHON_SCALARS or x.dtype.kind == "c" else x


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
        self.variadic = signature.operand_count is None
        self.vjps = [formula and Rule(formula, signature) for formula in vjps]
        self._jvps = [Rule(formula, signature) if formula else None for formula in jvps]
        self.common_reads: list[int] = []
        if common is not None:
            rule = Rule(common, signature)
            self.common = rule.for_operand(0)
            self.common_reads = rule.reads

    @functools.cached_property
    def pushes(self) -> list[Pull | None]:
        return [rule.for_operand(n) if rule else None for n, rule in enumerate(self._jvps)]

    def _vjp(self, position: int) -> Rule | None:
        return self.vjps[0 if self.variadic else position]

    def pull(self, position: int) -> Pull | None:
        # An operand without a rule holds integers or booleans, which are never tracked.
        rule = self._vjp(position)
        return None if rule is None else rule.for_operand(position)

    def reads(self, position: int) -> Collection[int]:
        rule = self._vjp(position)
        return [*self.common_reads, *(rule.reads if rule else ())]

    def jvp(self, tangents: Sequence[Array | None], saved: Saved, out: Any) -> Any:
        terms = [
            rule(tangent, saved, out)
            for rule, tangent in zip(self.pushes, tangents, strict=True)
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


class Reciprocal(NamedTuple):
    """The partial derivative `1 / formula`. Dividing by the formula saves a pass over the data.

    If `squared`, it is `1 / formula**2`, by two divisions, since the square may overflow.
    """

    formula: Formula
    squared: bool = False


class Stepwise(NamedTuple):
    """A partial derivative that may be out of range where its product with a derivative is not.

    The formula takes that derivative first, and applies the partial's factors to it one by one.
    """

    formula: Formula


Partial = Formula | Reciprocal | Stepwise | complex


class Elementwise(Op):
    """An op with one partial derivative per operand: a formula, or a number if it is constant.

    A real function of a complex `z`, such as `abs`, gives the `p` for which df = Re(p dz).
    `products` are the multiplication and the division that apply a partial to a derivative.
    """

    differentiable = True

    def __init__(
        self,
        name: str,
        kernel: Formula,
        partials: Sequence[Partial],
        products: tuple[Formula, Formula],
        promote: bool,
    ) -> None:
        super().__init__(name, kernel)
        self.batch = broadcasting_rule
        register(self, each_element(), len(partials))
        signature = Signature("x y z w"[: 2 * len(partials)])
        self._reads: list[Collection[int]] = []
        self._pulls: list[Pull | None] = []
        # Forward rules are compiled when one is first used, which shortens the import.
        self._to_compile: list[Callable[[], Pull | None]] = []
        shortcuts: list[Pull | int | None] = []
        for partial in partials:
            if isinstance(partial, (int, float, complex)):
                self._reads.append(())
                self._pulls.append(_scaling(partial.conjugate()))
                self._to_compile.append(functools.partial(_scaling, partial))
                shortcuts.append(_scaling(partial.real))
            else:
                formula = partial.formula if isinstance(partial, tuple) else partial
                rule = Rule(formula, signature, skip=int(isinstance(partial, Stepwise)))
                pull, push, shortcut = _varying(
                    partial, rule, products, promote and len(partials) > 1
                )
                self._reads.append(rule.reads)
                self._pulls.append(pull)
                self._to_compile.append(push)
                shortcuts.append(shortcut)
        self.shortcuts = shortcuts

    @functools.cached_property
    def pushes(self) -> list[Pull | None]:
        return [compile_push() for compile_push in self._to_compile]

    def pull(self, position: int) -> Pull | None:
        return self._pulls[position]

    def reads(self, position: int) -> Collection[int]:
        return self._reads[position]

    def jvp(self, tangents: Sequence[Array | None], saved: Saved, out: Any) -> Any:
        terms = [
            tangent if push is None else push(tangent, saved, out)
            for push, tangent in zip(self.pushes, tangents, strict=True)
            if tangent is not None
        ]
        return sum(terms[1:], terms[0])


def _scaling(factor: complex) -> Pull | None:
    if factor == 1:
        return None
    if factor == -1:
        return lambda g, saved, like: -g
    if factor == 0:
        return lambda g, saved, like: np.zeros(g.shape, g.dtype)[()]
    return lambda g, saved, like: g * factor


def _varying(
    partial: Partial, rule: Rule, products: tuple[Formula, Formula], promote: bool
) -> tuple[Pull, Callable[[], Pull], Pull | int]:
    """The pull, the way to the push, and the shortcut of a partial that is a formula."""

    def call(dtype_of: str, first: str = "") -> str:
        # The kernel computed in the output's dtype, and so must the formula: 1 / 0 raises for
        # Python numbers, y - 1 wraps round for unsigned ones, and log(-2.0) may need to be complex.
        return rule.call(f"cast({{}}, {dtype_of}.dtype)" if promote else "{}", first)

    if isinstance(partial, Stepwise):
        pull = f"conjugate({call('g', 'conjugate(g), ')})"
        push, quick = call("out", "t, "), call("like", "g, ")
    elif not isinstance(partial, Reciprocal):
        pull, push = f"times(g, {call('g')}, True)", f"times(t, {call('out')})"
        quick = f"g * {call('like')}"
    elif partial.squared:
        pull = f"over(over(g, p := {call('g')}, True), p, True)"
        push, quick = f"over(over(t, p := {call('out')}), p)", f"g / (p := {call('like')}) / p"
    else:
        pull, push = f"over(g, {call('g')}, True)", f"over(t, {call('out')})"
        quick = f"g / {call('like')}"
    times, over = products
    compiled = functools.partial(
        rule.compile, times=times, over=over, conjugate=conjugate, cast=_cast, fit=_fit
    )
    is_saved = rule.is_operand and not (promote or isinstance(partial, tuple))
    shortcut = f"g, saved, like: s if (s := {quick}).dtype is like.dtype else fit(s, like)"
    return (
        compiled(f"g, saved, like: {pull}"),
        functools.partial(compiled, f"t, saved, out: {push}"),
        rule.reads[0] if is_saved else compiled(shortcut),
    )


def _fit(share: Array, like: Array) -> Array:
    return share.real.astype(like.dtype)


def _cast(value: Array, dtype: np.dtype[Any]) -> Array:
    if type(value) in PYTHON_SCALARS:
        return dtype.type(value)
    return value if value.dtype is dtype else value.astype(dtype)
