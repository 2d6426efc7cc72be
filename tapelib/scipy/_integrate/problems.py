"""What there is to know of an initial value problem besides its numbers."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any

from tapelib.scipy._solving.pure import Pure
from tapelib.scipy._solving.switches import Switches

EXPLICIT = ("RK23", "RK45", "DOP853")
# SciPy raises any smaller one to about this.
LEAST_RTOL = 1e-13


@dataclasses.dataclass(eq=False)
class Problem:
    """y' = rate(t, y, *operands). The op takes y0, atol, t0, the end, the times and those."""

    name: str
    rate: Pure
    method: str
    rtol: Any
    max_step: float = math.inf
    first_step: float | None = None
    # The user's own call of SciPy, as a function of the rate on values and of the five others.
    call: Callable[..., Any] | None = None
    # Why there is no derivative, if the solve has failed.
    failure: str | None = None
    # True if the solution is read many times, so that a derivative should keep all its steps.
    is_dense: bool = False
    # False once it has failed in machine code.
    may_compile: bool = True

    # For the problem of a derivative, whose state is blocks of the size of the user's: the user's
    # rate, that size, and the number of its operands.
    origin: tuple[Pure, int, int] | None = None
    # The rates that it differentiates, each with the size of its state.
    switches: tuple[tuple[Switches, int], ...] = ()
    # The problems that derive from it, and its last dense solution.
    kept: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    def derived(self, rate: Pure, size: int, moving: tuple[bool, ...], blocks: int) -> "Problem":
        """That of so many tangents beside its state. `moving` is for the operands of its rate."""
        return dataclasses.replace(
            self,
            rate=rate,
            # The solver looks at the mean square, in which one block's error would drown.
            rtol=max(self.rtol / math.sqrt(blocks), LEAST_RTOL),
            first_step=None,
            call=None,
            origin=self.origin or (self.rate, size, len(moving)),
            switches=(*self.switches, (Switches(self.rate, 2, (False, True, *moving)), size)),
            kept={},
        )
