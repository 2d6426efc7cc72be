"""What the standard library makes in place of a short function: it has no source to follow."""

import functools
import operator
from functools import partial
from typing import Any

from tapelib.core.chain import current
from tapelib.following.access.attributes import get_attribute, set_attribute, store_attribute
from tapelib.following.access.items import get_item
from tapelib.following.calls import prepare
from tapelib.following.copies import Origin
from tapelib.following.state.unfollowed import report_call
from tapelib.following.tables import (
    CALLABLE_PREPARERS,
    GENERATED_PREPARERS,
    Arguments,
    Keywords,
    Prepared,
    version_of,
)


class _Fields:
    """Takes the place of the instance, to learn what a dataclass's `__init__` would do to that."""

    __slots__ = ("__dict__", "for_post_init")

    def __post_init__(self, *args: Any) -> None:
        self.for_post_init = args


@version_of("__create_fn__.<locals>.__init__", table=GENERATED_PREPARERS)
def _dataclass_init(function: Any, args: Arguments, kwargs: Keywords) -> Prepared:
    if (journal := current().journal) is not None:
        # It may call a factory of defaults.
        report_call(journal, function, (), {}, Origin.ANYBODYS)
    return partial(_initialise, function, *args, **kwargs)


def _initialise(function: Any, instance: Any, /, *args: Any, **kwargs: Any) -> None:
    function(fields := _Fields(), *args, **kwargs)
    is_frozen = "__setattr__" in function.__code__.co_names
    for name, value in vars(fields).items():
        (store_attribute if is_frozen else set_attribute)(instance, name, value)
    if hasattr(fields, "for_post_init"):
        prepare(get_attribute(instance, "__post_init__"), fields.for_post_init, {})()


def _dotted_attribute(value: Any, name: str) -> Any:
    return functools.reduce(get_attribute, name.split("."), value)


@version_of(operator.attrgetter, operator.itemgetter, table=CALLABLE_PREPARERS)
def _getter(getter: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    get = _dotted_attribute if type(getter) is operator.attrgetter else get_item

    def got() -> Any:
        found = tuple(get(args[0], name) for name in getter.__reduce__()[1])
        return found if len(found) > 1 else found[0]

    return got if len(args) == 1 and not kwargs else None


@version_of(operator.methodcaller, table=CALLABLE_PREPARERS)
def _method_caller(caller: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    if len(args) != 1 or kwargs:
        return None
    # With keywords, it is remade by a `partial` that holds those and the name.
    remake, given = caller.__reduce__()
    name, *given = getattr(remake, "args", ()) + given
    return prepare(get_attribute(args[0], name), tuple(given), getattr(remake, "keywords", {}))
