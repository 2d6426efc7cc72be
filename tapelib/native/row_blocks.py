"""Reading a huge matrix once, where a body has both `y = A @ x` and `f(y) @ A`.

That is the gradient of every linear model. The nodes from the one product to the other become a
loop over blocks of rows, each of which is still in the cache when it is needed again.
"""

from collections.abc import Sequence

from tapelib.graph.control.scan_op import SCAN
from tapelib.graph.ir.body import Body, Node, bodies_in, has_effects, with_bodies
from tapelib.graph.ir.builder import Builder
from tapelib.graph.ir.control import ControlOp
from tapelib.graph.ir.rewriter import changed_to
from tapelib.native.math.elements import ELEMENTS
from tapelib.ops.results.inference import ArrayType

# A block is enough work for all the threads. A matrix of fewer blocks stays in the cache as it is.
_BYTES_OF_A_BLOCK, _LEAST_BLOCKS = 1 << 21, 16
_PRODUCTS = ("matmul", "times_matrix")


def by_row_blocks(body: Body) -> Body:
    nodes = [
        node._replace(params=with_bodies(node.params, by_row_blocks))
        if isinstance(node.op, ControlOp) and bodies_in(node.params)
        else node
        for node in body.nodes
    ]
    body, types = changed_to(body, nodes, body.outputs), body.types()
    for place, node in enumerate(nodes):
        if node.op.name in _PRODUCTS and [len(types[v].shape) for v in node.inputs] == [2, 1]:
            (length, width), dtype = types[node.inputs[0]]
            rows = _BYTES_OF_A_BLOCK // max(1, width * dtype.itemsize)
            if 0 < rows * _LEAST_BLOCKS <= length and width:
                region = _Region(body, place)
                if region.reads_twice:
                    return by_row_blocks(region.as_loop(rows))
    return body


class _Region:
    """The first product, what follows from it row by row, and the sums of that over all rows."""

    def __init__(self, body: Body, place: int) -> None:
        self.body, self.types, first = body, body.types(), body.nodes[place]
        self.matrix, self.length = first.inputs[0], first.types[0].shape[0]
        self.before, self.inside, self.after = list(body.nodes[:place]), [first], list[Node]()
        self.by_rows, self.reads_twice = set(first.outputs), False
        late: set[int] = set()
        for node in body.nodes[place + 1 :]:
            is_late = has_effects(node) or not late.isdisjoint(node.inputs)
            if not is_late and self.by_rows.isdisjoint(node.inputs):
                self.before.append(node)
            elif not is_late and self._goes_by_rows(node):
                self.inside.append(node)
                self.by_rows.update(node.outputs)
            else:
                (self.inside if not is_late and self._adds_rows(node) else self.after).append(node)
                late.update(node.outputs)

    def _goes_by_rows(self, node: Node) -> bool:
        shapes = {self.types[value].shape for value in node.inputs}
        return node.op.name in ELEMENTS and shapes <= {(), (self.length,)}

    def _adds_rows(self, node: Node) -> bool:
        is_product = node.op.name in _PRODUCTS and node.inputs[1] == self.matrix
        self.reads_twice |= is_product
        return is_product or (node.op.name in ("sum_over", "long_sum") and not node.types[0].shape)

    def as_loop(self, rows: int) -> Body:
        builder, made = Builder(), [node.outputs[0] for node in self.inside]
        for node in self.before:
            builder.keep(node)
        needed = {*self.body.outputs, *[value for node in self.after for value in node.inputs]}
        results = [value for value in made if value in needed]
        taken = dict.fromkeys(v for node in self.inside[1:] for v in node.inputs if v not in made)
        cut = [self.matrix, *[v for v in taken if self.types[v].shape == (self.length,)]]
        shared = [self.inside[0].inputs[1], *[v for v in taken if not self.types[v].shape]]

        count = (self.length - 1) // rows
        whole = [_part(builder, v, slice(count * rows), (count, rows)) for v in cut]
        step = self._step(rows, cut, shared, results)
        types = [ArrayType((count, *shape), dtype) for shape, dtype in step.output_types]
        stacks = builder.add(SCAN, whole + shared, (step, 0, len(cut), count, None), types)
        left = self.length - count * rows
        rest = [_part(builder, v, slice(count * rows, None), (left,)) for v in cut]
        lasts = builder.inline(self._step(left, cut, shared, results), rest + shared)

        for value, stack, last in zip(results, stacks, lasts, strict=True):
            if value in self.by_rows:
                flat = builder.apply("reshape", stack, params=((count * rows,),))
                builder.apply("concatenate", flat, last, params=(0, (0, count * rows, self.length)))
            else:
                builder.apply("add", builder.apply("sum_over", stack, params=((0,),)), last)
            builder.nodes[-1] = builder.nodes[-1]._replace(outputs=(value,))
        for node in self.after:
            builder.keep(node)
        return builder.body(self.body.outputs)

    def _step(self, rows: int, cut: list[int], shared: list[int], results: Sequence[int]) -> Body:
        def of_block(value: int) -> ArrayType:
            return ArrayType((rows, *self.types[value].shape[1:]), self.types[value].dtype)

        builder = Builder()
        blocks = dict(zip(cut, builder.parameters(map(of_block, cut)), strict=True))
        wholes = dict(
            zip(shared, builder.parameters(map(self.types.__getitem__, shared)), strict=True)
        )
        for node in self.inside:
            inputs = [blocks[value] if value in blocks else wholes[value] for value in node.inputs]
            if node is self.inside[0]:
                inputs[1] = wholes[shared[0]]
            [value] = node.outputs
            like = of_block(value) if value in self.by_rows else node.types[0]
            [blocks[value]] = builder.add(node.op, inputs, node.params, [like])
        return builder.body(map(blocks.__getitem__, results))


def _part(builder: Builder, value: int, rows: slice, lengths: tuple[int, ...]) -> int:
    part = builder.apply("getitem", value, params=(None, rows, True))
    return builder.apply("reshape", part, params=((*lengths, *builder.types[value].shape[1:]),))
