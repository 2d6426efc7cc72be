"""The names that a piece of Python code reads and binds."""

import dis
import functools
import itertools
import types
from typing import Any, NamedTuple

# A constant that is text may be for getattr, or the key of a dict.
_NAMING = frozenset({*dis.hasname, *dis.hasconst})
_ADDING = frozenset({"append", "extend"})
_LOADING_ONE = frozenset(
    f"LOAD_{what}" for what in ("CONST", "DEREF", "FAST", "FAST_BORROW", "GLOBAL", "SMALL_INT")
)
# What follows the container and the key in `a[key] = b` and in `a[key] += b`.
_WRITING_ITEM = frozenset({("STORE_SUBSCR", None), ("COPY", 2)})


class Names(NamedTuple):
    variables: frozenset[str]
    attributes: frozenset[str]
    # Those of both kinds that it binds, and the constant keys that it assigns to.
    stored: frozenset[str]
    # All that it reads, local ones too, except as the second item of a pair that it returns.
    used: frozenset[str]
    # Each attribute with the name before its dot, and each variable with None.
    paths: frozenset[tuple[Any, str]]


@functools.lru_cache(maxsize=1024)
def names_in(
    code: types.CodeType, logs: bool, tallies: bool, rule: types.CodeType | None = None
) -> Names:
    """A log is a list that the code only adds to. A tally is its own state: a container that it
    only assigns to, or a list that it adds to and also reads.

    The functions that the code defines count too, except a `rule` that it only returns.
    """
    variables: set[str] = set()
    attributes: set[str] = set()
    stored: set[str] = set()
    paths: set[tuple[Any, str]] = set()
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    writes = [(each.opname, each.arg) in _WRITING_ITEM for each in steps] + [False]
    adds = {n - 1 for n, x in enumerate(steps) if x.opcode in dis.hasname and x.argval in _ADDING}
    added_to = [_path(steps, n) for n in adds]
    for n, (this, following) in enumerate(itertools.pairwise(steps)):
        if (not logs and n in adds) or (not tallies and _path(steps, n) in added_to):
            continue
        if not tallies and writes[n + 2] and following.opname in _LOADING_ONE:
            continue
        if this.opname.startswith(("STORE_", "DELETE_")) and "FAST" not in this.opname:
            stored.add(this.argval)
        if this.opname.endswith(("_GLOBAL", "DEREF")):
            variables.add(this.argval)
            paths.add(_path(steps, n))
        elif this.opcode in _NAMING and type(this.argval) is str:
            attributes.add(this.argval)
            if steps[n - 1].opname != "SWAP":
                paths.add(_path(steps, n))
            if writes[n + 1] and this.opcode in dis.hasconst:
                stored.add(this.argval)
    used, returned = _reads(steps)
    left_out = rule if used.isdisjoint(returned) else None
    parts = [x for x in code.co_consts if isinstance(x, types.CodeType) and x is not left_out]
    inner = [names_in(part, logs, tallies, rule) for part in parts]
    own = variables, attributes, stored, used, paths
    return Names(*[frozenset[Any]().union(*sets) for sets in zip(own, *inner, strict=True)])


def _path(steps: list[dis.Instruction], n: int) -> tuple[Any, str]:
    if steps[n].opname.endswith(("_GLOBAL", "DEREF")):
        return None, steps[n].argval
    # `a.b += c` copies `a` to read from it, and swaps it back to write.
    before = steps[n - 2] if steps[n - 1].opname == "COPY" else steps[n - 1]
    return _mentioned(before)[-1], steps[n].argval


def _mentioned(step: dis.Instruction) -> list[Any]:
    """One instruction may deal with two local variables."""
    return list(step.argval) if step.opname.count("FAST") == 2 else [step.argval]


def _reads(steps: list[dis.Instruction]) -> tuple[set[str], set[str]]:
    """The names that are read to be used, and those read to end a tuple that is returned."""
    used: set[str] = set()
    returned: set[str] = set()
    for n, this in enumerate(steps):
        if "LOAD_" in this.opname and this.opcode not in dis.hasconst:
            names = _mentioned(this)
            if [each.opname for each in steps[n + 1 : n + 3]] == ["BUILD_TUPLE", "RETURN_VALUE"]:
                returned.add(names.pop())
            used.update(names[1:] if this.opname.startswith("STORE_") else names)
    return used, returned
