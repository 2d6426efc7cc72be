"""Running the chunks of a loop on several threads."""

from tapelib.native.code import Code
from tapelib.native.value import Value


def share_out(code: Code, function: str, arguments: Value, count: int) -> None:
    """Write a call of `function(arguments, chunk)` for each chunk in `range(count)`, in any order."""
    with code.loop(0, count) as chunk:
        code.call(function, [arguments, chunk])
