"""The lists that a rolled loop appends to. Each `append` is a result with a row for each round."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tapelib.core.chain import current
from tapelib.core.opaque import is_scalar
from tapelib.core.storage import Storage
from tapelib.core.tensor import Tensor
from tapelib.graph.statements.identities import Identity, identity_of, settle
from tapelib.graph.statements.values import Form, Held, NoGraph, Same
from tapelib.ops.aliasing.rows import rows_of
from tapelib.plumbing import nest
from tapelib.transforms.calling import like


class Appended:
    """`ends` has the identities of the arrays that a round passes on to the next."""

    def __init__(
        self, logs: list[tuple[Any, list[Held]]], ends: dict[Any, Identity | None], count: int
    ) -> None:
        self._logs = [(log, [(Form("a list", [x], True), x) for x in items]) for log, items in logs]
        self._ends = {key: identity for key, identity in ends.items() if identity}
        self._count, self._items = count, [pair for _, items in self._logs for pair in items]
        self.parts = [part for form, item in self._items for part in form.parts(item)]
        self.types = [each for form, _ in self._items for each in form.types]

    def _passed_on(self, identity: Identity) -> list[Any]:
        return [key for key, other in self._ends.items() if identity.meeting(other) is not None]

    def refuse_if_written(self, storages: list[Storage], has_written_state: bool) -> None:
        """A list holds the array itself, and would show a later write to it."""
        for identity in filter(
            None, (x for form, item in self._items for x in form.identities(item))
        ):
            is_written = any(home.present() is x for home in identity.homes for x in storages)
            if is_written or (
                has_written_state and (identity.homes[1:] or self._passed_on(identity))
            ):
                raise NoGraph("appends an array to a list, and goes on to write to it")

    def extend(self, parts: Iterator[Tensor], values: dict[Any, Any]) -> list[Any]:
        """`values` are those of the loop's variables at its end. It returns all the new items."""
        new = []
        for log, items in self._logs:
            columns = [self._column(form, item, parts, values) for form, item in items]
            added = [item for each_round in zip(*columns, strict=True) for item in each_round]
            if (journal := current().journal) is not None:
                journal.append(log, added)
            log.extend(added)
            new += added
        return new

    def _column(
        self, form: Form, item: Held, parts: Iterator[Tensor], values: dict[Any, Any]
    ) -> list[Any]:
        """What one `append` has added in all the rounds."""
        leaves, identities = [], iter(form.identities(item))
        for kind in form.kinds:
            if isinstance(kind, Same):
                leaves.append([kind.value] * self._count)
                continue
            leaves.append(rows_of(stacked := next(parts), kind.weak))
            if kind.is_array:
                next(parts)
                self._link(stacked, next(identities), values)
        [template] = form.template or []
        if type(template) is int:
            return leaves[0]
        rows = zip(*leaves, strict=True) if leaves else [()] * self._count
        return [like(template, row) for row in rows]

    def _link(self, stacked: Tensor, identity: Any, values: dict[Any, Any]) -> None:
        """A row may be an array from outside, or the last value of a variable."""
        homes = list(identity.homes)
        for address, number in self._passed_on(identity):
            arrays = [
                x
                for x in nest.leaves(values[address])
                if isinstance(x, Tensor) and not is_scalar(x._value)
            ]
            homes.append(identity_of(arrays[number]).homes[0])
        settle(stacked, np.int64(0), [home._replace(is_exact=False) for home in homes])
