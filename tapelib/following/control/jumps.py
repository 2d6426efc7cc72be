"""Turning `break`, `continue` and `return` into assignments to a flag.

Whatever a jump would skip is put under an `if` on that flag. So a branch on a traced value is left
with only values to choose between. Each `if`, `for` and `while` is given what is `live` after it.
"""

import ast
import copy
import functools
import operator
from collections.abc import Iterator
from typing import Any

from tapelib.following.control.facts import BREAK, CONTINUE, JUMP, RESULT, RETURN
from tapelib.following.control.liveness import Live, live_before, within_loop, within_try
from tapelib.following.rewriting import at, replaced

_KINDS = {ast.Continue: CONTINUE, ast.Break: BREAK, ast.Return: RETURN}
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Its parts, but for those inside functions and classes."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, _SCOPES):
            yield from own_nodes(child)


def can_lose_jumps(function: ast.FunctionDef) -> bool:
    """A `finally` clause runs with the flag set. And `locals` would show the flag."""
    for node in own_nodes(function):
        clause = ast.Module(getattr(node, "finalbody", []), [])
        if any(type(part) in _KINDS for part in own_nodes(clause)):
            return False
        match node:
            case ast.Call(func=ast.Name("dir" | "locals" | "vars"), args=[]):
                return False
    return True


def without_jumps(function: ast.FunctionDef) -> list[ast.stmt]:
    """Its body."""
    body, first, last = function.body, function.body[0], function.body[-1]
    if any(isinstance(x, ast.Return) and x is not last for x in own_nodes(function)):
        nothing = replaced(at(last, ast.Constant(None)), is_implied=True)
        body = [*body, *[at(last, ast.Return(nothing))] * _may_go_on(body)]
        body = [*_block(body, Live()), at(last, ast.Return(_name(last, RESULT)))]
    else:
        ending = [last] * isinstance(last, ast.Return)
        body = _block(body[: len(body) - len(ending)], Live(live_before(ending, Live()))) + ending
    return [_assignment(first, JUMP, 0), *body]


def _may_go_on(statements: list[ast.stmt]) -> bool:
    """Whether their end can be reached."""
    match statements[-1] if statements else None:
        case ast.Return() | ast.Raise():
            return False
        case ast.If(body=body, orelse=orelse):
            return _may_go_on(body) or _may_go_on(orelse)
        case ast.While(test=ast.Constant(value=1), body=body):
            return bool(_jumps_from(body) & BREAK)
        case ast.For(body=body, orelse=orelse) | ast.While(body=body, orelse=orelse):
            return bool(_jumps_from(body) & BREAK) or _may_go_on(orelse)
    return True


