"""The functions that transforms and decorators return, and how they get to another process.

A closure cannot be pickled, and cloudpickle would copy tapelib's own state along with one. So a
wrapper is sent as the call that made it, and arrives without what it had cached.
"""

import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

# A function, and the arguments for which it returns the wrapper.
Recipe = tuple[Callable[..., Any], tuple[Any, ...]]


class Remade:
    """Pickles by name if it has taken its function's name in a module, or else by `_recipe`."""

    _recipe: Recipe
    __qualname__: str

    def __reduce__(self) -> Any:
        if _bearer_of_name(self) is not self:
            # As its state, the recipe may lead back to it, as that of a recursive function does.
            return _blank, (type(self),), self._recipe
        if self.__module__ not in ("__main__", "__mp_main__"):
            return self.__qualname__
        return _blank, (type(self),), self._recipe_in_script

    @functools.cached_property
    def _recipe_in_script(self) -> Callable[[], Recipe]:
        """The recipe as a function of the main script, which each pickler treats in its own way.

        pickle sends its name, for a worker that has run the script too. cloudpickle, whose workers
        have not, sends its contents.
        """
        recipe = self._recipe
        function = lambda: recipe  # noqa: E731
        function.__module__ = self.__module__
        function.__qualname__ = f"{self.__qualname__}._recipe_in_script"
        return function

    def __setstate__(self, recipe: Any) -> None:
        make, arguments = recipe() if callable(recipe) else recipe
        made = make(*arguments)
        # The worker's own keeps its caches from one task to the next.
        own = _bearer_of_name(made)
        self._become(own if getattr(own, "_recipe", (None, None))[1] is arguments else made)

    def _become(self, other: Any) -> None:
        vars(self).update(vars(other))


def _blank(kind: Any) -> Any:
    return kind.__new__(kind, print)


def _bearer_of_name(function: Any) -> Any:
    try:
        return operator.attrgetter(function.__qualname__)(sys.modules[function.__module__])
    except (AttributeError, KeyError):
        return None


class Wrapper(Remade, functools.partial[Any]):
    """Call it like a function, as a method too. Being a `partial`, it adds no Python frame."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<{self.func.__name__} of {self._recipe[1][0]!r}>"

    def __deepcopy__(self, memo: Any) -> "Wrapper":
        return self

    def _become(self, other: Any) -> None:
        functools.partial.__setstate__(self, (other.func, (), {}, vars(other).copy()))  # type: ignore[attr-defined]


def wraps(f: Any, made_by: Callable[..., Any], *arguments: Any) -> Callable[[Any], Any]:
    """`functools.wraps(f)`, for the closure that `made_by(*arguments)` is about to return."""

    def decorate(closure: Callable[..., Any]) -> Wrapper:
        wrapper = Wrapper(closure)
        # Not every `f` has a name to give it.
        vars(wrapper).update(_recipe=(made_by, arguments), __name__=closure.__name__)
        return functools.update_wrapper(wrapper, f, updated=())  # type: ignore[return-value]

    return decorate
