"""The further rewriting for a trace, whose journal must hear of all that the code reads."""

import ast
from typing import Any

from tapelib.following.rewriting import Rewriter, at, hook, member, replaced
from tapelib.following.source import Definition, Source


def closure_over(name: ast.expr) -> ast.expr:
    """`lambda: name`, which is how running code can get at the cell of a variable."""
    return at(name, ast.Lambda(ast.arguments([], [], None, [], [], None, []), name))


class ReportingRewriter(Rewriter):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.cells = {*self.code.co_freevars, *self.code.co_cellvars} - {"__class__"}
        self.locals = {*self.code.co_varnames, "__class__", "__debug__"}
        self.declarations: list[Any] = []
        self.assigned: set[str] = set()

    def rewritten(self, definition: Definition) -> Definition:
        result = super().rewritten(definition)
        if not self.declarations:
            return result
        # A declaration holds for the whole function, also from a branch that is not taken.
        start = list(self.declarations)
        for node in self.declarations:
            for name in filter(self.assigned.__contains__, node.names):
                place = self.place_of(at(node, ast.Name(name, ast.Load())))
                start.append(at(node, ast.Expr(hook("may_write", node, place))))
        return replaced(result, body=[*start, *result.body])  # type: ignore[misc]

    def place_of(self, node: ast.Name) -> ast.expr | None:
        if (name := self.mangled(node.id)) in self.cells:
            return hook("cell", node, closure_over(node))
        return None if name in self.locals else hook("global_variable", node, name)

    def through(self, name: str, node: Any, *arguments: Any, unless: str = "DIRECT") -> ast.expr:
        # Even a list or a module is of interest here, and so is the index of a tensor.
        unless = "SCALARS" if unless == "INDEXED" else "DIRECT"
        return super().through(name, node, *arguments, unless=unless)

    def on_Name(self, node: ast.Name) -> ast.expr:
        place = self.place_of(node) if isinstance(node.ctx, ast.Load) else None
        if not isinstance(node.ctx, ast.Load):
            self.assigned.add(node.id)
        return node if place is None else hook("read", node, place, node)

    def on_Compare(self, node: ast.Compare) -> ast.expr:
        found = super().on_Compare(node)
        if not isinstance(found, ast.Compare) or not isinstance(node.ops[0], (ast.Eq, ast.NotEq)):
            return found
        left, *rest = [
            hook("refuse_traced_text", x, x, True) for x in (found.left, *found.comparators)
        ]
        return replaced(found, left=left, comparators=rest)

    def on_Global(self, node: Any) -> ast.stmt:
        self.declarations.append(node)
        return at(node, ast.Pass())

    on_Nonlocal = on_Global

    def updated(self, place: Any, name: ast.Name, operator: str, value: ast.expr) -> ast.expr:
        if (variable := self.place_of(name)) is None:
            return super().updated(place, name, operator, value)
        return hook("update_place", place, variable, operator, name, value)

    def on_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        names = tuple(alias.name for alias in node.names)
        module = "." * node.level + (node.module or "")
        return [node, at(node, ast.Expr(hook("imported", node, module, names)))]

    # Python looks into a container or an object for these without a call

    def on_keyword(self, node: ast.keyword) -> Any:
        value = self.visit(node.value)
        return replaced(node, value=value if node.arg else hook("mapping", node, value))

    def on_Dict(self, node: ast.Dict) -> ast.expr:
        pairs = zip(node.keys, self.visit(node.values), strict=True)
        values = [value if key else hook("mapping", value, value) for key, value in pairs]
        return self.with_children(node, values=values)

    def subject(self, node: ast.Match) -> ast.expr:
        # The dotted names in its patterns have to stay as they are, so they are read beforehand.
        patterns = [part for case in node.cases for part in ast.walk(case.pattern)]
        names = [self.visit(part.value) for part in patterns if isinstance(part, ast.MatchValue)]
        return hook("subject", node.subject, self.visit(node.subject), *names)

    def on_Try(self, node: ast.Try) -> Any:
        if not node.handlers:
            return self.with_children(node)
        kinds = [h.type or member(h, "BaseException") for h in node.handlers]
        # Python evaluates these only after an error, and so they may be unable to say.
        expected = closure_over(at(node, ast.Tuple(kinds, ast.Load())))
        block = ast.With([ast.withitem(hook("attempt", node, expected))], self.visit(node.body))
        return self.with_children(node, body=[at(node, block)])
