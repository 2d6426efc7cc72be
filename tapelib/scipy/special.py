"""A drop-in for `scipy.special`. `__all__` lists the functions that have derivatives.

Importing it teaches SciPy's own ufuncs about tensors, and a tensor that meets one imports it.
"""

import scipy.special as _original

from tapelib.core.foreign import handing_over as _handing_over
from tapelib.core.overrides import UFUNCS as _UFUNCS
from tapelib.scipy import _declare
from tapelib.scipy._special import bessel as _bessel  # noqa: F401
from tapelib.scipy._special import error_functions as _error_functions  # noqa: F401
from tapelib.scipy._special import exponential as _exponential  # noqa: F401
from tapelib.scipy._special import gamma as _gamma  # noqa: F401
from tapelib.scipy._special import harmonics as _harmonics  # noqa: F401
from tapelib.scipy._special import hypergeometric as _hypergeometric  # noqa: F401
from tapelib.scipy._special import incomplete as _incomplete  # noqa: F401
from tapelib.scipy._special import integrals as _integrals  # noqa: F401
from tapelib.scipy._special import polynomials as _polynomials  # noqa: F401
from tapelib.scipy._special import ufuncs as _ufuncs

_UFUNCS.update({f: _handing_over(op) if f.nin > 1 else op for f, op in _ufuncs.DECLARED.items()})

for _name in _original.__all__:
    if (_function := _declare.unwrapped(_original, _name)) in _ufuncs.DECLARED:
        _declare.VERSIONS[_original][_name] = _ufuncs.SpecialUfunc(_function)

__getattr__ = _declare.publish(_original, globals())
