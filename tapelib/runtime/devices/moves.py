"""The ops that move tensors between devices. They are linear, and each has another as transpose.

A copy that an op needs is made by one of these, in sight of the recorders. So a gradient travels
back the way its value came, and that of a replicated tensor is the sum over its replicas.
"""

from collections.abc import Sequence
from typing import Any

from tapelib.core.devices import Lease
from tapelib.core.dispatch import apply
from tapelib.core.op import Array, Op
from tapelib.core.tensor import Tensor, wrap
from tapelib.ops.declaring.batching import with_params
from tapelib.ops.declaring.rules import Linear, Signature
from tapelib.runtime.devices.values import copy_on, handle_of, home_of


def is_parallel(device: Any) -> bool:
    return device is not None and bool(device._components)


_TRANSFER: Op = Linear(
    "transfer",
    lambda x, source, destination: copy_on(destination, x),
    Signature("x; source, destination"),
    [lambda g, source, destination: apply(_TRANSFER, g, destination, source)],
)
_PACK: Op = Linear(
    "pack",
    lambda *args: args[-1]._grouped(list(map(copy_on, args[-1]._components, args[:-1]))),
    Signature("*parts; device"),
    [lambda shares, position: shares[position]],
    common=lambda g, device: apply(UNPACK, g, device),
)
UNPACK: Op = Linear(
    "unpack",
    lambda x, device: handle_of(copy_on(device, x)),
    Signature("x; device"),
    [lambda g, device: apply(_PACK, *map(_tensor, g), device)],
)
UNPACK.several_outputs = True
_TRANSFER.traits = {"restates"}

MOVES = frozenset({_TRANSFER, _PACK, UNPACK})
for _op in MOVES:
    _op.batch = with_params(lambda batch, *_: batch.params)


def _tensor(x: Array) -> Tensor:
    return x if isinstance(x, Tensor) else wrap(x)


def _move(op: Op, *args: Any) -> Any:
    """The runtime has to see this op, though nothing may be on a device yet."""
    _lease = Lease()
    return apply(op, *args)


def moved(x: Tensor, device: Any) -> Tensor:
    """`x`, which must be up to date, on `device`. Onto a parallel one it is replicated."""
    source = home_of(x._value)
    if source is device:
        return x
    if is_parallel(device) and not is_parallel(source):
        return packed([x] * len(device._components), device)
    return _move(_TRANSFER, x, source, device)


def packed(parts: Sequence[Tensor], device: Any) -> Tensor:
    return _move(_PACK, *map(moved, parts, device._components), device)


def unpacked(x: Tensor, device: Any) -> Sequence[Tensor]:
    return _move(UNPACK, moved(x, device), device)
