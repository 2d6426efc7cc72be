"""Putting each branch and loop under a driver, which decides how often its blocks run, and how.

The blocks stay in the user's frame, on the user's lines. `if a: b` and `for i in a: b` become

    s = hooks.branch(a, ...)            for s in hooks.for_loop(a, ...):
    if s.begins(True):                      with s as i:
        with s: b                               b
    if s.begins(False):
        with s: pass

and each driver is given a closure, through whose cells it can read and set the variables.
"""

import ast
import itertools
from typing import Any, cast

from tapelib.following.control.facts import RESULT, Facts
from tapelib.following.control.jumps import can_lose_jumps, own_nodes, without_jumps
from tapelib.following.control.liveness import Live, names_bound, names_read
from tapelib.following.reporting import ReportingRewriter, closure_over
from tapelib.following.rewriting import at, hook, member, replaced
from tapelib.following.source import Definition, Source

_SUSPENDING = (ast.Await, ast.Yield, ast.YieldFrom)


def _can_wait(*nodes: ast.AST) -> bool:
    """Whether they mean the same inside a lambda."""
    return not any(
        isinstance(part, (ast.NamedExpr, *_SUSPENDING))
        or getattr(part, "id", "") in ("locals", "super")
        for node in nodes
        for part in ast.walk(node)
    )


def _raised_by(block: list[ast.stmt]) -> str:
    match block[-1] if block else None:
        case ast.Raise(exc=ast.Call(func=ast.Name(name)) | ast.Name(name)):
            return name
        case ast.Assert(test=ast.Constant(False)):
            return "AssertionError"
        case ast.Raise():
            return "RuntimeError"
    return ""


def _name(place: ast.AST, name: str, context: Any = ast.Load) -> Any:
    return at(place, ast.Name(name, context()))


def _method(place: ast.AST, name: str, method: str, argument: Any) -> ast.expr:
    position = {"lineno": place.lineno, "col_offset": place.col_offset}  # type: ignore[attr-defined]
    function = ast.Attribute(_name(place, name), method, ast.Load(), **position)
    return at(place, ast.Call(function, [at(place, ast.Constant(argument))], []))


