"""The names of devices."""

import re
from typing import Any

from tapelib.errors import InvalidValueError

LOCAL = "/job:localhost/replica:0/task:0/device:"

_NUMBER = "(?:0|[1-9][0-9]*)"
_NAME = re.compile(
    rf"(/job:[A-Za-z][\w-]*/replica:{_NUMBER}/task:{_NUMBER}/device:|/device:|/)?"
    rf"([A-Za-z]\w*):({_NUMBER})",
    re.ASCII,
)


def full_name(name: Any) -> str:
    """As in the Array API standard, "cpu" is the default device."""
    found = isinstance(name, str) and _NAME.fullmatch("CPU:0" if name == "cpu" else name)
    if not found:
        raise InvalidValueError(
            f"{name!r} is not the name of a device. Write TYPE:N, as in 'CPU:1', or in full, "
            "'/job:J/replica:R/task:T/device:TYPE:N'."
        )
    task, kind, number = found.groups("")
    kind = kind.upper() if kind in ("cpu", "gpu") else kind
    return f"{task if task.startswith('/job:') else LOCAL}{kind}:{number}"
