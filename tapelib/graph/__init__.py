"""Traced graphs: their passes, back ends and files."""

from tapelib.graph import _control  # noqa: F401
from tapelib.graph._files import load
from tapelib.graph._flags import Flag
from tapelib.graph._function import RetracingWarning
from tapelib.graph._graph import Graph, import_graph
from tapelib.graph._optimizer import register_pass
from tapelib.graph._query import infer_shapes
from tapelib.ops.inference import ArrayType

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
