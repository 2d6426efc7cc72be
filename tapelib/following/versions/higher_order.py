"""Compiled and library functions that take a function or an iterable, which must be followed."""

import functools
import itertools
import math
from functools import partial
from typing import Any

import numpy as np

from tapelib.core.chain import current
from tapelib.core.opaque import HiddenValueError, NeedsPython
from tapelib.core.overrides import FUNCTIONS
from tapelib.core.tensor import Tensor
from tapelib.errors import StateError
from tapelib.following.caches import STAND_IN
from tapelib.following.calls import prepare, run_followed
from tapelib.following.iteration import iterated, unchanged
from tapelib.following.operands import bare, operand
from tapelib.following.reachable import CACHE, reachable
from tapelib.following.stakes import is_at_stake, used
from tapelib.following.state.journal import Journal
from tapelib.following.tables import (
    CALLABLE_PREPARERS,
    PREPARERS,
    Arguments,
    Keywords,
    Prepared,
    version_of,
)
from tapelib.numpy._arrays.applying import vectorize
from tapelib.plumbing.frames import user_line


def followed(function: Any) -> Any:
    return partial(run_followed, function) if callable(function) else function


def _taking(*roles: str) -> Any:
    """A preparer for a function whose arguments have these roles. The last serves for the rest."""
    ways = {"function": followed, "iterable": iterated, "items": looked_into, "any": unchanged}

    def preparer(function: Any, args: Arguments, kwargs: Keywords) -> Prepared:
        pairs = zip(itertools.chain(roles, itertools.repeat(roles[-1])), args, strict=False)
        options = {
            name: followed(x) if name in ("key", "func") else x for name, x in kwargs.items()
        }
        return partial(function, *[ways[role](x) for role, x in pairs], **options)

    return preparer


def looked_into(value: Any) -> Any:
    """For a function that looks into the items too, as a comparison of them does."""
    is_lazy = type(found := iterated(value)) not in (list, tuple, range, str)
    return map(used, found) if is_lazy and hasattr(type(found), "__iter__") else used(found)


_ROLES: dict[tuple[str, ...], tuple[Any, ...]] = {
    ("iterable",): (list, tuple, zip, itertools.chain, itertools.product, itertools.zip_longest),
    ("iterable", "any"): (
        *(enumerate, itertools.combinations, itertools.cycle, itertools.islice),
        *(itertools.pairwise, itertools.permutations),
    ),
    ("items", "any"): (all, any, frozenset, set),
    ("iterable", "function"): (itertools.accumulate, itertools.groupby),
    ("function", "iterable"): (
        *(filter, map, itertools.dropwhile, itertools.filterfalse, itertools.starmap),
        itertools.takewhile,
    ),
    ("function", "iterable", "any"): (functools.reduce,),
}
for _roles, _functions in _ROLES.items():
    PREPARERS.update(dict.fromkeys(_functions, _taking(*_roles)))


@version_of(iter, table=PREPARERS)
def _iter(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    # An iterator is its own iterator, and may have methods besides.
    if len(args) != 1 or hasattr(type(args[0]), "__next__"):
        return None
    return partial(iter, iterated(args[0]))


@version_of(sum, table=PREPARERS)
def _sum(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    def total(items: Any, /, start: Any = 0) -> Any:
        terms = map(operand, iterated(items), itertools.repeat(math.inf))
        return bare(sum(terms, operand(start, math.inf)))

    return partial(total, *args, **kwargs) if args else None


@version_of(CACHE, table=CALLABLE_PREPARERS)
def _cached(function: Any, args: Arguments, kwargs: Keywords) -> Prepared:
    """A cache cannot tell two derivatives of one value apart, so those go around it."""
    if is_at_stake((args, kwargs)):
        return prepare(function.__wrapped__, args, kwargs)
    stand_in = STAND_IN.get()(function)
    if (journal := current().journal) is None or stand_in is not function:
        return partial(stand_in, *args, **kwargs)
    return partial(_query, journal, function, args, kwargs)


def _query(journal: Journal, cache: Any, args: Arguments, kwargs: Keywords) -> Any:
    """An entry must not outlive the block that is traced, and cannot be taken out alone."""
    found, tracer = cache(*args, **kwargs), current().tracer
    owners = [getattr(x._value, "owner", None) for x in reachable(found) if type(x) is Tensor]
    if tracer is None or journal.serves_whole_trace() or tracer not in owners:
        return journal.query(cache, args, kwargs)
    journal.use((cache, args, kwargs))
    tracer.checks.append(cache.cache_clear)
    return found


@version_of(np.apply_along_axis, np.apply_over_axes, np.fromfunction, np.piecewise, table=PREPARERS)
def _applying(function: Any, args: Arguments, kwargs: Keywords) -> Prepared:
    """The function that these call may close over a tensor, although no argument is one."""

    def given(x: Any) -> Any:
        is_list = type(x) in (list, tuple) and any(map(callable, x))
        return list(map(given, x)) if is_list else followed(x) if _is_callback(x) else used(x)

    args, kwargs = tuple(map(given, args)), {name: given(x) for name, x in kwargs.items()}
    return lambda: _plain_unless_at_stake(FUNCTIONS[function](*args, **kwargs))


def _is_callback(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)


@version_of(np.fromiter, table=PREPARERS)
def _fromiter(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    if not args:
        return None
    return lambda: _plain_unless_at_stake(
        FUNCTIONS[function](looked_into(args[0]), *args[1:], **kwargs)
    )


def _plain_unless_at_stake(result: Any) -> Any:
    if type(result) is tuple:
        return tuple(map(_plain_unless_at_stake, result))
    return result.numpy() if isinstance(result, Tensor) and not is_at_stake(result) else result


@version_of(np.vectorize, table=CALLABLE_PREPARERS)
def _vectorized(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    if not callable(function.pyfunc):
        return None
    if (journal := current().journal) is not None:
        journal.look_into(function)
    ours = vectorize.__new__(vectorize)
    vars(ours).update(vars(function), pyfunc=followed(function.pyfunc))
    convert = unchanged if isinstance(function, vectorize) else _plain_unless_at_stake

    def call() -> Any:
        try:
            return convert(ours(*used(args), **used(kwargs)))
        except (HiddenValueError, StateError) as error:
            if current().tracer is None:
                raise
            # NumPy takes the dtype from the first result, which a traced branch would hide.
            raise NeedsPython(f"np.vectorize needs the values here.\n  {user_line()}") from error

    return call
