"""The switches of the built-in passes."""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tapelib.errors import InvalidTypeError, InvalidValueError


class Flag(enum.IntEnum):
    """The setting of one pass: `DEFAULT`, `OFF` or `ON`.

    By default every pass runs, unless a plugin turns it off.

    >>> from tapelib.graph import Flag
    >>> tl.function(np.sin, passes={"algebra": Flag.OFF})(0.0) == 0
    np.True_
    """

    DEFAULT = 0
    OFF = 1
    ON = 2


# What a user may give for the passes: a setting for each by its name, or one for all.
Passes = Mapping[str, str | int | None] | bool | Flag | None


class Flags(NamedTuple):
    dead_code: Flag = Flag.DEFAULT
    common_subexpressions: Flag = Flag.DEFAULT
    constant_folding: Flag = Flag.DEFAULT
    algebra: Flag = Flag.DEFAULT


def checked_flags(settings: Any) -> Flags:
    """The flags for a mapping from passes to settings, or for one setting of all the passes."""
    if isinstance(settings, Flags):
        return settings
    if settings is None or isinstance(settings, (bool, Flag)):
        settings = dict.fromkeys(Flags._fields, settings)
    if not isinstance(settings, Mapping):
        raise InvalidTypeError(
            f'Expected a setting for each pass, such as {{"algebra": "off"}}, but got {settings!r}.'
        )
    for name in settings:
        if name not in Flags._fields:
            raise InvalidValueError(
                f"There is no pass named {name!r}. The passes are {', '.join(Flags._fields)}."
            )
    return Flags(**{name: _flag(name, setting) for name, setting in settings.items()})


def _flag(name: str, setting: Any) -> Flag:
    if setting is None:
        return Flag.DEFAULT
    # True equals 1, which as a flag is OFF.
    if isinstance(setting, (bool, np.bool)):
        return Flag.ON if setting else Flag.OFF
    if isinstance(setting, str) and setting.upper() in Flag.__members__:
        return Flag[setting.upper()]
    if isinstance(setting, (int, np.integer)) and setting in list(Flag):
        return Flag(int(setting))
    raise InvalidValueError(
        f'Cannot set the pass {name!r} to {setting!r}. Use "default", "on" or "off".'
    )
