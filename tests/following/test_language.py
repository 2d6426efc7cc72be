"""Each way in which Python can reach code, with a conversion at the end that must be followed."""

import abc
import contextlib
import dataclasses
import enum
import functools
import itertools
import math
import numbers
import operator
import typing

import numpy as np
import pytest

import tapelib as tl
from tests.support.numerical import assert_close

X = np.array([0.4, 1.1, 0.7])


def wave(t):
    return math.sin(float(t))


class Shape(abc.ABC):
    __slots__ = ("__hidden", "side")

    def __init__(self, side):
        self.side, self.__hidden = np.asarray(side), wave(side)

    @abc.abstractmethod
    def area(self):
        return self.__hidden

    @classmethod
    def doubled(cls, side):
        return cls(2 * float(side))

    @staticmethod
    def bent(t):
        return wave(t)


class Square(Shape):
    def area(self):
        return super().area() + math.pow(self.side, 2)

    @property
    def diagonal(self):
        return math.hypot(self.side, self.side)

    @diagonal.setter
    def diagonal(self, length):
        self.side = wave(length)

    @functools.cached_property
    def slow(self):
        return wave(self.side)

    scaled = functools.partialmethod(lambda self, factor: factor * wave(self.side), 3.0)


class Number:
    def __new__(cls, value):
        self = super().__new__(cls)
        self.value = float(value)
        return self

    def __add__(self, other):
        return Number(wave(self.value) + float(other))

    __radd__ = __add__

    def __imul__(self, other):
        self.value = math.exp(other) * self.value
        return self

    def __neg__(self):
        return Number(wave(self.value))

    def __matmul__(self, other):
        return np.array([self.value, 1.0, 2.0]) @ other

    def __lt__(self, other):
        return wave(self.value) < wave(other.value)

    def __float__(self):
        return wave(self.value)

    def __getitem__(self, power):
        return math.pow(self.value, power)

    def __setitem__(self, power, value):
        self.value = math.pow(value, power)

    def __call__(self, t):
        return math.atan2(t, self.value)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(math, name)(self.value)

    def __enter__(self):
        return wave(self.value)

    def __exit__(self, *details):
        self.value = wave(self.value)


class Converted:
    def __set_name__(self, owner, name):
        self.name = f"_{name}"

    def __get__(self, instance, owner):
        return wave(getattr(instance, self.name))

    def __set__(self, instance, value):
        setattr(instance, self.name, float(value))


class Holder:
    value = Converted()


@dataclasses.dataclass
class Spring:
    length: float
    stretch: dataclasses.InitVar[float] = 0.0
    parts: list = dataclasses.field(default_factory=list)

    def __post_init__(self, stretch):
        self.parts.append(np.array([self.length, wave(stretch)]))


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Frozen:
    angle: float
    sine: float = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "sine", wave(self.angle))


class Point(typing.NamedTuple):
    x: float
    y: float

    def norm(self):
        return math.hypot(*self)


class Kind(enum.Enum):
    ROUND = 2.0

    def of(self, t):
        return wave(self.value * t)


class Scaled(type):
    def __call__(cls, t):
        return super().__call__(wave(t))


class Made(metaclass=Scaled):
    def __init__(self, t):
        self.t = math.exp(t)


class Lazy(dict):
    def __missing__(self, key):
        return wave(self["base"] * key)


class ArrayLike:
    def __init__(self, data):
        self.data = data

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.data, dtype)


