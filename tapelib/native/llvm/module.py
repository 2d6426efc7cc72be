"""`Module`: the functions that are compiled together, as LLVM's assembly language."""

from typing import Any

import numpy as np


class Module:
    def __init__(self, vector_bytes: int) -> None:
        self.vector_bytes = vector_bytes
        # Arrays and other objects whose addresses are in the code.
        self.kept: list[Any] = []
        # For whoever writes a function that is needed many times.
        self.cache: dict[Any, Any] = {}
        # The functions of the C library that the code calls, or that LLVM may call for it.
        self.imports: set[str] = set()
        self._names: dict[tuple[str, ...], str] = {}
        self._defined: set[str] = set()
        self._declarations: set[str] = set()

    def defined(self, returned: str, parameters: str, body: str, exported: str) -> str:
        """Gives the function's name. Those that are alike share one."""
        name = f"@{exported}" if exported else f"@f{len(self._names)}"
        name = self._names.setdefault((returned, parameters, body, exported), name)
        self._defined.add(name)
        return name

    def declared(self, name: str, returned: str, parameters: list[str]) -> str:
        # LLVM declares its own functions, for whichever types they are called with.
        if name not in self._defined and not name.startswith("@llvm."):
            self.imports.add(name.removeprefix("@"))
            self._declarations.add(f"declare {returned} {name}({', '.join(parameters)})")
        return name

    def address_of(self, array: np.ndarray[Any, Any]) -> int:
        self.kept.append(array)
        return array.ctypes.data

    def __str__(self) -> str:
        functions = [
            f"define {'internal' * (not exported)} {returned} {name}({parameters}) #0 {{{body}\n}}"
            for (returned, parameters, body, exported), name in self._names.items()
        ]
        bits = 8 * self.vector_bytes
        wide = f'"min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'
        attributes = f"attributes #0 = {{ nounwind noinline {wide} }}"
        return "\n".join([*sorted(self._declarations), *functions, attributes])
