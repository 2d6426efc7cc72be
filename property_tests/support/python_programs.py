"""Random Python programs, as text: a module with state and helpers, and a function `main(x)`.

Every vector has three elements. Values stay moderate and depend smoothly on `x`.
"""

import itertools
import linecache
import re
import sys
import textwrap
import types

from hypothesis import strategies as st

_PRELUDE = """
import contextlib
import dataclasses
import functools
import math
import operator

import numpy as np
from numpy import asarray

RATE, CALLS, FLAG = 0.5, 0, True
TABLE = {"gain": 1.5, "rows": [2, 0, 1]}
LOG = []
WORK = np.zeros((2, 3))
ROW = WORK[1]
DATA = np.array([0.25, -0.5, 0.75])
RNG = np.random.default_rng(0)


class Base:
    scale = 0.75

    def __init__(self):
        self.steps, self.level, self.memory, self.buffer = 0, 0.5, np.ones(3), np.zeros(3)
        self.last = None

    def apply(self, v):
        return self.scale * asarray(v)


class Model(Base):
    @property
    def size(self):
        return math.hypot(1.0, *self.memory)

    def apply(self, v):
        return np.tanh(super().apply(v)) + self.level

    def __call__(self, v):
        self.steps += 1
        self.memory = 0.5 * self.memory + 0.25 * v
        return self.memory / self.steps


@dataclasses.dataclass
class Pair:
    first: float
    second: float = 0.5

    def __post_init__(self):
        self.mixed = math.sin(self.first) * float(self.second)

    def __add__(self, other):
        return Pair(self.first + other.first, math.cos(self.second) * other.second)

    def __iter__(self):
        yield from (self.first, self.second, self.mixed)


def make_adder():
    total = 0.0

    def add(amount):
        nonlocal total
        total = 0.5 * total + amount
        return total

    return add


def damped(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        return RATE * np.array(f(*args, **kwargs))

    return wrapper


@contextlib.contextmanager
def rate_of(value):
    global RATE
    before, RATE = RATE, value
    try:
        yield
    finally:
        RATE = before


def fill(out, value):
    for i in range(len(out)):
        out[i] = math.sin(value + i)


model, add = Model(), make_adder()


def state():
    total = add.__closure__[0].cell_contents
    return [RATE, CALLS, FLAG, TABLE, LOG, WORK, DATA, RNG, model, total]
"""

# <V> is a vector, <S> a scalar and <I> an index. <v> and <s> are names, and <w> may be written to.
_NAMES = {"v": ["a", "b", "c"], "s": ["p", "q"], "I": ["0", "1", "-1", "TABLE['rows'][0]"]}
_NAMES["w"] = [*_NAMES["v"], "ROW", "WORK[0]", "model.buffer"]
_SIMPLE = {
    "V": [*_NAMES["w"], "x", "DATA", "model.memory", "np.arange(3) * 0.5"],
    "S": [*_NAMES["s"], "x[0]", "0.25", "RATE", "TABLE['gain']", "model.level", "model.size"],
}
_COMPOUND = {
    "V": [
        "(<V> + <V>)",
        "np.sin(<V>) * <S>",
        "np.array([<S>, <S>, 1.0])",
        "np.r_[<S>, (<V>)[1:]]",
        "(<V>)[::-1]",
        "(<V>)[TABLE['rows']]",
        "np.stack([math.cos(e) for e in <V>])",
        "np.array(list(map(math.tanh, <V>)))",
        "np.array([*(Pair(<S>) + Pair(<S>, <S>))])",
        "model.apply(<V>)",
        "operator.methodcaller('apply', <V>)(model)",
        "model(<V>)",
        "helper(<V>)",
        "functools.partial(helper, weight=<S>)(<V>)",
        "RNG.normal(<V>, 0.5)",
        "(<V> if FLAG else <V>)",
    ],
    "S": [
        "(<S> - <S>)",
        "math.sin(<S>) * <S>",
        "float((<V>)[<I>])",
        "np.tanh(DATA.dot(<V>))",
        "sum(e / 3 for e in <V>)",
        "(lambda t, u=<S>: math.atan(t * u))(<S>)",
        "np.polynomial.Polynomial(<V>)(0.5)",
        "Pair(<S>, <S>).mixed",
        "operator.attrgetter('size')(model)",
        "add(<S>)",
        "RNG.random()",
        "0.125 * CALLS",
        "0.25 * np.isscalar(<S>)",
    ],
}
_STATEMENTS = [
    "<v> = 1.0 * <V>",
    "<v> = <w>",
    "<v> = <w>[::-1]",
    "<v> = np.zeros(3)",
    "<v>, <v> = <v>, <v>",
    "<s> = <S>",
    "<s> += <S>",
    "<w>[<I>] = <S>",
    "<w>[:] = <V>",
    "<w>[1:] *= math.cos(<S>)",
    "<v> += <V>",
    "np.multiply(<V>, 0.5, out=<w>)",
    "fill(<w>, <S>)",
    "CALLS += 1",
    "RATE = <S>",
    "FLAG = not FLAG",
    "TABLE['gain'] = <S>",
    "TABLE.update(extra=<S>)",
    "LOG.append(x[0] * <S>)",
    "model.level = <S>",
    "model.last = <v>",
    "model.last = Pair(<S>)",
    "model.memory = np.tanh(<V>)",
    "model.memory, model.buffer = model.buffer, model.memory",
    "<s> = 1 / (CALLS % 3 - 2)",
    "<s> = TABLE['extra']",
    "np.linalg.cholesky(np.diag(x + 1))",
]
_BLOCKS = [
    "if FLAG:\n<B>\nelse:\n<B>",
    "if model.steps % 2:\n<B>",
    "for _ in range(2):\n<B>",
    "for <s> in <v>:\n<B>",
    "with rate_of(<S>):\n<B>",
    "try:\n<B>\nexcept (KeyError, ZeroDivisionError, np.linalg.LinAlgError):\n<B>",
    "try:\n<B>\nfinally:\n<B>",
]
# With these, a program's path depends on `x`. <C> is a condition, <L> a block in a loop, and `i`
# and `j` are the indices of loops.
_WITH_PATHS = {
    "I": ["i % 3", "j % 3", "int(np.argmax(<v>))"],
    "S": [
        "0.25 * i",
        "max(<S>, <S>)",
        "abs(<S>)",
        "(<S> if <C> else <S>)",
        "np.sum(<w>[: i % 4])",
        "<w>[j % 3 :] @ <w>[j % 3 :]",
        "np.sum(np.cos(x[x > <S>]))",
        "sum(<w>[k % 3] for k in range(i))",
    ],
    "V": ["(<V> if <C> else <V>)"],
    "C": [
        "<S> > 0.2",
        "x[<I>] < 0.25",
        "i % 2",
        "not <C>",
        "(<C> and <C>)",
        "(<C> or <C>)",
        "0 < <S> < 0.6",
    ],
}
_DECIDING = [
    "if <C>:\n<B>",
    "if <C>:\n<B>\nelse:\n<B>",
    "if <C>:\n    return <R>",
    "if <C>:\n    raise KeyError",
    "for i in range(5):\n<L>",
    "for j in range(i):\n<L>",
    "for j, <s> in enumerate(np.tile(<v>, 2)):\n<L>\nelse:\n<B>",
    "rounds<N> = 0\nwhile rounds<N> < 4 and <C>:\n    rounds<N> += 1\n<L>",
    "<w>[: i % 4] = <w>[: i % 4][::-1] * math.cos(<S>)",
    "<w>[x > 0.25] -= np.sin(x[x > 0.25])",
]
_JUMPS = ["if <C>:\n    break", "if <C>:\n    continue"]
_FUNCTIONS = """
@damped
def helper(x, weight=0.5):
    global CALLS, FLAG, RATE
    a, b, c, p, q = 1.0 * x, np.ones(3), np.zeros(3), weight, 0.5
    i, j = 2, 1
{}
    return [*np.sin(a + b * c + p * q)]


def main(x):
    global CALLS, FLAG, RATE
    a, b, c, p, q = 1.0 * x, np.ones(3), np.zeros(3), x[1], 0.5
    i, j = 2, 1
{}
    return np.sum(np.sin(a + 2 * b + 3 * c) * x) + p * math.cos(q)
"""
# What a caller may do between two calls.
MEDDLING = [
    "pass",
    "RATE = 0.125",
    "FLAG = not FLAG",
    "CALLS = 0",
    "DATA[1] += 0.5",
    "DATA = DATA[::-1]",
    "WORK[1, 1] = -0.25",
    "TABLE['rows'].reverse()",
    "TABLE = {'gain': -0.5, 'rows': [1, 1, 0]}",
    "Base.scale = -0.5",
    "model.level = 0.875",
    "model.memory = model.buffer",
    "model = Model()",
    "RNG = np.random.default_rng(1)",
    "LOG.clear()",
    "helper = damped(lambda x, weight=1.0: np.cos(x) * weight)",
]


