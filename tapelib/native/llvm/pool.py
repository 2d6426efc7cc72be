"""Running the chunks of a loop on several threads.

There is one pool in a process. Its workers are native threads that never touch the GIL. Each has
a desk, on which the caller lays a contiguous share of the chunks, so a thread meets the same data
in one loop after another. Whoever has finished takes chunks from the far end of the other shares.
So the caller never waits for a worker that is asleep or has lost its core to a BLAS thread, unless
that worker is in the middle of a chunk.
"""

import ctypes
import functools
import os
import platform
from collections.abc import Callable
from typing import Any

import numpy as np

from tapelib.native.llvm.code import Code, Local, map_values, values_in
from tapelib.native.llvm.machine import MachineCode, new_module
from tapelib.native.llvm.module import Module
from tapelib.native.llvm.symbols import python_api, system_function
from tapelib.native.llvm.value import BOOL, I32, I64, POINTER, Value
from tapelib.ops.kernels.threads import thread_count
from tapelib.plumbing import forking

# The words of a desk. `_SHARE` has the next chunk in its low half, and the end in its high half.
_SHARE, _FUNCTION, _ARGUMENTS, _ALARM = range(4)
# Words that other threads write at other times, each in a pair of cache lines of its own. The
# last two are used only on the first desk, which is the caller's.
_STATE, _TAKEN, _DONE, _DESK_WORDS = 16, 32, 48, 64
_ABSENT, _AWAKE, _ASLEEP = range(3)

# An idle worker watches its desk for some 200 µs, then sleeps, and at last exits.
_SPINS, _SPINS_PER_YIELD, _SLEEP_MICROSECONDS = 4096, 128, 1_000_000


def share_out(code: Code, function: str, arguments: Value, count: Value | int) -> None:
    """Write a call of `function(arguments, chunk)` for each chunk in `range(count)`, in any order.

    There must be fewer than 2**31 chunks.
    """
    if thread_count() == 1:
        with code.loop(0, count) as chunk:
            code.call(function, [arguments, chunk])
    else:
        given = [Value(code, function, POINTER), arguments, code.as_value(count)]
        code.call(_pool(thread_count()).entry, given)


def any_chunk(code: Code, count: Value | int, write: Callable[..., Value], *operands: Any) -> Value:
    """Share out what `write(code, chunk, *operands)` writes. Gives whether any chunk gave true.

    The `Value`s among the operands, or within tuples there, reach the threads through memory.
    """
    if count == 1:
        return write(code, code.constant(0, I64), *operands)
    values, inner = dict.fromkeys(values_in(operands)), Code(code.module)
    arguments = code.stack(f"[{len(values) + 1} x i64]")
    given, chunk = inner.parameter(POINTER), inner.parameter(I64)
    code.store(arguments, code.constant(0, I64))
    copies = {}
    for number, value in enumerate(values, 1):
        code.store(arguments.at(number, I64), value)
        copies[value] = inner.load(given.at(number, I64), value.dtype)
    with inner.when(write(inner, chunk, *map_values(copies.__getitem__, operands)), rare=True):
        _atomic("xchg", given, 1)
    share_out(code, inner.finish(), arguments, count)
    return code.load(arguments, I64).to(BOOL)


class _Pool:
    def __init__(self, threads: int) -> None:
        words = np.zeros((threads + 1) * _DESK_WORDS, np.int64)
        start = -words.ctypes.data % 128 // 8
        self._desks = words[start : start + threads * _DESK_WORDS].reshape(threads, -1)
        self._clear()
        module = new_module()
        _write_entry(module, module.address_of(self._desks), threads)
        self._code = MachineCode(module)
        self.entry = self._code.address("share_out")
        # Workers may still be running this code while the interpreter frees its objects.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        forking.reset_in_child(self, _Pool._clear)

    def _clear(self) -> None:
        """No workers and no caller, as in a child process whatever its parent was doing."""
        allocate = ctypes.CFUNCTYPE(ctypes.c_ssize_t)(python_api("PyThread_allocate_lock"))
        acquire = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_ssize_t, ctypes.c_int)
        self._desks[...] = 0
        for desk in self._desks[1:]:
            desk[_ALARM] = alarm = allocate()
            acquire(python_api("PyThread_acquire_lock"))(alarm, 0)


_pool = functools.cache(_Pool)


