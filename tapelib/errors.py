"""The errors that tapelib raises.

Each is a `TapelibError` and also the built-in exception that fits, so either can be caught.
"""

import concurrent.futures

__all__ = [
    "CancelledError",
    "CaptureError",
    "ConversionError",
    "DeviceLostError",
    "InvalidTypeError",
    "InvalidValueError",
    "NoRuleError",
    "NumericsError",
    "PlacementError",
    "StateError",
    "TapelibError",
]


class TapelibError(Exception):
    """Base class of every error that tapelib raises."""


class InvalidTypeError(TapelibError, TypeError):
    """An argument, or what a rule returned, is of the wrong kind."""


class InvalidValueError(TapelibError, ValueError):
    """An argument, or what a rule returned, has the wrong shape, count or value."""


class StateError(TapelibError, RuntimeError):
    """A recorder was used when or where it cannot work, such as a tape that is consumed."""


class ConversionError(TapelibError, TypeError):
    """A tracked tensor was about to become a plain value, which cannot carry its derivative."""


class CaptureError(TapelibError, TypeError):
    """A function with its own rule used a tracked tensor that the rule knows nothing about."""


class NoRuleError(TapelibError, TypeError, NotImplementedError):
    """A tracked tensor reached a function, or an option of one, that has no derivative rule."""


class NumericsError(TapelibError, FloatingPointError):
    """`tapelib.debug.check_numerics` found a NaN or an infinity in a value or a derivative."""


class PlacementError(TapelibError, ValueError):
    """A tensor is on a device from which it cannot, or may not, be copied to where it is needed."""


class DeviceLostError(TapelibError, RuntimeError):
    """A remote worker has died, with values that cannot be computed again."""


class CancelledError(TapelibError, concurrent.futures.CancelledError):
    """A `tapelib.runtime.CancellationManager`, or Ctrl-C, cancelled the op."""
