"""What `tapelib.scipy.stats` has, as the methods of SciPy's own distributions.

A frozen distribution of one variable hands its parameters to these. Other methods and families are
followed into SciPy's code.
"""

from typing import Any

import numpy as np
import scipy.stats

from tapelib.following.calls import prepare
from tapelib.following.stakes import is_at_stake
from tapelib.following.tables import PREPARERS, VERSIONS, Arguments, Keywords, Prepared
from tapelib.scipy import _declare
from tapelib.scipy._stats import continuous, discrete, kde, multivariate_normal  # noqa: F401

# By SciPy's class of a family, since each frozen distribution has an instance of its own.
_FAMILIES: dict[type, Any] = {
    type(getattr(scipy.stats, name)): family
    for name, family in _declare.VERSIONS[scipy.stats].items()
}
_NORMAL = _FAMILIES[type(scipy.stats.multivariate_normal)]


def _support(distribution: Any) -> tuple[Any, Any]:
    return getattr(distribution, "a", None), getattr(distribution, "b", None)


def _method(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    if not (args and type(args[0]) in _FAMILIES and is_at_stake((args[1:], kwargs))):
        return None
    family = _FAMILIES[type(args[0])]
    version = family._methods.get(function.__name__)
    if version is None or _support(args[0]) != _support(family._original):
        return None
    return prepare(version, args[1:], kwargs)


for _kind, _family in _FAMILIES.items():
    PREPARERS.update({getattr(_kind, name): _method for name in _family._methods})
_FROZEN = type(scipy.stats.multivariate_normal())
VERSIONS[_FROZEN.logpdf] = multivariate_normal.logpdf_of_frozen
VERSIONS[_FROZEN.pdf] = lambda self, x: np.exp(multivariate_normal.logpdf_of_frozen(self, x))
# SciPy factorises the covariance as it freezes this one, with compiled code.
VERSIONS[type(_NORMAL._original).__call__] = lambda self, *args, **kwargs: _NORMAL(*args, **kwargs)
