"""NumPy's polynomial functions, where an argument is a `poly1d`."""

from functools import partial
from typing import Any

import numpy as np

from tapelib.following.calls import by_own_code, prepare
from tapelib.following.stakes import is_at_stake
from tapelib.following.tables import PREPARERS, Arguments, Keywords, Prepared, version_of
from tapelib.plumbing import nest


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
