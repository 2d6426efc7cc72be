"""Giving each buffer a place in one workspace, which later buffers take over when it is dead."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapelib.graph.control import stack
from tapelib.native.loop_ir.expressions import Buffer
from tapelib.native.loop_ir.statements import MakeRoom, Statement, all_statements
from tapelib.native.loop_ir.views import Strided

CACHE_LINE = 64


class Memory(np.ndarray):
    """The workspace of one call, and by the offsets of their addresses, its stacks."""

    stacks: dict[int, NDArray[Any]]
    # The bytes of them all.
    total: int
    # The same bytes, and views of them. A view of this object itself would keep it alive.
    plain: NDArray[Any]
    views: dict[Strided, NDArray[Any]]

    def grow(self, offset: int, size: int) -> None:
        """Give a stack at least so many bytes more."""
        old = self.stacks.setdefault(offset, np.empty(0, np.uint8))
        if old.size + size > stack.BUDGET:
            raise stack.OverBudget
        old.resize(min(old.size * 3 // 2 + size + 4096, stack.BUDGET), refcheck=False)
        self.total = self.size + sum(each.size for each in self.stacks.values())
        self[offset : offset + 16].view(np.int64)[:] = old.ctypes.data, old.size // 8


class Workspace:
    def __init__(self, statements: Sequence[Statement], reserved: int) -> None:
        self.offsets: dict[Buffer, int] = {}
        self.size = reserved
        # By size. The last to be freed is taken first, being the likeliest to be in the cache.
        self._free: dict[int, list[int]] = collections.defaultdict(list)
        for statement in all_statements(statements):
            if type(statement) is MakeRoom and statement.stack not in self.offsets:
                self.offsets[statement.stack], self.size = self.size, self.size + 16
        # So many bytes have to start as zeros.
        self.header = self.size
        self._place(statements)

    def new_memory(self) -> Memory:
        whole = np.empty(self.size + CACHE_LINE, np.uint8)
        plain = whole[-whole.ctypes.data % CACHE_LINE :]
        memory = plain.view(Memory)
        memory.plain, memory.views = plain, {}
        memory[: self.header], memory.stacks, memory.total = 0, {}, self.size
        return memory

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
