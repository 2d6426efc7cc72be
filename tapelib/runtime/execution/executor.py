"""`Executor`: running ops at once, or in order on a thread while the program goes on."""

import operator
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, cast

from tapelib.core.devices import THIS_THREAD
from tapelib.errors import InvalidValueError, StateError
from tapelib.plumbing.frames import note_lines, user_lines
from tapelib.runtime.execution.cancellation import cancelled, on_cancel
from tapelib.runtime.execution.scope import Scope, Scoped, current_scope
from tapelib.runtime.execution.worker import Failure, Worker, new_future, settle


def checked_limit(limit: int) -> int:
    if operator.index(limit) < 0:
        raise InvalidValueError(f"in_flight_limit must be 0, for no limit, or more, not {limit}.")
    return operator.index(limit)


class _Era:
    """The ops between two calls of `clear_error`."""

    failure: Failure | None = None


class Executor(Scoped):
    """Runs the ops that the current thread issues in its `with` block, in order.

    If `asynchronous`, an op returns a pending tensor at once, and reading that waits for it. With
    `in_flight_limit` ops unfinished, the next waits its turn. An op that fails discards those
    behind it: their results, new ops and `wait` raise its error until `clear_error`. The end of
    the block waits for the ops, and raises an error that has not been raised yet.

    >>> with tl.runtime.Executor(asynchronous=True):
    ...     y = np.linalg.inv(tl.constant([[2.0]]))
    ...     print(y.shape)
    (1, 1)
    >>> y.item()
    0.5
    """

    def __init__(self, asynchronous: bool = False, in_flight_limit: int = 0) -> None:
        self._asynchronous = bool(asynchronous)
        self._worker = Worker("tapelib executor", checked_limit(in_flight_limit))
        self._era = _Era()
        self._closed = False

    def _inside(self, outside: Scope) -> Scope:
        self._refuse_if_closed()
        return outside._replace(executor=self if self._asynchronous else None)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        super().__exit__(kind, error, traceback)
        self._finish(error)

    def _finish(self, error: BaseException | None) -> None:
        """At the end of a block, which `error` may be leaving."""
        self._worker.finish(error)
        if error is None and (failure := self._era.failure) is not None and not failure.reported:
            failure.report()

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise StateError("This executor is closed. Create another.")

    def _submit(self, work: Callable[[], Any]) -> Future[Any]:
        self._refuse_if_closed()
        self._report()
        scope, future, lines = current_scope(), new_future(), user_lines()
        scope.context._executors.add(self)
        era, manager = self._era, scope.cancellation

        def run() -> Any:
            # An op is discarded even if the error is cleared before its turn comes.
            if era.failure is None:
                try:
                    if manager is not None:
                        manager.check()
                    return work()
                except BaseException as error:
                    # Ctrl-C has been raised in the program already, and the executor goes on.
                    if cast(Any, THIS_THREAD.cancellation).is_cancelled:
                        raise
                    # A cancelled op has its failure already, and that may have been reported.
                    own = future.result() if future.done() else None
                    era.failure = own or Failure(note_lines(error, lines))
            return era.failure

        if manager is not None:
            manager.check()
            withdraw = on_cancel(lambda: settle(future, Failure(note_lines(cancelled(), lines))))
            future.add_done_callback(withdraw)
        self._worker.submit(run, future)
        return future

    def _report(self) -> None:
        if (failure := self._era.failure) is not None:
            failure.report()

    def wait(self) -> None:
        """Wait for the ops issued so far, and raise the error of one that has failed."""
        self._worker.wait()
        self._report()

    def clear_error(self) -> None:
        """Accept ops again. The results of those that failed or were discarded still raise."""
        if self._era.failure is not None:
            self._era = _Era()

    def close(self) -> None:
        """Wait for the ops, as the end of a block does, and accept no more."""
        self._closed = True
        self._finish(None)
