"""The pool of native threads: every chunk runs once, whoever calls and whatever is going on."""

import ctypes
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tapelib.native.llvm import pool
from tapelib.native.llvm.code import Code
from tapelib.native.llvm.machine import MachineCode, new_module
from tapelib.native.llvm.value import I64, POINTER

CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_int64)


def compiled(write_chunk):
    """A function of an address, a number of chunks, and how many times to share them out."""
    module = new_module()
    chunk = Code(module)
    write_chunk(chunk, chunk.parameter(POINTER), chunk.parameter(I64))
    code = Code(module)
    address, count, rounds = map(code.parameter, (POINTER, I64, I64))
    with code.loop(0, rounds):
        pool.share_out(code, chunk.finish(), address, count)
    code.finish(exported="main")
    machine = MachineCode(module)
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    function = signature(machine.address("main"))
    function.machine = machine
    return function


def count_visit(code, counts, chunk):
    place = counts.at(chunk, I64)
    code.store(place, code.load(place, I64) + 1)


def visits(function, count, rounds, size=None):
    counts = np.zeros((size or count) + 2, np.int64)
    function(counts[1:].ctypes.data, count, rounds)
    assert counts[0] == counts[-1] == 0
    return counts[1:-1].tolist()


def meeting(threads):
    """A loop that ends only if each of its chunks has a thread to itself. It gives their ids."""
    function = compiled(lambda code, callback, chunk: code.call(callback, [chunk]))

    def meet():
        barrier, found = threading.Barrier(threads, timeout=30), set()
        callback = CALLBACK(lambda chunk: (barrier.wait(), found.add(threading.get_native_id())))
        function(callback, threads, 1)
        return found

    return meet


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setattr(pool, "thread_count", lambda: 3)


@pytest.mark.parametrize("threads", [1, 3])
def test_each_chunk_runs_once_in_each_loop(monkeypatch, threads):
    monkeypatch.setattr(pool, "thread_count", lambda: threads)
    function = compiled(count_visit)
    for count in (0, 1, 2, 3, 7, 100):
        assert visits(function, count, 2000) == [2000] * count


def test_all_threads_take_part():
    assert len(meeting(3)()) == 3


def test_workers_come_back_from_sleep_and_from_exit(monkeypatch):
    monkeypatch.setattr(pool, "_pool", pool._Pool)
    monkeypatch.setattr(pool, "_SPINS", 2)
    monkeypatch.setattr(pool, "_SLEEP_MICROSECONDS", 20)
    meet = meeting(3)
    assert [len(meet()) for _ in range(100)] == [3] * 100
    assert visits(compiled(count_visit), 5, 3000) == [3000] * 5


def test_several_callers_at_once():
    function = compiled(count_visit)
    with ThreadPoolExecutor(4) as callers:
        found = list(callers.map(lambda count: visits(function, count, 3000), range(10, 18)))
    assert found == [[3000] * count for count in range(10, 18)]


def test_a_chunk_may_share_out_a_loop_of_its_own():
    def outer(code, counts, chunk):
        inner = Code(code.module)
        count_visit(inner, inner.parameter(POINTER), inner.parameter(I64))
        pool.share_out(code, inner.finish(), counts.at(chunk * 4, I64), 4)

    assert visits(compiled(outer), 5, 100, size=20) == [100] * 20


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_during_a_loop_has_workers_and_both_exit_cleanly():
    program = """if True:
        import os, threading
        from test_pool import CALLBACK, compiled, count_visit, meeting, pool, visits
        pool.thread_count = lambda: 3
        meet, function = meeting(3), compiled(count_visit)
        inside = threading.Barrier(4, timeout=30)
        stay = CALLBACK(lambda chunk: (inside.wait(), threading.Event().wait()))
        endless = compiled(lambda code, callback, chunk: code.call(callback, [chunk]))
        threading.Thread(target=endless, args=(stay, 3, 1), daemon=True).start()
        inside.wait()
        child = os.fork()
        assert os.waitpid(child, 0)[1] == 0 if child else len(meet()) == 3
        assert visits(function, 9, 100) == [100] * 9
    """
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    environment = {**os.environ, "PYTHONPATH": paths}
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", program]
    subprocess.run(command, env=environment, check=True, timeout=100)
