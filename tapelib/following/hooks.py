"""All that rewritten code calls. This module is a constant of that code."""

# ruff: noqa: F401

import builtins

from tapelib.core.opaque import refuse_traced_text
from tapelib.core.operands import SCALARS
from tapelib.following.access.attributes import BARE, changed_owner, owner
from tapelib.following.access.items import INDEXED, changed_container, container, rows
from tapelib.following.access.updates import update_place, updating
from tapelib.following.blocks import handling, manager
from tapelib.following.drivers.deciding import (
    both,
    branch,
    chosen,
    either,
    for_loop,
    negated,
    nothing,
    truth,
    while_loop,
)
from tapelib.following.drivers.steps import gathered, stepped, summed
from tapelib.following.identity import distinct, flag_class, identical
from tapelib.following.iteration import READY, each_unpacked, iterated, unpacked
from tapelib.following.operands import DIRECT, compared, operand, remainder, shown, update
from tapelib.following.quick_calls import call, call_by_position
from tapelib.following.stakes import tested, used
from tapelib.following.state.reports import (
    attempt,
    cell,
    global_variable,
    imported,
    mapping,
    may_write,
    read,
    subject,
)
from tapelib.following.unsure import UNSURE, sure
from tapelib.following.versions import (
    arrays,
    conversions,
    decisions,
    flat_iterators,
    generated,
    higher_order,
    ordering,
    plain_arrays,
    polynomials,
    scalars,
)
from tapelib.following.versions.kinds import class_of, pattern_class
from tapelib.following.versions.protocols import searched

# The user's module may have its own things under these names.
type, BaseException = builtins.type, builtins.BaseException
