"""`connect`. Dask is imported only when it is called."""

import importlib.util
import itertools
import sys
from typing import Any

from tapelib.errors import InvalidTypeError, InvalidValueError, StateError
from tapelib.plumbing import extras, forking
from tapelib.runtime.context import close, register_device
from tapelib.runtime.execution.scope import current_scope


def connect(client: Any) -> list[str]:
    """Add a device to the current context for each worker of a `distributed.Client`.

    It returns their names, `/job:worker/replica:0/task:N/device:CPU:0`. Call it again to get the
    workers that have joined since; the others keep their names. The client stays yours to close.

    >>> from distributed import Client
    >>> local = dict(n_workers=1, host="127.0.0.1", dashboard_address=None)
    >>> with Client(**local) as client, tl.runtime.Context():
    ...     [worker] = tl.runtime.connect(client)
    ...     print(worker, (2 * tl.constant([1.0]).to_device(worker)).numpy())
    /job:worker/replica:0/task:0/device:CPU:0 [2.]
    """
    _check(client)
    with forking.importing():
        from tapelib.runtime.cluster.client import Cluster
        from tapelib.runtime.cluster.device import RemoteDevice

    context, cluster = current_scope().context, None
    for device in context._custom_devices().values():
        if isinstance(device, RemoteDevice):
            if device.cluster.client is client:
                cluster = device.cluster
            elif not device.cluster.is_open:
                close(device)
    cluster = cluster or Cluster(client)
    cluster.refresh_workers()
    if not cluster.addresses:
        raise StateError("The cluster has no workers yet. Call client.wait_for_workers(n) first.")

    taken = context._custom_devices()
    names = (f"/job:worker/replica:0/task:{number}/device:CPU:0" for number in itertools.count())
    free = (name for name in names if name not in taken)
    workers = sorted(cluster.addresses, key=lambda worker: (len(str(worker)), str(worker)))
    for worker in workers:
        known = taken.get(cluster.devices.get(worker, ""))
        if not (isinstance(known, RemoteDevice) and known.cluster is cluster):
            cluster.devices[worker] = register_device(RemoteDevice(cluster, worker), next(free))
    return [name for worker, name in cluster.devices.items() if worker in workers]


def _check(client: Any) -> None:
    with extras.needed("cluster", by="tapelib.runtime.connect"):
        from distributed import Client

    if not isinstance(client, Client):
        raise InvalidTypeError(
            f"connect takes a distributed.Client, not a {type(client).__name__}. "
            "Write connect(Client(address))."
        )
    if client.asynchronous or client.status != "running":
        kind = "asynchronous" if client.asynchronous else client.status
        raise InvalidValueError(f"connect needs a running, blocking client, but this is {kind}.")

    # It is nested so that it is sent as code, which a worker without tapelib can run.
    def installed() -> str | None:
        if importlib.util.find_spec("tapelib") is None:
            return None
        importlib.import_module("tapelib.runtime.cluster.shipping")
        return str(sys.modules["tapelib"].__version__)

    ours = installed()
    found = {"the scheduler": client.run_on_scheduler(installed), **client.run(installed)}
    for address, theirs in found.items():
        if theirs != ours:
            raise StateError(
                f"The whole cluster needs tapelib {ours}, but {address} has {theirs or 'none'}."
            )
