"""Having SciPy itself compute a value, to which a version then adds the derivative."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.autodiff.custom.primitive import primitive
from tapelib.core.chain import EMPTY, current
from tapelib.core.op import Array
from tapelib.core.opaque import is_hidden
from tapelib.core.operands import as_array, is_inexact
from tapelib.core.tensor import Tensor
from tapelib.following.access.attributes import get_attribute
from tapelib.following.stakes import resolved
from tapelib.numpy._dispatch.arguments import in_dtype
from tapelib.numpy._dispatch.checks import complain_if
from tapelib.ops.arrays import shapes
from tapelib.plumbing import nest
from tapelib.scipy._declare import refusal


def is_concrete(*values: Any) -> bool:
    """Whether the elements of all the tensors in these nests can be seen."""
    tensors = [x for x in nest.leaves(values) if isinstance(x, Tensor)]
    return not any(is_hidden(x._read()._value) for x in tensors)


def detached(values: Any) -> Any:
    """A nest with plain copies in place of its tensors."""
    return nest.map_leaves(
        lambda x: np.array(x._peek())[()] if isinstance(x, Tensor) else x, resolved(values)
    )


def on_values(function: Callable[..., Any], *args: Any) -> Any:
    """A call with no derivative. A graph makes it in each run, and `vmap` for each example."""
    if is_concrete(args):
        return EMPTY.run(function, *detached(args))
    cut = nest.map_leaves(lambda x: shapes.stop_gradient(x) if isinstance(x, Tensor) else x, args)
    return primitive(function)(*cut)


def pinned(formula: Array, value: Any) -> Array:
    """SciPy's `value`, with the derivatives of a formula that agrees with it to a tolerance."""
    return value + (formula - shapes.stop_gradient(formula))


def double(value: Any) -> Array:
    """As floats or complex numbers in double precision, which most of SciPy computes in."""
    array = as_array(value)
    return in_dtype(array, complex if array.dtype.kind == "c" else float)


def attributes(instance: Any, names: str) -> list[Any]:
    """Those of an object of SciPy's. A trace comes to depend on them."""
    return [resolved(get_attribute(instance, name)) for name in names.split()]


def require(condition: Array, message: str) -> None:
    """A ValueError unless it holds everywhere, also where that is known only later."""
    complain_if(~np.all(condition), ValueError, message)


def take(table: Array, index: Any) -> Array:
    """`table[index]`, also for a plain table and an index that is traced or batched."""
    return (table if is_concrete(index) else Tensor(table) if type(table) is np.ndarray else table)[
        index
    ]


def seeks_sparsity() -> bool:
    return any(recorder.needs_each_op for recorder in current().active_recorders())


def wants_elementary_ops() -> bool:
    """Whether machine code or a search for sparsity is to follow, which know only NumPy's ops."""
    chain = current()
    is_native = chain.tracer is not None and chain.tracer.collector.is_native  # type: ignore[attr-defined]
    return is_native or seeks_sparsity()


def has_floats(values: Any) -> bool:
    arrays = (np.asarray(x) for x in nest.leaves(values))
    return any(is_inexact(x) for x in arrays)


class StandIn:
    """For an object of SciPy's that cannot hold tensors. It passes for one in `isinstance`."""

    _original: type

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._original

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._original, name):
            raise AttributeError(f"{self._original.__name__!r} object has no attribute {name!r}")
        raise refusal(f"{self._original.__name__}.{name}")
