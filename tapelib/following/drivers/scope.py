"""The variables of a statement, as its driver gets at them."""

import sys
import types
from typing import Any

from tapelib.following.control.facts import BREAK, CONTINUE, JUMP, RESULT, RETURN, Facts
from tapelib.following.control.liveness import Live
from tapelib.following.state.places import Binding, ClosureCell, SavedPlace


class Scope:
    """`closure` is a function that names the variables of the statement, and so has their cells."""

    def __init__(self, facts: Facts, closure: types.FunctionType) -> None:
        self.facts, self._globals = facts, closure.__globals__
        self.cells = dict(zip(closure.__code__.co_freevars, closure.__closure__ or (), strict=True))
        # Those of the functions that it calls as if their code were its own.
        self.other_cells: list[Any] = []
        self.where = f"{closure.__code__.co_filename}, line {facts.line}"

    def __getitem__(self, name: str) -> Any:
        return ClosureCell(self.cells[name]).value

    def all_cells(self) -> list[Any]:
        return [*self.cells.values(), *self.other_cells]

    def jump(self) -> Any:
        return self[JUMP] if JUMP in self.facts.bound else 0

    def variables(self) -> dict[str, SavedPlace]:
        return {name: ClosureCell(self.cells[name]) for name in sorted(self.facts.bound)}

    def globals(self) -> list[SavedPlace]:
        return [Binding(self._globals, name) for name in sorted(self.facts.bound_globals)]

    def live_after(self, jumps: int) -> frozenset[str]:
        """After one of these kinds of jump, or after none."""
        live = self.facts.live
        found = live.always | (live.onward if not jumps else frozenset())
        for kind, names in ((CONTINUE, live.continued), (BREAK, live.broken), (RETURN, {RESULT})):
            found |= names if jumps & kind else frozenset()
        return found | {JUMP}


def scope_of_expression(closure: Any, *parts: Any) -> Scope:
    """For a statement of tapelib's own that stands for one. It may set only `value`."""
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__package__")).startswith("tapelib."):
        frame = frame.f_back
    names = frozenset(["value"]).intersection(closure.__code__.co_freevars)
    scope = Scope(Facts(frame.f_lineno, names, frozenset(), Live(names), frozenset()), closure)
    scope.where = f"{frame.f_code.co_filename}, line {frame.f_lineno}"
    scope.other_cells = [cell for part in parts for cell in part.__closure__ or ()]
    return scope
