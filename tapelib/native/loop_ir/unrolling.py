"""The loop that visits every index of a shape."""

import itertools
import math

from tapelib.core.keys import Shape
from tapelib.graph.ir.body import Body
from tapelib.native.linalg.routine import c_strides
from tapelib.native.loop_ir.expressions import AXES, ZERO, Affine, Index, as_index
from tapelib.native.math.elements import ELEMENTS

_SHORT, _MOST_UNROLLED = 4, 27


def every_index(shape: Shape) -> tuple[Shape, Index]:
    """The lengths of a loop, and the index at which it is. An axis of length one needs none."""
    axes = iter(AXES)
    index = tuple([as_index(next(axes)) if length > 1 else ZERO for length in shape])
    return tuple([length for length in shape if length > 1]), index


class Unrolling:
    """A tiny array is treated as so many scalars, and short last axes as so many arrays.

    So the coordinates of points, their squares and the sum of those all fit into one loop over the
    points, whose vectors are full.
    """

    def __init__(self, body: Body) -> None:
        self._known: dict[Shape, tuple[Shape, list[Index]]] = {}
        # Where all work on a shape is elementwise, one flat loop is better still.
        self._with_structure: set[Shape] = set()
        types = body.types()
        for node in body.nodes:
            shapes = {types[value].shape for value in (*node.inputs, *node.outputs)} - {()}
            is_flat = node.op.name in ELEMENTS or node.op.several_outputs or not node.inputs
            if len(shapes) > 1 or not (is_flat or node.types[0].shape == ()):
                self._with_structure |= shapes

    def _axes(self, shape: Shape) -> range:
        first, size = len(shape), math.prod(shape)
        if size <= _SHORT:
            return range(first)
        while shape in self._with_structure and shape[first - 1] <= _SHORT:
            if math.prod(shape[first - 1 :]) > min(_MOST_UNROLLED, size // 16):
                break
            first -= 1
        return range(first, len(shape))

    def strides(self, shape: Shape) -> tuple[int, ...]:
        """With the unrolled axes outermost, so that a vector's lanes are next to each other."""
        first = self._axes(shape).start
        turned = c_strides((*shape[first:], *shape[:first]))
        return (*turned[len(shape) - first :], *turned[: len(shape) - first])

    def of(self, shape: Shape) -> tuple[Shape, list[Index]]:
        """The lengths of the loop, and the indices that each round of it stands for."""
        if shape not in self._known:
            unrolled = self._axes(shape)
            lengths, index = every_index(
                tuple(1 if a in unrolled else n for a, n in enumerate(shape))
            )
            choices = [
                map(Affine, range(shape[axis])) if axis in unrolled else [part]
                for axis, part in enumerate(index)
            ]
            self._known[shape] = lengths, list(itertools.product(*choices))
        return self._known[shape]
