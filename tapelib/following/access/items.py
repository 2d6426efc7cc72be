"""Reading, setting and deleting items."""

import operator
from typing import Any

import numpy as np

from tapelib.core.chain import ADOPTED, current
from tapelib.core.opaque import if_known, is_hidden, is_python_number
from tapelib.core.operands import NUMERIC, PYTHON_SCALARS, SCALARS, as_array, as_tensor, is_opaque
from tapelib.core.overrides import load
from tapelib.core.tensor import Tensor, wrap
from tapelib.following.calls import prepare
from tapelib.following.operands import special, takes_tensor, unseen
from tapelib.following.stakes import is_at_stake, resolved, used
from tapelib.following.twins import check_twin
from tapelib.following.unsure import refuse_unsure_truncation
from tapelib.numpy._dispatch.namespace import REPLACEMENTS
from tapelib.ops.aliasing.adoption import adopt, adoption_of, behind, can_adopt, root_of
from tapelib.ops.aliasing.rows import has_rows, stacked
from tapelib.ops.aliasing.views import read_only

# The types whose items need no help outside a trace.
INDEXED = frozenset({list, tuple, dict, str, Tensor})
_INTEGERS = {int, np.intp}
_BASIC = _INTEGERS | {slice, type(None), type(...)}


def container(value: Any) -> Any:
    kind = type(value)
    if kind is np.ndarray and current().interceptor is None:
        return _Container(value) if ADOPTED and adoption_of(value) else value
    is_ready = kind in INDEXED and current().journal is None
    return value if is_ready and current().interceptor is None else _Container(value)


def changed_container(value: Any) -> Any:
    if current().journal is not None or current().interceptor is not None:
        return _Container(value)
    return _Target(value) if type(value) is np.ndarray else container(value)


def get_item(value: Any, index: Any) -> Any:
    for original, replacement in REPLACEMENTS if type(value) is not np.ndarray else ():
        if value is original:
            index = used(index)
            return (replacement if is_at_stake(index) else original)[index]
    if type(value) is _Row:
        return value[index]
    if method := special(value, "__getitem__"):
        return prepare(method, (value, index), {})()
    index = used(index)
    if (journal := current().journal) is not None:
        journal.read_item(value, index)
    if current().interceptor is not None and _is_numbers(value):
        if _leaves_length_open(index):
            return load("graph.open_arrays.indexing").read(value, index)
        index = tuple(map(_known_mask, index)) if type(index) is tuple else _known_mask(index)
    if isinstance(value, dict) and (method := special(value, "__missing__")) and index not in value:
        return prepare(method, (value, index), {})()
    if (
        type(value) in (list, tuple)
        and _is_open_place(index)
        and (table := table_of(value)) is not None
    ):
        item = table[index]
        return wrap(item._value.as_python_number(), item._key) if all(map(is_weak, value)) else item
    if type(value) is np.ndarray and _gives_view(value, index):
        return value[index]
    if isinstance(value, (np.ndarray, np.flatiter)):
        value = resolved(value)
        parts = index if type(index) is tuple else (index,)
        if type(value) is np.ndarray and value.dtype.kind in NUMERIC and any(map(is_opaque, parts)):
            value = for_open_index(value, parts)
    return value[index]


def _is_numbers(value: Any) -> bool:
    return type(value) is Tensor or (type(value) is np.ndarray and value.dtype.kind in NUMERIC)


def is_open_array(value: Any) -> bool:
    """Whether its length is another in each call or example."""
    return hasattr(type(value), "open_length")


def _leaves_length_open(index: Any) -> bool:
    first, *others = parts = (index if type(index) is tuple else (index,)) or [None]
    if type(first) is Tensor and first.dtype == bool and _is_undecided(first):
        return all(
            x is ... or type(x) is int or (type(x) is slice and not is_at_stake(x)) for x in others
        )
    return any(
        _is_open_place(x.start) or _is_open_place(x.stop) if type(x) is slice else is_open_array(x)
        for x in parts
    )


def _is_undecided(tensor: Tensor) -> bool:
    return is_hidden(value := tensor._read()._value) and value.owner is not None


def _is_open_place(index: Any) -> bool:
    """Whether it is one integer, which is another in each call or example."""
    return (
        type(index) is Tensor
        and not index.ndim
        and index.dtype.kind in "iu"
        and _is_undecided(index)
    )


def is_weak(number: Any) -> bool:
    return type(number) in PYTHON_SCALARS or is_python_number(getattr(number, "_value", None))


def table_of(items: Any) -> Tensor | None:
    """A list of numbers of one kind, as an array."""
    if not items or not all(
        type(x) in SCALARS or (type(x) is Tensor and not x.ndim) for x in items
    ):
        return None
    if len({getattr(x, "dtype", None) or np.asarray(x).dtype for x in items}) > 1:
        return None
    table = stacked(items) if has_rows(items) else as_array(items)
    return as_tensor(table) if table.dtype.kind in NUMERIC else None


