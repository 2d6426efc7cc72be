"""Hypothesis strategies for testing derivatives: tensors, matrices, indices and whole programs.

Their values shrink toward simple ones, and keep their promises while they do.
"""

from tapelib.plumbing import extras as _extras

with _extras.needed("testing", by="tapelib.testing.strategies"):
    import hypothesis as _hypothesis  # noqa: F401

from tapelib.testing.strategies.arrays import broadcastable_tensors, tangents_like, tensors
from tapelib.testing.strategies.index_expressions import indices
from tapelib.testing.strategies.matrices import (
    positive_definite_matrices,
    well_conditioned_matrices,
)
from tapelib.testing.strategies.program import Program
from tapelib.testing.strategies.statements import programs

__all__ = [
    "Program",
    "broadcastable_tensors",
    "indices",
    "positive_definite_matrices",
    "programs",
    "tangents_like",
    "tensors",
    "well_conditioned_matrices",
]
