"""The functions of `numpy.polynomial`, where an argument is a series object or a function."""

from typing import Any

from numpy.polynomial import chebyshev, polyutils
from numpy.polynomial._polybase import ABCPolyBase

from tapelib.following.calls import by_own_code, prepare
from tapelib.following.operands import binary
from tapelib.following.stakes import is_at_stake
from tapelib.following.tables import PREPARERS, Arguments, Keywords, Prepared, version_of
from tapelib.numpy._math.polynomial_series import FAMILIES

# The function that these sample may close over a tensor.
PREPARERS[chebyshev.chebinterpolate] = by_own_code
PREPARERS[vars(chebyshev.Chebyshev)["interpolate"].__func__] = by_own_code


@version_of(
    *[vars(module)[f"{name}val"] for module, (name, _) in FAMILIES.items()], table=PREPARERS
)
def _at_a_series(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    """As in `p(q)` and `p.convert()`."""
    if isinstance(args[0] if args else kwargs.get("x"), ABCPolyBase):
        return by_own_code(function, args, kwargs) if is_at_stake((args, kwargs)) else None
    return None


@version_of(polyutils.mapdomain, table=PREPARERS)
def _mapped_series(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    """NumPy would put the series into an array of objects, whose operators are not followed."""
    if not (len(args) == 3 and isinstance(args[0], ABCPolyBase) and is_at_stake(args)):
        return None
    offset, scale = prepare(polyutils.mapparms, args[1:], {})()
    return lambda: binary("add", offset, binary("mul", scale, args[0]))
