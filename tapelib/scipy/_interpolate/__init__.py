"""`scipy.interpolate`: piecewise `polynomials`, B-`splines`, `fitpack`'s names for those, `grids`.

Off a grid there are `scattered` and `radial`. The constructors of `CubicSpline`,
`PchipInterpolator` and `interp1d` are followed into these.
"""

from tapelib.scipy._interpolate import (  # noqa: F401
    fitpack,
    grids,
    polynomials,
    radial,
    scattered,
    splines,
)
