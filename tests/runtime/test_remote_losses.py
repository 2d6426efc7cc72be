"""What happens to remote devices when workers and clients end."""

import os
import signal
import threading
import time
import warnings

import dask
import dask.array as da
import numpy as np
import pytest

import tapelib as tl
from tapelib import runtime
from tapelib.errors import DeviceLostError, StateError
from tests.support.cluster import eventually, local_cluster, on_workers
from tests.support.depth import DEEP
from tests.support.devices import LONG, InThread
from tests.support.numerical import assert_close

X = np.random.default_rng(0).uniform(size=60_000)


def settle(w, x):
    return np.sum(tl.scan(lambda s, _: (np.sin(w * s), None), x, length=60)[0])


def value_and_slope(w):
    s = X.astype(complex)
    for _ in range(60):
        s = np.sin((w + 1e-20j) * s)
    return s.real.sum(), s.imag.sum() / 1e-20


def kill(client, number):
    """End a worker of this test's own cluster, and return once its nanny has replaced it."""
    before = set(client.nthreads())
    os.kill(on_workers(client, os.getpid)[number], signal.SIGKILL)
    eventually(lambda: len(now := set(client.nthreads())) == 2 and now != before)


def remove(client, number):
    """Take a worker away for good, with no chance to hand its values over."""

    async def drop(dask_scheduler):
        await dask_scheduler.remove_worker(dask_scheduler.aliases[number], stimulus_id="test")

    client.run_on_scheduler(drop)


def test_a_worker_killed_in_mid_gradient_gives_the_right_result_or_names_the_device():
    random, expected = np.random.default_rng(), value_and_slope(0.9)
    # Or else LocalCluster gives up a worker that is dead again 15 s after it died.
    patient = dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"})
    with patient, local_cluster() as client, runtime.Context():
        devices = runtime.connect(client)
        for trial in range(20 if DEEP else 2):
            is_recomputable, victim = trial % 2, int(random.integers(2))
            data = da.from_array(X, 7000) if is_recomputable else X
            step = tl.value_and_grad(runtime.data_parallel(tl.function(settle), devices))
            step(0.9, data)
            start = time.monotonic()
            step(0.9, data)
            duration = time.monotonic() - start

            running = InThread(lambda step=step, data=data: [step(0.9, data) for _ in range(2)])
            time.sleep(random.uniform(0, duration))
            kill(client, victim)
            try:
                assert_close(running.result(), [expected] * 2, 1e-9)
            except DeviceLostError as error:
                assert devices[victim] in str(error)
                assert not is_recomputable
            assert_close(step(0.9, data), expected, 1e-9)


def test_work_waits_for_a_worker_that_comes_after_the_last_has_gone():
    def stranded(dask_scheduler):
        return len(dask_scheduler.unrunnable)

    patient = dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"})
    with (
        patient,
        local_cluster(1, processes=False, protocol="tcp://") as client,
        runtime.Context(),
        runtime.CancellationManager() as manager,
    ):
        [device] = runtime.connect(client)
        step = tl.grad(runtime.data_parallel(tl.function(lambda w, x: np.sum(w * x)), [device]))
        kept = 2 * tl.constant(X[:3]).to_device(device)
        assert_close(step(1.0, X[:9]), X[:9].sum())
        remove(client, 0)
        issued = kept + 1
        eventually(lambda: client.run_on_scheduler(stranded))
        client.cluster.scale(2)
        client.wait_for_workers(1, LONG)

        (watchdog := threading.Timer(LONG, manager.start_cancel)).start()
        try:
            assert_close(issued.numpy(), 2 * X[:3] + 1)
            assert_close(step(1.0, X[:9]), X[:9].sum())
        finally:
            watchdog.cancel()

        if hasattr(os, "fork"):
            with warnings.catch_warnings(action="ignore"):
                pid = os.fork()
            if not pid:
                signal.alarm(LONG)
                try:
                    kept.numpy()
                except DeviceLostError as error:
                    os._exit("forked from" not in str(error))
                finally:
                    os._exit(2)
            assert os.waitpid(pid, 0)[1] == 0


def test_a_cluster_that_shrinks_to_nothing_and_a_client_that_closes():
    with runtime.Context():
        with local_cluster(processes=False, protocol="tcp://") as client:
            devices = runtime.connect(client)
            small, large = (2 * tl.constant(x).to_device(devices[1]) for x in (X[:3], X))
            runtime.Context.current().wait()
            remove(client, 1)
            assert small.tolist() == (2 * X[:3]).tolist()
            for use in (large.numpy, lambda: np.sum(large).item()):
                with pytest.raises(DeviceLostError, match=r"Lost \S*task:1/device:CPU:0 \(the"):
                    use()
            assert np.sum(tl.constant(X).to_device(devices[1])).item() == X.sum()
            assert runtime.connect(client) == devices[:1]

            remove(client, 0)
            with dask.config.set({"distributed.deploy.lost-worker-timeout": "0s"}):
                for x in (X[:3], X):
                    with pytest.raises(DeviceLostError, match=r"task:0.* no worker left"):
                        np.sum(tl.constant(x).to_device(devices[0])).item()
            with pytest.raises(StateError, match="wait_for_workers"):
                runtime.connect(client)
        with pytest.raises(DeviceLostError, match="client is closed"):
            (small + 1).numpy()
        with local_cluster(1, processes=False, protocol="tcp://") as client:
            assert runtime.connect(client) == devices[:1]
