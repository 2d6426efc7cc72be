"""Stand-ins for the namedtuples and dataclasses of a saved graph, whose classes are not imported.

`collections.namedtuple` and a dataclass's `__init__` would compile source with the file's names.
"""

import dataclasses
import operator
import types
from collections.abc import Sequence
from typing import Any

from tapelib.graph.files.limits import require


class _NamedTuple(tuple[Any, ...]):
    __slots__ = ()
    _fields: tuple[str, ...]

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self._asdict().items())
        return f"{type(self).__name__}({fields})"


def _check_names(name: str, fields: Sequence[Any]) -> None:
    require(
        type(name) is str
        and all(type(x) is str and x.isidentifier() and not x.startswith("__") for x in fields),
        "the fields of a namedtuple or dataclass must have ordinary names",
    )


def named_tuple(name: str, items: dict[Any, Any]) -> Any:
    _check_names(name, list(items))
    getters = {
        field: property(operator.itemgetter(place))
        for place, field in enumerate(items)
        if not field.startswith("_")
    }
    kind = type(name, (_NamedTuple,), {**getters, "__slots__": (), "_fields": tuple(items)})
    return kind(items.values())


def data_class(name: str, items: dict[Any, Any]) -> Any:
    _check_names(name, list(items))
    kind = dataclasses.make_dataclass(
        name,
        list(items),
        bases=(types.SimpleNamespace,),
        namespace={"__doc__": "A dataclass from a graph file."},
        init=False,
        repr=False,
        eq=False,
    )
    return kind(**items)
