"""Traced graphs: their passes, back ends and files."""

from tapelib.graph._function import RetracingWarning
from tapelib.graph._graph import Graph, import_graph
from tapelib.ops.inference import ArrayType

__all__ = ["ArrayType", "Graph", "RetracingWarning", "import_graph"]
