"""`with`, `except` and `match` in followed code."""

import contextlib
import sys
from typing import Any

from tapelib.core.chain import current
from tapelib.errors import ConversionError, NoRuleError, TapelibError
from tapelib.following.calls import prepare
from tapelib.following.operands import special


def manager(value: Any) -> Any:
    """What stands for the context manager of a `with` statement."""
    if type(value) is contextlib.suppress:
        return _Suppressing(value)
    return _Manager(value) if special(value, "__enter__") and special(value, "__exit__") else value


class _Manager:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __enter__(self) -> Any:
        if (journal := current().journal) is not None:
            journal.root().catches = True
        return prepare(special(self.value, "__enter__"), (self.value,), {})()

    def __exit__(self, *details: Any) -> Any:
        is_swallowed = prepare(special(self.value, "__exit__"), (self.value, *details), {})()
        return is_swallowed and _refusal_in(details[1]) is None


class _Suppressing(_Manager):
    """Its `__exit__` is followed as well, but the kinds that it suppresses are known."""

    def __exit__(self, *details: Any) -> Any:
        with handling(self.value._exceptions, details[1]):
            return self.value.__exit__(*details)


def _refusal_in(error: BaseException | None) -> BaseException | None:
    # For `a[i] = t`, NumPy raises a ValueError of its own from the refusal.
    for candidate in (error, error.__cause__ if type(error) is ValueError else None):
        if isinstance(candidate, (ConversionError, NoRuleError)) or hasattr(
            candidate, "is_for_some_examples"
        ):
            return candidate
    return None


class handling:
    """Around the body of an `except` clause, which the plain call would not have reached.

    The clause runs, since it may tidy up, but the refusal goes on unless it was asked for by name.
    """

    def __init__(self, kinds: Any, error: BaseException | None = None) -> None:
        kinds = kinds if isinstance(kinds, tuple) else (kinds,)
        is_named = any(issubclass(kind, TapelibError) for kind in kinds)
        self.refusal = None if is_named else _refusal_in(error or sys.exception())

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        refusal, self.refusal = self.refusal, None
        if refusal is not None and error is not refusal and isinstance(error, Exception | None):
            raise refusal from None
