"""Devices, and how ops run on them: placement, executors, cancellation, parallelism, metrics."""

# The package before any module of it, or a thread that imports it meanwhile could find half of one.
from tapelib import graph as _graph  # noqa: F401
from tapelib.monitoring import Counter, Gauge, Reader, Sampler
from tapelib.runtime.cluster.connect import connect
from tapelib.runtime.context import Context, placement_policy, register_device
from tapelib.runtime.devices.device import CustomDevice, Operation
from tapelib.runtime.devices.placement import PlacementWarning
from tapelib.runtime.execution.cancellation import CancellationManager
from tapelib.runtime.execution.executor import Executor
from tapelib.runtime.parallel.collectives import all_gather, all_reduce
from tapelib.runtime.parallel.data_parallel import data_parallel
from tapelib.runtime.parallel.device import ParallelDevice
from tapelib.runtime.parallel.packing import pack, unpack

__all__ = [
    "CancellationManager",
    "Context",
    "Counter",
    "CustomDevice",
    "Executor",
    "Gauge",
    "Operation",
    "ParallelDevice",
    "PlacementWarning",
    "Reader",
    "Sampler",
    "all_gather",
    "all_reduce",
    "connect",
    "data_parallel",
    "pack",
    "placement_policy",
    "register_device",
    "unpack",
]
