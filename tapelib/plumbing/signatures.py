"""The types with which a transformed function keeps what is known of the original."""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# A function that is differentiated by its first argument. That one has no type, since the caller
# may give a number or an ndarray where the function gets a Tensor. The others pass through.
ByFirst: TypeAlias = Callable[Concatenate[Any, Arguments], Result]
