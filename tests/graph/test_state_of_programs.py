"""Short programs with state, each of which must do under `tl.function` what it does plainly."""

import collections
import copy
import dataclasses
import functools
import operator
import types
import warnings
import weakref

import numpy as np
import pytest

import tapelib as tl
from tapelib.graph import RetracingWarning
from tests.support.state import assert_same, listed

X = np.array([0.5, -1.0, 2.0])


class Box:
    rate = 2.0

    def __init__(self, value=1.0):
        self.value = value


class OtherBox(Box):
    rate = 5.0


@dataclasses.dataclass
class Record:
    value: float


class Squared(Record):
    def __init__(self, value):
        self.value, self.square = value, value**2


def fresh_state():
    box = Box()
    return types.SimpleNamespace(
        n=0,
        level=1.0,
        log=[1.0, 2.0],
        recent=collections.deque([0.0], maxlen=3),
        table={"a": 1.0},
        groups=collections.defaultdict(list),
        seen=set(),
        cells=np.empty(2, object),
        work=np.zeros(3),
        box=box,
        weak=weakref.ref(box),
        proxy=weakref.proxy(box),
        rng=np.random.default_rng(0),
        bits=np.random.PCG64(1),
        seeds=np.random.SeedSequence(2),
        rows=[0, 1],
        last=None,
    )


def meddle(s, call):
    """What the caller does between two calls."""
    if call == 2:
        s.box.value, s.rows[0] = 3.0, 2
    if call == 4:
        s.box.__class__ = OtherBox
        s.log.append(7.0)


PROGRAMS = []


def program(f):
    PROGRAMS.append(f)
    return f


@program
def last_item_set(s, x):
    s.log[-1] = x[0]


@program
def last_item_advanced(s, x):
    s.log[-1] += x[0]
    return s.log[-1]


@program
def last_item_counted(s, x):
    s.log[-1] += 1


@program
def last_item_set_to_a_constant(s, x):
    s.log[-1] = 0.25


@program
def constants_appended(s, x):
    s.log.append(s.box.value)
    s.rows.append(1)


@program
def slice_set(s, x):
    s.log[:1] = [x[0]]


@program
def inserted(s, x):
    s.log.insert(0, x[0])


@program
def window_of_results(s, x):
    s.recent.append(x[0])
    return sum(s.recent)


@program
def updated_table(s, x):
    s.table.update(b=2 * x)


@program
def default_set(s, x):
    return s.table.setdefault("b", 2 * x) + x


@program
def grouped(s, x):
    s.groups["all"].append(x[0])


@program
def appended_and_read(s, x):
    s.log.append(x[0])
    return s.log[-2] * len(s.log)


@program
def in_an_array_of_objects(s, x):
    s.cells[0] = 2 * x


@program
def own_object_stored(s, x):
    s.last = Box([2 * x, Box(x[0])])


@program
def own_object_appended(s, x):
    s.log.append(Box(2 * x))


@program
def own_record_appended(s, x):
    s.log.append(Record(x[0]))


@program
def more_than_fields_stored(s, x):
    s.last = Squared(x[0])


@program
def more_than_fields_returned(s, x):
    return Squared(x[0])


@program
def closure_stored(s, x):
    y, earlier = 2 * x, s.last
    s.last = lambda: y
    return 1 * (earlier() if earlier else x)


@program
def through_the_dictionary(s, x):
    vars(s.box).update(extra=2 * x)


@program
def stored_twice(s, x):
    s.last = s.table["b"] = 2 * x


@program
def list_stored_twice(s, x):
    s.last = s.table["b"] = [2 * x]


@program
def stored_with_a_view(s, x):
    if s.last is not None:
        s.last[1] = 0
    earlier, s.last = s.table["a"], 2 * x
    s.table["a"] = s.last[1:]
    return 1 * earlier


@program
def view_of_a_workspace_stored(s, x):
    s.work[:] = x
    s.log.append(s.work[1:])


@program
def first_item_deleted(s, x):
    s.log.append(1.0)
    del s.log[0]