class ControlRewriter(ReportingRewriter):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._numbers = itertools.count()
        self._in_class = False
        # The names that a driver may leave unsure.
        self._unsure: set[str] = set()

    def rewritten(self, definition: Definition) -> Definition:
        if isinstance(definition, ast.FunctionDef) and can_lose_jumps(definition):
            definition = replaced(definition, body=without_jumps(definition))
            driven = [node for node in own_nodes(definition) if hasattr(node, "live")]
            self._unsure = set().union(*map(names_bound, driven))
        return super().rewritten(definition)

    def on_ClassDef(self, node: ast.ClassDef) -> Any:
        outer, self._in_class = self._in_class, True
        result, self._in_class = super().on_ClassDef(node), outer
        return result

    # Variables

    def place_of(self, node: ast.Name) -> ast.expr | None:
        return None if node.id.startswith(".") else super().place_of(node)

    def on_Name(self, node: ast.Name) -> ast.expr:
        return (
            self._sure(node)
            if isinstance(node.ctx, ast.Load) and not self.place_of(node)
            else super().on_Name(node)
        )

    def _sure(self, name: ast.Name) -> ast.expr:
        if name.id not in self._unsure:
            return name
        test = at(name, ast.Compare(hook("type", name, name), [ast.In()], [member(name, "UNSURE")]))
        return at(name, ast.IfExp(test, hook("sure", name, name), name))

    def on_AugAssign(self, node: ast.AugAssign) -> Any:
        target = node.target
        if not (isinstance(target, ast.Name) and target.id in self._unsure):
            return super().on_AugAssign(node)
        checked = self._sure(replaced(target, ctx=ast.Load()))
        return [at(node, ast.Assign([target], checked)), super().on_AugAssign(node)]

    def _scope(self, node: Any) -> list[ast.expr]:
        """The arguments from which a driver makes its `Scope`."""

        def mangled(names: Any) -> frozenset[str]:
            return frozenset(map(self.mangled, names))

        variables = (self.locals | self.cells) - {"__class__", "__debug__"}
        bound = mangled(names_bound(node))
        used = {x for x in bound | mangled(names_read([node])) if x in variables or x[0] == "."}
        facts = Facts(
            node.lineno,
            bound & used,
            bound - used,
            Live(*map(mangled, node.live)),
            frozenset(self.cells),
            getattr(node, "skipped_by", 0),
            not any(isinstance(part, _SUSPENDING) for part in own_nodes(node)),
            (_raised_by(node.body), _raised_by(node.orelse)),
        )
        place = getattr(node, "test", None) or node.iter
        names = at(place, ast.Tuple([_name(place, x) for x in sorted(used)], ast.Load()))
        # As a constant, it has to be made of plain tuples.
        return [
            at(place, ast.Constant(cast(Any, (*facts[:3], tuple(facts.live), *facts[4:])))),
            closure_over(names),
        ]

    def _with(self, place: ast.AST, name: str, body: Any, target: Any = None) -> ast.stmt:
        body = self.visit(body) or [at(place, ast.Pass())]
        return at(place, ast.With([ast.withitem(_name(place, name), target)], body))

    # Statements

    def on_If(self, node: Any) -> Any:
        if not hasattr(node, "live"):
            return super().on_If(node)
        name, place = f".if {next(self._numbers)}", node.test
        driver = hook("branch", place, self.truth(node.test), *self._scope(node))
        blocks = [
            at(
                place,
                ast.If(_method(place, name, "begins", taken), [self._with(place, name, body)], []),
            )
            for taken, body in ((True, node.body), (False, node.orelse))
        ]
        return [at(place, ast.Assign([_name(place, name, ast.Store)], driver)), *blocks]

    def on_While(self, node: Any) -> Any:
        if not hasattr(node, "live"):
            return super().on_While(node)
        return self._loop(
            node, node.test, hook("while_loop", node.test, node.test.id, *self._scope(node))
        )

    def on_For(self, node: Any) -> Any:
        if not hasattr(node, "live"):
            return super().on_For(node)
        driver = hook("for_loop", node.iter, self._stepped(node.iter), *self._scope(node))
        item = f".item {next(self._numbers)}"
        # The name is dropped at once, so that it keeps nothing alive.
        start = [
            at(node.target, ast.Assign([node.target], _name(node.target, item))),
            at(node.target, ast.Delete([_name(node.target, item, ast.Del)])),
        ]
        return self._loop(
            replaced(node, body=[*start, *node.body]),
            node.iter,
            driver,
            _name(node.target, item, ast.Store),
        )

    def _loop(self, node: Any, place: ast.expr, driver: ast.expr, target: Any = None) -> ast.stmt:
        name = f".loop {next(self._numbers)}"
        return at(
            place,
            ast.For(
                _name(place, name, ast.Store),
                driver,
                [self._with(place, name, node.body, target)],
                [],
            ),
        )

    def _stepped(self, node: ast.expr) -> ast.expr:
        """A call of such as `zip` is only described, since an iterator could not be looked into."""
        if not isinstance(node, ast.Call):
            return self.visit(node)
        prepared = hook("stepped", node, self.visit(node.func), *map(self._stepped, node.args))
        prepared.keywords = self.visit(node.keywords)
        return at(node, ast.Call(prepared, [], []))

    def on_Assign(self, node: ast.Assign) -> Any:
        if getattr(node.value, "is_test", False):
            return replaced(node, value=self.truth(replaced(node.value, is_test=False)))
        if hasattr(node.value, "is_implied"):
            return replaced(node, value=hook("nothing", node, closure_over(_name(node, RESULT))))
        return super().on_Assign(node)

    # Expressions

    def truth(self, node: ast.expr) -> ast.expr:
        """A bool, or a hidden tensor that stands for one."""
        if isinstance(node, ast.BoolOp) and self._is_lazy(*node.values[1:]):
            return self._joined(node, list(map(self.truth, node.values)))
        return hook("truth", node, self.visit(node))

    def _is_lazy(self, *nodes: ast.AST) -> bool:
        return not self._in_class and _can_wait(*nodes)

    def _joined(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        *others, result = values
        for value in reversed(others):
            result = hook(
                "both" if isinstance(node.op, ast.And) else "either",
                node,
                value,
                closure_over(result),
            )
        return result

    def tested(self, node: Any) -> Any:
        return self.truth(node)

    def on_BoolOp(self, node: ast.BoolOp) -> Any:
        if not self._is_lazy(*node.values[1:]):
            return replaced(node, values=[self.through("tested", value) for value in node.values])
        return self._joined(node, self.visit(node.values))

    def on_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        is_negation = isinstance(node.op, ast.Not)
        return (
            hook("negated", node, self.truth(node.operand))
            if is_negation
            else super().on_UnaryOp(node)
        )

    def on_IfExp(self, node: Any) -> Any:
        if not self._is_lazy(node.body, node.orelse):
            return super().on_IfExp(node)
        choices = map(closure_over, self.visit([node.body, node.orelse]))
        return hook("chosen", node, self.truth(node.test), *choices)

    def on_Compare(self, node: ast.Compare) -> ast.expr:
        if len(node.ops) == 1 or not self._is_lazy(*node.comparators[1:]):
            return super().on_Compare(node)
        # `a < b < c` is `(lambda l, m: l < m and m < c)(a, b)`.
        names = [f".{side} {next(self._numbers)}" for side in ("left", "middle")]
        (left, middle), (op, *ops), (second, *rest) = (
            [_name(node, x) for x in names],
            node.ops,
            node.comparators,
        )
        parts = [
            at(node, ast.Compare(left, [op], [middle])),
            at(node, ast.Compare(middle, ops, rest)),
        ]
        function = self._function(at(node, ast.BoolOp(ast.And(), parts)), *names)
        return at(node, ast.Call(function, self.visit([node.left, second]), []))

    def _may_roll(self, node: Any) -> bool:
        """A function made in a round would get its own variable, where Python shares one."""
        parts = [node.elt, *node.generators]
        makes_functions = any(isinstance(x, ast.Lambda) for part in parts for x in ast.walk(part))
        is_plain = not (
            makes_functions
            or hasattr(node, "is_one_round")
            or any(x.is_async for x in node.generators)
        )
        return is_plain and self._is_lazy(*parts)

    def _function(self, body: ast.expr, *names: str) -> ast.expr:
        function: Any = closure_over(self.visit(body))
        function.args.args = [at(body, ast.arg(name)) for name in names]
        return function

    def _over(self, node: Any, items: ast.expr, **fields: Any) -> Any:
        """The comprehension, for these items in place of its first ones."""
        first, *others = node.generators
        return replaced(
            node,
            **{"generators": [replaced(first, iter=items), *others], **fields},
            is_one_round=True,
        )

    def on_ListComp(self, node: ast.ListComp) -> ast.expr:
        if not self._may_roll(node):
            return self.with_children(node)
        name = f".items {next(self._numbers)}"
        function = self._function(self._over(node, _name(node, name)), name)
        return hook("gathered", node, self._stepped(node.generators[0].iter), function)

    def on_Call(self, node: ast.Call) -> ast.expr:
        match node:
            case ast.Call(ast.Name("sum"), [ast.GeneratorExp() as terms, *start], []) if len(
                start
            ) < 2 and self._may_roll(terms):
                return self._sum(node, terms, start)
        return super().on_Call(node)

    def _sum(self, node: ast.Call, terms: ast.GeneratorExp, start: list[ast.expr]) -> ast.expr:
        """It has one function for the call as it stands, and one that adds an item's terms."""
        items, total = (f".{name} {next(self._numbers)}" for name in ("items", "total"))
        first, *others = terms.generators
        inner = replaced(terms, generators=others)
        so_far = _name(node, total)
        added: Any = (
            replaced(node, args=[inner, so_far])
            if others
            else at(node, ast.BinOp(so_far, ast.Add(), terms.elt))
        )
        for test in reversed(first.ifs):
            added = at(node, ast.IfExp(test, added, so_far))
        one = at(node, ast.ListComp(added, [replaced(first, iter=_name(node, items), ifs=[])]))
        plainly = replaced(
            node, args=[self._over(terms, _name(node, items)), *[so_far] * len(start)]
        )
        functions = [
            self._function(x, items, total) for x in (plainly, replaced(one, is_one_round=True))
        ]
        return hook(
            "summed",
            node,
            any(part.ifs for part in terms.generators),
            self.visit(node.func),
            self._stepped(first.iter),
            *functions,
            *self.visit(start),
        )

    def on_Subscript(self, node: ast.Subscript) -> ast.expr:
        """`a[i][j]` need not make the row."""
        if not isinstance(row := node.value, ast.Subscript):
            return super().on_Subscript(node)
        inner = replaced(
            row, value=hook("rows", row, self.visit(row.value)), slice=self.visit(row.slice)
        )
        name = "container" if isinstance(node.ctx, ast.Load) else "changed_container"
        return self.with_children(node, value=hook(name, node, inner))
