"""`follow`."""

from collections.abc import Callable

from tapelib.core.operands import describe
from tapelib.errors import InvalidTypeError
from tapelib.following import hooks  # noqa: F401
from tapelib.following.calls import run_followed
from tapelib.plumbing.signatures import Arguments, Result
from tapelib.plumbing.wrappers import wraps

__all__ = ["follow", "run_followed"]


def follow(f: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`f` as a transform would run it, for a call under a `GradientTape` or a `ForwardAccumulator`.

    In `f`, and in all that it calls, `np.asarray`, `math`, `float` and writes into plain arrays
    then keep the derivative. Nothing is patched: tapelib runs a rewritten copy of the code.

    >>> x = tl.Variable(0.0)
    >>> with tl.GradientTape() as tape:
    ...     y = tl.follow(lambda t: np.array([np.sin(t), 1.0]).sum())(x)
    >>> print(tape.gradient(y, x))
    1.0
    """
    if not callable(f):
        raise InvalidTypeError(f"tl.follow takes a function, not {describe(f)}.")

    @wraps(f, follow, f)
    def followed(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return run_followed(f, *args, **kwargs)

    return followed
