"""One call of a solver, whose callbacks are traced if they must be or if that pays."""

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

import numpy as np

from tapelib.core.chain import current
from tapelib.core.op import Array
from tapelib.core.opaque import NeedsPython
from tapelib.core.operands import is_numeric
from tapelib.core.overrides import NotAnOperand, UnsupportedOption
from tapelib.core.tensor import Tensor
from tapelib.errors import ConversionError, StateError
from tapelib.following.reachable import reachable
from tapelib.following.stakes import is_at_stake, resolved
from tapelib.following.tables import PREPARERS, Arguments, Keywords, Prepared
from tapelib.plumbing import nest
from tapelib.plumbing.frames import user_line
from tapelib.scipy._declare import Function, refusal
from tapelib.scipy._solving.pure import Callback
from tapelib.scipy._solving.tracing import traced
from tapelib.scipy._solving.watching import Watched
from tapelib.scipy._values import is_concrete, on_values
from tapelib.transforms.forward import jvp


def _arrays_within(roots: Any) -> Any:
    return (x for x in reachable(roots) if isinstance(x, (Tensor, np.ndarray, nest.Wrapper)))


def reaches_stakes(roots: Any) -> bool:
    """Whether a derivative may be at stake in them, or in what their functions can read."""
    return bool(current().handlers) and any(map(is_at_stake, _arrays_within(roots)))


def solver(*originals: Any) -> Callable[[Function], Function]:
    """Declare `version(solve, *args)`, for the calls that reach a tensor which is at stake."""

    def declare(version: Function) -> Function:
        def prepare(original: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
            if not reaches_stakes((args, kwargs)):
                return None
            if (journal := current().journal) is not None:
                journal.use([x for x in nest.leaves((args, kwargs)) if not callable(x)])
                journal.look_into_nest((args, kwargs))
            return functools.partial(run, original, resolved(args), resolved(kwargs))

        def run(original: Any, args: Arguments, kwargs: Keywords) -> Any:
            with Solve(original, args, kwargs) as solve:
                return version(solve, *args, **kwargs)

        PREPARERS.update(dict.fromkeys(originals, prepare))
        return version

    return declare


def needs_values(what: str) -> NeedsPython:
    """A traced function then runs as Python. Under `vmap` it is an error."""
    return NeedsPython(f"{what} cannot be traced or batched.\n  {user_line()}")


class Solve:
    """It is hidden if its arguments reach a traced or batched value."""

    def __init__(self, original: Any, *arguments: Any) -> None:
        self.original, self.name, self._arguments = original, original.__name__, arguments
        self.is_hidden = current().tracer is not None or (
            current().interceptor is not None
            and not is_concrete(resolved(list(_arrays_within(arguments))))
        )
        self._watched: Watched | None = None
        # The first guess, if the solver takes one.
        self.start: Any = None

    def __enter__(self) -> Self:
        if (journal := current().journal) is not None:
            # If the solver fails in a graph, only the function knows what it makes of that.
            journal.root().catches = True
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if self._watched is not None:
            self._watched.finish()
        if kind is UnsupportedOption:
            raise refusal(f"{self.name} with {error}") from None

    @property
    def watched(self) -> Watched:
        """Ask for it before the solver runs, since it notes the state that callbacks start from."""
        if self._watched is None:
            self._watched = Watched(
                self.name, current().active_recorders(), *nest.leaves(self._arguments)
            )
        return self._watched

    def traced(self, function: Any, origin: Any, *example: Array) -> Callback | None:
        """None if it has to be watched instead."""
        if not self.is_hidden:
            # Whatever the error, the function will raise it again if that is not due to tracing.
            with contextlib.suppress(Exception):
                return None if current().monitor else traced(function, origin, *example)
            return None
        try:
            return traced(function, origin, *example, must=True)
        except (ConversionError, NotAnOperand, StateError) as error:
            raise needs_values(f"The callback of {self.name}") from error

    def callback(self, function: Any, unknowns: Collection[int], *example: Array) -> Callback:
        """For one that a rule calls only a few times, and near the example."""
        found = self.traced(function, None, *example) if self.is_hidden else None
        return found or self.watched.callback(function, unknowns, *example)

    def run(self, routine: Any, functions: Sequence[Any], example: Array, *others: Any) -> Any:
        """`routine(functions, *others)` on values. Each function takes an array like `example`.

        In a graph or a batch the result has None in place of all but its numbers.
        """
        if not self.is_hidden:
            plain = [f and self.watched.plain(f, [0]) for f in functions]
            return on_values(functools.partial(routine, plain), *others)
        callbacks = [f and self.traced(f, None, example) for f in functions]
        pures, dtype = [c and c.function for c in callbacks], example.dtype

        def for_scipy(pure: Any, operands: Any) -> Any:
            def changed(x: Array, step: Array, *operands: Array) -> Array:
                return jvp(lambda x: pure(x, *operands), (x,), (step,))[1]

            value = pure.on_values(*operands)
            change = pure.derived("complex step", changed).on_values(*operands)

            def function(x: Any) -> Array:
                x = np.reshape(x, example.shape)[()]
                if x.dtype.kind == "c" != dtype.kind:
                    return value(x.real) + 1j * change(x.real, x.imag)
                return value(x.astype(dtype))

            return function

        def with_numbers(operands: Any, *others: Any) -> Any:
            plain = [pure and for_scipy(pure, xs) for pure, xs in zip(pures, operands, strict=True)]
            with np.errstate(all="ignore"):
                found = routine(plain, *others)
            return nest.map_leaves(lambda x: x if is_numeric(x) else None, found)

        return on_values(with_numbers, [c and list(c.operands) for c in callbacks], *others)
