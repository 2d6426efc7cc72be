"""What a traced function reads in a roundabout way is watched too, and the rest is not."""

import collections
import dataclasses
import operator
import types

import numpy as np
import pytest
import scipy.sparse

import tapelib as tl
from tests.support.numerical import assert_close

X = np.array([1.0, 2.0, 3.0])


@dataclasses.dataclass(slots=True)
class Slotted:
    dt: float


def by_matching(config):
    match config:
        case Slotted(step):
            return step


@pytest.mark.parametrize(
    ("kind", "read"),
    [
        (types.SimpleNamespace, lambda config: vars(config)["dt"]),
        (types.SimpleNamespace, lambda config: config.__dict__["dt"]),
        (Slotted, lambda config, name="dt": getattr(config, name)),
        (Slotted, lambda config: dataclasses.asdict(config)["dt"]),
        (Slotted, lambda config, letter="t": getattr(config, f"d{letter}")),
        (Slotted, operator.attrgetter("dt")),
        (Slotted, by_matching),
    ],
)
def test_an_attribute_that_the_code_does_not_spell_out_is_watched(kind, read):
    config = kind(dt=0.1)
    f = tl.function(lambda x: x * read(config))
    assert_close(f(X), 0.1 * X)
    setattr(config, "dt", 0.5)  # noqa: B010
    assert_close(f(X), 0.5 * X)


def test_a_sparse_matrix_is_watched():
    matrix = scipy.sparse.eye_array(3, format="csr")
    f = tl.function(lambda x: matrix.toarray() @ x)
    f(X)
    matrix.data *= 3
    assert_close(f(X), 3 * X)


class Config:
    def __init__(self):
        self.frozen, self.table, self.history, self.activation = set(), {"rate": 1.0}, [], "abs"

    def __rmatmul__(self, x):
        return x * self.table["rate"]


class Forwarding(Config):
    def __getattr__(self, name):
        if name != "rate":
            raise AttributeError(name)
        return self.table[name]


@pytest.mark.parametrize(
    ("kind", "read", "change"),
    [
        (Config, lambda c: getattr(c, "rate", 1.0), lambda c: setattr(c, "rate", 3.0)),
        (Config, lambda c: 1 + 2 * hasattr(c, "rate"), lambda c: setattr(c, "rate", 3.0)),
        (Config, lambda c: 1 + 2 * ("w" in c.frozen), lambda c: c.frozen.add("w")),
        (Config, lambda c: 1.0 @ c, lambda c: c.table.update(rate=3.0)),
        (Forwarding, lambda c: c.rate, lambda c: c.table.update(rate=3.0)),
        (collections.UserDict, lambda c: c.get("rate", 1.0), lambda c: c.update(rate=3.0)),
        (collections.ChainMap, lambda c: c.get("rate", 1.0), lambda c: c.update(rate=3.0)),
    ],
)
def test_a_changed_setting_is_seen(kind, read, change):
    config = kind()
    f = tl.function(lambda x: x * read(config))
    assert_close(f(X), X)
    change(config)
    assert_close(f(X), 3 * X)


def test_getattr_does_not_make_a_history_count():
    config, traces = Config(), []

    def f(x):
        traces.append(None)
        return getattr(np, config.activation)(x)

    traced = tl.function(f)
    for _ in range(4):
        config.history.append(traced(X))
    assert len(traces) == 1


@pytest.mark.parametrize("make", [tl.Variable, np.array])
@pytest.mark.parametrize("declared", [True, False])
def test_weights_that_the_first_call_creates_are_watched(make, declared):
    layer, traces = types.SimpleNamespace(**{"w": None} if declared else {}), []

    def f(x):
        traces.append(None)
        if getattr(layer, "w", None) is None:
            layer.w = make(np.ones(3))
        return x * layer.w

    traced = tl.function(f)
    assert_close([traced(X) for _ in range(4)], [X] * 4)
    assert len(traces) == 2
    layer.w = make(np.full(3, 5.0))
    assert_close(traced(X), 5 * X)


def test_what_every_trace_changes_does_not_make_signatures_outdate_each_other():
    notes, traces = types.SimpleNamespace(shape=None, count=0), []

    def f(x):
        traces.append(None)
        notes.shape, notes.count = [*x.shape], notes.count + 1
        return x

    traced = tl.function(f)
    for _ in range(5):
        traced(X), traced(X[:2])
    assert (len(traces), notes.count, notes.shape) == (4, 10, [2])
