"""Lists, dicts and dataclasses that are the same on some paths and not on others.

A traced or batched statement leaves a new container in each place that it sets. That is as good as
the one which the plain call has there, unless another name leads to the old one and either of them
is changed. Those are *twins*. They may be read, and a change is refused once it shows.
"""

from typing import Any

from tapelib.core.chain import current
from tapelib.core.opaque import NeedsPython
from tapelib.following.state.contents import is_same
from tapelib.plumbing import nest


class Twin:
    def __init__(self, container: Any, where: str) -> None:
        self.container, self._where = container, where
        self._before = self._items()

    def _items(self) -> tuple[Any, ...]:
        return tuple(nest.named_children(self.container).items())

    def check(self) -> None:
        if not is_same(self._items(), self._before):
            raise NeedsPython(
                "A traced or batched statement leaves a list or a dict that may have another name "
                f"too, and the function goes on to change it. Copy it first.\n  {self._where}"
            )


def twins_so_far() -> dict[int, Twin]:
    return {key: twin for each in current().interceptors() for key, twin in each.twins.items()}


def check_twin(container: Any) -> None:
    """Before a change, which may take back one that the check at the end is meant to find."""
    for interceptor in current().interceptors() if current().interceptor else ():
        if twin := interceptor.twins.get(id(container)):
            twin.check()
