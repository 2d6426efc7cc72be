"""The rules for reading and writing part of an array."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from tapelib.core.keys import Shape
from tapelib.core.op import Array
from tapelib.core.storage import Window
from tapelib.graph.ir.body import Node
from tapelib.native.llvm.value import BOOL, I64
from tapelib.native.loop_ir import expressions, views
from tapelib.native.loop_ir.expressions import Affine, Expression, Guards, Index, apply, as_index
from tapelib.native.loop_ir.statements import CheckedPlace, LoopNest, PythonCall
from tapelib.native.loop_ir.unrolling import every_index
from tapelib.native.loop_ir.views import Composed, LazyView, Strided
from tapelib.native.lowering.body import Lowered, Lowering, rule
from tapelib.native.lowering.elementwise import cast, is_lowered


class _Selection:
    """What an index selects, by NumPy's rules.

    Each axis of the array has a range and the axis of the selection that runs through it, or else
    an array of places. Those arrays are broadcast together, into the `block` of the selection.
    """

    def __init__(self, lowering: Lowering, shape: Shape, parts: list[Any]) -> None:
        named = sum(part is not None and part is not ... for part in parts)
        advanced = [n for n, part in enumerate(parts) if isinstance(part, (int, LazyView))]
        # An ellipsis parts the arrays around it, even if it stands for no axis.
        is_adjacent = not advanced or advanced[-1] - advanced[0] < len(advanced)
        block = np.broadcast_shapes(*[part.shape for part in parts if isinstance(part, LazyView)])
        lengths = [] if is_adjacent else list(block)
        self.block = slice(len(lengths))
        self.axes: list[tuple[range, int | None] | LazyView] = []
        for number, part in enumerate([*parts, ...]):
            if is_adjacent and [number] == advanced[:1]:
                self.block = slice(len(lengths), len(lengths) + len(block))
                lengths += block
            if part is None:
                lengths.append(1)
            elif isinstance(part, LazyView):
                self.axes.append(_checked(lowering, part, len(self.axes), shape[len(self.axes)]))
            elif isinstance(part, int):
                place = range(shape[len(self.axes)])[part]
                self.axes.append((range(place, place + 1), None))
            else:
                count = len(shape) - (named if number < len(parts) else len(self.axes))
                for each in [slice(None)] * count if part is ... else [part]:
                    self.axes.append((steps := range(shape[len(self.axes)])[each], len(lengths)))
                    lengths.append(len(steps))
        self.shape = tuple(lengths)
        self.arrays = [axis for axis in self.axes if isinstance(axis, LazyView)]
        self.is_strided = math.prod(block) == 1

    def source_index(self, index: Index, guards: Guards = ()) -> Index:
        found = []
        for axis in self.axes:
            if isinstance(axis, LazyView):
                found.append(as_index(axis.broadcast_element(index[self.block], guards)))
            else:
                steps, own = axis
                found.append((Affine(0) if own is None else index[own] * steps.step) + steps[0])
        return tuple(found)

    def of(self, x: LazyView) -> LazyView:
        if self.is_strided:
            return views.reindexed(x, self.shape, self.source_index, *self.arrays)

        def element(index: Index, guards: Guards) -> Expression:
            return x.element(self.source_index(index, guards), guards)

        return Composed(self.shape, x.dtype, element, [x, *self.arrays])


def _checked(lowering: Lowering, places: LazyView, axis: int, length: int) -> LazyView:
    """The places, counted from the start. One that is out of bounds raises, and is 0 until then."""
    known = places.buffer.constant if type(places) is Strided else None
    if known is not None and 0 <= known.min() <= known.max() < length:
        return views.converted(places, I64)
    if places.size == 1:
        if (places, length) not in lowering.checked:
            lowering.checked[places, length] = _checked_one(lowering, places, axis, length)
        return lowering.checked[places, length]
    places = lowering.in_memory(places)
    zero, end = expressions.constant(0, I64), expressions.constant(length, I64)

    def wrapped(index: Index) -> Expression:
        place = expressions.convert(places.element(index), I64)
        is_negative = apply("less", place, zero, dtype=BOOL)
        return apply("select", is_negative, apply("add", place, end), place)

    def is_outside(index: Index) -> Expression:
        below = apply("less", place := wrapped(index), zero, dtype=BOOL)
        return apply("logical_or", below, apply("less_equal", end, place, dtype=BOOL))

    safe = lowering.new_array(places.shape, I64)
    lowering.write(safe, lambda index: apply("select", is_outside(index), zero, wrapped(index)))
    lowering.raise_if_any(places.shape, is_outside, partial(_complain, axis, length), places)
    return safe


def _checked_one(lowering: Lowering, index: LazyView, axis: int, length: int) -> LazyView:
    """Python gets a copy, so that the index itself can stay in a register."""
    place, shown = lowering.new_array(index.shape, I64), lowering.new_array((), I64)
    raising = PythonCall("check", partial(_complain, axis, length), [shown])
    lowering.schedule.add(
        CheckedPlace(lowering.copied(views.converted(index, I64)), length, place, raising)
    )
    return place


def _complain(axis: int, length: int, given: Array) -> NoReturn:
    given = np.ravel(given).astype(np.int64)
    place = given[(given < -length) | (given >= length)][0]
    raise IndexError(f"index {place} is out of bounds for axis {axis} with size {length}")


def _parts(node: Node, operands: Sequence[LazyView]) -> list[Any] | None:
    """The index, with views for its arrays, and arrays of places for its masks."""
    _, (_, index, _) = node.arguments(operands)
    parts: list[Any] = []
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(part, (bool, np.bool, np.ndarray)) and np.asarray(part).dtype == BOOL:
            if not np.ndim(part):
                return None
            parts += map(views.of_constant, np.asarray(part).nonzero())
        elif isinstance(part, np.ndarray):
            parts.append(views.of_constant(part.astype(np.int64)))
        else:
            parts.append(int(part) if isinstance(part, np.integer) else part)
    arrays = [part for part in parts if isinstance(part, LazyView)]
    return parts if all(x.size and x.dtype.isnative for x in arrays) else None


def _fits(window: Window | None, x: LazyView) -> bool:
    if window is None:
        return True
    in_elements = not any(n % x.dtype.itemsize for n in (window.offset, *window.strides))
    return window.dtype == x.dtype and in_elements and 0 not in window.shape


def _through(window: Window | None, x: Strided) -> Strided:
    if window is None:
        return x
    size = x.dtype.itemsize
    strides = tuple(stride // size for stride in window.strides)
    return Strided(window.shape, x.dtype, x.buffer, x.offset + window.offset // size, strides)


@rule("getitem")
def _getitem(lowering: Lowering, node: Node, *operands: LazyView) -> Lowered:
    x, window, parts = operands[0], node.params[0], _parts(node, operands)
    if parts is None or not _fits(window, x):
        return None
    x = x if window is None else _through(window, lowering.contiguous(x))
    return _Selection(lowering, x.shape, parts).of(x)


@rule("setitem", "additem")
def _write(lowering: Lowering, node: Node, *operands: LazyView) -> Lowered:
    value, x = operands[:2]
    window, adds = node.params[0], node.op.name == "additem"
    is_possible = _fits(window, x) and _parts(node, operands) is not None
    if adds and not (is_lowered("add", x.dtype) and (value.weak_type or value.dtype == x.dtype)):
        is_possible = False
    if not is_possible or cast(value, x.dtype) is None:
        return _written_by_numpy(lowering, node)

    target = lowering.overwritable(node, 1)
    # Those operands that were views of the target are now copies.
    operands = tuple(lowering.operands(node))
    given = cast(operands[0], x.dtype)
    selection = _Selection(lowering, (window or x).shape, _parts(node, operands) or [])
    assert given is not None
    if 0 in selection.shape:
        return x

    def updated(old: Expression, index: Index, guards: Guards = ()) -> Expression:
        new = given.broadcast_element(index, guards)
        return apply("add", old, new) if adds else new

    boxes = [axis for axis in selection.axes if isinstance(axis, tuple) and axis[0].step == 1]
    is_box = window is None and len(boxes) == len(x.shape)
    if target is None and is_box and 2 * math.prod(selection.shape) >= x.size:
        # Rather than a copy and a write, a formula that can be fused with whatever reads it.
        def element(index: Index, guards: Guards) -> Expression:
            own, conditions = [Affine(0)] * len(selection.shape), []
            for part, length, (steps, axis) in zip(index, x.shape, boxes, strict=True):
                conditions += [part + -steps[0]] * (steps[0] > 0)
                conditions += [part * -1 + steps[-1]] * (steps[-1] < length - 1)
                if axis is not None:
                    own[axis] = part + -steps[0]
            old = x.element(index, guards)
            return views.guarded(
                tuple(conditions), guards, lambda g: updated(old, tuple(own), g), lambda: old
            )

        return Composed(x.shape, x.dtype, element, [x, given])

    target = target or lowering.copied(x)
    seen = _through(window, target)
    overlaps = window is not None and window.may_overlap()
    if selection.is_strided and not overlaps:
        part: Any = selection.of(seen)
        lowering.write(part, lambda index: updated(part.element(index), index), node.op.name)
        return target
    # A place may come up twice, so those axes go in order.
    lengths, index = every_index(selection.shape)
    source = selection.source_index(index)
    store = seen.store(source, updated(seen.element(source), index))
    in_order = selection.shape if overlaps else selection.shape[: selection.block.stop]
    serial = sum(length > 1 for length in in_order)
    lowering.schedule.add(LoopNest(lengths, [store], [node.op.name], serial))
    return target


def _written_by_numpy(lowering: Lowering, node: Node) -> Strided:
    """In place all the same, so that it costs its slice."""
    target = lowering.to_overwrite(node, 1)
    value, _, *places = lowering.operands(node)
    window, index, _ = node.params
    donating = node._replace(params=(window, index, True))
    lowering.schedule.add(lowering.python_call(donating, [value, target, *places], target))
    return target