def _blocks_of(node: ast.AST) -> list[list[ast.stmt]]:
    parts = [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    blocks = [getattr(part, name, []) for part in parts for name in ("body", "orelse")]
    return [] if isinstance(node, _SCOPES) else blocks


def _jumps_from(statements: list[ast.stmt]) -> int:
    """The kinds of jump that can leave them."""
    kinds = 0
    for node in statements:
        if isinstance(node, (ast.For, ast.While)):
            kinds |= _jumps_from(node.body) & RETURN | _jumps_from(node.orelse)
        else:
            inner = map(_jumps_from, _blocks_of(node))
            kinds |= functools.reduce(operator.or_, inner, _KINDS.get(type(node), 0))
    return kinds


def _name(place: ast.AST, name: str) -> ast.expr:
    return at(place, ast.Name(name, ast.Load()))


def _assignment(place: ast.AST, name: str, value: Any) -> ast.stmt:
    value = value if isinstance(value, ast.AST) else at(place, ast.Constant(value))
    return at(place, ast.Assign([at(place, ast.Name(name, ast.Store()))], value))


def _keeping(place: ast.AST, kinds: int) -> ast.stmt:
    """The statement after which only these kinds of jump are still under way."""
    mask = at(place, ast.Constant(kinds))
    return _assignment(
        place, JUMP, at(place, ast.BinOp(_name(place, JUMP), ast.BitAnd(), mask)) if kinds else 0
    )


def _guarded(statements: list[ast.stmt], kinds: int, live: Live) -> list[ast.stmt]:
    if not (kinds and statements):
        return statements
    place = statements[0]
    test = at(place, ast.Compare(_name(place, JUMP), [ast.Eq()], [at(place, ast.Constant(0))]))
    guard = at(place, ast.If(test, [_keeping(place, 0), *statements], []))
    return [replaced(guard, live=live, skipped_by=kinds)]


def _block(statements: list[ast.stmt], live: Live) -> list[ast.stmt]:
    lives = []
    for node in reversed(statements):
        lives.append(live)
        live = live.going_on_to(live_before([node], live))
    result: list[ast.stmt] = []
    run: list[ast.stmt] = []
    earlier = 0
    for node, live in zip(statements, reversed(lives), strict=True):
        run += _statement(node, live)
        if (kinds := _jumps_from([node])) or node is statements[-1]:
            result += _guarded(run, earlier, live)
            run, earlier = [], earlier | kinds
    return result


def _statement(node: ast.stmt, live: Live) -> list[ast.stmt]:
    match node:
        case ast.Break() | ast.Continue():
            return [_assignment(node, JUMP, _KINDS[type(node)])]
        case ast.Return():
            return [_assignment(node, RESULT, node.value), _assignment(node, JUMP, RETURN)]
        case ast.Assert() if __debug__:
            failing = replaced(node, test=at(node.test, ast.Constant(False)))
            test = at(node.test, ast.UnaryOp(ast.Not(), node.test))
            return [replaced(at(node, ast.If(test, [failing], [])), live=live)]
        case ast.If():
            return [
                replaced(
                    node, body=_block(node.body, live), orelse=_block(node.orelse, live), live=live
                )
            ]
        case ast.For() | ast.While():
            return _loop(node, live)
        case ast.With():
            return [
                replaced(
                    node, body=_block(node.body, live._replace(always=live.always | live.onward))
                )
            ]
        case ast.Match():
            return [
                replaced(node, cases=[replaced(x, body=_block(x.body, live)) for x in node.cases])
            ]
        case ast.Try() | ast.TryStar():
            return [_attempt(node, within_try(node, live))]
    return [node]


def _attempt(node: ast.Try | ast.TryStar, live: Live) -> ast.stmt:
    kinds = _jumps_from(node.body)
    # An error in a `finally` clause or an `__exit__` cancels the jump that ran it.
    handlers = [
        replaced(x, body=[*[_keeping(x, 0)] * bool(kinds), *_block(x.body, live)])
        for x in node.handlers
    ]
    body = _block(node.body, live.going_on_to(live_before(node.orelse, live)))
    orelse = _guarded(_block(node.orelse, live), kinds, live)
    return replaced(
        node, body=body, handlers=handlers, orelse=orelse, finalbody=_block(node.finalbody, live)
    )


def _loop(node: ast.For | ast.While, live: Live) -> list[ast.stmt]:
    """A `while` is left with a variable for its test, which its body ends by setting."""
    inner, kinds = within_loop(node, live), _jumps_from(node.body)
    leaving = kinds & ~CONTINUE
    body = _block(node.body, inner) + [_keeping(node, leaving)] * bool(kinds & CONTINUE)
    before, fields = [], {}
    if isinstance(node, ast.While):
        name = f".goes on {node.lineno}:{node.col_offset}"
        inner = Live(*[names | {name} for names in inner])
        before = [_assignment(node.test, name, replaced(copy.copy(node.test), is_test=True))]
        body += [
            *[_assignment(node.test, name, False)] * bool(leaving),
            *_guarded(before, leaving, inner),
        ]
        fields = {"test": _name(node.test, name)}
    loop = replaced(node, body=body, orelse=[], live=inner, **fields)
    if not node.orelse:
        return [*before, loop, *[_keeping(node, kinds & RETURN)] * bool(kinds & BREAK)]
    # A `break` in the clause belongs to an outer loop, so it must not be taken for this loop's.
    name = f".ran out {node.lineno}:{node.col_offset}"
    ran_out: Any = at(node, ast.Compare(_name(node, JUMP), [ast.Eq()], [at(node, ast.Constant(0))]))
    clause = at(node, ast.If(_name(node, name), _block(node.orelse, live), []))
    after = [
        _assignment(node, name, ran_out if leaving else True),
        *[_keeping(node, kinds & RETURN)] * bool(kinds & BREAK),
    ]
    return [*before, loop, *after, replaced(clause, live=live)]