def logged(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        return f(*map(float, args), **kwargs)

    return wrapper


@functools.singledispatch
def by_type(value):
    return 0.0


@by_type.register
def _(value: float):
    return wave(value)


@by_type.register
def _(value: np.ndarray):
    return np.asarray(value).sum() ** 2


def sines(values):
    factor = yield wave(values[0])
    yield from (wave(v) * factor for v in values)


@contextlib.contextmanager
def bending(t, results):
    yield wave(t)
    results.append(wave(2 * t))


def power(t, n):
    return wave(t) * power(t, n - 1) if n else 1.0


def with_a_setter(x):
    square = Square(1.0)
    square.diagonal = x[0]
    return square.area()


def in_place(x):
    number = Number(x[0])
    number *= x[1]
    number[2] = number[3]
    return number.value


def with_a_descriptor(x):
    holder = Holder()
    holder.value = x[0]
    holder.value += x[1]
    return holder.value


def with_blocks(x):
    results, number = [], Number(x[1])
    with bending(x[0], results) as first, number as second:
        results.append(first * second)
    return sum(results) + number.value


def with_a_generator(x):
    values = sines(x)
    return next(values) + values.send(x[2]) + sum(values)


def with_a_closure(x):
    total = 0.0

    def gather(t, *, weight=x[0]):
        nonlocal total
        total += wave(t) * weight

    for t in x:
        gather(t)
    return total


def with_a_local_class(x):
    class Local:
        start = wave(x[0])

        def value(self):
            return self.start * wave(x[1])

    return Local().value()


def with_a_match(x):
    match {"point": Point(x[0], x[1]), "size": x[2]}:
        case {"size": int() | np.ndarray()}:
            return 1.0
        case {"point": Point(x=numbers.Real() as a), "size": float(size)}:
            return wave(a) * size
    return 0.0


PROGRAMS = {
    "super": lambda x: Square(x[0]).area(),
    "classmethod": lambda x: Square.doubled(x[0]).area() + Square.bent(x[1]),
    "unbound": lambda x: Shape.area(Square(x[0])),
    "property": lambda x: Square(x[0]).diagonal,
    "setter": with_a_setter,
    "cached_property": lambda x: Square(x[0]).slow,
    "partialmethod": lambda x: Square(x[0]).scaled(),
    "operators": lambda x: (x[1] + -Number(x[0]) + x[2]).value + Number(x[0]) @ x,
    "sum": lambda x: sum(map(Number, x)).value,
    "in place": in_place,
    "call": lambda x: Number(x[0])(x[1]),
    "getattr": lambda x: Number(x[0]).cos + wave(Number(x[1])),
    "descriptor": with_a_descriptor,
    "dataclass": lambda x: Spring(x[0], x[1]).parts[0].prod(),
    "replace": lambda x: dataclasses.replace(Frozen(angle=0.0), angle=x[0]).sine,
    "named tuple": lambda x: Point(x[0], 1.0)._replace(y=x[1]).norm(),
    "enum": lambda x: Kind.ROUND.of(x[0]),
    "metaclass": lambda x: Made(x[0]).t,
    "missing": lambda x: Lazy(base=x[0])[2],
    "array protocol": lambda x: np.sum(np.asarray(ArrayLike([x[0], x[1]])) ** 2),
    "decorator": lambda x: logged(wave)(x[0]),
    "partial": lambda x: functools.partial(math.atan2, x[0])(x[1]),
    "cache": lambda x: functools.cache(wave)(x[0]),
    "singledispatch": lambda x: by_type(x[0]) + by_type(x),
    "generator": with_a_generator,
    "with": with_blocks,
    "closure": with_a_closure,
    "recursion": lambda x: power(x[0], 3),
    "local class": with_a_local_class,
    "match": with_a_match,
    "comprehensions": lambda x: sum({n: wave(t) for n, t in enumerate(x)}.values()),
    "reduce": lambda x: functools.reduce(math.atan2, x),
    "itertools": lambda x: sum(itertools.starmap(math.atan2, itertools.pairwise(x))),
    "attrgetter": lambda x: math.prod(operator.attrgetter("diagonal", "side.T")(Square(x[0]))),
    "itemgetter": lambda x: operator.itemgetter(3)(Number(x[0])),
    "methodcaller": lambda x: operator.methodcaller("of", t=x[0])(Kind.ROUND),
}


def differences(f):
    return np.array([(f(X + step) - f(X - step)) / 2e-6 for step in 1e-6 * np.eye(3)])


@pytest.mark.parametrize("f", PROGRAMS.values(), ids=PROGRAMS)
def test_the_value_and_its_derivative(f):
    wanted = differences(f)
    assert wanted.any()
    for transformed in (tl.value_and_grad(f), tl.function(tl.value_and_grad(f))):
        value, gradient = transformed(X)
        assert_close(value, f(X))
        np.testing.assert_allclose(gradient, wanted, 1e-6, 1e-8)
    np.testing.assert_allclose(tl.jvp(f, [X], [np.ones(3)])[1], wanted.sum(), 1e-6)
    assert_close(tl.vmap(f)(np.stack([X, X / 2])), [f(X), f(X / 2)])


def test_the_order_of_objects_and_keys():
    def f(x):
        return max(x, key=wave) * min(map(Number, x)).value * sorted(x, key=math.cos)[1]

    np.testing.assert_allclose(tl.grad(f)(X), differences(f), 1e-6)
