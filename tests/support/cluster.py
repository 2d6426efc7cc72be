"""A real Dask cluster for the tests, and ways to look into it."""

import contextlib
import logging
import time

from distributed import Client, Event, LocalCluster

from tests.support.devices import LONG


@contextlib.contextmanager
def local_cluster(workers=2, **options):
    # A worker that is a thread counts all the tests' memory as its own, and might pause for good.
    options = {"threads_per_worker": 1, "memory_limit": 0, **options}
    options["silence_logs"] = logging.CRITICAL
    place = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_port": 0}
    with (
        LocalCluster(n_workers=workers, **place, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def eventually(condition):
    """Dask has no event for most of what happens on a cluster."""
    end = time.monotonic() + LONG
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)


def by_worker(client, answers):
    """A list in the order of the devices, for a dict by address."""
    workers = client.scheduler_info(n_workers=-1)["workers"]
    return [answers[address] for address in sorted(workers, key=lambda a: workers[a]["name"])]


def on_workers(client, function, *args):
    return by_worker(client, client.run(function, *args))


def held(client):
    """The number of values on each worker."""
    return on_workers(client, lambda dask_worker: len(dask_worker.data))


def bytes_fetched(client):
    """By each worker from the others."""
    return on_workers(
        client, lambda dask_worker: sum(x["total"] for x in dask_worker.transfer_incoming_log)
    )


def tasks_run(client):
    return on_workers(client, lambda dask_worker: dask_worker.state.executed_count)


@contextlib.contextmanager
def occupied(client):
    """No worker starts a task in this block."""

    def block(name):
        Event(name).wait(LONG)

    gate = Event(client=client)
    futures = [client.submit(block, gate.name, workers=[a], pure=False) for a in client.nthreads()]
    eventually(lambda: all(on_workers(client, lambda dask_worker: len(dask_worker.active_keys))))
    try:
        yield
    finally:
        gate.set()
        client.gather(futures)
