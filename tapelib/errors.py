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
    "MissingExtraError",
    "NoRuleError",
    "NumericsError",
    "PlacementError",
    "StateError",
    "TapelibError",
]


class TapelibError(Exception):
    """Base class of every error that tapelib raises.

    >>> try:
    ...     tl.grad(np.sin)(1)
    ... except tl.errors.TapelibError as error:
    ...     print(isinstance(error, TypeError))
    True
    """


class InvalidTypeError(TapelibError, TypeError):
    """An argument, or what a rule returned, is of the wrong kind.

    >>> tl.grad(np.sin)(1)
    Traceback (most recent call last):
    tapelib.errors.InvalidTypeError: ...integer...
    """


class InvalidValueError(TapelibError, ValueError):
    """An argument, or what a rule returned, has the wrong shape, count or value.

    >>> tl.Variable([1.0, 2.0]).assign([1.0])
    Traceback (most recent call last):
    tapelib.errors.InvalidValueError: Cannot assign a value of shape (1,) ...
    """


class StateError(TapelibError, RuntimeError):
    """A recorder was used when or where it cannot work, such as a tape that is consumed.

    >>> w = tl.Variable(1.0)
    >>> with tl.GradientTape() as tape:
    ...     y = w * w
    >>> tape.gradient(y, w), tape.gradient(y, w)
    Traceback (most recent call last):
    tapelib.errors.StateError: This tape was consumed ...
    """


class ConversionError(TapelibError, TypeError):
    """A tracked tensor was about to become a plain value, which cannot carry its derivative.

    >>> with tl.GradientTape():
    ...     float(tl.Variable(1.0))
    Traceback (most recent call last):
    tapelib.errors.ConversionError: ...
    """


class CaptureError(TapelibError, TypeError):
    """A function with its own rule used a tracked tensor that the rule knows nothing about.

    >>> tl.grad(lambda a: tl.custom_gradient(lambda x: (a * x, lambda g: a * g))(2.0))(1.0)
    Traceback (most recent call last):
    tapelib.errors.CaptureError: ...
    """


class NoRuleError(TapelibError, TypeError, NotImplementedError):
    """A tracked tensor reached a function, or an option of one, that has no derivative rule.

    >>> tl.grad(tl.primitive(np.sin))(1.0)
    Traceback (most recent call last):
    tapelib.errors.NoRuleError: sin got a tracked Tensor, but has no derivative rule. ...
    """


class MissingExtraError(TapelibError, ImportError):
    """A feature needs a package that is not installed. The message has the command for that.

    >>> try:
    ...     sine = tl.function(np.sin, jit_compile=True)
    ... except tl.errors.MissingExtraError:
    ...     sine = tl.function(np.sin)
    """


class NumericsError(TapelibError, FloatingPointError):
    """`tapelib.debug.check_numerics` found a NaN or an infinity in a value or a derivative.

    A graph raises it too, for a derivative that is a limit.

    >>> with tl.debug.check_numerics():
    ...     np.log(tl.constant(-1.0))
    Traceback (most recent call last):
    tapelib.errors.NumericsError: ...
    """


class PlacementError(TapelibError, ValueError):
    """A tensor is on a device from which it cannot, or may not, be copied to where it is needed.

    >>> with tl.runtime.Context(cpu_devices=2, placement_policy="explicit"):
    ...     tl.constant(1.0).to_device("CPU:1") + 1
    Traceback (most recent call last):
    tapelib.errors.PlacementError: ...
    """


class DeviceLostError(TapelibError, RuntimeError):
    """A remote worker has died, with values that cannot be computed again.

    >>> def with_retry(client, f, params, data):
    ...     try:
    ...         return tl.runtime.data_parallel(f, tl.runtime.connect(client))(params, data)
    ...     except tl.errors.DeviceLostError:
    ...         return tl.runtime.data_parallel(f, tl.runtime.connect(client))(params, data)
    """


class CancelledError(TapelibError, concurrent.futures.CancelledError):
    """A `tapelib.runtime.CancellationManager`, or Ctrl-C, cancelled the op.

    >>> manager = tl.runtime.CancellationManager()
    >>> manager.start_cancel()
    >>> manager.check()
    Traceback (most recent call last):
    tapelib.errors.CancelledError: The work was cancelled.
    """
