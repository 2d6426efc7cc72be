"""Rewriting a function's syntax tree, so that it asks `hooks` about whatever could leave it.

The operation itself stays in the user's frame, on the user's line: `g(a)` becomes
`hooks.call(g, a)()`, and `a * b` becomes `hooks.operand(a, 1) * hooks.operand(b, 1)`. The hooks
are a constant of the new code, so it has the original's variables and needs nothing in its globals.

A function that is defined inside is left as it is, and gets a copy of its own when it is called.
"""

import ast
import copy
import types
from typing import Any

from tapelib.following.source import Definition, Source

# The constant that the compiler is given in place of the hooks.
_PLACEHOLDER = "\0tapelib's hooks"
_IDENTITY = (ast.Is, ast.IsNot)
_MEMBERSHIP = (ast.In, ast.NotIn)
_UPDATES = {
    ast.Add: "add",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.LShift: "lshift",
    ast.MatMult: "matmul",
    ast.Mod: "mod",
    ast.Mult: "mul",
    ast.Pow: "pow",
    ast.RShift: "rshift",
    ast.Sub: "sub",
}


def at(place: Any, node: Any) -> Any:
    return ast.copy_location(node, place)


def member(place: Any, name: str) -> ast.expr:
    """`hooks.name`. The compiler would put a call of it on the last line of its position."""
    position = {"lineno": place.lineno, "col_offset": place.col_offset}
    return ast.Attribute(ast.Constant(_PLACEHOLDER, **position), name, ast.Load(), **position)


def hook(name: str, place: Any, *arguments: Any) -> ast.Call:
    given: list[Any] = [
        x if isinstance(x, ast.AST) else at(place, ast.Constant(x)) for x in arguments
    ]
    return at(place, ast.Call(member(place, name), given, []))


def replaced(node: Any, **fields: Any) -> Any:
    """A changed copy, since a part of the tree may be used twice."""
    duplicate = copy.copy(node)
    vars(duplicate).update(fields)
    return duplicate


def with_hooks(
    code: types.CodeType, hooks: types.ModuleType, original: types.CodeType
) -> types.CodeType:
    """`code` with the hooks in the place that was kept for them, in its comprehensions too.

    The functions that it defines get the original's own code objects, by which others know them.
    """
    known = {part: part for part in codes_in(original)}

    def filled(constant: Any) -> Any:
        if isinstance(constant, types.CodeType):
            return known.get(constant) or with_hooks(constant, hooks, original)
        return hooks if type(constant) is str and constant == _PLACEHOLDER else constant

    return code.replace(co_consts=tuple(map(filled, code.co_consts)))


def codes_in(code: types.CodeType) -> list[types.CodeType]:
    parts = [x for x in code.co_consts if isinstance(x, types.CodeType)]
    return parts + [inner for part in parts for inner in codes_in(part)]


