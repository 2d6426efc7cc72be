"""A child that is forked while other threads are at work can do the same work."""

import os
import re
import textwrap
from pathlib import Path

import pytest

import tapelib as tl
from tests.support.scipy_checks import run_python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

PRELUDE = """
    import faulthandler, gc, os, sys, threading, traceback
    import numpy as np
    import tapelib as tl

    def in_child(work):
        if not (pid := os.fork()):
            try:
                faulthandler.dump_traceback_later(60, exit=True)
                work()
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0

    def until_it_calls(work):
        '''Run work(stop) on a thread, and return when it has called stop, which never returns.'''
        arrived = threading.Event()
        stop = lambda *_: (arrived.set(), threading.Event().wait())
        threading.Thread(target=work, args=(stop,), daemon=True).start()
        assert arrived.wait(60)
"""


def run(source):
    run_python(textwrap.dedent(PRELUDE) + textwrap.dedent(source))


def test_every_lock_that_blocks_is_one_that_a_child_frees():
    makers = {
        path.name
        for path in Path(tl.__file__).parent.rglob("*.py")
        if re.search(r"threading\.(R?Lock\(\)|Condition\(\))", path.read_text(encoding="utf-8"))
    }
    # Nobody waits for a tape's lock, and a worker makes itself a new condition in the child.
    assert makers <= {"forking.py", "worker.py"}


def test_a_child_works_though_a_thread_that_it_lacks_held_every_lock():
    run("""
        from tapelib import runtime
        from tapelib.plumbing import forking
        from tapelib.ops.kernels import threads

        w, is_parent = tl.Variable(np.ones(3)), os.getpid().__eq__
        stops = []

        @tl.function
        def train(x):
            if is_parent(os.getpid()):
                stops[0]()
            return w.assign_sub(tl.grad(lambda v: np.sum(v * x))(w))[0]

        def hold_all(stop):
            for lock in list(forking._locks):
                lock.acquire(blocking=False)
            stop()

        def work():
            assert train(np.full(3, 0.25)) == 0.75
            y = tl.constant(np.zeros(4))
            y[1:][0] = 5
            assert y.tolist() == [0, 5, 0, 0]
            assert pending.item() == 2
            with manager, executor:
                assert (tl.constant(2.0) * 3).item() == 6
            both.start_execute(lambda n: runtime.all_reduce(n + 1), both.device_ids)
            assert [y.item() for y in both.unpack(both.join())] == [3, 3]
            assert threads._workers_taken.acquire(blocking=False)

        with runtime.Context(cpu_devices=2):
            manager, executor = runtime.CancellationManager(), runtime.Executor(asynchronous=True)
            with executor:
                pending = tl.constant(1.0) + 1
            both = runtime.ParallelDevice(["CPU:0", "CPU:1"])
            until_it_calls(lambda stop: both.start_execute(stop))
            until_it_calls(lambda stop: (stops.append(stop), train(np.ones(3))))
            until_it_calls(hold_all)
            in_child(work)
            os._exit(0)
    """)


def test_the_thread_that_forks_keeps_the_locks_that_it_holds():
    run("""
        pids = []
        doubled = tl.function(lambda x: (pids.append(os.fork()), 2 * x)[1])
        assert doubled(np.ones(2)).tolist() == [2, 2]
        assert not pids[0] or os.waitpid(pids[0], 0)[1] == 0
    """)


def test_a_child_compiles_though_a_thread_was_importing_or_running_the_compiler():
    pytest.importorskip("llvmlite")
    run("""
        inside, forking_now = threading.Event(), threading.Event()
        os.register_at_fork(before=forking_now.set)

        def linger():
            '''Stay where we are until the fork has begun.'''
            if not inside.is_set():
                inside.set()
                forking_now.wait(60)

        def compile_one():
            assert tl.function(lambda x: 2 * x + 1, jit_compile=True)(np.ones(2))[0] == 3
            assert gc.isenabled()

        def fork_during_a_compilation():
            inside.clear(), forking_now.clear()
            thread = threading.Thread(target=compile_one)
            thread.start()
            assert inside.wait(60)
            in_child(compile_one)
            thread.join()

        def on_import(event, arguments):
            if event == "import" and arguments[0] == "tapelib.native.llvm.pool":
                linger()

        sys.addaudithook(on_import)
        fork_during_a_compilation()
        sys.modules["llvmlite.binding"].ffi.register_lock_callback(linger, lambda: None)
        fork_during_a_compilation()
    """)


def test_a_child_computes_a_cached_property_that_another_thread_was_computing():
    run("""
        from tapelib.graph.calling.graph import Graph

        name, cached = next(
            pair for pair in vars(Graph).items() if type(pair[1]).__name__ == "cached_property"
        )
        compute, graph = cached.func, tl.function(np.sin).trace(np.ones(2))

        def get(stop):
            cached.func = stop
            getattr(graph, name)

        until_it_calls(get)
        cached.func = compute
        in_child(lambda: getattr(graph, name))
    """)
