"""A thread that runs jobs in order, and the futures that it fills."""

import collections
import contextlib
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from types import TracebackType
from typing import Any, NamedTuple, NoReturn

from tapelib.core.devices import THIS_THREAD
from tapelib.monitoring import QUEUE_DEPTH
from tapelib.plumbing import forking
from tapelib.runtime.execution import cancellation
from tapelib.runtime.execution.cancellation import CancellationManager, cancelled, wait_for
from tapelib.runtime.execution.scope import Scope, current_scope

# An idle thread ends after this many seconds, so that a worker which nobody closes leaks nothing.
_PATIENCE = 0.5

_counting = forking.new_lock()


class Failure:
    """What a future holds in place of a result. One error may fail many, and be raised often."""

    def __init__(self, error: BaseException) -> None:
        self.error, self.reported = error, False
        self._traceback: TracebackType | None = error.__traceback__

    def report(self) -> NoReturn:
        self.reported = True
        raise self.error.with_traceback(self._traceback)


def new_future() -> Future[Any]:
    future = Future[Any]()
    future._condition = threading.Condition(forking.new_lock())
    return future


def settle(future: Future[Any], outcome: Any) -> None:
    """The first outcome stands: a job may be cancelled just as it ends."""
    with contextlib.suppress(InvalidStateError):
        future.set_result(outcome)


def result_of(future: Future[Any]) -> Any:
    wait_for(future)
    outcome = future.result()
    return outcome.report() if type(outcome) is Failure else outcome


class _Job(NamedTuple):
    # It carries np.errstate, the scope and the recorders over to the thread.
    context: contextvars.Context
    work: Callable[[], Any]
    future: Future[Any]
    # Cancelled if the job is abandoned, which ends a loop that it is running.
    interest: CancellationManager


class Worker:
    """Unlike a ThreadPoolExecutor, it uses a daemon thread: no job keeps Python from exiting."""

    def __init__(self, name: str, limit: int = 0) -> None:
        self._name, self._limit = name, limit
        self._reset()
        forking.reset_in_child(self, Worker._fail_jobs)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        # A job stays here while it runs.
        self._jobs: collections.deque[_Job] = collections.deque()
        self._thread: threading.Thread | None = None
        self._retiring = False
        self._interest = CancellationManager()

    def _fail_jobs(self) -> None:
        """After a fork the thread is gone, so they would never end."""
        jobs = self._jobs
        self._reset()
        QUEUE_DEPTH.cell().value = 0
        for job in jobs:
            error = RuntimeError("This op was pending when the process forked.")
            settle(job.future, Failure(error))

    def submit(self, work: Callable[[], Any], future: Future[Any]) -> None:
        """Fill the future with what `work` returns, or with a `Failure`."""
        job = _Job(contextvars.copy_context(), work, future, self._interest)
        with self._changed:
            if 0 < self._limit <= len(self._jobs):
                self._wait_until(lambda: len(self._jobs) < self._limit)
            self._jobs.append(job)
            _count(1)
            self._retiring = False
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                # On free-threaded Python it would keep this context, and so a tape, for good.
                contextvars.Context().run(self._thread.start)
            self._changed.notify_all()

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        manager, withdraw = current_scope().cancellation, cancellation.on_cancel(self._wake)
        try:
            while not condition():
                if manager is not None:
                    manager.check()
                self._changed.wait(cancellation.LONGEST_SLEEP)
        finally:
            withdraw()

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._retiring, _PATIENCE)
                if not self._jobs:
                    self._thread = None
                    return
            _run(self._jobs[0])
            with self._changed:
                done = self._jobs.popleft()
                _count(-1)
                self._changed.notify_all()
            # Its arrays may have finalizers, which must not run under the lock.
            del done

    def wait(self) -> None:
        """For the jobs that have been submitted so far."""
        with self._changed:
            if self._jobs and threading.current_thread() is not self._thread:
                last = self._jobs[-1].future
                # From the right, where it is found at once unless others have submitted since.
                self._wait_until(lambda: all(j.future is not last for j in reversed(self._jobs)))

    def finish(self, error: BaseException | None = None) -> None:
        """Wait for the jobs and end the thread; the next job starts another.

        Ctrl-C, whether it is `error` or comes meanwhile, abandons the jobs instead.
        """
        try:
            if error is None or isinstance(error, Exception):
                Scope(current_scope().context).run(self.wait)
                error = None
        except BaseException as interruption:
            error = interruption
            raise
        finally:
            if error is not None:
                self._abandon()
        self._retire()

    def _abandon(self) -> None:
        with self._changed:
            # The first may be running. The others give way to jobs that do nothing.
            jobs = list(self._jobs)
            self._jobs = collections.deque(job._replace(work=tuple) for job in jobs)
            interest, self._interest = self._interest, CancellationManager()
        for job in jobs:
            settle(job.future, Failure(cancelled()))
        interest.start_cancel()

    def _retire(self) -> None:
        with self._changed:
            thread = None if self._jobs else self._thread
            self._retiring = True
            self._changed.notify_all()
        while thread is not None and thread.is_alive() and self._retiring:
            thread.join(0.05)


def _run(job: _Job) -> None:
    THIS_THREAD.cancellation = job.interest
    try:
        settle(job.future, job.context.run(job.work))
    except BaseException as error:
        settle(job.future, Failure(error))


def _count(change: int) -> None:
    with _counting:
        QUEUE_DEPTH.cell().value += change
