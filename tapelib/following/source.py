"""Finding the syntax tree of a function, and compiling one in the function's place.

A tree counts only if it compiles to the very code that is running. So a file that was edited after
its import can never pass off another function as this one.
"""

import __future__

import ast
import contextlib
import functools
import inspect
import itertools
import linecache
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_FUTURE_FLAGS = __future__.annotations.compiler_flag
# Another lambda on the same line may differ in these.
_STAR_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


class NoSource(Exception):
    """Its text says why, as the end of a sentence about the function."""


class Source(NamedTuple):
    code: types.CodeType
    definition: Definition
    # The compiler calls `name.f()` in another way if the module got that name by an import.
    imports: Sequence[str]

    def compiled(self, definition: Definition) -> types.CodeType:
        """The code of a definition that stands where this one did, with the same free variables."""
        code = self.code
        node: Any = ast.Expr(definition) if isinstance(definition, ast.Lambda) else definition
        scopes, variables = _scopes_around(code), list(code.co_freevars)
        for name, is_class in reversed(scopes):
            node = _scope(name, is_class, node, () if is_class else variables)
            variables = variables if is_class else []
        imports = [_placed(ast.Import([ast.alias(name)])) for name in self.imports]
        module = ast.Module([*imports, _placed(node)], [])
        flags = code.co_flags & _FUTURE_FLAGS
        found = compile(module, code.co_filename, "exec", flags, dont_inherit=True)
        # The code of a decorator or a default comes before the function's own.
        for _ in range(len(scopes) + 1):
            found = [x for x in found.co_consts if isinstance(x, types.CodeType)][-1]
            if found.co_name.startswith("<generic parameters"):
                found = [x for x in found.co_consts if isinstance(x, types.CodeType)][-1]
        # A function inside the scope of a class's type parameters is marked as nested.
        flags = code.co_flags & ~_STAR_FLAGS | found.co_flags & _STAR_FLAGS
        return found.replace(co_flags=flags, co_qualname=code.co_qualname)

    @property
    def class_name(self) -> str | None:
        """That of the class whose name the compiler puts before `__private` ones."""
        return next((n for n, is_class in reversed(_scopes_around(self.code)) if is_class), None)


def source_of(function: types.FunctionType) -> Source:
    code, names = function.__code__, function.__globals__
    for _ in range(2):
        lines = linecache.getlines(code.co_filename, names)
        for candidate in [lines] if lines else _texts_of_magics(code):
            with contextlib.suppress(SyntaxError, ValueError):
                if source := _found_in(candidate, code, names):
                    return source
        if not lines:
            raise NoSource("has no source")
        # The lines may be older than the code, if the module was loaded again.
        linecache.checkcache(code.co_filename)
    # All code from `exec` shares this name, under which Python keeps the text of `python -c`.
    is_foreign = code.co_filename == "<string>"
    raise NoSource("has no source" if is_foreign else "was edited after it was imported")


def _found_in(lines: list[str], code: types.CodeType, names: dict[str, Any]) -> Source | None:
    statements, imports = _outline(text := "".join(lines))
    tree = _statement_at(code.co_firstlineno, lines, statements)
    if "@pytest_ar" in names:
        # pytest has rewritten the assertions of the running code.
        sys.modules["_pytest.assertion.rewrite"].rewrite_asserts(tree, text.encode())
        imports += ("@py_builtins", "@pytest_ar")
    # A notebook compiles each statement of a cell on its own, without the imports.
    for definition in _definitions_at(tree, code):
        for known in (imports, ()):
            if (source := Source(code, definition, known)).compiled(definition) == code:
                return source
    return None


def _texts_of_magics(code: types.CodeType) -> Iterator[list[str]]:
    """IPython keeps what `%time` and `%%timeit` run only as a string in the history of cells."""
    if code.co_filename.startswith(("<timed ", "<magic-timeit>")):
        shell = sys.modules["IPython"].get_ipython()
        for cell in reversed(shell.history_manager.input_hist_parsed):
            with contextlib.suppress(SyntaxError):
                for node in ast.walk(ast.parse(cell)) if "_magic('time" in cell else ():
                    if isinstance(node, ast.Constant) and isinstance(node.value, str):
                        yield shell.transform_cell(node.value).splitlines(keepends=True)


@functools.lru_cache(maxsize=256)
def _outline(text: str) -> tuple[list[tuple[int, int]], tuple[str, ...]]:
    """The lines of a file's statements, those in its classes first, and the names that it imports.

    The tree itself is a hundred times as large as the text, and is not kept.
    """
    tree = ast.parse(text)
    members = [x for node in tree.body if isinstance(node, ast.ClassDef) for x in node.body]
    statements = [x for x in members if isinstance(x, Definition)] + tree.body
    return [(_first_line(x), x.end_lineno or 0) for x in statements], tuple(set(_imported(tree)))


def _statement_at(line: int, lines: list[str], statements: list[tuple[int, int]]) -> ast.Module:
    first, last = next((span for span in statements if span[0] <= line <= span[1]), (1, 0))
    text = "".join(lines[first - 1 : last])
    return ast.parse(("if 1:" if text[:1].isspace() else "") + "\n" * (first - 1) + text)


def _imported(node: ast.AST) -> Iterator[str]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.alias):
            yield from {child.asname or child.name.partition(".")[0]} - {"*"}
        elif not isinstance(child, (ast.expr, Definition, ast.ClassDef)):
            yield from _imported(child)


def _first_line(node: Any) -> int:
    return min(
        [getattr(node, "lineno", 0), *(d.lineno for d in getattr(node, "decorator_list", ()))]
    )


def _definitions_at(node: ast.AST, code: types.CodeType) -> Iterator[Definition]:
    line = code.co_firstlineno
    for child in ast.iter_child_nodes(node):
        if _first_line(child) <= line <= (getattr(child, "end_lineno", None) or line):
            is_here = isinstance(child, Definition) and _first_line(child) == line
            if is_here and getattr(child, "name", "<lambda>") == code.co_name:
                yield child  # type: ignore[misc]
            yield from _definitions_at(child, code)


def _scopes_around(code: types.CodeType) -> list[tuple[str, bool]]:
    """The name of each, and whether it is a class."""
    parts = code.co_qualname.split(".")
    scopes = [
        (name, following != "<locals>" and not name.startswith("<"))
        for name, following in itertools.pairwise(parts)
        if name != "<locals>"
    ]
    # Type parameters, and a `global` statement, leave a scope out of the qualified name.
    if set(code.co_freevars) - {"__class__"} and all(is_class for _, is_class in scopes):
        scopes.insert(0, ("<scope>", False))
    return scopes


def _scope(name: str, is_class: bool, inner: ast.stmt, variables: Any) -> ast.stmt:
    template = "class _: pass" if is_class else f"def _({', '.join(variables)}): pass"
    node: Any = ast.parse(template).body[0]
    node.name, node.body = name, [_placed(inner)]
    return node


def _placed(node: Any) -> Any:
    """A node that was made here, with the position that the compiler insists on."""
    for part in (node, *getattr(node, "names", ())):
        if not hasattr(part, "lineno"):
            part.lineno = part.col_offset = 0
    return node
