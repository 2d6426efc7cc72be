"""Writing a graph in Graphviz's DOT language, and showing it in a notebook."""

import shutil
import subprocess
from collections.abc import Iterable
from typing import Any

# Laying out a graph takes far more than linear time, and a notebook waits for it.
_MOST_LINES_DRAWN = 1500
_SECONDS_TO_DRAW = 10
_LINES_SHOWN = 60
_LONGEST_LABEL_LINE = 60


class Dot(str):
    """DOT text. A notebook shows the picture if Graphviz's `dot` is on the PATH, else the text."""

    __slots__ = ()

    def __repr__(self) -> str:
        lines = self.splitlines()
        if len(lines) > _LINES_SHOWN:
            lines[_LINES_SHOWN:] = [f"... {len(lines) - _LINES_SHOWN} more lines; print() has all"]
        return "\n".join(lines)

    def _repr_svg_(self) -> str | None:
        program = shutil.which("dot")
        if program is None or self.count("\n") > _MOST_LINES_DRAWN:
            return None
        try:
            drawn = subprocess.run(
                [program, "-Tsvg"],
                input=self,
                capture_output=True,
                encoding="utf-8",
                timeout=_SECONDS_TO_DRAW,
                check=True,
            )
        except (OSError, subprocess.SubprocessError):
            return None
        return drawn.stdout


class Digraph:
    """A graph under construction. Every name, label and attribute is taken as plain text."""

    def __init__(self) -> None:
        self._lines = [
            'graph [ranksep="0.3", nodesep="0.3"]',
            'node [fontname="Helvetica", fontsize="11", shape="box", style="rounded,filled", '
            'fillcolor="white", color="gray40", height="0.3", margin="0.12,0.05"]',
            'edge [fontname="Helvetica", fontsize="9", color="gray40", arrowsize="0.7"]',
        ]

    def node(self, name: Any, label: Iterable[str], **attributes: str) -> None:
        """Add a node, whose label has these lines."""
        text = "\\n".join(_escaped(_shortened(line)) for line in label)
        self._lines.append(f'"{_escaped(name)}" [label="{text}"{_listed(attributes, ", ")}]')

    def edge(self, tail: Any, head: Any, **attributes: str) -> None:
        options = f" [{_listed(attributes, '')}]" if attributes else ""
        self._lines.append(f'"{_escaped(tail)}" -> "{_escaped(head)}"{options}')

    def text(self) -> Dot:
        return Dot("digraph {\n" + "".join(f"  {line};\n" for line in self._lines) + "}\n")


def _listed(attributes: dict[str, str], prefix: str) -> str:
    listed = ", ".join(f'{name}="{_escaped(value)}"' for name, value in attributes.items())
    return listed and prefix + listed


def _shortened(line: str) -> str:
    return line if len(line) <= _LONGEST_LABEL_LINE else line[: _LONGEST_LABEL_LINE - 3] + "..."


def _escaped(value: Any) -> str:
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(value))
    # Graphviz reads entities such as &lt; even in a quoted string.
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
