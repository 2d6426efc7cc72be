"""NumPy's polynomial functions, where an argument is an object or a function and no array."""

from functools import partial
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev, polyutils
from numpy.polynomial._polybase import ABCPolyBase

from tapelib.following.calls import by_own_code, prepare
from tapelib.following.operands import binary
from tapelib.following.stakes import is_at_stake
from tapelib.following.tables import PREPARERS, Arguments, Keywords, Prepared, version_of
from tapelib.numpy._math.polynomial_series import FAMILIES
from tapelib.plumbing import nest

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


@version_of(np.polyval, table=PREPARERS)
def _polyval(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    if len(args) != 2 or np.poly1d not in map(type, args) or not is_at_stake(args):
        return None
    p, x = args
    if type(x) is np.poly1d:
        return by_own_code(function.__wrapped__, (_coefficients(p), x), kwargs)
    return prepare(function, (_coefficients(p), x), kwargs)


def _coefficients(x: Any) -> Any:
    return x.coeffs if type(x) is np.poly1d else x


@version_of(np.polyadd, np.polyder, np.polydiv, np.polyint, np.polymul, np.polysub, table=PREPARERS)
@version_of(np.roots, table=PREPARERS)
def _of_poly1d(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    if np.poly1d not in map(type, args) or not is_at_stake((args, kwargs)):
        return None
    call = prepare(function, tuple(map(_coefficients, args)), kwargs)
    return call if function is np.roots else partial(_as_poly1d, call)


def _as_poly1d(call: Prepared) -> Any:
    return nest.map_leaves(lambda coefficients: prepare(np.poly1d, (coefficients,), {})(), call())
