"""The rules for the stack of a backward pass. Its top counts words of eight bytes."""

import math
from collections.abc import Sequence

from tapelib.graph.ir.body import Node
from tapelib.native.linalg.routine import c_strides
from tapelib.native.llvm.value import I64
from tapelib.native.loop_ir.expressions import Affine, Buffer, apply, as_index, constant
from tapelib.native.loop_ir.statements import MakeRoom, Prefetch
from tapelib.native.loop_ir.views import Filled, LazyView, Strided
from tapelib.native.lowering.body import Lowering, rule
from tapelib.ops.results.inference import ArrayType

_WORD = 8
# The processor foresees by itself the use of smaller frames, and that of larger ones' long arrays.
_SIZES_TO_FETCH = range(1 << 9, 1 << 15)


def _memory(lowering: Lowering, node: Node) -> Buffer:
    return lowering.module.cache.setdefault(("stack", node.params[0]), Buffer(0, grows=True))


def _words(like: ArrayType) -> int:
    """An element of two words may have to skip one, to lie at a multiple of its size."""
    size = like.dtype.itemsize
    return -(-math.prod(like.shape) * size // _WORD) + max(size // _WORD - 1, 0)


def _plus(lowering: Lowering, top: LazyView, words: int) -> Strided:
    return lowering.written((), I64, lambda _: apply("add", top.element(()), constant(words, I64)))


def _frame(
    lowering: Lowering, memory: Buffer, start: Strided, types: Sequence[ArrayType]
) -> list[Strided]:
    views, words = [], 0
    for like in types:
        if (width := like.dtype.itemsize // _WORD) <= 1:
            offset: Affine = (as_index(start.element(())) + words) * (_WORD // like.dtype.itemsize)
        else:
            parts = _plus(lowering, start, words + width - 1).element(()), constant(width, I64)
            place = lowering.written((), I64, lambda _, parts=parts: apply("floor_divide", *parts))  # type: ignore[misc]
            offset = as_index(place.element(()))
        views.append(Strided(*like, memory, offset, c_strides(like.shape) if like.shape else ()))
        words += _words(like)
    return views


@rule("new_stack")
def _new_stack(lowering: Lowering, node: Node) -> LazyView:
    return Filled((), I64, I64.type(0))


@rule("push")
def _push(lowering: Lowering, node: Node, top: LazyView, *values: LazyView) -> LazyView:
    memory, types = _memory(lowering, node), [ArrayType(x.shape, x.dtype) for x in values]
    words = sum(map(_words, types))
    start, end = lowering.copied(top), _plus(lowering, top, words)
    lowering.schedule.add(MakeRoom(memory, end, _WORD * words))
    for target, value in zip(_frame(lowering, memory, start, types), values, strict=True):
        lowering.write(target, value.element)
    _fetch_ahead(lowering, memory, end, words, 0)
    return end


@rule("pop")
def _pop(lowering: Lowering, node: Node, top: LazyView) -> list[LazyView]:
    memory, words = _memory(lowering, node), sum(map(_words, node.types[1:]))
    start = _plus(lowering, top, -words)
    _fetch_ahead(lowering, memory, start, words, -words)
    return [start, *_frame(lowering, memory, start, node.types[1:])]


def _fetch_ahead(lowering: Lowering, memory: Buffer, top: Strided, words: int, shift: int) -> None:
    """The likely place of the next frame."""
    if _WORD * words in _SIZES_TO_FETCH:
        start = Strided((), I64, memory, as_index(top.element(())) + shift, ())
        lowering.schedule.add(Prefetch(start, _WORD * words))
