"""`Interface`: all that a graph has besides its body."""

from typing import NamedTuple

from tapelib.core.tensor import Tensor
from tapelib.core.variable import Variable
from tapelib.plumbing.nest import Nest


class Interface(NamedTuple):
    """How the parameters and results of a body correspond to a call."""

    # `(args, kwargs)` and what is returned, with a `Placeholder` for each array. These come first.
    arguments: Nest
    results: Nest
    # The further parameters: variables, and tensors that were being differentiated.
    captured: tuple[Tensor, ...]
    # The variables that take the further results, and those of them that are never read.
    assigned: tuple[Variable, ...]
    unread: frozenset[Variable] = frozenset()