@program
def class_read(s, x):
    return x * s.box.__class__.rate * type(s.box).rate


@program
def class_attribute_read(s, x):
    return x * s.box.rate


@program
def class_tested(s, x):
    return x * isinstance(s.box, OtherBox)


@program
def weak_reference(s, x):
    return x * s.weak().value


@program
def weak_proxy(s, x):
    return x * s.proxy.value


@program
def getters(s, x):
    return x * operator.attrgetter("box.value")(s) * operator.itemgetter(0)(s.rows)


@program
def copied(s, x):
    return x * copy.deepcopy(s.box).value * copy.copy(s.rows)[0]


@program
def list_as_index(s, x):
    return x[s.rows]


@program
def list_as_target(s, x):
    y = 2 * x
    y[s.rows] = 0
    return y


@program
def generator_on_shared_bits(s, x):
    return x * np.random.Generator(s.bits).random()


@program
def raw_bits(s, x):
    return x * (s.bits.random_raw() % 7)


@program
def spawned_seeds(s, x):
    return x * np.random.default_rng(s.seeds.spawn(1)[0]).random()


@program
def spawned_generator(s, x):
    return x * s.rng.spawn(1)[0].random()


@program
def seeded_by_a_draw(s, x):
    return x * np.random.default_rng(s.rng.integers(99)).random()


@program
def seeded_by_a_count(s, x):
    s.n += 1
    return x * np.random.default_rng(s.n).random()


@program
def count_as_key(s, x):
    s.n += 1
    s.table[s.n] = x * s.n


@program
def count_in_a_set(s, x):
    s.n += 1
    s.seen.add(s.n % 3)
    return x * len(s.seen)


@program
def count_as_text(s, x):
    s.n += 1
    s.last = str(s.n), repr(s.n), f"{s.n}", "%d" % s.n, str([s.n])  # noqa: UP031


@program
def count_repeats_a_list(s, x):
    s.n += 1
    return x * len([1.0] * s.n) * len(s.n * "ab")


@program
def count_has_methods(s, x):
    s.n += 1
    return x * s.n.bit_length()


@program
def count_overflows(s, x):
    s.n += 1
    return x * (1000**s.n % 7)


@program
def count_with_a_negative_power(s, x):
    s.n += 1
    return x * 2**-s.n


@program
def count_rounded(s, x):
    s.level *= 1.5
    s.last = round(s.level), int(s.level)


@program
def count_appended(s, x):
    s.n += 1
    s.log.append(s.n)


@program
def draw_repeats_a_list(s, x):
    return x * len([1.0, 2.0] * int(s.rng.integers(1, 4))) * len((0,) * s.rng.integers(1, 4))


@program
def draw_as_key(s, x):
    return x * {0: 1.0, 1: 4.0}[s.rng.integers(2)]


@program
def draw_searched(s, x):
    return x[np.nonzero(s.rng.random(3) < 0.6)].sum() + len(np.unique(s.rng.integers(3, size=4)))


@program
def draw_as_a_list(s, x):
    s.last = s.rng.integers(9, size=2).tolist()


@program
def error_after_effects(s, x):
    s.n += 1
    s.last = 2 * x
    s.log.append(x[0])
    s.work[0] = x[1]
    raise KeyError("always")


@program
def error_before_effects(s, x):
    np.linalg.cholesky(np.diag(x))
    s.last = not s.last


def history(f, s):
    found = []
    for call in range(7):
        try:
            result = f(X + call)
        except (KeyError, np.linalg.LinAlgError) as error:
            result = str(error)
        found.append(listed([result, s]))
        meddle(s, call)
    return found


@pytest.mark.parametrize("f", PROGRAMS)
def test_each_call_does_what_the_plain_one_does(f):
    s, plain = fresh_state(), fresh_state()
    with warnings.catch_warnings(action="ignore", category=RetracingWarning):
        traced = history(tl.function(functools.partial(f, s)), s)
    for found, wanted in zip(traced, history(functools.partial(f, plain), plain), strict=True):
        assert_same(found, wanted)
