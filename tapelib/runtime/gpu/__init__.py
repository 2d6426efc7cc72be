"""`GPU:n`, a custom device on CuPy.

Ops keep the kernels that were written for NumPy. Those get a `CardArray`, which gives NumPy's
result or declines, and an op that is declined runs on the host. So special cases and errors are
written only once. Read `device.py` first, and then `array.py`.
"""

import importlib

from tapelib.plumbing import extras, forking
from tapelib.runtime.devices.device import CustomDevice


def gpu(number: int) -> CustomDevice:
    """The rest of this package needs CuPy, and is not imported before a GPU is named."""
    with extras.needed("gpu", by=f"GPU:{number}"):
        importlib.import_module("cupy")
    return forking.import_module(f"{__name__}.device").card(number)
