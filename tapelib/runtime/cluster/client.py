"""One Dask client: submitting tasks, and waits that end whatever becomes of the workers."""

import asyncio
import concurrent.futures
import itertools
import os
import time
import uuid
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import dask.config
import dask.utils
import distributed
from distributed import Future

from tapelib.errors import DeviceLostError
from tapelib.plumbing import forking
from tapelib.runtime.execution.cancellation import cancelled, on_cancel, wait_for

_PREFIX = "tapelib"
_SECONDS_BETWEEN_LOOKS = 0.5


def new_key() -> str:
    return f"{_PREFIX}-{uuid.uuid4().hex}"


def has_failed(future: Future) -> bool:
    return future.status in ("error", "cancelled")


def _forbid_stealing() -> None:
    """On the scheduler. A task may run elsewhere if its worker dies, but Dask takes that as leave
    to hand it, with its data, to any idle worker. It exempts only the tasks in this set.
    """
    distributed.stealing.fast_tasks.add(_PREFIX)


def _workers_now(dask_scheduler: Any) -> dict[Any, str]:
    """On the scheduler: the address of each worker, by its name.

    A task that has found no worker at all goes on waiting for the address that it prefers, though
    it may run anywhere and a restarted worker has another. Such tasks are sent on their way.
    """
    stranded = [task.key for task in dask_scheduler.unrunnable if task.loose_restrictions]
    if stranded and dask_scheduler.running:
        dask_scheduler.transitions(dict.fromkeys(stranded, "processing"), new_key())
    return {worker.name: address for address, worker in dask_scheduler.workers.items()}


class _Pending(NamedTuple):
    future: Future
    ticket: int
    # Whether it is there only to raise, so that nothing depends on it.
    is_check: bool
    noted: concurrent.futures.Future[None]


