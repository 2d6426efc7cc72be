"""Traced graphs: their passes, back ends and files.

In the order of the work: `ir` says what a graph is, `tracing` makes one from a call, `passes`
simplifies it and `backends` runs it. `composites` and `control` have the nodes that hold whole
functions, and `files` saves and loads. `calling` puts all that together as `tapelib.function`.
"""

from tapelib.graph.calling.function import RetracingWarning
from tapelib.graph.calling.graph import Graph, import_graph, load
from tapelib.graph.control import control_flow  # noqa: F401
from tapelib.graph.passes.flags import Flag
from tapelib.graph.passes.optimizer import register_pass
from tapelib.graph.shape_queries import infer_shapes
from tapelib.ops.results.inference import ArrayType

__all__ = [
    "ArrayType",
    "Flag",
    "Graph",
    "RetracingWarning",
    "import_graph",
    "infer_shapes",
    "load",
    "register_pass",
]
