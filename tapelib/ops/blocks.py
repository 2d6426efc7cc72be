"""Elementwise work on large arrays, in blocks that fit the cache and on several threads.

NumPy runs a ufunc on one core and makes a full-size temporary for each step of a formula. Each
element is computed by the same NumPy code here as there, so the results are the same to the bit.
"""

import contextvars
import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapelib.core.op import Array

# Below this many elements, waking a thread takes longer than the work.
LARGE = 1 << 18
_BLOCK = 1 << 15

# Held by the thread that has the workers. Any other does its work by itself, so a program that
# has threads of its own does not end up with their number squared.
_workers_taken = threading.Lock()


@functools.cache
def _thread_count() -> int:
    """As many as BLAS would use, but no more than memory bandwidth rewards."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(int(limit) if limit.isdigit() else 8, cores or 1))


def by_blocks(function: Callable[..., Array], arrays: Sequence[Array], shape: Any) -> Array:
    """`function(*arrays)`, for an elementwise function whose result has this shape."""
    flat = [_flat(array, shape) for array in arrays]
    if any(array is NotImplemented for array in flat):
        return function(*arrays)

    def compute(start: int) -> Array:
        return function(*[a[start : start + _BLOCK] if np.ndim(a) else a for a in flat])

    first = compute(0)
    result = np.empty(shape, first.dtype)
    target = result.reshape(-1)
    target[:_BLOCK] = first
    # Shared, so that a thread which is kept waiting leaves its blocks to the others.
    starts = iter(range(_BLOCK, target.size, _BLOCK))

    def work() -> None:
        for start in starts:
            target[start : start + _BLOCK] = compute(start)

    _run_on_all_threads(work)
    return result


def _flat(array: Array, shape: Any) -> Array:
    if type(array) is not np.ndarray:
        return array if array is None or np.isscalar(array) else NotImplemented
    if array.shape == shape and (array.flags.c_contiguous or not any(array.strides)):
        return array.reshape(-1)
    return array if not array.ndim else NotImplemented


def _run_on_all_threads(work: Callable[[], None]) -> None:
    if not _workers_taken.acquire(blocking=False):
        work()
        return
    errors: list[BaseException] = []

    def work_and_report() -> None:
        try:
            work()
        except BaseException as error:
            errors.append(error)

    try:
        # Threads that last one call leave nothing to clean up at a fork or at exit. Each runs in
        # a copy of the context, which carries np.errstate.
        threads = [
            threading.Thread(target=contextvars.copy_context().run, args=(work_and_report,))
            for _ in range(_thread_count() - 1)
        ]
        for thread in threads:
            thread.start()
        work_and_report()
        for thread in threads:
            thread.join()
    finally:
        _workers_taken.release()
    if errors:
        raise errors[0]


def for_large_arrays(kernel: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """A unary kernel that goes by blocks when that pays."""
    return lambda x: (
        by_blocks(kernel, [x], x.shape) if type(x) is np.ndarray and x.size >= LARGE else kernel(x)
    )