def _write_entry(module: Module, address: int, threads: int) -> None:
    work = _write_work(module, address, threads)
    worker = _write_worker(module, address, work)
    code = Code(module)
    function, arguments, count = map(code.parameter, (POINTER, POINTER, I64))
    first = code.constant(address, POINTER)
    taken, done = first.at(_TAKEN, I64), first.at(_DONE, I64)

    # With the pool taken by another thread or an enclosing loop, the cores are busy as it is.
    alone = Local(count < 2)
    with code.when(~alone.get()):
        alone.set(_atomic("xchg", taken, 1).to(BOOL))
    with code.when(alone.get()):
        with code.loop(0, count) as chunk:
            code.call(function, [arguments, chunk])
        code.return_()

    with code.loop(0, threads) as number:
        desk = first.at(number * _DESK_WORDS, I64)
        start, end = ((count * n + (threads - 1)) // threads for n in (number, number + 1))
        code.store(desk.at(_FUNCTION, I64), function)
        code.store(desk.at(_ARGUMENTS, I64), arguments)
        _atomic("xchg", desk, end << 32 | start)
        state = desk.at(_STATE, I64)
        with code.when((number > 0) & (start < end) & _read(state).differs_from(_AWAKE)):
            before = _atomic("xchg", state, _AWAKE)
            with code.when(before.equals(_ASLEEP)):
                alarm = code.load(desk.at(_ALARM, I64), POINTER)
                code.call(python_api("PyThread_release_lock"), [alarm])
            with code.when(before.equals(_ABSENT)), code.when(~_start(worker, number)):
                _atomic("xchg", state, _ABSENT)

    others = count - code.call(work, [code.constant(0, I64)], I64)
    _spin(code, lambda: _read(done) < others, 2**62)
    _atomic("xchg", done, 0)
    _atomic("xchg", taken, 0)
    code.finish(exported="share_out")


def _write_work(module: Module, address: int, threads: int) -> str:
    """A function that runs chunks until it finds no more, and returns their number."""
    code = Code(module)
    own, finished = code.parameter(I64), Local(code.constant(0, I64))
    with code.loop(0, threads) as distance:
        desk = code.constant(address, POINTER).at((own + distance) % threads * _DESK_WORDS, I64)
        with code.forever() as go_on_if:
            share = _read(desk)
            go_on_if(_has_chunks(share))
            at_home = distance.equals(0)
            rest = code.select(at_home, share + 1, share - (1 << 32))
            # The function is read only once a chunk is ours: until then it may be an earlier
            # loop's, and freed. From then on the caller waits for us.
            with code.when(_replace(desk, share, rest)):
                function = code.load(desk.at(_FUNCTION, I64), POINTER)
                arguments = code.load(desk.at(_ARGUMENTS, I64), POINTER)
                code.call(function, [arguments, code.select(at_home, _next(share), rest >> 32)])
                finished.set(finished.get() + 1)
    return code.finish(finished.get())


def _write_worker(module: Module, address: int, work: str) -> str:
    code = Code(module)
    own, first = code.parameter(I64), code.constant(address, POINTER)
    desk = first.at(own * _DESK_WORDS, I64)
    state, nothing = desk.at(_STATE, I64), code.constant(0, I64)
    with code.forever():
        with code.forever() as go_on_if:
            go_on_if(_spin(code, lambda: ~_has_chunks(_read(desk)), _SPINS))
            _atomic("add", first.at(_DONE, I64), code.call(work, [own], I64))
        # A caller that changes the state from asleep also releases the alarm, exactly once.
        _atomic("xchg", state, _ASLEEP)
        with code.forever() as go_on_if:
            with code.when(_has_chunks(_read(desk))):
                go_on_if(~_replace(state, _ASLEEP, _AWAKE))
            alarm = code.load(desk.at(_ALARM, I64), POINTER)
            wait = [alarm, code.constant(_SLEEP_MICROSECONDS, I64), code.constant(0, I32)]
            go_on_if(code.call(python_api("PyThread_acquire_lock_timed"), wait, I32).equals(0))
            with code.when(_replace(state, _ASLEEP, _ABSENT)):
                code.return_(nothing)
    return code.finish(nothing)


def _next(share: Value) -> Value:
    return share & 0xFFFFFFFF


def _has_chunks(share: Value) -> Value:
    return _next(share) < share >> 32


def _spin(code: Code, waiting: Callable[[], Value], limit: int) -> Value:
    """Gives whether the wait ended within `limit` turns."""
    turns = Local(code.constant(0, I64))
    with code.forever() as go_on_if:
        go_on_if((turns.get() < limit) & waiting())
        turns.set(turns.get() + 1)
        if platform.machine().lower() in ("x86_64", "amd64"):
            code.call("@llvm.x86.sse2.pause", [])
        # The thread that we wait for, or one of BLAS's, may be waiting for this core.
        with code.when((turns.get() % _SPINS_PER_YIELD).equals(0)):
            yield_core = system_function("SwitchToThread" if os.name == "nt" else "sched_yield")
            code.call(yield_core, [], I32)
    return turns.get() < limit


def _start(worker: str, number: Value) -> Value:
    """Gives whether a thread could be started."""
    code = number.code
    arguments = [Value(code, worker, POINTER), number]
    if os.name == "nt":
        return code.call(python_api("PyThread_start_new_thread"), arguments, I32).differs_from(-1)
    # Here Python 3.11's own function would read the state of whichever thread holds the GIL.
    thread, defaults = code.stack("ptr"), code.constant(0, POINTER)
    error = code.call(system_function("pthread_create"), [thread, defaults, *arguments], I32)
    started = error.equals(0)
    with code.when(started):
        code.call(system_function("pthread_detach"), [code.load(thread, POINTER)], I32)
    return started


def _read(word: Value) -> Value:
    return word.code.value(f"load atomic i64, {word} seq_cst, align 8", I64)


def _atomic(operation: str, word: Value, operand: Value | int) -> Value:
    """Gives what the word held before."""
    text = f"atomicrmw {operation} {word}, {word.code.as_value(operand)} seq_cst"
    return word.code.value(text, I64)


def _replace(word: Value, old: Value | int, new: Value | int) -> Value:
    """Gives whether the word held `old`, and so has been replaced."""
    text = f"cmpxchg {word}, {word.code.as_value(old)}, {word.code.as_value(new)} seq_cst seq_cst"
    pair = word.code.value(text, I64).name
    return word.code.value(f"extractvalue {{i64, i1}} {pair}, 1", BOOL)
