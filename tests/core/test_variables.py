import copy
import pickle

import numpy as np
import pytest

import tapelib as tl


def test_reading_a_trainable_variable_watches_it():
    first, frozen, second = tl.Variable(2.0), tl.Variable(3.0, trainable=False), tl.Variable(4.0)
    counter = tl.Variable(1)
    with tl.GradientTape() as tape:
        y = second * frozen * first * counter
    assert tape.gradient(y, [first, frozen, second]) == [12, None, 6]
    assert list(map(id, tape.watched_variables())) == [id(first), id(second)]


def test_without_automatic_watching_only_watch_counts():
    ignored, chosen = tl.Variable(2.0), tl.Variable(3.0, trainable=False)
    with tl.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(chosen)
        y = ignored * chosen
    assert tape.gradient(y, [ignored, chosen]) == [None, 2]


def test_reads_are_snapshots_whose_gradients_add_up():
    w = tl.Variable([2.0, 3.0])
    with tl.GradientTape() as tape:
        head = w[:1]
        y = np.sum(w * w)
        w.assign([10.0, 20.0])
        y = y + np.sum(w * w) + head[0] ** 2
        w.assign_sub([1.0, 1.0])
    assert tape.gradient(y, w).tolist() == [4 + 20 + 4, 6 + 40]
    assert w.tolist() == [9, 19]


def test_assignment_carries_no_gradient():
    w, x = tl.Variable(0.0), tl.constant(3.0)
    with tl.GradientTape() as tape:
        tape.watch(x)
        w.assign_add(x * x)
        y = 2 * w
    assert tape.gradient(y, [x, w]) == [None, 2]


def test_a_variable_copies_what_it_is_given_and_keeps_its_dtype():
    values = np.float32([1, 2])
    w = tl.Variable(values)
    values[0] = 9
    assert w.tolist() == [1, 2]
    w.assign(values)
    values[1] = 9
    w.assign_add([0.5, 1])
    assert (w.tolist(), w.dtype) == ([9.5, 3], np.float32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda w: w.assign([1.0]), ValueError, r"shape \(1,\)"),
        (lambda w: w.assign_add(1.0), ValueError, "does not broadcast"),
        (lambda w: w.assign([1j, 1j]), TypeError, "complex128"),
        (lambda w: w.__iadd__(1.0), TypeError, "assign_add"),
        (lambda w: w.__setitem__(0, 1.0), TypeError, "assign"),
        (lambda w: w[:1].__imul__(2.0), ValueError, "part of a Variable"),
    ],
)
def test_refused_changes_leave_the_value(change, error, message):
    w = tl.Variable([1.0, 2.0])
    with pytest.raises(error, match=message):
        change(w)
    assert w.tolist() == [1, 2]


def test_converting_a_variable_that_would_be_watched_is_refused():
    w = tl.Variable(1.0)
    with tl.GradientTape(), pytest.raises(tl.errors.ConversionError, match="to a Python number"):
        float(w)
    assert float(w) == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda w: pickle.loads(pickle.dumps(w))])
def test_a_duplicate_is_a_variable_of_its_own(duplicate):
    w = tl.Variable([1.0], trainable=False, name="w")
    twin = duplicate(w)
    w.assign([2.0])
    assert (twin.tolist(), twin.trainable, twin.name) == ([1], False, "w")
    assert len({w: 0, twin: 0}) == 2


def test_a_variables_tangent_survives_assignment():
    w = tl.Variable(2.0)
    with tl.ForwardAccumulator(w, 1.0) as acc:
        w.assign(5.0)
        y = w * w
    assert acc.jvp(y) == 10
