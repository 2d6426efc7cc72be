"""Traced graphs: their passes, back ends and files."""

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
