"""The backward pass: choosing how to walk a tape's entries."""

from collections.abc import Sequence

from tapelib.autodiff.batched_walk import BatchedWalk
from tapelib.autodiff.batcher import Batcher
from tapelib.autodiff.body_scope import refuse_captured
from tapelib.autodiff.fast_walk import FastWalk
from tapelib.autodiff.tape import Entry
from tapelib.autodiff.walk import Walk
from tapelib.core.chain import Chain, current
from tapelib.core.contexts import run_with
from tapelib.core.keys import Key
from tapelib.core.opaque import contents
from tapelib.core.placement import RUNTIME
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
    if chain.handlers:
        for _, seed in seeds:
            refuse_captured(seed)
    # None stands for the user's rules, and a monitor for the ops that were recorded under it.
    unusual = {entry[0].monitor for entry in entries if entry[0].custom}
    monitor = chain.monitor or (unusual and next(filter(None, unusual), None))
    if RUNTIME and (devices := RUNTIME[0].devices_in(entries, seeds, sources)):
        return RUNTIME[0].backward_on(devices, entries, seeds, sources, default_zeros, monitor)
    if monitor:
        return monitor.backward(entries, seeds, sources, default_zeros)
    observed = chain.observed()
    walk = FastWalk if not observed else BatchedWalk if _lone_batcher(chain) else Walk

    # "Zero wins" changes only products that would be NaN, and a NaN that matters reaches a result.
    # So try without it first, unless that could run a user's rule twice or be recorded.
    if not unusual and walk is not Walk:
        hasty = walk(sources, default_zeros, observed)
        results = run_with(IN_HASTE, True, hasty.gradients, entries.copy(), seeds)
        for result in results:
            if result is not None and has_nan(contents(result._value)):
                break
        else:
            return results
    return walk(sources, default_zeros, observed).gradients(entries, seeds)


def _lone_batcher(chain: Chain) -> bool:
    outside = chain.beyond
    is_alone = outside is not None and not (outside.interceptor or chain.active_recorders())
    return is_alone and type(chain.interceptor) is Batcher
