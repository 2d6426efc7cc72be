"""The backward pass: choosing how to walk a tape's entries."""

from collections.abc import Sequence

from tapelib.autodiff.batcher import Batcher
from tapelib.autodiff.fast_walk import FastWalk
from tapelib.autodiff.tape import Entry
from tapelib.autodiff.walk import Walk
from tapelib.core.chain import Chain, current
from tapelib.core.keys import Key
from tapelib.core.opaque import contents
from tapelib.core.tensor import Tensor
from tapelib.ops.zero_wins import IN_HASTE, has_nan


def backward(
    entries: list[Entry],
    seeds: Sequence[tuple[Key, Tensor]],
    sources: Sequence[Key | None],
    default_zeros: bool = True,
) -> list[Tensor | None]:
    """Each source's cotangent, or None if nothing reaches it. `entries` may be used up."""
    chain = current()
    # None stands for the user's rules, and a monitor for the ops that were recorded under it.
    unusual = {entry[0].monitor for entry in entries if entry[0].custom}
    monitor = chain.monitor or (unusual and next(filter(None, unusual), None))
    if monitor:
        return monitor.backward(entries, seeds, sources, default_zeros)
    observed = chain.observed()
    walk = Walk if observed else FastWalk

    # "Zero wins" changes only products that would be NaN, and a NaN that matters reaches a result.
    # So try without it first, unless that could run a user's rule twice or be recorded.
    if not unusual and (not observed or _only_batching(chain)):
        token = IN_HASTE.set(True)
        try:
            results = walk(sources, default_zeros, observed).gradients(entries.copy(), seeds)
        finally:
            IN_HASTE.reset(token)
        for result in results:
            if result is not None and has_nan(contents(result._value)):
                break
        else:
            return results
    return walk(sources, default_zeros, observed).gradients(entries, seeds)


def _only_batching(chain: Chain) -> bool:
    return not chain.active_recorders() and all(type(i) is Batcher for i in chain.interceptors())
