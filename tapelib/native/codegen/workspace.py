"""Giving each buffer a place in one workspace, which later buffers take over when it is dead."""

import collections
from collections.abc import Sequence

from tapelib.native.loop_ir.expressions import Buffer
from tapelib.native.loop_ir.statements import Statement

CACHE_LINE = 64


class Workspace:
    def __init__(self, statements: Sequence[Statement], reserved: int) -> None:
        self.offsets: dict[Buffer, int] = {}
        self.size = reserved
        # By size. The last to be freed is taken first, being the likeliest to be in the cache.
        self._free: dict[int, list[int]] = collections.defaultdict(list)
        self._place(statements)

    def _place(self, statements: Sequence[Statement]) -> None:
        """What a loop or a branch shares with the code around it lives for the whole of it."""
        last = {b: statement for statement in statements for b in statement.uses if self._is_new(b)}
        for statement in statements:
            for buffer in filter(self._is_new, uses := statement.uses):
                self.offsets[buffer] = self._allocate(_rounded(buffer.size))
            for block in statement.blocks:
                self._place(block)
            for buffer in uses:
                if last.get(buffer) is statement:
                    self._free[_rounded(buffer.size)].append(self.offsets[buffer])

    def _is_new(self, buffer: Buffer) -> bool:
        return buffer.constant is None and buffer.given is None and buffer not in self.offsets

    def _allocate(self, size: int) -> int:
        if self._free[size]:
            return self._free[size].pop()
        start = self.size + -self.size % min(size, CACHE_LINE)
        # Arrays that lie whole pages apart would compete for the same few lines of the cache.
        self.size = start + size + 5 * CACHE_LINE * (size >= 4096)
        return start


def _rounded(size: int) -> int:
    """Up to one of four sizes in each octave, so that arrays which grow can still reuse memory."""
    if size <= CACHE_LINE:
        return 1 << (max(size, 8) - 1).bit_length()
    return size + -size % max(CACHE_LINE, 1 << size.bit_length() - 3)