class Rewriter:
    """Each `on_X` gives what takes the place of a node of the class `ast.X`."""

    def __init__(self, source: Source) -> None:
        self.code, self.class_name = source.code, source.class_name

    def rewritten(self, definition: Definition) -> Definition:
        return replaced(definition, body=self.visit(definition.body))

    def visit(self, node: Any) -> Any:
        if isinstance(node, list):
            visited = map(self.visit, node)
            return [x for item in visited for x in (item if isinstance(item, list) else [item])]
        if not isinstance(node, ast.AST):
            return node
        return getattr(self, f"on_{type(node).__name__}", self.with_children)(node)

    def with_children(self, node: Any, **fields: Any) -> Any:
        rest = {name: self.visit(x) for name, x in ast.iter_fields(node) if name not in fields}
        return replaced(node, **rest, **fields)

    def mangled(self, name: str) -> str:
        prefix = (self.class_name or "").lstrip("_")
        is_private = prefix and name.startswith("__") and not name.endswith("__")
        return f"_{prefix}{name}" if is_private else name

    def through(self, name: str, node: Any, *arguments: Any, unless: str = "DIRECT") -> ast.expr:
        """`hooks.name(node, ...)`, which would return a value of the types `unless` as it is."""
        value = self.visit(node)
        asked = hook(name, node, value, *arguments)
        if isinstance(value, ast.Constant):
            return value
        if not isinstance(value, ast.Name):
            return asked
        # A name can be read twice, which saves the call.
        test = ast.Compare(hook("type", node, value), [ast.In()], [member(node, unless)])
        return at(node, ast.IfExp(at(node, test), value, asked))

    # Definitions

    def on_Lambda(self, node: Any) -> Any:
        given = node.args
        defaults = {name: self.visit(getattr(given, name)) for name in ("defaults", "kw_defaults")}
        return replaced(node, args=replaced(given, **defaults))

    def on_FunctionDef(self, node: Any) -> Any:
        return replaced(self.on_Lambda(node), decorator_list=self.visit(node.decorator_list))

    on_AsyncFunctionDef = on_FunctionDef

    def on_ClassDef(self, node: ast.ClassDef) -> Any:
        outer, self.class_name = self.class_name, node.name
        body, self.class_name = self.visit(node.body), outer
        return replaced(node, body=body)

    def on_AnnAssign(self, node: ast.AnnAssign) -> Any:
        return self.with_children(node, annotation=node.annotation)

    def on_TypeAlias(self, node: Any) -> Any:
        return node

    # Calls

    def on_Call(self, node: ast.Call) -> ast.expr:
        function, args = self.visit(node.func), self.visit(node.args)
        if node.keywords:
            prepared = hook("call", node, function, *args)
            prepared.keywords = self.visit(node.keywords)
        else:
            prepared = hook(
                "call_by_position", node, function, at(node, ast.Tuple(args, ast.Load()))
            )
        call = at(node, ast.Call(prepared, [], []))
        if isinstance(method := node.func, ast.Attribute) and method.end_lineno != node.lineno:
            # Where the compiler reports the call of a method, in a chain over several lines.
            call.lineno = method.end_lineno
            call.col_offset = max(0, (method.end_col_offset or 0) - len(method.attr))
        return call

    # Operators

    def operand(self, node: ast.expr, depth: int) -> ast.expr:
        """An expression whose value will go through so many operators."""
        if isinstance(node, ast.BinOp) and not isinstance(node.op, ast.Mod):
            left, right = self.operand(node.left, depth + 1), self.operand(node.right, depth + 1)
            return replaced(node, left=left, right=right)
        if isinstance(node, ast.UnaryOp) and not isinstance(node.op, ast.Not):
            return replaced(node, operand=self.operand(node.operand, depth + 1))
        return self.through("operand", node, depth)

    def on_BinOp(self, node: ast.BinOp) -> ast.expr:
        if not isinstance(node.op, ast.Mod):
            return self.operand(node, 0)
        # Text on the left would format whatever stood in for the value on the right.
        return hook("remainder", node, self.visit(node.left), self.visit(node.right))

    def on_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        if isinstance(node.op, ast.Not):
            return replaced(node, operand=self.tested(node.operand))
        return self.operand(node, 0)

    def on_Compare(self, node: ast.Compare) -> ast.expr:
        [first, *others], [right, *_] = node.ops, node.comparators
        if all(isinstance(op, _IDENTITY) for op in node.ops):
            if others or (isinstance(right, ast.Constant) and right.value is None):
                return self.with_children(node)
            name = "identical" if isinstance(first, ast.Is) else "distinct"
            return hook(name, node, self.visit(node.left), self.visit(right))
        if others:
            left, *rest = [self.through("used", x) for x in (node.left, *node.comparators)]
        elif isinstance(first, _MEMBERSHIP):
            left, rest = self.through("used", node.left), [self.through("searched", right)]
        else:
            left, rest = self.through("operand", node.left, 1), [self.through("compared", right)]
        return replaced(node, left=left, comparators=rest)

    def on_AugAssign(self, node: ast.AugAssign) -> Any:
        target, value = node.target, self.visit(node.value)
        if isinstance(target, ast.Name):
            before = replaced(target, ctx=ast.Load())
            after = self.updated(node, before, _UPDATES[type(node.op)], value)
            return at(node, ast.Assign([target], after))
        owner = hook("updating", target, self.visit(target.value))
        return replaced(node, target=self.with_children(target, value=owner), value=value)

    def updated(self, place: Any, name: ast.Name, operator: str, value: ast.expr) -> ast.expr:
        return hook("update", place, operator, name, value)

    # Tests of truth

    def tested(self, node: Any) -> Any:
        if isinstance(node, ast.BoolOp):
            return replaced(node, values=list(map(self.tested, node.values)))
        is_ready = isinstance(node, (ast.Compare, ast.UnaryOp, ast.BinOp))
        return self.visit(node) if is_ready else self.through("tested", node)

    def on_BoolOp(self, node: ast.BoolOp) -> Any:
        return self.tested(node)

    def on_If(self, node: Any) -> Any:
        return self.with_children(node, test=self.tested(node.test))

    on_IfExp = on_While = on_Assert = on_If

    # Attributes and items

    def on_Attribute(self, node: ast.Attribute) -> ast.expr:
        if isinstance(node.ctx, ast.Load) and node.attr == "__class__":
            return hook("class_of", node, self.visit(node.value))
        name = "owner" if isinstance(node.ctx, ast.Load) else "changed_owner"
        owner = self.through(name, node.value, self.mangled(node.attr), unless="BARE")
        return replaced(node, value=owner)

    def on_Subscript(self, node: ast.Subscript) -> ast.expr:
        name = "container" if isinstance(node.ctx, ast.Load) else "changed_container"
        return self.with_children(node, value=self.through(name, node.value, unless="INDEXED"))

    # Iteration

    def iterated(self, node: ast.expr) -> ast.expr:
        is_display = isinstance(node, (ast.Tuple, ast.List))
        return self.visit(node) if is_display else hook("iterated", node, self.visit(node))

    def on_For(self, node: Any) -> Any:
        items = self.iterated(node.iter)
        if unpacking := _unpacking(node.target):
            items = hook("each_unpacked", node.iter, items, unpacking)
        return self.with_children(node, iter=items)

    def on_comprehension(self, node: ast.comprehension) -> Any:
        loop = replaced(node, ifs=[])
        loop = self.with_children(loop) if node.is_async else self.on_For(loop)
        return replaced(loop, ifs=list(map(self.tested, node.ifs)))

    def on_YieldFrom(self, node: Any) -> Any:
        return replaced(node, value=self.iterated(node.value))

    def on_Starred(self, node: ast.Starred) -> Any:
        is_read = isinstance(node.ctx, ast.Load)
        return self.on_YieldFrom(node) if is_read else self.with_children(node)

    def on_Assign(self, node: ast.Assign) -> Any:
        value, shapes = self.visit(node.value), list(map(_unpacking, node.targets))
        is_pairing = isinstance(value, ast.Tuple) and not any(map(any, shapes))
        if all(shapes) and len(shapes) == 1 and not is_pairing:
            unless = "DIRECT" if any(shapes[0]) else "READY"
            value = self.through("unpacked", node.value, shapes[0], unless=unless)
        elif any(shapes) and not is_pairing:
            value = hook("used", node.value, value)
        return self.with_children(node, value=value)

    # Other statements and expressions

    def on_FormattedValue(self, node: Any) -> Any:
        return self.with_children(node, value=hook("shown", node.value, self.visit(node.value)))

    def on_With(self, node: ast.With) -> Any:
        def managed(item: Any) -> Any:
            manager = hook("manager", item.context_expr, self.visit(item.context_expr))
            return self.with_children(item, context_expr=manager)

        return self.with_children(node, items=list(map(managed, node.items)))

    def on_ExceptHandler(self, node: ast.ExceptHandler) -> Any:
        kinds = self.visit(node.type) or member(node, "BaseException")
        block = ast.With([ast.withitem(hook("handling", node, kinds))], self.visit(node.body))
        return self.with_children(node, body=[at(node, block)])

    def on_Match(self, node: ast.Match) -> Any:
        # Python's own test of a class would not take a Tensor for what it stands for. A pattern can
        # only name its class, so each gets a variable.
        cases, bindings = [], []
        for case in node.cases:
            pattern = _FlagsAsClasses().visit(copy.deepcopy(case.pattern))
            cases.append(self.with_children(case, pattern=pattern))
            for part in ast.walk(cases[-1].pattern):
                if isinstance(part, ast.MatchClass):
                    name = f".class{part.lineno}:{part.col_offset}"
                    maker = "flag_class" if isinstance(part.cls, ast.Constant) else "pattern_class"
                    kind = hook(maker, node, self.visit(part.cls))
                    bindings.append(ast.Assign([at(node, ast.Name(name, ast.Store()))], kind))
                    part.cls = at(part.cls, ast.Name(name, ast.Load()))
        match = replaced(node, subject=self.subject(node), cases=cases)
        return [*(at(node, binding) for binding in bindings), match]

    def subject(self, node: ast.Match) -> ast.expr:
        return self.visit(node.subject)


class _FlagsAsClasses(ast.NodeTransformer):
    """`case True` tests identity, which a tensor that stands for a bool would never pass."""

    def visit_MatchSingleton(self, node: ast.MatchSingleton) -> Any:
        flag = at(node, ast.Constant(node.value))
        return node if node.value is None else at(node, ast.MatchClass(flag, [], [], []))


def _unpacking(target: Any) -> tuple[Any, ...]:
    """For `a, (b, c)` it is `((), ((), ()))`. One with a starred part is taken for flat."""
    if not isinstance(target, (ast.Tuple, ast.List)):
        return ()
    is_flat = any(isinstance(part, ast.Starred) for part in target.elts)
    return tuple(() if is_flat else _unpacking(part) for part in target.elts)
