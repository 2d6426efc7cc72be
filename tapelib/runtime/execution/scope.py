"""The scope: all that the `with` blocks around an op say about where and how it runs."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

from tapelib.core.chain import CURRENT, Handler, current
from tapelib.core.devices import Lease
from tapelib.errors import StateError
from tapelib.plumbing.contexts import context_variable, run_with

if TYPE_CHECKING:
    from tapelib.runtime.context import Context
    from tapelib.runtime.devices.device import CustomDevice
    from tapelib.runtime.execution.cancellation import CancellationManager

Result = TypeVar("Result")


class Scope(NamedTuple):
    context: Context
    # None runs ops at once, in the calling thread.
    executor: Any = None
    policy: str = "silent"
    device: CustomDevice | None = None
    cancellation: CancellationManager | None = None
    # Set in a backward pass, whose ops run where their operands are. It may have an executor for
    # each device, so that they work side by side.
    lanes: dict[CustomDevice, Any] | None = None
    # On a component of a parallel device: the team, and this component's number in it.
    member: tuple[Any, int] | None = None
    step_id: Any = None
    # Set while this is the scope of some thread or task.
    lease: Lease | None = None

    @property
    def is_plain(self) -> bool:
        """Whether an op on ordinary tensors runs as it would without the runtime."""
        return not (self.executor or self.device or self.cancellation or self.lanes)

    def executor_for(self, device: CustomDevice, is_quick: bool) -> Any:
        """Who is to do some work on a device, or None for this thread, now."""
        if self.lanes:
            return None if is_quick else self.lanes.get(device)
        return self.executor

    def leased(self) -> Scope:
        return self if self.lease else self._replace(lease=Lease())

    def run(self, function: Callable[..., Result], *args: Any) -> Result:
        return run_with(SCOPE, self.leased(), function, *args)


# None if this thread has not said where and how its ops are to run.
SCOPE: contextvars.ContextVar[Scope | None] = context_variable("tapelib.scope", None)
# That of the default context, and then of each that is entered. A thread starts with the last.
AMBIENT: list[Scope] = []


def current_scope() -> Scope:
    return SCOPE.get() or AMBIENT[-1]


class NoShortCuts(Handler):
    """Does nothing. With it in the chain no recorder is alone, so every op reaches `dispatch`."""


# For each block that is open in this thread: who opened it, the scope outside, and its handler.
_OPEN: contextvars.ContextVar[tuple[tuple[Any, Scope | None, Handler], ...]] = context_variable(
    "tapelib.open_scopes", ()
)


class Scoped:
    """A context manager that changes the scope. It can be nested, and used by several threads."""

    def _inside(self, outside: Scope) -> Scope:
        raise NotImplementedError

    def __enter__(self) -> Self:
        inside, handler = self._inside(current_scope()), NoShortCuts()
        blocks, outside = _OPEN.get(), SCOPE.get()
        try:
            _OPEN.set((*blocks, (self, outside, handler)))
            SCOPE.set(inside.leased())
            if not inside.is_plain:
                CURRENT.set(current().extended([handler]))
        except BaseException:
            # After Ctrl-C at this point, `__exit__` would not be called.
            _restore(blocks, outside, handler)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        blocks = _OPEN.get()
        if not blocks or blocks[-1][0] is not self:
            raise StateError(
                "The blocks of devices, executors and contexts must end in the thread that began "
                "them, innermost first."
            )
        _, outside, handler = blocks[-1]
        try:
            _restore(blocks[:-1], outside, handler)
        except BaseException:
            _restore(blocks[:-1], outside, handler)
            raise


def _restore(blocks: Any, outside: Scope | None, handler: Handler) -> None:
    _OPEN.set(blocks)
    SCOPE.set(outside)
    CURRENT.set(current().without(handler))


class Changed(Scoped):
    def __init__(self, **changes: Any) -> None:
        self._changes = changes

    def _inside(self, outside: Scope) -> Scope:
        return outside._replace(**self._changes)
