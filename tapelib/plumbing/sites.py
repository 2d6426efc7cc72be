"""What each frame of a stack is in the middle of, for an error that has to name it.

Compiled code has no frame, so its name comes from the source of the frame that called it.
"""

import ast
import inspect
import itertools
import linecache
import site
import sys
import sysconfig
import traceback
from functools import cache
from types import FrameType, ModuleType, TracebackType
from typing import Any, NamedTuple

from tapelib.plumbing.frames import UNFOLLOWED, Line


class Site(NamedTuple):
    frame: FrameType
    # The frame's own have moved on, if it is handling the error.
    offset: int
    number: int

    @property
    def line(self) -> str:
        code = self.frame.f_code
        line = Line(code.co_filename, self.number, code.co_name)
        # What an edited file has there is not what is running.
        return line.place if code in UNFOLLOWED else str(line)

    @property
    def package(self) -> str:
        return str(self.frame.f_globals.get("__name__")).partition(".")[0]

    @property
    def is_installed(self) -> bool:
        """Whether it is in a library, which the user cannot change."""
        return self.frame.f_code.co_filename.startswith(_library_folders())

    def expression(self) -> ast.expr | None:
        code = self.frame.f_code
        positions = itertools.islice(code.co_positions(), max(self.offset, 0) // 2, None)
        first, last, start, end = next(positions)
        if first is None or start is None or code in UNFOLLOWED:
            return None
        lines = [line.encode() for line in linecache.getlines(code.co_filename)[first - 1 : last]]
        try:
            lines[-1] = lines[-1][:end]
            return ast.parse(b"(" + b"".join(lines)[start:] + b")", mode="eval").body
        except (IndexError, SyntaxError, ValueError):
            return None

    def value_of(self, node: ast.expr) -> Any:
        """That of a name or an attribute, if it can be had without running the user's code."""
        if isinstance(node, ast.Name):
            scopes = self.frame.f_locals, self.frame.f_globals, self.frame.f_builtins
            return next((scope[node.id] for scope in scopes if node.id in scope), None)
        if isinstance(node, ast.Attribute) and (owner := self.value_of(node.value)) is not None:
            return inspect.getattr_static(owner, node.attr, None)
        return None

    def callee(self) -> Any:
        """What it is calling, or None if that is not known."""
        node = self.expression()
        return self.value_of(node.func) if isinstance(node, ast.Call) else None

    def callee_name(self) -> str | None:
        """The public name of what it is calling, or else the user's words for it."""
        if not isinstance(node := self.expression(), ast.Call):
            return None
        return public_name(self.value_of(node.func)) or _short(node.func)

    def operation(self) -> str | None:
        """The operator or the subscript that it is evaluating, in the user's words."""
        node = self.expression()
        return f"`{_short(node)}`" if isinstance(node, (ast.BinOp, ast.Subscript)) else None

    def own_name(self) -> str:
        name = self.frame.f_code.co_qualname.rpartition("<locals>.")[2]
        module = self.frame.f_globals.get("__name__", "") if self.is_installed else ""
        return _joined(_public(module), name)


def sites(failure: TracebackType | None = None) -> list[Site]:
    """The stack, innermost first: the present one, or that on which an error was raised."""
    found: list[Site] = []
    outer: FrameType | None = failure.tb_frame.f_back if failure else sys._getframe(1)
    while failure is not None:
        # Cython makes up frames for its compiled code, each with three instructions.
        if len(failure.tb_frame.f_code.co_code) > 6:
            found.insert(0, Site(failure.tb_frame, failure.tb_lasti, failure.tb_lineno))
        failure = failure.tb_next
    stack = traceback.walk_stack(outer) if outer else ()
    return found + [Site(frame, frame.f_lasti, number) for frame, number in stack]


def public_name(function: Any) -> str | None:
    """That by which a public module offers it, if one does."""
    module, name = (getattr(function, part, None) for part in ("__module__", "__name__"))
    if not (isinstance(module, str) and isinstance(name, str)):
        return None
    is_offered = getattr(sys.modules.get(_public(module), ModuleType), name, None) is function
    return _joined(_public(module), name) if is_offered else None


def _short(node: ast.expr) -> str:
    text = ast.unparse(node)
    return text if len(text) <= 50 else f"...{text[-47:]}"


def _public(module: str) -> str:
    return ".".join(itertools.takewhile(lambda part: not part.startswith("_"), module.split(".")))


def _joined(module: str, name: str) -> str:
    return name if module in ("", "builtins") else f"{module}.{name}"


@cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return ("<frozen ", *folders)
