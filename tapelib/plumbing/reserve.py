"""Memory that one call of a function hands on to the next.

A tape frees all its arrays together, and glibc then gives the top of its heap back to the system.
The next gradient would fault it in afresh, which can take longer than the arithmetic. A pool of
arrays would not do, since most are made inside NumPy's operators, which take no `out`.
"""

import sys

import numpy as np

if sys.platform == "linux":
    import resource

_BYTES = 1 << 26
# Below the size from which a piece would be mapped by itself, away from the heap.
_PIECE = 120 << 10


class Reserve:
    """Room for a function's arrays, once it is seen to need some. It goes when the function does.

    The room is taken in pieces, of which only the highest is kept. So NumPy can allocate in the
    rest, which stays in the process. No setting of the allocator is changed.
    """

    __slots__ = ("_calls", "_faults", "_roof")

    def __init__(self) -> None:
        self._calls = self._faults = 0
        self._roof: object = None

    def note_call(self) -> None:
        self._calls = calls = self._calls + 1
        # It looks at calls 1, 2, 4, 8 and so on. The first few fault in any case.
        if calls & (calls - 1) or self._roof is not None or sys.platform != "linux":
            return
        before, self._faults = self._faults, resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        if calls > 2 and (self._faults - before) * resource.getpagesize() > calls * _PIECE:
            self.take()

    def take(self) -> None:
        """In the heap of the calling thread."""
        if self._roof is None:
            pieces = [np.empty(_PIECE, np.uint8) for _ in range(_BYTES // _PIECE)]
            self._roof = max(pieces, key=lambda piece: piece.__array_interface__["data"])
