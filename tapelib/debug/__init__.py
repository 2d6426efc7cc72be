"""Tools that explain a bad derivative. They cost nothing while they are not in use."""

from tapelib.debug.explanation import explain
from tapelib.debug.inspection import summary, to_dot
from tapelib.debug.monitor import check_numerics

__all__ = ["check_numerics", "explain", "summary", "to_dot"]
