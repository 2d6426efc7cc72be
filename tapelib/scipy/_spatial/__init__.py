"""`scipy.spatial`: `distances`, `rotations`, and the `structures` that give indices."""

from tapelib.scipy._spatial import distances, rotations, structures  # noqa: F401
