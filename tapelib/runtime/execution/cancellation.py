"""Cancelling work, and waits that end when it is cancelled."""

import contextlib
import itertools
import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from tapelib.errors import CancelledError, InvalidValueError
from tapelib.plumbing import forking
from tapelib.plumbing.weak import WeakKeys
from tapelib.runtime.execution.scope import Scope, Scoped, current_scope

# In seconds. A thread sleeps through a Ctrl-C that comes just as it begins to wait for a lock, and
# on Windows through any.
LONGEST_SLEEP = 0.1


class CancellationManager(Scoped):
    """Cancels the ops that are issued in its `with` block, and the managers made with it as parent.

    An op that has not started, or is waiting, fails with `errors.CancelledError`, and so does a
    loop in a traced function. A NumPy kernel that has started runs to its end.

    >>> manager = tl.runtime.CancellationManager()
    >>> manager.start_cancel()
    >>> with manager:
    ...     tl.constant(1.0) + 1
    Traceback (most recent call last):
    tapelib.errors.CancelledError: The work was cancelled.
    """

    def __init__(self, parent: "CancellationManager | None" = None) -> None:
        self._lock = forking.new_lock()
        self._new_token = itertools.count().__next__
        self._callbacks: dict[int, Callable[[], Any]] = {}
        self._children: WeakKeys[CancellationManager, None] = WeakKeys()
        # The thread that cancelled, and whether it has called everybody.
        self._canceller: int | None = None
        self._told_all = threading.Event()
        # A parent holds its children weakly, so each must keep the links above it alive.
        self._parents: list[CancellationManager] = []
        if parent is not None:
            parent._adopt(self)

    def _adopt(self, child: "CancellationManager") -> None:
        child._parents.append(self)
        with self._lock:
            self._children.add(child)
        if self.is_cancelled:
            child.start_cancel()

    def _inside(self, outside: Scope) -> Scope:
        if outside.cancellation in (None, self):
            return outside._replace(cancellation=self)
        either = CancellationManager(outside.cancellation)
        self._adopt(either)
        return outside._replace(cancellation=either)

    @property
    def is_cancelled(self) -> bool:
        """Whether `start_cancel` has been called."""
        return self._canceller is not None

    def check(self) -> None:
        """Raise `CancelledError` if cancelled. For long work of your own."""
        if self._canceller is not None:
            raise cancelled()

    def start_cancel(self) -> None:
        """Cancel for good. Each callback runs once, in this thread, and a second call does nothing.

        If callbacks raise, all still run, and the first error is raised afterwards.
        """
        with self._lock:
            if self.is_cancelled:
                return
            self._canceller = threading.get_ident()
            calls = [*self._callbacks.values(), *[child.start_cancel for child in self._children]]
        errors = []
        for call in calls:
            try:
                call()
            except BaseException as error:
                errors.append(error)
        self._callbacks = {}
        self._told_all.set()
        if errors:
            raise errors[0]

    def new_token(self) -> int:
        """A token under which to register one callback."""
        return self._new_token()

    def register_callback(self, token: int, callback: Callable[[], Any]) -> bool:
        """Have `callback()` called on cancellation. False, with no call, if that has begun."""
        with self._lock:
            if self.is_cancelled:
                return False
            if token in self._callbacks:
                raise InvalidValueError("This token has a callback already. Use new_token().")
            self._callbacks[token] = callback
            return True

    def try_deregister_callback(self, token: int) -> bool:
        """True if the callback will never run. False, at once, if cancellation has begun."""
        with self._lock:
            if self.is_cancelled:
                return False
            self._callbacks.pop(token, None)
            return True

    def deregister_callback(self, token: int) -> bool:
        """True if the callback will never run. Otherwise waits until it has, and gives False."""
        if self.try_deregister_callback(token):
            return True
        # A callback that deregisters must not wait for itself.
        if self._canceller != threading.get_ident():
            self._told_all.wait()
        return False


def cancelled() -> CancelledError:
    return CancelledError("The work was cancelled.")


def on_cancel(callback: Callable[[], Any]) -> Callable[..., Any]:
    """Call back if the scope's work is, or has been, cancelled. Calling the result ends that."""
    manager = current_scope().cancellation
    if manager is None:
        return lambda *_: None
    token = manager.new_token()
    if not manager.register_callback(token, callback):
        callback()
    return lambda *_: manager.try_deregister_callback(token)


def wait_for(future: Future[Any], seconds: float = math.inf) -> bool:
    """True once the future is done, and False after so long. Raises if the scope is cancelled."""
    if future.done():
        return True
    # Unlike an Event, it has no lock that a fork could leave held.
    woken, end = queue.SimpleQueue[Any](), time.monotonic() + seconds
    future.add_done_callback(woken.put)
    withdraw = on_cancel(lambda: woken.put(None))
    try:
        while (left := end - time.monotonic()) > 0:
            with contextlib.suppress(queue.Empty):
                woken.get(timeout=min(left, LONGEST_SLEEP))
                if not future.done():
                    raise cancelled()
                break
    finally:
        withdraw()
    return future.done()
