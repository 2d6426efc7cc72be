"""`scipy.optimize`. SciPy finds the solution, and its derivative follows from the equations that it
obeys: those of the `roots`, or the conditions for the `minima` and the `fits`.
"""

from tapelib.scipy._optimize import assignment, fits, minima, roots, searches  # noqa: F401