class Cluster:
    def __init__(self, client: distributed.Client) -> None:
        self.client, self._process = client, os.getpid()
        client.run_on_scheduler(_forbid_stealing)
        # By the name of a worker, which it keeps when it is restarted.
        self.devices: dict[Any, str] = {}
        self.addresses: dict[Any, str] = {}
        self._looking, self._looked, self._had_workers = forking.new_lock(), 0.0, time.monotonic()
        # The devices that have lost their worker, and its address, since a loss was last raised.
        self._lost: dict[str, str] = {}
        self._is_loss_told = self._has_cancelled_since = False
        # Ops are numbered as they are issued. An error stands for the failures of all before it.
        self.new_ticket = itertools.count(1).__next__
        self.told_up_to = 0
        self._pending: dict[Any, _Pending] = {}
        # The first op to fail since the last error, and the first check.
        self._failed: dict[bool, _Pending] = {}

    @property
    def is_open(self) -> bool:
        return self.client.status == "running" and self._process == os.getpid()

    def refuse_if_closed(self) -> None:
        if self._process != os.getpid():
            raise DeviceLostError(
                f"The devices {list(self.devices.values())} belong to the process that this one "
                "was forked from, and so does their Dask client. Connect a new one here."
            )
        if not self.is_open:
            raise DeviceLostError(
                f"The devices {list(self.devices.values())} are lost: their Dask client is "
                f"{self.client.status}. Connect a new one, and place the data again."
            )

    def refresh_workers(self) -> None:
        self.refuse_if_closed()
        with self._looking:
            if (now := self.client.run_on_scheduler(_workers_now)) != self.addresses:
                gone = {
                    device: self.addresses[name]
                    for name, device in self.devices.items()
                    if self.addresses.get(name, now.get(name)) != now.get(name)
                }
                if gone:
                    self._lost = gone if self._is_loss_told else self._lost | gone
                    self._is_loss_told = self._has_cancelled_since = False
                if self.addresses:
                    self._had_workers = time.monotonic()
                self.addresses = now
            self._looked = time.monotonic()

    def preferring(self, worker: Any) -> dict[str, Any]:
        """The options for a task that belongs on this worker, for as long as that lives."""
        self.refuse_if_closed()
        address = self.addresses.get(worker)
        return {} if address is None else {"workers": [address], "allow_other_workers": True}

    # Ops

    def follow(self, future: Future, is_check: bool = False) -> None:
        """Have the op run even if its result is dropped, and cancel it with the present scope."""
        entry = _Pending(future, self.new_ticket(), is_check, concurrent.futures.Future())
        self._pending[future.key] = entry
        withdraw = on_cancel(lambda: self._cancel(future))

        def note(_: Future) -> None:
            withdraw()
            first = self._failed.get(is_check)
            if has_failed(future) and (first is None or first.ticket <= self.told_up_to):
                self._failed[is_check] = entry
            del self._pending[future.key]
            entry.noted.set_result(None)

        future.add_done_callback(note)

    def _cancel(self, future: Future) -> None:
        if self.is_open and not future.done():
            self._has_cancelled_since, self.told_up_to = True, self.new_ticket()
            future.cancel(reason=_PREFIX)

    def wait(self, checks_only: bool = False) -> None:
        """Wait for the ops issued so far, and raise an error that has not been raised yet."""
        for entry in self._pending.copy().values():
            if entry.is_check or not checks_only:
                self._wait_for(entry.noted)
        for entry in self._failed.copy().values():
            if entry.ticket > self.told_up_to and (entry.is_check or not checks_only):
                self.read(entry.future)

    # Waiting

    def read(self, future: Future) -> Any:
        return self.outcome(lambda: self.client.gather(future, asynchronous=True), future)

    def outcome(self, start: Callable[[], Awaitable[Any]], future: Future | None = None) -> Any:
        """What a call of the client gives. Unlike Dask's own, this wait can be cancelled."""

        async def attempt() -> tuple[Any, Exception | None]:
            try:
                return await start(), None
            except Exception as error:
                return None, error

        self.refuse_if_closed()
        running = asyncio.run_coroutine_threadsafe(attempt(), self.client.loop.asyncio_loop)
        self._wait_for(running)
        value, error = running.result()
        if error is None:
            return value
        self.told_up_to = self.new_ticket()
        if future and future.status == "error" and not isinstance(error, distributed.KilledWorker):
            raise error
        if self._comes_from_a_loss(error):
            raise self._loss() from error
        if isinstance(error, concurrent.futures.CancelledError):
            raise cancelled() from None
        raise error

    def _comes_from_a_loss(self, error: Exception) -> bool:
        reason = getattr(error, "reason", None)
        if reason == _PREFIX:
            return False
        # A broken connection can be news to us before it is to the scheduler.
        if isinstance(error, OSError):
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        self.refresh_workers()
        # Dask gives this reason for any task whose input is gone, whatever became of that.
        if reason == "lost dependencies" and self._has_cancelled_since:
            return False
        return bool(self._lost)

    def _wait_for(self, done: concurrent.futures.Future[Any]) -> None:
        while True:
            if time.monotonic() - self._looked > _SECONDS_BETWEEN_LOOKS:
                self.refresh_workers()
            if wait_for(done, _SECONDS_BETWEEN_LOOKS):
                return
            # Dask would wait for ever for a new worker.
            patience = dask.config.get("distributed.deploy.lost-worker-timeout")
            if not self.addresses and (
                time.monotonic() - self._had_workers > dask.utils.parse_timedelta(patience)
            ):
                raise self._loss()

    def _loss(self) -> DeviceLostError:
        self._is_loss_told = True
        places = [f"{device} (the worker at {address})" for device, address in self._lost.items()]
        lost = " and ".join(places or self.devices.values())
        if not self.addresses:
            return DeviceLostError(f"Lost {lost}, and the cluster has no worker left.")
        return DeviceLostError(
            f"Lost {lost}, with values that Dask cannot compute again. Repeat the step: what was "
            "copied from this process will be placed again. What existed only there is gone."
        )
