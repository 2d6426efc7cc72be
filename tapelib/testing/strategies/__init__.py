"""Hypothesis strategies for testing derivatives: tensors, matrices, indices and whole programs.

Their values shrink toward simple ones, and keep their promises while they do.
"""

from tapelib import extras as _extras

with _extras.needed("testing", by="tapelib.testing.strategies"):
    import hypothesis as _hypothesis  # noqa: F401

from tapelib.testing.strategies._indices import indices
from tapelib.testing.strategies._matrices import (
    positive_definite_matrices,
    well_conditioned_matrices,
)
from tapelib.testing.strategies._program import Program
from tapelib.testing.strategies._programs import programs
from tapelib.testing.strategies._tensors import broadcastable_tensors, tangents_like, tensors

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
