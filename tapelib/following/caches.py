"""Letting a run of the user's code have caches of its own, in place of those of `functools`.

An entry cannot be taken out of such a cache again, so a value that is of use in one run only must
not get into it.
"""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from tapelib.following.calls import run_followed
from tapelib.plumbing.contexts import context_variable

Cache = Any
# What followed code calls in place of a cache.
STAND_IN: ContextVar[Callable[[Cache], Cache]] = context_variable("tapelib.caches", lambda x: x)


def empty_ones(is_set_aside: Callable[[Cache], bool]) -> Callable[[Cache], Cache]:
    """A value for `STAND_IN`, which serves one run."""

    @functools.cache
    def stand_in(cache: Cache) -> Cache:
        if not is_set_aside(cache):
            return cache
        own = functools.lru_cache(**cache.cache_parameters())
        return own(functools.partial(run_followed, cache.__wrapped__))

    return stand_in
