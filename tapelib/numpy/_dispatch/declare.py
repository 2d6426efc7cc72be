"""Declaring tapelib's version of a NumPy function, and what happens to those that have none."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, Literal, NoReturn, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tapelib.core import conversions
from tapelib.core.causes import lacking_rule
from tapelib.core.elsewhere import plain_target_error
from tapelib.core.op import Array
from tapelib.core.opaque import HiddenValueError
from tapelib.core.operands import INEXACT, as_array, as_tensor, holds_tensor
from tapelib.core.overrides import FUNCTIONS, OPERATIONS, UnsupportedOption
from tapelib.core.tensor import Tensor
from tapelib.errors import InvalidValueError, NoRuleError
from tapelib.numpy._dispatch.layouts import like_numpys
from tapelib.ops.aliasing import writes
from tapelib.ops.declaring.table import Samples, enter
from tapelib.plumbing import nest

Implementation = TypeVar("Implementation", bound=Callable[..., Any])

# The default of a keyword for which None means something.
UNSET: Any = object()

# The functions whose results carry no derivative, and which therefore take any tensor.
DERIVATIVE_FREE: set[Any] = set()


def unsupported(option: str) -> NoReturn:
    """Give up on a call, before changing anything. NumPy takes over unless a tensor is tracked."""
    raise UnsupportedOption(option)


def composite(
    *functions: Any,
    samples: Samples,
    real_only: bool = False,
    asks_layout: bool | Literal["always"] = False,
) -> Callable[[Implementation], Implementation]:
    """Declare the version of NumPy `functions` for tensors: plain NumPy over other ops, no rules.

    The implementation has NumPy's signature. Any argument may be a Tensor, a plain array or a
    list of either, so it starts with `as_array`. If it has an `out` parameter it ignores that: the
    result is written there for it. `asks_layout` is for one whose steps would leave the result in
    another memory order than NumPy's do.
    """

    def declare(implementation: Implementation) -> Implementation:
        for function in functions:
            version: Callable[..., Any] = implementation
            if asks_layout:
                version = like_numpys(function, implementation, asks_layout == "always")
            FUNCTIONS[function] = _writing_to_out(version)
            enter(qualified_name(function), function, samples, real_only)
        return implementation

    return declare


def as_in_numpy(*functions: Any, samples: Samples, real_only: bool = False) -> None:
    """Declare `functions` by NumPy's own Python code, which converts none of their arguments."""

    def version_of(implementation: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: implementation(
            *map(tensor_if_held, args), **{name: tensor_if_held(x) for name, x in kwargs.items()}
        )

    for function in functions:
        composite(function, samples=samples, real_only=real_only)(version_of(function.__wrapped__))


def tensor_if_held(value: Any) -> Any:
    """A list with tensors in it as one Tensor. Plain data stays as it is, whatever its dtype."""
    return as_array(value) if holds_tensor(value) else value


def _writing_to_out(implementation: Callable[..., Any]) -> Callable[..., Any]:
    code = inspect.unwrap(implementation).__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    if "out" not in names:
        return implementation
    position = names.index("out") if "out" in names[: code.co_argcount] else sys.maxsize

    @functools.wraps(implementation)
    def with_out(*args: Any, **kwargs: Any) -> Any:
        result = implementation(*args, **kwargs)
        out = args[position] if position < len(args) else kwargs.get("out")
        return result if out is None else deliver(result, out)

    with_out.position_of_out = position  # type: ignore[attr-defined]
    return with_out


def deliver(result: Array, out: Array) -> Array:
    """Write `result` into the array that the caller gave as `out`, or each into its own."""
    if type(result) is tuple:
        return tuple(
            part if target is None else deliver(part, target)
            for part, target in zip(result, out, strict=True)
        )
    if np.shape(result) != out.shape:
        raise InvalidValueError(
            f"`out` has shape {out.shape}, but the result has shape {np.shape(result)}."
        )
    write(out, ..., result)
    return out


def write(target: Array, index: Any, value: Array) -> None:
    """`target[index] = value`, refused clearly if the target is plain and the value tracked."""
    if isinstance(target, Tensor):
        writes.setitem(target, index, value)
    else:
        target[index] = plain_for_writing(value)


def plain_for_writing(value: Array) -> Array:
    value = as_array(value)
    try:
        return value._convert(conversions.INTO_ARRAY) if isinstance(value, Tensor) else value
    except HiddenValueError:
        raise plain_target_error() from None


def holds_tracked(value: Any) -> bool:
    """Whether `value` is a tracked Tensor, or a nest with one."""
    tensors = (leaf for leaf in nest.leaves(value) if isinstance(leaf, Tensor))
    return any(conversions.is_tracked(tensor._read()._key) for tensor in tensors)


def without_rule(function: Any, args: Any, kwargs: dict[str, Any], option: str = "") -> Any:
    """Let NumPy compute `function`, provided that no derivative is lost by it."""
    if holds_tracked((args, kwargs)):
        name = qualified_name(function)
        raise NoRuleError(
            f"{name}{option} has no derivative rule, and got a tracked Tensor. {lacking_rule(name)}"
        )
    return on_values(function, args, kwargs)


def on_values(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `function` on the values of the tensors. Float results become untracked tensors."""
    outs = [out for out in nest.leaves(kwargs.get("out")) if isinstance(out, Tensor)]
    scratch = {id(out): np.array(out._peek()) for out in outs}
    plain_args, plain_kwargs = nest.map_leaves(_read_only_value, (args, kwargs))
    if outs:
        plain_kwargs["out"] = nest.map_leaves(lambda out: scratch.get(id(out), out), kwargs["out"])
    result = function(*plain_args, **plain_kwargs)
    for out in outs:
        writes.setitem(out, ..., scratch[id(out)])
    written = nest.leaves(plain_kwargs.get("out"))
    given = dict(zip(map(id, written), nest.leaves(kwargs.get("out")), strict=True))
    return nest.map_leaves(lambda leaf: given.get(id(leaf), tensor_if_inexact(leaf)), result)


def _read_only_value(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    # If the function tries to write to it, NumPy raises, where a copy would swallow the write.
    value = leaf._peek()
    if isinstance(value, np.ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def derivative_free(*functions: Any, by: Callable[[Any, Any, Any], Any] = on_values) -> None:
    """Declare functions that give indices, counts, flags or text, for tracked tensors too.

    `by(function, args, kwargs)` makes the call.
    """
    for function in functions:
        DERIVATIVE_FREE.add(function)
        FUNCTIONS[function] = lambda *args, _function=function, **kwargs: by(
            _function, args, kwargs
        )


def tensor_if_inexact(value: Any) -> Any:
    """Floats become tensors, so that tracked values can be written into them later."""
    plain = type(value) is np.ndarray or isinstance(value, np.generic)
    return as_tensor(value) if plain and value.dtype.kind in INEXACT else value


def qualified_name(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, np.ufunc):
        return f"{qualified_name(owner)}.{function.__name__}"
    module = getattr(function, "__module__", None)
    if module is None and getattr(np, function.__name__, None) is function:
        module = "numpy"
    return f"{module}.{function.__name__}" if module else str(function.__name__)


def axes_of(axis: Any, ndim: int) -> tuple[int, ...]:
    """`axis` as a tuple of non-negative numbers. None means all."""
    if axis is None:
        return tuple(range(ndim))
    if type(axis) is int and -ndim <= axis < ndim:
        return (axis % ndim,)
    return normalize_axis_tuple(axis, ndim)


def blank(shape: tuple[int, ...]) -> Any:
    """An array that has a shape but no data. NumPy can work out shapes and errors on it."""
    return np.empty(shape, "V0")


OPERATIONS.without_rule = without_rule
