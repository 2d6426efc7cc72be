"""Declaring tapelib's version of a SciPy function."""

import functools
import inspect
import operator
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tapelib.core.causes import lacking_rule
from tapelib.core.chain import current
from tapelib.core.elsewhere import call_anyway
from tapelib.core.opaque import HiddenValueError
from tapelib.core.operands import holds_tensor
from tapelib.core.overrides import UnsupportedOption, load
from tapelib.errors import NoRuleError
from tapelib.following import tables
from tapelib.numpy._dispatch.declare import without_rule
from tapelib.numpy._dispatch.namespace import passing_through
from tapelib.ops.declaring.table import Samples, enter
from tapelib.plumbing.wrappers import wraps

Function = Callable[..., Any]

# By SciPy's module and then by name: what its drop-in has of its own.
VERSIONS: defaultdict[ModuleType, dict[str, Any]] = defaultdict(dict)


def has_tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(map(holds_tensor, args)) or any(map(holds_tensor, kwargs.values()))


def version_named(full_name: str) -> Any:
    """What a pickle finds it by."""
    return operator.attrgetter(full_name.removeprefix("scipy."))(load("scipy"))


def for_tensors(full_name: str, original: Function, implementation: Function) -> Function:
    """SciPy's function, with `implementation` in its place when there is a tensor in the call."""

    @wraps(original, version_named, full_name)
    def function(*args: Any, **kwargs: Any) -> Any:
        if not has_tensors(args, kwargs):
            return original(*args, **kwargs)
        if (monitor := current().monitor) is not None and monitor.wants(original):
            run = functools.partial(function, *args, **kwargs)
            return monitor.run_function(original, run, args, kwargs)
        try:
            try:
                return implementation(*args, **kwargs)
            except UnsupportedOption as unsupported:
                option = f" with {unsupported}"
            return without_rule(original, args, kwargs, option)
        except HiddenValueError as error:
            return call_anyway(function, args, kwargs, error)

    return function


def version_of(
    module: ModuleType, *, samples: Samples, real_only: bool = False
) -> Callable[[Function], Function]:
    """Like `composite`, for the function in SciPy's `module` with the implementation's name."""

    def declare(implementation: Function) -> Function:
        name = implementation.__name__
        full_name = f"{module.__name__}.{name}"
        function = for_tensors(full_name, getattr(module, name), implementation)
        VERSIONS[module][name] = tables.VERSIONS[getattr(module, name)] = function
        enter(full_name, function, samples, real_only)
        return function

    return declare


def publish(module: ModuleType, names: dict[str, Any]) -> Callable[[str], Any]:
    """Fill the globals of the drop-in for `module` with its versions. Gives its `__getattr__`."""
    names.update(VERSIONS[module], __all__=sorted(VERSIONS[module]))
    return passing_through(module, names["__name__"])


def stock(*originals: Any) -> Callable[[Function], Function]:
    """Have followed code run this in place of those, if a derivative is at stake in the call."""

    def declare(implementation: Function) -> Function:
        for original in originals:
            tables.VERSIONS[original] = _naming_options(original, implementation)
        return implementation

    return declare


def _naming_options(original: Any, implementation: Function) -> Function:
    def version(*args: Any, **kwargs: Any) -> Any:
        try:
            return implementation(*args, **kwargs)
        except UnsupportedOption as option:
            raise refusal(f"{original.__qualname__} with {option}") from None

    return version


def refusal(what: str) -> NoRuleError:
    return NoRuleError(f"SciPy's {what} has no derivative rule. {lacking_rule(what)}")


def no_rule(function: str, argument: str) -> NoRuleError:
    return NoRuleError(
        f"{function} has no derivative rule for {argument}, and got a tracked Tensor there. Use "
        "tl.stop_gradient on that argument if it is meant to be constant, or give the function a "
        "rule with tl.primitive."
    )


def unwrapped(module: ModuleType, name: str) -> Any:
    """With SCIPY_ARRAY_API=1 a ufunc's name is bound to a Python function around it."""
    return inspect.unwrap(getattr(module, name))
