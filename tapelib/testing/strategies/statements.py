"""Random programs, built statement by statement, each tried on the example input with NumPy."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from tapelib.core.keys import Shape
from tapelib.errors import InvalidValueError
from tapelib.testing.strategies.arguments import Shapes, as_shape, strategy_of
from tapelib.testing.strategies.choices import reading
from tapelib.testing.strategies.expressions import Expressions, above
from tapelib.testing.strategies.program import Program, indented, literal

_SHAPES = hnp.array_shapes(min_dims=1, max_dims=3, max_side=4)
# Drawing a statement's choices one by one would take several times as long as building it. Any
# bytes make a statement, smaller ones a simpler one, and zeros none.
_STATEMENTS = st.binary(min_size=32, max_size=32)
_BOUND, _MARGIN = 4.0, 0.05
_MOST_ELEMENTS = 128
_DEEPEST = 2


def programs(
    shape: Shapes | None = None,
    *,
    max_statements: int = 12,
    writes: bool = True,
    loops: bool = True,
    branches: bool = True,
    complex_values: bool = True,
) -> st.SearchStrategy[Program]:
    """Differentiable NumPy programs, each a `Program` of one float64 array of `shape`.

    They index, take views, broadcast, reduce, select, join and multiply matrices. The switches
    allow in-place `writes`, `loops` of a fixed length, `branches` (an `if` or a bounded `while`
    that depends on the data) and `complex_values` among the variables.

    At the example input no variable exceeds 4 in size, and no comparison is within 0.05 of a tie.
    At any other input of that shape a program ends too, with the same shapes and dtypes.

    >>> from hypothesis import find
    >>> from tapelib.testing.strategies import programs
    >>> print(find(programs(2, max_statements=1), lambda program: "for i" in str(program)))
    import numpy as np
    <BLANKLINE>
    <BLANKLINE>
    def variables(v0):
        for i in range(2):
    ...
    """
    if not isinstance(max_statements, (int, np.integer)) or max_statements < 1:
        raise InvalidValueError(f"max_statements must be 1 or more, not {max_statements!r}.")
    shapes = strategy_of(_as_input_shape, _SHAPES if shape is None else shape)

    def build(shape: Shape, seed: int, fortran: bool, statements: tuple[bytes, ...]) -> Program:
        # A seed is far cheaper to draw than every element, and gives no zeros to hide behind.
        random = np.random.default_rng(seed)
        values = np.round(random.uniform(0.05, 1, shape) * random.choice([-1, 1], shape), 3)
        start = np.array(values, order="F" if fortran else "C")
        builder = _Builder(start, writes, loops, branches, complex_values)
        for choices in statements:
            builder.add_statement(choices)
        return builder.program()

    statements = st.tuples(*[_STATEMENTS] * max_statements)
    return st.builds(build, shapes, st.integers(0, 99), st.booleans(), statements)


def _as_input_shape(given: Any) -> Shape:
    shape = as_shape(given)
    if not all(shape):
        raise InvalidValueError(f"A program's input needs an element, and shape {shape} has none.")
    return shape


class _Unfit(Exception):
    """The statement on trial would break a promise."""


class _Level:
    """The right side of `value > level` in a trial run, which refuses a near tie."""

    __array_ufunc__ = None

    def __init__(self, level: float) -> None:
        self.level = level

    def __lt__(self, value: Any) -> Any:
        if np.any(np.abs(value - self.level) < _MARGIN):
            raise _Unfit
        return value > self.level


class _Builder(Expressions):
    def __init__(
        self, start: Any, writes: bool, loops: bool, branches: bool, complex_values: bool
    ) -> None:
        super().__init__(start, complex_values)
        self.start, self.writes = start, writes
        self.most_elements = max(_MOST_ELEMENTS, 2 * start.size)
        self.blocks: list[Callable[[int], list[str]]] = [self.for_loop] * loops
        self.blocks += [self.if_else, self.while_loop] * branches
        self.lines: list[str] = []
        # Read-only variables and their views. Whether such a view is a copy, and so writable after
        # all, can depend on the branch that was taken.
        self.read_only: set[str] = set()

    def program(self) -> Program:
        body = [re.sub(r"Level\((.*?)\)", r"\1", line) for line in self.lines]
        body.append(f"return [{', '.join(self.variables)}]")
        return Program(self.start, body, any(map(np.iscomplexobj, self.variables.values())))

    def add_statement(self, choices: bytes) -> None:
        self.choose = reading(choices)
        kinds = ["none", *["view"] * 4, *["computed"] * 5, *["write"] * 4 * self.writes]
        kind = self.choose.pick(kinds + ["block"] * 2 * bool(self.blocks))
        if kind == "none":
            return
        name, new = self.name(), f"v{len(self.variables)}"
        if kind == "block":
            self.attempt(self.choose.pick(self.blocks)(1))
        elif kind == "write" and self.writable(name):
            self.attempt([self.write(name, in_block=False)])
        elif kind == "computed":
            self.attempt([f"{new} = {self.computed(name)}"])
        elif self.attempt([f"{new} = {self.view(name, self.writes)}"]):
            value = self.variables[new]
            if name in self.read_only or (type(value) is np.ndarray and not value.flags.writeable):
                self.read_only.add(new)

    def attempt(self, lines: list[str]) -> bool:
        """Add a statement, unless it comes near a tie or makes a variable too large."""
        try:
            self.run(lines)
            for value in self.variables.values():
                if value.size > self.most_elements or np.abs(value).max(initial=0) > _BOUND:
                    raise _Unfit
        except _Unfit:
            # Only starting again undoes a write and keeps the aliases as they were.
            self.variables = {"v0": self.start.copy("K")}
            self.run(self.lines)
            return False
        self.lines += lines
        return True

    def run(self, lines: list[str]) -> None:
        names = dict(self.variables)
        exec("\n".join(lines), {"np": np, "Level": _Level}, names)
        self.variables = {name: value for name, value in names.items() if name.startswith("v")}

    def writable(self, name: str) -> bool:
        return isinstance(self.variables[name], np.ndarray) and name not in self.read_only

    def write(self, name: str, in_block: bool) -> str:
        array = self.variables[name]
        if not self.choose.below(3):
            value = self.value_for(array)
            form = self.choose.pick(
                ["{0} -= {1}", "{0} *= {1}", "np.multiply({0}, {1}, out={0})", ""]
            )
            if not form:
                return f"np.add({name}, {value}, out={name}, where={self.mask(array.shape)})"
            return form.format(name, value if "-=" in form else self.factor(value, in_block))
        index = self.index(name)
        value, place = self.value_for(array[index]), literal(index)
        operator = self.choose.pick(["=", "=", "+=", "*="])
        if operator == "*=":
            value = self.factor(value, in_block)
        if "[" in place or "np." in place:
            # NumPy itself gives no defined result for an advanced index if the value overlaps the
            # target, or if the index repeats and the value is not in C order.
            adds_at, shape = self.choose.flag(), array[index].shape
            if adds_at and array.ndim == 1 < len(shape):
                # Here NumPy's add.at fails to broadcast a vector, and reads past its end.
                value = f"np.broadcast_to({value}, {shape})"
            value = f"np.copy({value}, order='C')"
            if adds_at:
                return f"np.add.at({name}, np.s_[{place}], {value})"
        return f"{name}[{place}] {operator} {value}"

    def body(self, depth: int) -> list[str]:
        """Statements that leave every variable's shape and dtype alone, whether they run or not."""
        lines = []
        for _ in range(1 + self.choose.below(2)):
            kind, name = self.choose.pick(["rebind", "write", "write", "block"]), self.name()
            if kind == "block" and depth < _DEEPEST:
                lines += self.choose.pick(self.blocks)(depth + 1)
            elif kind == "write" and self.writes and self.writable(name):
                lines.append(self.write(name, in_block=True))
            else:
                lines.append(self.rebinding(name))
        return indented(lines)

    def rebinding(self, name: str) -> str:
        array = self.variables[name]
        form = self.choose.pick(["0.5 * {} + {}", "{} * np.cos(np.real({}))"])
        source = form.format(name, self.value_for(array))
        # Arithmetic turns a 0-d array into a scalar, which later statements could not write to.
        is_0d = isinstance(array, np.ndarray) and not array.ndim
        return f"{name} = np.copy({source})" if is_0d else f"{name} = {source}"

    def condition(self) -> str:
        name = self.name()
        name = name if self.variables[name].size else "v0"
        level = np.mean(self.variables[name].real) + self.choose.pick([-0.2, 0.2, -0.5])
        return above(f"np.mean({self.real(name)})", level)

    def for_loop(self, depth: int) -> list[str]:
        counter, name = "ij"[depth - 1], self.name()
        array = self.variables[name]
        if self.writes and self.writable(name) and array.ndim and self.choose.flag():
            step = f"{name}[{counter}] += np.sin({self.real(name)}[{counter} - 1])"
            return [f"for {counter} in range({min(len(array), 4)}):", *indented([step])]
        return [f"for {counter} in range({self.choose.pick([2, 3])}):", *self.body(depth)]

    def if_else(self, depth: int) -> list[str]:
        lines = [f"if {self.condition()}:", *self.body(depth)]
        return [*lines, "else:", *self.body(depth)] if self.choose.flag() else lines

    def while_loop(self, depth: int) -> list[str]:
        counter = "nm"[depth - 1]
        header = [f"{counter} = 0", f"while {counter} < 3 and {self.condition()}:"]
        return [*header, *self.body(depth), *indented([f"{counter} += 1"])]
