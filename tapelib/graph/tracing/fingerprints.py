"""The fingerprint of a traced value, which has no elements yet: that of the nodes behind it."""

from typing import Any

from tapelib.autodiff.custom.fingerprints import hashed
from tapelib.core.overrides import OPERATIONS
from tapelib.plumbing.weak import WeakKeys

# For each tracer, the fingerprints of its values and the number of nodes that have been looked at.
_known: WeakKeys[Any, tuple[dict[int, int], int]] = WeakKeys()


def _fingerprint(value: Any) -> int:
    tracer = value.owner
    prints, done = _known.get(tracer) or ({}, 0)
    for node in tracer.nodes[done:]:
        inputs = [prints.get(given, given) for given in node.inputs]
        found = hash((node.op.name, hashed(node.params), *inputs))
        prints.update((made, hash((found, n))) for n, made in enumerate(node.outputs))
    _known[tracer] = prints, len(tracer.nodes)
    return prints.get(value.id, value.id)


OPERATIONS["fingerprint_of_traced"] = _fingerprint
