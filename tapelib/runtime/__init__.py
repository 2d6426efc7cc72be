"""Devices, and how ops run on them: placement, executors, cancellation, parallelism, metrics."""

# The package before any module of it, or a thread that imports it meanwhile could find half of one.
from tapelib import graph as _graph  # noqa: F401
from tapelib.monitoring import Counter, Gauge, Reader, Sampler
from tapelib.runtime._cancellation import CancellationManager
from tapelib.runtime._collectives import all_gather, all_reduce
from tapelib.runtime._connect import connect
from tapelib.runtime._context import Context, placement_policy, register_device
from tapelib.runtime._data_parallel import data_parallel
from tapelib.runtime._devices import CustomDevice, Operation
from tapelib.runtime._executor import Executor
from tapelib.runtime._packing import pack, unpack
from tapelib.runtime._parallel import ParallelDevice
from tapelib.runtime._placement import PlacementWarning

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
