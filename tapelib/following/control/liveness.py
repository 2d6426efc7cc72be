"""Which variables may still be read, at each point of a function."""

import ast
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Names = frozenset[str]
_BINDING = (
    ast.FunctionDef,
    ast.AsyncFunctionDef,
    ast.ClassDef,
    ast.ExceptHandler,
    ast.MatchAs,
    ast.MatchStar,
)


class Live(NamedTuple):
    """The names that may be read after a statement, by the way in which that ends."""

    onward: Names = frozenset()
    continued: Names = frozenset()
    broken: Names = frozenset()
    # Those that a handler or a `finally` clause may read, and so a `return` too.
    always: Names = frozenset()

    def going_on_to(self, names: Names) -> "Live":
        return self._replace(onward=names)


def names_read(nodes: Iterable[ast.AST | None]) -> Names:
    found, pending = set[str](), list(filter(None, nodes))
    while pending:
        node = pending.pop()
        parts = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            found.add(node.id)
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            found.add(node.target.id)
        elif loops := getattr(node, "generators", None):
            # A comprehension has variables of its own, except in its first iterable.
            found |= names_read(parts) - _names_surely_bound(x.target for x in loops)
            parts = [loops[0].iter]
        pending += parts
    return frozenset(found)


def names_bound(node: ast.AST) -> Names:
    """All that it may bind or delete in its own scope."""
    if isinstance(node, ast.Name):
        return frozenset(() if isinstance(node.ctx, ast.Load) else [node.id])
    if isinstance(node, ast.alias):
        return frozenset([node.asname or node.name.partition(".")[0]])
    own = [node.name if isinstance(node, _BINDING) else getattr(node, "rest", None)]
    parts = list(ast.iter_child_nodes(node))
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)):
        parts = []
    elif isinstance(node, ast.comprehension):
        parts.remove(node.target)
    return frozenset(filter(None, own)).union(*map(names_bound, parts))


def _names_surely_bound(targets: Iterable[ast.AST]) -> Names:
    return frozenset().union(
        *[names_bound(x) for x in targets if not isinstance(x, (ast.Subscript, ast.Attribute))]
    )


def live_before(statements: Sequence[ast.stmt], live: Live) -> Names:
    names = live.onward
    for statement in reversed(statements):
        names = _before(statement, live.going_on_to(names)) | live.always
    return names


def within_loop(node: ast.For | ast.While, live: Live) -> Live:
    """For its body. What is live `onward` is so at the start of any round."""
    head = live_before(node.orelse, live)
    exposed = live_before(node.body, Live(head, head, live.onward, live.always))
    if isinstance(node, ast.For):
        head |= exposed - _names_surely_bound([node.target]) | names_read([node.target])
    else:
        head |= exposed | names_read([node.test])
    return Live(head, head, live.onward, live.always)


def within_try(node: ast.Try | ast.TryStar, live: Live) -> Live:
    """An error can leave the body anywhere, so no assignment in it is sure to happen."""
    later = names_read([*node.handlers, *node.finalbody]).union(*live)
    return live._replace(always=later)


def _before(node: ast.stmt, live: Live) -> Names:
    match node:
        case ast.If():
            return (
                names_read([node.test])
                | live_before(node.body, live)
                | live_before(node.orelse, live)
            )
        case ast.For():
            return names_read([node.iter]) | within_loop(node, live).onward
        case ast.While():
            return within_loop(node, live).onward
        case ast.Continue():
            return live.continued
        case ast.Break():
            return live.broken
        case ast.Return() | ast.Raise():
            return names_read([node])
        case ast.With():
            # A context manager may swallow an error, as `suppress` does.
            return names_read(node.items) | live_before(node.body, live) | live.onward
        case ast.Assign():
            return live.onward - _names_surely_bound(node.targets) | names_read([node])
        case ast.AnnAssign(value=ast.expr()):
            return live.onward - _names_surely_bound([node.target]) | names_read([node])
        case ast.Try() | ast.TryStar() | ast.Match():
            return names_read([node]).union(*live)
    return live.onward | names_read([node])
