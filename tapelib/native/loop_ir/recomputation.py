"""Which results stay formulas, to be computed in every loop that reads them and never stored."""

import collections

from tapelib.graph.ir.body import Body, Node
from tapelib.native.loop_ir.views import LazyView
from tapelib.native.math.elements import ELEMENTS

# In instructions. A load from memory takes about as long.
_CHEAP = 6
# Fewer elements stay in the nearest cache, where a load is quicker than any formula.
_LARGE = 4096

# These read their operand at other indices than their own, so no loop could be shared with them.
_SHIFTING = frozenset({"concatenate", "getitem", "setitem", "additem"})
_REDUCING = frozenset({"sum_over", "long_sum", "max_over", "min_over", "euclidean_length"})


class Recomputation:
    def __init__(self, body: Body) -> None:
        self._users: dict[int, list[str]] = collections.defaultdict(list)
        for node in body.nodes:
            for place, value in enumerate(node.inputs):
                # An array that is written to, or that holds indices, has to be in memory.
                self._users[value].append("" if node.op.is_indexing and place else node.op.name)
        for value in body.outputs:
            self._users[value].append("")

    def suits(self, node: Node, formula: LazyView) -> bool:
        users = self._users[node.outputs[0]]
        if ELEMENTS[node.op.name].cost > _CHEAP or formula.size == 1:
            return False
        if len(users) == 1 and users[0] in _SHIFTING:
            return True
        is_broadcast = formula.size >= max(_LARGE, 4 * formula.footprint)
        return is_broadcast and all(name in ELEMENTS or name in _REDUCING for name in users)
