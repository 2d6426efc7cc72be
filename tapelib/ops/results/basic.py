"""Results that have the operands' shape, or that shape changed along some axes."""

from collections.abc import Callable

import numpy as np

from tapelib.errors import InvalidValueError
from tapelib.ops.results import inference, lengths
from tapelib.ops.results.inference import Allowed, ArrayType, ResultRule, Types, Use, taking
from tapelib.ops.results.params import AXES, AXIS, DTYPE, LENGTH, between, keywords, one_of


def each_element(*params: Allowed, outputs: int = 1) -> ResultRule:
    """The operands broadcast together."""
    return ResultRule(lambda use: use.typed(*[lengths.broadcast(use.shapes)] * outputs), params, ())


def same_type(*params: Allowed) -> ResultRule:
    """The type of the operand."""
    return ResultRule(lambda use: (use.types[0],), params, ())


in_given_dtype = ResultRule(lambda use: (ArrayType(use.shapes[0], use.params[0]),), (DTYPE,), ())


def same_shape(*params: Allowed) -> ResultRule:
    """The shape of the operand, which has to have the axis that is among the params."""

    def rule(use: Use) -> Types:
        lengths.check_axes([use.params[params.index(AXIS)]], len(use.shapes[0]))
        return use.typed(use.shapes[0])

    return ResultRule(rule, params)


def by_values(kinds: str, otherwise: ResultRule | None = None) -> ResultRule:
    """For operands of these kinds of dtype, the type of a result depends on their elements."""
    fallback = otherwise or same_type()

    def rule(use: Use) -> Types:
        types = fallback.function(use)
        dtype = np.result_type(*[getattr(x, "dtype", x) for x in use.operands])
        if dtype.kind in kinds:
            raise inference.DependsOnValues(
                f"The shape or dtype of the result of {use.op.name} depends on the elements of "
                f"its {dtype} input." + ("" if "c" in kinds else " For complex input it does not.")
            )
        return types

    return fallback._replace(function=rule)


@taking(AXES)
def reduced(use: Use) -> Types:
    return use.typed(lengths.without(use.shapes[0], use.params[0]))


def queried(axes: Allowed) -> ResultRule:
    """A reduction over `AXES` or one `AXIS`, which may have `keepdims` among its options."""

    def rule(use: Use) -> Types:
        (shape,), (given, options) = use.shapes, use.params
        over = given if axes is AXES else (given,)
        result = lengths.without(shape, over)
        if dict(options).get("keepdims"):
            result = tuple([1 if axis in over else length for axis, length in enumerate(shape)])
        return use.typed(result)

    return ResultRule(rule, (axes, keywords("keepdims", "out", "where")))


@taking(keywords("side", "sorter"))
def places_in_table(use: Use) -> Types:
    table, wanted = use.shapes
    if len(table) != 1:
        raise InvalidValueError(
            f"searchsorted looks in a vector, not in an array of shape {table}."
        )
    return use.typed(wanted)


def transformed(length: Callable[[int], int] = int) -> ResultRule:
    """A Fourier transform, which has `length(n)` entries along its axis."""

    def rule(use: Use) -> Types:
        n, axis, norm = use.params
        shape = lengths.with_length(use.shapes[0], axis, length(n))
        return use.typed(shape, params=(2, axis, norm))

    return ResultRule(rule, (between(1), AXIS, one_of("backward", "forward", "ortho")))


def convolved(numpys_modes: bool) -> ResultRule:
    """The part `start:stop` of a full convolution, which covers the complete overlap."""

    def rule(use: Use) -> Types:
        start, stop = map(int, use.params)
        if any(len(shape) != 1 or shape == (0,) for shape in use.shapes):
            raise InvalidValueError(f"Only vectors with elements convolve, not {use.shapes}.")
        fits = start < stop
        if (None,) not in use.shapes:
            (short,), (long,) = sorted(use.shapes)
            full = short + long - 1
            fits = start < short and long <= stop <= full
            if numpys_modes:
                fits = fits and stop - start in (full, long, long - short + 1)
        if not fits:
            raise InvalidValueError(f"A convolution of {use.shapes} has no part {start}:{stop}.")
        return use.typed((stop - start,), params=(0, 1))

    return ResultRule(rule, (LENGTH, LENGTH))
