"""Making a drop-in for a NumPy module.

NumPy hands a call over only if a tensor is an argument itself. The functions made here also see
tensors inside lists. Under a recorder or a transform they return new float arrays as tensors, so
that those can be written to. Anywhere else those are ndarrays, which compiled code insists on.
"""

import functools
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from tapelib.core.chain import OPEN, Recorder, current
from tapelib.core.devices import IN_USE, devices
from tapelib.core.foreign import ForeignOperand
from tapelib.core.operands import INEXACT, holds_tensor
from tapelib.core.overrides import UFUNCS, has_version
from tapelib.core.tensor import Tensor, new_tensor, wrap
from tapelib.numpy._labelled.labelled import Labelled
from tapelib.plumbing import forking, nest

# By NumPy's object: what stands in its place, where NumPy offers no hook at all (`np.r_`).
REPLACEMENTS: list[tuple[Any, Any]] = []

# Functions that may meet tensors which are not among their arguments, such as those that a
# callback returns. Their versions in FUNCTIONS get every call, and make their own results tensors.
ALWAYS_ROUTED: set[Any] = set()

_HOOKS = wrap(None)


def makes_tensors() -> bool:
    """Whether a new array might have to take in a value that an ndarray cannot hold."""
    # A tape that is open in another thread records this one's work on its tensors too.
    if OPEN or (IN_USE and devices().has_scope()):
        return True
    return any(not isinstance(h, Recorder) or h.observes for h in current().handlers)


def mirror(module: ModuleType, names: dict[str, Any]) -> None:
    """Make a drop-in for `module` of the one whose globals are `names`. It fills on first use."""

    def __getattr__(name: str) -> Any:
        if name.startswith("__") and name not in module.__all__:
            raise AttributeError(f"module {names['__name__']!r} has no attribute {name!r}")
        submodule = f"{names['__name__']}.{name}"
        if "__path__" in names and name.isidentifier() and importlib.util.find_spec(submodule):
            return forking.import_module(submodule)
        names[name] = _drop_in(getattr(module, name), names["__name__"], name)
        return names[name]

    names.update(__all__=list(module.__all__), __getattr__=__getattr__, __dir__=module.__all__.copy)


def passing_through(module: ModuleType, own_name: str) -> Callable[[str], Any]:
    """The `__getattr__` of a drop-in that takes whatever it lacks from `module`, as it is."""

    def __getattr__(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(f"module {own_name!r} has no attribute {name!r}")
        return getattr(module, name)

    return __getattr__


def _drop_in(original: Any, module_name: str, name: str) -> Any:
    for replaced, replacement in REPLACEMENTS:
        if original is replaced:
            return replacement
    if isinstance(original, np.ufunc):
        return Ufunc(original)
    if not (callable(original) and has_version(original)):
        return original
    always = original in ALWAYS_ROUTED

    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        has_tensors = any(map(holds_tensor, args)) or any(map(holds_tensor, kwargs.values()))
        if not (has_tensors or makes_tensors()):
            return original(*args, **kwargs)
        if always or has_tensors:
            kwargs.pop("like", None)
            if not always and args and isinstance(foreign := args[0], Labelled):
                return foreign.__array_function__(original, (type(foreign),), args, kwargs)
            result = _HOOKS.__array_function__(original, (), args, kwargs)
            if always or type(result) is Tensor:
                return result
        else:
            result = original(*args, **kwargs)
        return as_tensors(result, (*args, *kwargs.values()))

    # Pickle stores a function as its name, and checks that the name leads back to it.
    function.__module__, function.__qualname__ = module_name, name
    function.stands_for = original  # type: ignore[attr-defined]
    return function


def as_tensors(result: Any, arguments: tuple[Any, ...]) -> Any:
    """`result`, with tensors for its new float and complex arrays.

    An argument or a view of one stays plain, so that writes to it still reach the original.
    """

    def convert(array: Any) -> Any:
        if type(array) is not np.ndarray or array.dtype.kind not in INEXACT:
            return array
        if not array.flags.writeable or not array.dtype.isnative:
            return array
        return array if _is_borrowed(array, arguments) else new_tensor(array)

    return nest.map_leaves(convert, result)


def _is_borrowed(array: Any, arguments: tuple[Any, ...]) -> bool:
    """Whether somebody else can write to `array`: it is an argument's memory, or a buffer's."""
    owner = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner is not None or any(
        array is argument or np.may_share_memory(array, argument)
        for argument in arguments
        if hasattr(type(argument), "__array__") and not isinstance(argument, (Tensor, np.generic))
    )


class Ufunc:
    """A ufunc that also takes lists of tensors."""

    def __init__(self, ufunc: np.ufunc) -> None:
        self._ufunc = ufunc
        self.__doc__ = ufunc.__doc__

    def __call__(self, *inputs: Any, **kwargs: Any) -> Any:
        ufunc = self._ufunc
        if (
            len(inputs) == ufunc.nin
            and type(inputs[0]) is Tensor
            and not kwargs
            and ufunc in UFUNCS
            and not current().tracer
        ):
            try:
                return UFUNCS[ufunc](*inputs)
            except ForeignOperand:
                return ufunc(*inputs)
        return self._call(ufunc, *inputs, **kwargs)

    def _call(self, method: Callable[..., Any], *inputs: Any, **kwargs: Any) -> Any:
        if not (holds_tensor(inputs) or makes_tensors()):
            return method(*inputs, **kwargs)
        # The second input of `at` and `reduceat` is an index, in which a tuple is no list.
        index = 1 if method.__name__ in ("at", "reduceat") else None
        arrays = [
            Tensor(x) if isinstance(x, (list, tuple)) and i != index and holds_tensor(x) else x
            for i, x in enumerate(inputs)
        ]
        return as_tensors(method(*arrays, **kwargs), (*inputs, *nest.leaves(kwargs)))

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(object.__getattribute__(self, "_ufunc"), name)
        if name in ("reduce", "accumulate", "reduceat", "outer", "at"):
            return functools.partial(self._call, attribute)
        return attribute

    def __repr__(self) -> str:
        return repr(self._ufunc)

    def __eq__(self, other: object) -> bool:
        return self._ufunc is getattr(other, "_ufunc", other)

    def __hash__(self) -> int:
        return hash(self._ufunc)

    def __reduce__(self) -> tuple[Any, ...]:
        return Ufunc, (self._ufunc,)
