"""`follow`."""

from collections.abc import Callable
from typing import Any

from tapelib.core.operands import describe
from tapelib.core.overrides import OPERATIONS, load_versions_for
from tapelib.errors import InvalidTypeError
from tapelib.following import hooks  # noqa: F401
from tapelib.following.calls import run_followed
from tapelib.following.copies import Origin, origin_of
from tapelib.following.tables import PREPARERS, VERSIONS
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


def _is_worth_following(callee: Any) -> bool:
    """Whether a tensor might get through a call of it in followed code. None is an unknown one."""
    module = str(getattr(callee, "__module__", None))
    if origin_of(module) not in (Origin.SOLVER, Origin.APART):
        return True
    load_versions_for(module)
    return any(callee is original for original in [*VERSIONS, *PREPARERS])


OPERATIONS.is_worth_following = _is_worth_following