class _Writer:
    def __init__(self, draw, has_paths, in_helper):
        self._draw, self._has_paths, self._in_helper = draw, has_paths, in_helper

    def _chosen(self, options):
        allowed = [x for x in options if not (self._in_helper and "helper" in x)]
        return self._draw(st.sampled_from(allowed))

    def _filled(self, template, depth, in_loop=False):
        def fill(hole):
            kind = hole[1]
            if kind in "BL":
                return self.block(depth - 1, 2, in_loop or kind == "L")
            if kind in "NR":
                return str(depth) if kind == "N" else "a * p" if self._in_helper else "a @ b * p"
            more = _WITH_PATHS.get(kind, []) * self._has_paths
            if kind == "C":
                return self._filled(self._chosen(more if depth > 0 else more[:3]), depth - 1)
            is_compound = depth > 0 and kind not in _NAMES and self._draw(st.booleans())
            options = (
                _NAMES[kind] + more
                if kind in _NAMES
                else _COMPOUND[kind] + more * 2
                if is_compound
                else _SIMPLE[kind]
            )
            return self._filled(self._chosen(options), depth - 1)

        return re.sub(r"<(\w)>", fill, template)

    def block(self, depth, most, in_loop=False):
        options = _STATEMENTS + _BLOCKS * (depth > 0)
        if self._has_paths:
            options += _DECIDING * 4 * (depth > 0) + _JUMPS * 3 * in_loop
        templates = self._draw(st.lists(st.sampled_from(options), min_size=1, max_size=most))
        lines = [self._filled(template, depth, in_loop) for template in templates]
        return textwrap.indent("\n".join(lines), "    ")


@st.composite
def programs(draw, has_paths=False):
    """The text of the functions that differ from one program to the next."""
    helper, main = (_Writer(draw, has_paths, in_helper) for in_helper in (True, False))
    return _FUNCTIONS.format(helper.block(1, 2), main.block(2, 6 - 2 * has_paths))


class Program:
    """Its text is kept as a notebook keeps that of a cell."""

    _numbers = itertools.count()

    def __init__(self, functions):
        text, name = _PRELUDE + functions, f"<program {next(self._numbers)}>"
        linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
        self._code = compile(text, name, "exec")

    def imported(self):
        """A new module, with its state as at the start."""
        module = sys.modules["a_program"] = types.ModuleType("a_program")
        exec(self._code, vars(module))
        return module
