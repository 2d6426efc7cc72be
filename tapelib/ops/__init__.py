"""The primitive ops, by family. Importing this package declares them all."""

from tapelib.ops import (
    arithmetic,
    indexing,
    linalg,
    logic,
    matmul,
    reductions,
    shapes,
    transcendental,
    views,
)

__all__ = [
    "arithmetic",
    "indexing",
    "linalg",
    "logic",
    "matmul",
    "reductions",
    "shapes",
    "transcendental",
    "views",
]
