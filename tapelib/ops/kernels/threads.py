"""How many threads large work may use, and sharing it out among them."""

import collections
import contextvars
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable

from tapelib.core.devices import THIS_THREAD
from tapelib.plumbing import forking

# Held by the thread that has the workers. Any other does its work by itself, so a program that
# has threads of its own does not end up with their number squared.
_workers_taken = forking.new_lock()


def _users_limit(earlier: str) -> str:
    """OMP_NUM_THREADS. If it is unset, a local Dask cluster sets it to 1 for its workers to
    inherit, along with MALLOC_TRIM_THRESHOLD_, and leaves both behind in the user's process.
    """
    limit = os.environ.get("OMP_NUM_THREADS", "")
    may_be_dasks = limit == "1" and os.environ.get("MALLOC_TRIM_THRESHOLD_") == "65536"
    if not (may_be_dasks and sys.modules.get("distributed")):
        return limit
    if sys.modules["multiprocessing"].parent_process() is not None:
        return limit
    # Dask has imported psutil, which knows the environment that the process started with.
    return earlier or sys.modules["psutil"].Process().environ().get("OMP_NUM_THREADS", "")


_LIMIT_AT_IMPORT = _users_limit("")


@functools.cache
def thread_count() -> int:
    """As many as BLAS would use, but no more than memory bandwidth rewards."""
    limit = _users_limit(_LIMIT_AT_IMPORT)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(int(limit) if limit.isdigit() else 8, cores or 1))


def for_each(work: Callable[[int], object], numbers: Iterable[int]) -> None:
    """Call `work` once with each number, in any order and on any thread."""
    if THIS_THREAD.is_one_core or not _workers_taken.acquire(blocking=False):
        for number in numbers:
            work(number)
        return
    # Shared, so that a thread which is kept waiting leaves its part to the others. Without the
    # GIL, an iterator that threads share may repeat or skip items; a deque may not.
    waiting = collections.deque(numbers)
    errors: list[BaseException] = []

    def take_turns() -> None:
        try:
            while not errors:
                try:
                    number = waiting.popleft()
                except IndexError:
                    return
                work(number)
        except BaseException as error:
            errors.append(error)

    try:
        # Threads that last one call leave nothing to clean up at a fork or at exit. Each runs in
        # a copy of the context, which carries np.errstate.
        threads = [
            threading.Thread(target=contextvars.copy_context().run, args=(take_turns,))
            for _ in range(thread_count() - 1)
        ]
        for thread in threads:
            thread.start()
        take_turns()
        for thread in threads:
            thread.join()
    finally:
        _workers_taken.release()
    if errors:
        raise errors[0]
