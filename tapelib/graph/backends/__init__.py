"""Running a body on plain arrays, and the `doubts` that a run has at singular points.

The back end for machine code is `tapelib.native`.
"""
