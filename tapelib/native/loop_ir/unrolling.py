"""The loop that visits every index of a shape."""

import itertools
import math

from tapelib.core.keys import Shape
from tapelib.graph.ir.body import Body
from tapelib.native.loop_ir.expressions import AXES, ZERO, Affine, Index, as_index
from tapelib.native.math.elements import ELEMENTS

_SHORT = 4


def every_index(shape: Shape) -> tuple[Shape, Index]:
    """The lengths of a loop, and the index at which it is. An axis of length one needs none."""
    axes = iter(AXES)
    index = tuple([as_index(next(axes)) if length > 1 else ZERO for length in shape])
    return tuple([length for length in shape if length > 1]), index


class Unrolling:
    """A tiny array is treated as so many scalars, and a short last axis as so many arrays.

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

    def of(self, shape: Shape) -> tuple[Shape, list[Index]]:
        """The lengths of the loop, and the indices that each round of it stands for."""
        if shape not in self._known:
            size, long = math.prod(shape), [axis for axis, n in enumerate(shape) if n > 1]
            unrolled = long
            if size > _SHORT:
                is_short = shape[long[-1]] <= _SHORT and size >= 16 * shape[long[-1]]
                unrolled = long[-1:] if is_short and shape in self._with_structure else []
            lengths, index = every_index(
                tuple(1 if a in unrolled else n for a, n in enumerate(shape))
            )
            choices = [
                map(Affine, range(shape[axis])) if axis in unrolled else [part]
                for axis, part in enumerate(index)
            ]
            self._known[shape] = lengths, list(itertools.product(*choices))
        return self._known[shape]
