"""Random programs of views, writes and arithmetic, as Python source that NumPy itself can run."""

import math

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp


class Program:
    """Statements over `v0`, `v1`, ...; calling it gives all the variables at the end."""

    def __init__(self, start, lines):
        self.start, self.lines = start, lines
        self.code = compile("\n".join(lines), "<program>", "exec")

    def __call__(self, x):
        variables = {"v0": x}
        exec(self.code, {"np": np}, variables)
        return list(variables.values())

    def __repr__(self):
        order = "F" if self.start.flags.fnc else "C"
        return "\n".join([f"\nv0 = np.array({self.start.tolist()}, order={order!r})", *self.lines])


class Mask(np.ndarray):
    """A boolean array that prints as source."""

    def __repr__(self):
        return f"np.array({self.ravel().tolist()}, bool).reshape({self.shape})"


def masks(shape):
    return hnp.arrays(bool, shape).map(lambda mask: mask.view(Mask))


def basic_index(shape):
    return hnp.basic_indices(shape, allow_newaxis=True)


@st.composite
def advanced_index(draw, shape):
    if draw(st.booleans()):
        return draw(masks(shape[: draw(st.integers(1, len(shape)))]))
    axis = draw(st.integers(0, len(shape) - 1))
    places = st.lists(st.integers(-shape[axis], shape[axis] - 1), min_size=1, max_size=4)
    return (*[slice(None)] * axis, draw(places))


def any_index(array):
    if array.size and array.ndim:
        return basic_index(array.shape) | advanced_index(array.shape)
    return basic_index(array.shape)


@st.composite
def derived(draw, name, array):
    """An expression in one variable: a view of it, or a new array."""
    forms = [
        "{}.T",
        "{}.ravel()",
        "{}.ravel('K')",
        "{}.reshape(-1)",
        "{}.copy()",
        "np.copy({})",
        "np.flip({})",
        "{}.squeeze()",
        "{}.real",
        "{}.imag",
        "np.sin({}.real)",
        "{} * (0.5 + 0.25j)",
        "0.5 * {}",
        "np.zeros_like({})",
        "{}.sum()",
    ]
    if array.size % 2 == 0 and array.size:
        forms += ["{}.reshape(2, -1)", "{}.reshape(-1, 2, order='F')"]
    if array.ndim >= 2:
        forms += ["{}.diagonal()", "{}.swapaxes(0, -1)"]
    if array.ndim and len(array):
        forms += ["list({})[-1]", "np.roll({}, 1, 0)"]
    if isinstance(array, np.ndarray):
        if array.size < 20:
            forms += [f"np.broadcast_to({{}}, {(2, *array.shape)})"]
        if draw(st.booleans()):
            return f"{name}[{draw(any_index(array))!r}]"
    return draw(st.sampled_from(forms)).format(name)


@st.composite
def value_for(draw, variables, target):
    """An expression that can be written into `target`, and that often overlaps it."""
    name = draw(st.sampled_from(sorted(variables)))
    source = variables[name]
    if source.dtype.kind == "c" and target.dtype.kind != "c":
        name += ".real"
    forms = ["0.25", f"np.cos({name}.real).sum() / 9"]
    if source.ndim <= target.ndim and all(
        length in (1, wanted)
        for length, wanted in zip(source.shape[::-1], target.shape[::-1], strict=False)
    ):
        forms += [name, name, f"np.sin({name}.real)"]
    if source.size >= math.prod(target.shape):
        forms += [f"{name}.reshape(-1)[::-1][:{target.size}].reshape({target.shape})"] * 2
    return draw(st.sampled_from(forms))


@st.composite
def statement(draw, variables):
    name = draw(st.sampled_from(sorted(variables)))
    array = variables[name]
    if not (isinstance(array, np.ndarray) and array.flags.writeable) or draw(st.booleans()):
        return f"v{len(variables)} = {draw(derived(name, array))}"
    if draw(st.integers(0, 2)):
        index = draw(any_index(array))
        value = draw(value_for(variables, array[index]))
        operator = draw(st.sampled_from(["=", "=", "+=", "*="]))
        if isinstance(index, tuple) and index and isinstance(index[-1], list):
            # With a repeated index, which write is last depends on the layout of the value.
            value = f"np.copy({value}, order='C')"
            if draw(st.booleans()):
                return f"np.add.at({name}, {index!r}, {value})"
        return f"{name}[{index!r}] {operator} {value}"
    value = draw(value_for(variables, array))
    return draw(
        st.sampled_from(
            [
                f"{name} -= {value}",
                f"{name} *= {value}",
                f"np.multiply({name}, {value}, out={name})",
                f"np.add({name}, {value}, out={name}, where={draw(masks(array.shape))!r})",
            ]
        )
    )


@st.composite
def programs(draw):
    shape = draw(hnp.array_shapes(min_dims=1, max_dims=3, max_side=4))
    start = np.random.default_rng(draw(st.integers(0, 9))).uniform(-1, 1, shape)
    start = start.copy(draw(st.sampled_from("CF")))
    lines, variables = [], {"v0": start.copy("K")}
    for _ in range(draw(st.integers(1, 12))):
        lines.append(draw(statement(variables)))
        exec(lines[-1], {"np": np}, variables)
    return Program(start, lines)
