"""A drop-in for `scipy.special`. `__all__` lists the functions that have derivatives.

Importing it teaches SciPy's own ufuncs about tensors, and a tensor that meets one imports it.
"""

import scipy.special as _original

from tapelib.core.foreign import handing_over as _handing_over
from tapelib.core.overrides import UFUNCS as _UFUNCS
from tapelib.scipy import _declare
from tapelib.scipy._special import error_functions as _error_functions  # noqa: F401
from tapelib.scipy._special import incomplete as _incomplete  # noqa: F401
from tapelib.scipy._special import integrals as _integrals  # noqa: F401
from tapelib.scipy._special import ufuncs as _ufuncs
from tapelib.scipy._special.bessel import spherical_in, spherical_jn, spherical_kn, spherical_yn
from tapelib.scipy._special.exponential import log_softmax, logsumexp, softmax, softplus
from tapelib.scipy._special.gamma import comb, factorial, multigammaln, polygamma, zeta

_UFUNCS.update({f: _handing_over(op) if f.nin > 1 else op for f, op in _ufuncs.DECLARED.items()})

_ufuncs_by_name = {
    name: _ufuncs.SpecialUfunc(function)
    for name in _original.__all__
    if (function := _declare.unwrapped(_original, name)) in _ufuncs.DECLARED
}
globals().update(_ufuncs_by_name)

__all__ = [
    "comb",
    "factorial",
    "log_softmax",
    "logsumexp",
    "multigammaln",
    "polygamma",
    "softmax",
    "softplus",
    "spherical_in",
    "spherical_jn",
    "spherical_kn",
    "spherical_yn",
    "zeta",
]
__all__ += _ufuncs_by_name
__getattr__ = _declare.passing_through(_original, __name__)
