"""The expressions of random programs.

All are smooth wherever they do not compare, and but for a few plain products they grow at most
linearly with their operands. That is what makes a program safe to run at any input. In each list
of forms the simplest comes first, for shrinking.
"""

import math
from typing import Any

import numpy as np

from tapelib.core.keys import Shape
from tapelib.testing.strategies.choices import reading
from tapelib.testing.strategies.index_expressions import choose_index
from tapelib.testing.strategies.program import literal

_PLAIN_PRODUCTS = 3
_FUNCTIONS = [
    "np.sin({})",
    "np.tanh({})",
    "np.cos({})",
    "np.arctan({})",
    "np.exp(-np.sin({}) ** 2)",
    "np.log(2 + np.cos({}))",
    "np.sqrt(2 + np.sin({}))",
]


class Expressions:
    """Chooses source over `variables`, which hold their values at the example input."""

    def __init__(self, start: Any, complex_values: bool) -> None:
        self.choose = reading(b"")
        self.variables: dict[str, Any] = {"v0": start.copy("K")}
        self.complex_values = complex_values
        self.products_left = _PLAIN_PRODUCTS

    def name(self) -> str:
        # Counted from the newest, a choice keeps its meaning when earlier statements shrink away.
        return self.choose.pick(list(self.variables)[::-1])

    def real(self, name: str) -> str:
        return f"{name}.real" if np.iscomplexobj(self.variables[name]) else name

    def factor(self, source: str, in_block: bool = False) -> str:
        """`source`, to multiply by. Past a few plain products, a bounded function of it."""
        if in_block or not self.products_left:
            return f"np.sin(np.real({source}))"
        self.products_left -= 1
        return source

    def index(self, name: str) -> Any:
        shape = self.variables[name].shape
        return choose_index(self.choose, shape, self.choose.pick(["basic", None]))

    def mask(self, shape: Shape) -> str:
        return literal(self.choose.mask(shape))

    def view(self, name: str, in_memory: bool) -> str:
        """A rearrangement of one variable, which as a rule aliases it."""
        array = self.variables[name]
        if isinstance(array, np.ndarray) and self.choose.flag():
            return f"{name}[{literal(self.index(name))}]"
        forms = ["{}.T", "{}.ravel()", "{}.reshape(-1)", "{}.copy()", "np.copy({})"]
        forms += ["np.flip({})", "{}.squeeze()"]
        if in_memory:
            forms += ["{}.ravel('K')"]
        if self.complex_values:
            forms += ["{}.real", "{}.imag"]
        if array.size % 2 == 0 and array.size:
            forms += ["{}.reshape(2, -1)", "{}.reshape(-1, 2, order='F')"]
        if array.ndim >= 2:
            forms += ["{}.diagonal()", "{}.swapaxes(0, -1)"]
        if array.ndim and len(array):
            forms += ["list({})[-1]", "np.roll({}, 1, 0)"]
        if isinstance(array, np.ndarray) and array.size < 20:
            forms += [f"np.broadcast_to({{}}, {(2, *array.shape)})"]
        return self.choose.pick(forms).format(name)

    def computed(self, name: str) -> str:
        """A new array, from this variable and perhaps another."""
        makers = [self.unary, self.binary, self.reduction, self.selection]
        if self.variables[name].ndim and self.variables[name].size:
            makers += [self.matmul, self.joined]
        if self.complex_values:
            makers += [self.complex]
        return self.choose.pick(makers)(name)

    def unary(self, name: str) -> str:
        if self.choose.flag():
            return self.choose.pick(_FUNCTIONS).format(self.real(name))
        return self.choose.pick(["0.5 * {}", "-{}", "1 - {}", "np.zeros_like({})"]).format(name)

    def complex(self, name: str) -> str:
        forms = [f"{name} * (0.5 + 0.25j)", f"np.exp(1j * {self.real(name)})"]
        if np.iscomplexobj(self.variables[name]):
            forms += [f"np.conj({name})", f"np.abs(2 + np.exp(1j * {name}.imag))"]
        return self.choose.pick(forms)

    def partner(self, name: str) -> str:
        """Another variable, cut to broadcast with this one if it does not."""
        other, shape = self.name(), self.variables[name].shape
        given = self.variables[other].shape
        if all(m == n or 1 in (m, n) for m, n in zip(given[::-1], shape[::-1], strict=False)):
            return other
        return self.fitted(other, self.choose.pick([shape[-1:], (*shape[:-1], 1), shape]))

    def fitted(self, name: str, shape: Shape) -> str:
        """Elements of a variable in just this shape: a view of it, where that can be had."""
        array, size = self.variables[name], math.prod(shape)
        if array.shape == shape:
            return name
        if array.size >= size:
            return f"{name}.reshape(-1)[::-1][:{size}].reshape({shape})"
        if array.size:
            return f"{name}.reshape(-1)[np.arange({size}).reshape({shape}) % {array.size}]"
        return f"({name}.sum() + np.ones({shape}))"

    def binary(self, name: str) -> str:
        other = self.partner(name)
        form = self.choose.pick(
            ["{} + {}", "{} * {}", "{1} - {0}", "{} / (2 + np.cos(np.real({})))"]
        )
        return form.format(name, self.factor(other) if "*" in form else other)

    def reduction(self, name: str) -> str:
        array = self.variables[name]
        if not array.size:
            return f"{name}.sum()"
        axis = self.choose.pick([None, *range(array.ndim)])
        options = (
            "" if axis is None else f", axis={axis}" + self.choose.pick(["", ", keepdims=True"])
        )
        forms = [
            f"np.sum({name}{options})",
            f"np.mean({name}{options})",
            f"np.prod(np.cos({self.real(name)}){options})",
            f"np.var(np.tanh({self.real(name)}){options})",
            f"np.cumsum({name}, axis={axis})",
        ]
        return self.choose.pick(forms)

    def selection(self, name: str) -> str:
        array, real = self.variables[name], self.real(name)
        if array.size and self.choose.flag():
            # The middle of the widest gap among the elements is the farthest from a tie.
            levels = np.sort(np.append(array.real, np.mean(array.real) + 0.25))
            gap = np.argmax(np.diff(levels))
            condition = above(real, np.mean(levels[gap : gap + 2]))
        else:
            condition = self.mask(array.shape)
        return f"np.where({condition}, {name}, {self.partner(name)})"

    def matmul(self, name: str) -> str:
        length = self.variables[name].shape[-1]
        other = self.fitted(self.name(), self.choose.pick([(length,), (length, 2), (length, 1)]))
        return f"{name} @ {self.factor(other)} / {length}"

    def joined(self, name: str) -> str:
        shape = self.variables[name].shape
        axis = self.choose.pick(range(len(shape)))
        if self.choose.flag():
            return f"np.stack([{name}, {self.fitted(self.name(), shape)}], axis={axis})"
        other = self.fitted(
            self.name(), (*shape[:axis], self.choose.pick([1, 2]), *shape[axis + 1 :])
        )
        return f"np.concatenate([{name}, {other}], axis={axis})"

    def value_for(self, target: Any) -> str:
        """What can be written into `target`, and often overlaps it."""
        name = self.name()
        source, real = self.variables[name], self.real(name)
        part = ".real" if real != name and not np.iscomplexobj(target) else ""
        forms = ["0.25", f"np.cos({real}).sum() / 9", *[self.fitted(name, target.shape) + part] * 2]
        if source.ndim <= target.ndim and all(
            length in (1, wanted)
            for length, wanted in zip(source.shape[::-1], target.shape[::-1], strict=False)
        ):
            forms += [name + part, name + part, f"np.sin({real})"]
        return self.choose.pick(forms)


def above(source: str, level: float) -> str:
    """A comparison. A trial run measures its margin by way of `Level`; the program drops that."""
    return f"{source} > Level({level:.2f})"
