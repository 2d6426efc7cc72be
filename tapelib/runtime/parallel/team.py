"""One job on each component of a parallel device, and how those jobs meet and fail together."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tapelib.core.chain import current
from tapelib.core.devices import THIS_THREAD
from tapelib.errors import CancelledError, StateError
from tapelib.plumbing import forking
from tapelib.plumbing.frames import note_lines, user_lines
from tapelib.runtime.devices.device import CustomDevice
from tapelib.runtime.execution.cancellation import CancellationManager, wait_for
from tapelib.runtime.execution.scope import Scope, current_scope
from tapelib.runtime.execution.worker import Failure, Worker, new_future, result_of, settle
from tapelib.runtime.parallel.shared_writes import SharedWrites


class Team:
    def __init__(self, owner: Any, components: Sequence[CustomDevice], step_id: Any) -> None:
        self.outside, self.chain, self._lines = current_scope(), current(), user_lines()
        self.owner, self.components, self._step_id = owner, components, step_id
        self.futures = [new_future() for _ in components]
        self.failure: Failure | None = None
        self.writes = SharedWrites()
        self._manager = CancellationManager(self.outside.cancellation)
        self._lock = forking.new_lock()
        # The collective that some members are waiting in: what each has brought, and its result.
        self._brought: dict[int, tuple[str, Any]] = {}
        self._meeting = new_future()
        self._one_has_ended = False

    def start(self, workers: Sequence[Worker], jobs: Sequence[Callable[[], Any]]) -> None:
        try:
            for number, (worker, job) in enumerate(zip(workers, jobs, strict=False)):
                worker.submit(functools.partial(self._run, number, job), self.futures[number])
        except BaseException:
            self._manager.start_cancel()
            raise

    def _run(self, number: int, job: Callable[[], Any]) -> Any:
        THIS_THREAD.is_one_core = True
        scope = Scope(
            self.outside.context,
            device=self.components[number],
            cancellation=self._manager,
            member=(self, number),
            step_id=self._step_id,
        )
        try:
            self._manager.check()
            return scope.run(job)
        except BaseException as error:
            with self._lock:
                if self.failure is None or (
                    isinstance(self.failure.error, CancelledError)
                    and not isinstance(error, CancelledError)
                ):
                    self.failure = Failure(note_lines(error, self._lines))
            self._manager.start_cancel()
            return self.failure
        finally:
            self._leave()

    def join(self) -> list[Any]:
        """Every job's result. Even after a failure or a cancellation, it waits for them all."""
        try:
            for future in self.futures:
                Scope(self.outside.context).run(wait_for, future)
        except BaseException:
            self._manager.start_cancel()
            raise
        if self.failure is not None:
            self.failure.report()
        return list(map(result_of, self.futures))

    def meet(self, number: int, kind: str, value: Any, combine: Callable[[list[Any]], Any]) -> Any:
        """Wait until all have brought a value. The last to come calls `combine`, for all."""
        with self._lock:
            if self._one_has_ended or any(kind != other for other, _ in self._brought.values()):
                self._manager.check()
                raise _mismatch()
            self._brought[number], meeting = (kind, value), self._meeting
            values = None
            if len(self._brought) == len(self.components):
                values = [self._brought[member][1] for member in sorted(self._brought)]
                self._brought, self._meeting = {}, new_future()
        if values is not None:
            meeting.set_result(combine(values))
        return result_of(meeting)

    def _leave(self) -> None:
        with self._lock:
            self._one_has_ended = True
            if self._brought and not self._manager.is_cancelled:
                settle(self._meeting, Failure(_mismatch()))


def _mismatch() -> StateError:
    return StateError(
        "The components did not all call the same collectives in the same order, so some would "
        "wait for ever. Move all_reduce and all_gather out of any branch on the data."
    )
