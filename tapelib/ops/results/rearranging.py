"""Results that hold the operands' elements in other places."""

import math
import re
import sys
from itertools import accumulate

import numpy as np

from tapelib.errors import InvalidValueError
from tapelib.ops.results import lengths, params
from tapelib.ops.results.inference import Allowed, ArrayType, DependsOnValues, Types, Use, taking
from tapelib.ops.results.lengths import Lengths
from tapelib.ops.results.params import AXES, AXIS, INTEGER, LENGTH, SHAPE, optional, tuple_of

# A graph has a value for each row, so a file must not be able to ask for any number of them.
_MOST_ROWS = 1 << 20


def _in_shape(use: Use, shape: Lengths) -> Types:
    plain = tuple([None if length is None else int(length) for length in shape])
    return (ArrayType(plain, use.types[0].dtype),)


@taking(tuple_of(INTEGER))
def reshaped(use: Use) -> Types:
    (old,), new = use.shapes, list(map(int, use.params[0]))
    size, free = lengths.size_of(old), [axis for axis, length in enumerate(new) if length < 0]
    given = math.prod(length for length in new if length >= 0)
    if free:
        fits = len(free) == 1 and given and not (size or 0) % given
    else:
        fits = given % math.prod(filter(None, old)) == 0 if size is None else given == size
    if not fits:
        raise InvalidValueError(f"cannot reshape array of shape {old} into shape {tuple(new)}")
    if free:
        return _in_shape(use, lengths.with_length(tuple(new), free[0], size and size // given))
    return _in_shape(use, tuple(new))


@taking(AXES)
def transposed(use: Use) -> Types:
    (shape,), (axes,) = use.shapes, use.params
    if len(axes) != len(shape):
        raise InvalidValueError(f"The axes {axes} don't match an array of shape {shape}.")
    lengths.check_axes(axes, len(shape))
    return _in_shape(use, tuple([shape[axis] for axis in axes]))


@taking(SHAPE)
def in_given_shape(use: Use) -> Types:
    return _in_shape(use, lengths.broadcast_into(use.shapes[0], use.params[0]))


@taking(AXES, SHAPE)
def spread_out(use: Use) -> Types:
    axes, shape = use.params
    kept = lengths.without(shape, axes)
    lengths.common([use.shapes[0] or kept, kept], "The shapes before spreading")
    return _in_shape(use, shape)


def _joined(use: Use, shape: Lengths) -> Types:
    one_of_each = {x.dtype: x for x in use.types}
    return use._replace(operands=list(one_of_each.values())).typed(
        shape, tiny=[(1,) * len(use.shapes[0])] * len(one_of_each)
    )


@taking(AXIS, tuple_of(optional(LENGTH), sys.maxsize))
def concatenated(use: Use) -> Types:
    shapes, (axis, bounds) = use.shapes, use.params
    if len(set(map(len, shapes))) > 1 or not shapes[0]:
        raise InvalidValueError(
            "Arrays to concatenate must have the same number of dimensions, and at least one, "
            f"but have the shapes {list(dict.fromkeys(shapes))}."
        )
    others = [lengths.with_length(shape, axis, None) for shape in shapes]
    shape = lengths.common(others, "The lengths of the axes that are not concatenated")
    ends = (0, *accumulate([shape[axis] for shape in shapes], lengths.plus))
    if len(bounds) != len(ends) or any(
        end not in (None, bound) for end, bound in zip(ends, bounds, strict=True)
    ):
        raise InvalidValueError("The bounds of concatenate are not where its arrays start and end.")
    return _joined(use, lengths.with_length(shape, axis, bounds[-1]))


@taking(AXIS)
def stacked_up(use: Use) -> Types:
    shape, (axis,) = lengths.common(use.shapes, "The shapes of the arrays to stack"), use.params
    lengths.check_axes([axis], len(shape) + 1)
    return _joined(use, (*shape[:axis], len(use.operands), *shape[axis:]))


@taking()
def each_row(use: Use) -> Types:
    (shape,) = use.shapes
    if not shape:
        raise TypeError("iteration over a 0-d array")
    if shape[0] is None:
        raise DependsOnValues("The number of results of unstack is a length that is not known.")
    if shape[0] > _MOST_ROWS:
        raise InvalidValueError(f"A graph can unstack {_MOST_ROWS} rows, but not {shape[0]}.")
    return _in_shape(use, shape[1:]) * shape[0]


@taking(LENGTH, AXIS)
def in_windows(use: Use) -> Types:
    (shape,), (width, axis) = use.shapes, use.params
    lengths.check_axes([axis], len(shape))
    if shape[axis] is not None and width > shape[axis]:
        raise InvalidValueError("window shape cannot be larger than input array shape")
    count = lengths.plus(shape[axis], 1 - int(width))
    return _in_shape(use, (*lengths.with_length(shape, axis, count), width))


@taking(AXIS)
def overlapped(use: Use) -> Types:
    (shape,), (axis,) = use.shapes, use.params
    lengths.check_axes([axis], len(shape) - 1)
    length = lengths.plus(shape[axis], lengths.plus(shape[-1], -1))
    return _in_shape(use, lengths.with_length(shape[:-1], axis, length))


@taking(params.between(np.iinfo(np.intc).min, np.iinfo(np.intc).max))
def on_diagonal(use: Use) -> Types:
    shape, offset = use.shapes[0], int(use.params[0])
    if len(shape) < 2:
        raise InvalidValueError("A diagonal needs an array of at least two dimensions.")
    rows, columns = (
        lengths.plus(shape[-2], min(offset, 0)),
        lengths.plus(shape[-1], -max(offset, 0)),
    )
    return _in_shape(
        use, (*shape[:-2], lengths.shorter(rows and max(rows, 0), columns and max(columns, 0)))
    )


_SUBSCRIPTS = r"(\.\.\.|)(\w{0,64})->\1(\w{0,64})"


@taking(Allowed("like 'iji->ji'", lambda s: type(s) is str and re.fullmatch(_SUBSCRIPTS, s)))
def on_labelled_diagonal(use: Use) -> Types:
    (shape,), (subscripts,) = use.shapes, use.params
    labels, output = subscripts.replace("...", "").split("->")
    extra = len(shape) - len(labels)
    if sorted(output) != sorted(set(labels)):
        raise InvalidValueError(f"The output of {subscripts!r} must have each label once.")
    if extra < 0 or (extra and "." not in subscripts):
        raise InvalidValueError(f"{subscripts!r} does not label an array of shape {shape}.")
    kept = [
        lengths.common(
            [(n,) for n, other in zip(shape[extra:], labels, strict=True) if other == label],
            f"The lengths of the axes labelled {label}",
        )[0]
        for label in output
    ]
    return use.typed((*shape[:extra], *kept), tiny=[(1,) * len(shape)])