def for_open_index(array: Any, parts: tuple[Any, ...]) -> Any:
    """A row is a view. That of an array which the function has not made itself takes no writes."""
    if len(parts) >= array.ndim and not any(
        type(part) in (slice, type(...), type(None)) for part in parts
    ):
        return as_tensor(array)
    journal = current().journal
    is_own = journal is not None and not any(
        x.is_outside(y) for x in [journal.root()] for y in (array, root_of(array))
    )
    return adopt(array) if is_own and can_adopt(array) else read_only(as_tensor(array))


class _Row:
    """`array[place]`, of which only a part is wanted. That part costs less than the row."""

    def __init__(self, array: Any, place: tuple[Any, ...]) -> None:
        self.array, self.place = array, place

    def _whole(self, index: Any) -> tuple[Any, Any]:
        parts = index if type(index) is tuple else (index,)
        if all(type(part) in _BASIC or _is_open_place(part) for part in parts):
            return self.array, (*self.place, *parts)
        return get_item(self.array, self.place), index

    def __getitem__(self, index: Any) -> Any:
        return get_item(*self._whole(index))

    def __setitem__(self, index: Any, item: Any) -> None:
        set_item(*self._whole(index), item)


class rows:
    """Stands for `a` in `a[i][j]`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    @unseen
    def __getitem__(self, index: Any) -> Any:
        value, parts = self.value, index if type(index) is tuple else (index,)
        is_array = type(value) in (np.ndarray, Tensor) and len(parts) < value.ndim
        if (
            is_array
            and any(map(_is_open_place, parts))
            and all(type(x) in _INTEGERS or _is_open_place(x) for x in parts)
        ):
            return _Row(value, parts)
        return container(value)[index]


def _gives_view(array: Any, index: Any) -> bool:
    """A view of an adopted array stays a plain one, which may outlast the adoption."""
    parts = index if type(index) is tuple else (index,)
    if not _BASIC.issuperset(map(type, parts)) or is_at_stake(index):
        return False
    return len(parts) < array.ndim or not _INTEGERS.issuperset(map(type, parts))


def _known_mask(part: Any) -> Any:
    """The length of what a mask selects has to be known, as it can be for one that was drawn."""
    is_mask = type(part) is Tensor and part.dtype.kind == "b" and is_hidden(part._value)
    return wrap(if_known(part._read()._value)) if is_mask else part


def set_item(value: Any, index: Any, *item: Any) -> None:
    """Without an item, the one that is there is deleted."""
    check_twin(value)
    if item and type(value) is Tensor and current().interceptor is not None:
        refuse_unsure_truncation(value, used(*item))
    if (
        item
        and current().interceptor is not None
        and _is_numbers(value)
        and _is_open_write(index := used(index), *item)
    ):
        load("graph.open_arrays.indexing").write(value, index, *item)
    elif type(value) is np.ndarray and item and value.dtype != object:
        for_writing(value, (item, index))[used(index)] = used(*item)
    elif type(value) is _Row and item:
        value[index] = item[0]
    elif type(value) is np.flatiter and item:
        for_writing(value.base, item).flat[used(index)] = used(*item)
    elif method := special(value, "__setitem__" if item else "__delitem__"):
        prepare(method, (value, index, *item), {})()
    else:
        if (journal := current().journal) is not None:
            if not item:
                # It raises unless there is one.
                journal.read_item(value, index)
            journal.write_item(value, index, is_deletion=not item)
        if isinstance(value, (list, dict)):
            item = (list(used(*item)),) if type(index) is slice and item else item
        else:
            item = used(item)
        (operator.setitem if item else operator.delitem)(value, used(index), *item)


def _is_open_write(index: Any, item: Any) -> bool:
    # One number can go to all that a mask selects without more ado.
    is_mask = (
        type(first := index[0] if type(index) is tuple and index else index) is Tensor
        and first.dtype == bool
    )
    return is_open_array(item) or (
        _leaves_length_open(index) and not (is_mask and np.size(item) == 1)
    )


def for_writing(array: Any, written: Any) -> Any:
    if (tensor := behind(array) if ADOPTED else array) is array and takes_tensor(array, written):
        return adopt(array)
    return tensor


class _Container:
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    __getitem__ = unseen(lambda self, index: get_item(self.value, index))
    __setitem__ = unseen(lambda self, index, item: set_item(self.value, index, item))
    __delitem__ = unseen(lambda self, index: set_item(self.value, index))


class _Target(_Container):
    """A plain array outside a trace, with the commonest write made quick."""

    __slots__ = ()

    def __setitem__(self, index: Any, item: Any) -> None:
        try:
            if type(item) in SCALARS and type(index) is int and not ADOPTED:
                self.value[index] = item
            else:
                _set_item(self.value, index, item)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise


_set_item = unseen(set_item)
