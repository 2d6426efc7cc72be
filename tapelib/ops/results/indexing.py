"""Results of reading and writing by index, by NumPy's rules and without touching an element."""

import reprlib
from typing import Any

import numpy as np

from tapelib.core.storage import Window
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.ops.results import inference, lengths
from tapelib.ops.results.inference import Allowed, ArrayType, ResultRule, Types, Use, taking
from tapelib.ops.results.lengths import Lengths
from tapelib.ops.results.params import DTYPE, FLAG, INTEGER, LENGTH, SHAPE, optional, tuple_of

_STRIDES = tuple_of(INTEGER)


def _is_window(window: Any) -> bool:
    if type(window) is not Window:
        return False
    fields = zip((SHAPE, DTYPE, LENGTH, _STRIDES), window, strict=True)
    well_typed = all(allowed.test(field) for allowed, field in fields)
    return well_typed and len(window.shape) == len(window.strides)


# A wrong index gets NumPy's IndexError, from `_selected`.
_PARAMS = (optional(Allowed("a window", _is_window)), Allowed("an index", lambda _: True), FLAG)


def _seen_through(window: Window | None, x: ArrayType) -> ArrayType:
    if window is None:
        return x
    if window.dtype not in (x.dtype, np.empty(0, x.dtype).real.dtype):
        raise InvalidValueError(f"An array of {x.dtype} has no window of {window.dtype}.")
    seen = ArrayType(window.shape, window.dtype)
    inference.check_type(seen)
    first = end = window.offset
    if 0 not in window.shape:
        spans = [(n - 1) * stride for n, stride in zip(window.shape, window.strides, strict=True)]
        first += sum(span for span in spans if span < 0)
        end += sum(span for span in spans if span > 0) + window.dtype.itemsize
    size = lengths.size_of(x.shape)
    if first < 0 or (size is not None and end > size * x.dtype.itemsize):
        raise InvalidValueError(f"{window} reaches outside an array of shape {x.shape}.")
    return seen


def _axes_used(part: Any) -> int:
    kind = type(part)
    if kind is int or kind is slice:
        return 1
    if part is None or part is ...:
        return 0
    if kind is ArrayType:
        inference.check_type(part)
    if kind not in (ArrayType, np.ndarray) and not isinstance(part, np.integer):
        raise IndexError(
            "only integers, slices (`:`), ellipsis (`...`), numpy.newaxis (`None`) and integer or "
            f"boolean arrays are valid indices, not {reprlib.repr(part)}"
        )
    if part.dtype.kind not in "biu":
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    if part.dtype.kind == "b" and kind is ArrayType:
        raise inference.DependsOnValues("The shape of what a mask selects depends on its elements.")
    return part.ndim if part.dtype.kind == "b" else 1


def _is_mask(part: Any) -> bool:
    return type(part) is np.ndarray and part.dtype.kind == "b"


def _check_bounds(part: Any, axis: int, length: int | None) -> None:
    if length is None:
        return
    if type(part) is np.ndarray:
        extremes = [int(part.min()), int(part.max())]
    else:
        # Whatever an array holds, it is out of bounds where even 0 is.
        extremes = [0 if type(part) is ArrayType else part]
    for place in extremes:
        if not -length <= place < length:
            raise IndexError(f"index {place} is out of bounds for axis {axis} with size {length}")


def _selected(shape: Lengths, parts: tuple[Any, ...]) -> Lengths:
    """The shape of `x[parts]`."""
    used = list(map(_axes_used, parts))
    spare = len(shape) - sum(used)
    if sum(part is ... for part in parts) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if spare < 0:
        raise IndexError(
            f"too many indices for array: array is {len(shape)}-dimensional, but {sum(used)} "
            "were indexed"
        )
    kept: list[Any] = []
    # Of each integer, array and mask: its place in the index, among the kept axes, and its shape.
    advanced: list[tuple[int, int, Lengths]] = []
    arrays = []
    axis = 0
    for place, (part, count) in enumerate(zip(parts, used, strict=True)):
        covered = shape[axis : axis + (spare if part is ... else count)]
        if part is None or part is ...:
            kept += covered if part is ... else [1]
        elif type(part) is slice:
            steps = range(*part.indices(covered[0] or 0))
            kept.append(None if covered[0] is None else len(steps))
        elif _is_mask(part):
            if any(n and not lengths.agree(n, m) for n, m in zip(part.shape, covered, strict=True)):
                raise IndexError(
                    f"boolean index of shape {part.shape} did not match indexed array of shape "
                    f"{shape} from axis {axis}"
                )
            advanced.append((place, len(kept), (int(np.count_nonzero(part)),)))
        else:
            own = getattr(part, "shape", ())
            advanced.append((place, len(kept), own))
            if own:
                arrays.append((part, axis))
            else:
                _check_bounds(part, axis, covered[0])
        axis += len(covered)
    kept += shape[axis:]
    if not advanced:
        return tuple(kept)

    try:
        block = lengths.broadcast([own for _, _, own in advanced])
    except InvalidValueError as error:
        raise IndexError(f"shape mismatch: indexing arrays as {error}") from None
    for part, axis in arrays if lengths.size_of(block) else ():
        _check_bounds(part, axis, shape[axis])
    adjacent = advanced[-1][0] - advanced[0][0] < len(advanced)
    before = advanced[0][1] if adjacent else 0
    return (*kept[:before], *block, *kept[before:])


def _parts(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) and type(index) is not ArrayType else (index,)


@taking(*_PARAMS)
def selected_part(use: Use) -> Types:
    window, index, _ = use.params
    shape, dtype = _seen_through(window, use.types[0])
    return (ArrayType(_selected(shape, _parts(index)), dtype),)


def written_to(adding: bool) -> ResultRule:
    """The type of the array, if the value fits into the part."""

    def rule(use: Use) -> Types:
        (value, x), (window, index, _) = use.types, use.params
        target, parts = _seen_through(window, x), _parts(index)
        part, given = _selected(target.shape, parts), value.shape
        if len(given) > 1 and len(parts) == 1 and _is_mask(parts[0]) and len(part) == 1:
            raise InvalidTypeError(
                "NumPy boolean array indexing assignment requires a 0 or 1-dimensional input, "
                f"input has {len(given)} dimensions"
            )
        # Assignment drops leading axes of length one, except into a single element.
        if not adding and (part or any(p is ... for p in parts)):
            while len(given) > len(part) and lengths.agree(given[0], 1):
                given = given[1:]
        lengths.broadcast_into(given, part)
        if adding or type(use.operands[0]) is not ArrayType:
            # The kernel knows which numbers go into which dtype.
            tiny = use._replace(operands=(use.operands[0], target))
            tiny.typed((), tiny=[(), (1,)], params=(None, ..., True))
        return (x,)

    return ResultRule(rule, _PARAMS)
