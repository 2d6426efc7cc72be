"""`scipy.interpolate`: piecewise `polynomials`, B-`splines`, `fitpack`'s names for those, `grids`.

The constructors of `CubicSpline`, `PchipInterpolator` and `interp1d` are followed into these.
"""

from tapelib.scipy._interpolate import fitpack, grids, polynomials, splines  # noqa: F401
