"""Tapes, accumulators and variables, used in any order, behave like a simple model of them."""

import sys
from typing import Any, NamedTuple

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import tapelib as tl
from property_tests.support import recorder_model as model
from property_tests.support.budget import share
from tapelib.core.chain import EMPTY, current

ARRAYS = st.sampled_from([(0.5, -1.25), (1.5, 0.75), (-0.25, 1.0)]).map(np.array)
# Places count back from the newest value, and wrap around.
PLACES = st.integers(0, 7)
EITHER = st.integers(0, 1)
RECORDERS = st.integers(0, 3)


class Pair(NamedTuple):
    real: Any
    model: Any


def assert_same(actual, expected):
    assert (actual is None) == (expected is None), (actual, expected and expected.array)
    if actual is not None:
        error = np.abs(actual.numpy() - expected.array).max()
        assert error <= 1e-9 * (1 + np.abs(expected.array).max()), (actual, expected.array)


class Recorders(RuleBasedStateMachine):
    tapes = accumulators = ()

    @initialize(
        options=st.tuples(*[st.tuples(st.booleans(), st.booleans())] * 2),
        order=st.permutations(range(4)),
        active=st.integers(1, 4),
        paused=st.sampled_from([0, 0, 0, 1]),
    )
    def begin(self, options, order, active, paused):
        """Start with recorders at work, or most runs would have nothing to differentiate."""
        self.tapes = [Pair(tl.GradientTape(*given), model.Tape(*given)) for given in options]
        self.accumulators = [
            Pair(tl.ForwardAccumulator([], []), model.Accumulator()) for _ in range(2)
        ]
        self.variables = [
            Pair(tl.Variable([0.75, -0.5], trainable), model.Variable([0.75, -0.5], trainable))
            for trainable in (True, False)
        ]
        self.tensors, self.chain, self.pauses = [], [], ([], [])
        self.keep(tl.constant([1.25, 0.5]), model.Value([1.25, 0.5]))
        self.pause_and_resume(0, (0, paused))
        for number in order[:active]:
            self.enter_or_exit(number)
            if number < 2:
                self.watch(number, 0)
            else:
                self.give_tangent(number - 2, 0, np.array([1.0, number]))

    @property
    def recorders(self):
        return [*self.tapes, *self.accumulators]

    def tensor(self, place):
        return self.tensors[-1 - place % len(self.tensors)]

    def value(self, place):
        values = self.variables + self.tensors
        return values[-1 - place % len(values)]

    def keep(self, actual, expected):
        assert_same(actual, expected)
        if actual is None or np.abs(expected.array).max() > 20:
            return
        # A rule keeps a value that nobody has ever tracked as a bare constant. Whether a recorder
        # that watches it only later sees it in the backward pass is left open, so avoid the case.
        if not any(recorder.model.tracks(expected) for recorder in self.recorders):
            tl.GradientTape().watch(actual)
        self.tensors.append(Pair(actual, expected))

    # Values

    @rule(array=ARRAYS)
    def constant(self, array):
        self.keep(tl.constant(array), model.Value(array))

    @rule(place=PLACES)
    def sin(self, place):
        x = self.value(place)
        self.keep(np.sin(x.real), model.sin(self.chain, model.read(self.chain, x.model)))

    @rule(name=st.sampled_from(["multiply", "add"]), places=st.tuples(PLACES, PLACES))
    def combine(self, name, places):
        reals, models = zip(*map(self.value, places), strict=True)
        reads = [model.read(self.chain, value) for value in models]
        self.keep(getattr(np, name)(*reals), getattr(model, name)(self.chain, *reads))

    @rule(number=EITHER, array=ARRAYS)
    def read(self, number, array):
        x = self.variables[number]
        expected = model.scale(self.chain, model.read(self.chain, x.model), array)
        self.keep(x.real * array, expected)

    @rule(place=PLACES)
    def stop_gradient(self, place):
        x = self.tensor(place)
        self.keep(tl.stop_gradient(x.real), model.Value(x.model.array))

    @rule(place=PLACES)
    def delete(self, place):
        if len(self.tensors) > 1:
            del self.tensors[-1 - place % len(self.tensors)]

    @rule(number=EITHER, place=PLACES, adding=st.booleans())
    def assign(self, number, place, adding):
        variable, x = self.variables[number], self.tensor(place)
        (variable.real.assign_add if adding else variable.real.assign)(x.real)
        variable.model.array = x.model.array + adding * variable.model.array

    @rule(place=PLACES, forward=st.sampled_from([None, "busy", "pushed"]))
    def custom(self, place, forward):
        """The rules contradict each other, which shows which of them was used."""
        x, model_x = self.tensor(place)
        asking = []

        def model_forward(accumulator):
            def slope(outer, tangent):
                asking.extend(pair.real for pair in self.accumulators if pair.model is accumulator)
                if forward == "busy":
                    return model.scale(outer, tangent, 3)
                return accumulator.jvp(model.sin([*outer, accumulator], model_x))

            return slope

        def real_forward(tangent):
            acc = asking.pop(0)
            result = 3 * tangent
            if forward == "pushed":
                acc.push_state()
                assert acc.should_record(x)
                result = acc.jvp(np.sin(x))
                acc.pop_state()
            assert not acc.should_record(x)
            assert acc.jvp(np.sin(x)) is None
            return [result]

        expected = model.custom(
            self.chain,
            model_x,
            lambda chain, g: model.multiply(chain, g, model_x),
            forward and model_forward,
        )
        actual = tl.record_operation(
            "custom", expected.array, [x], lambda g: [g * x], forward and real_forward
        )
        assert not asking
        self.keep(actual, expected)

    # Both kinds of recorder

    @rule(number=RECORDERS)
    def enter_or_exit(self, number):
        recorder = self.recorders[number]
        if recorder.model in self.chain:
            with pytest.raises((ValueError, RuntimeError), match=r"already entered|consumed"):
                recorder.real.__enter__()
            recorder.real.__exit__(None, None, None)
            self.chain.remove(recorder.model)
        elif number < 2 and recorder.model.consumed:
            with pytest.raises(RuntimeError, match="consumed"):
                recorder.real.__enter__()
        else:
            recorder.real.__enter__()
            self.chain.append(recorder.model)

    # Tapes

    @rule(number=EITHER, place=PLACES)
    def watch(self, number, place):
        tape, x = self.tapes[number], self.value(place)
        tape.real.watch(x.real)
        tape.model.watch(x.model)

    @rule(number=EITHER, depths=st.tuples(st.integers(0, 2), st.integers(0, 2)))
    def pause_and_resume(self, number, depths):
        tape, pauses = self.tapes[number], self.pauses[number]
        while len(pauses) < max(depths):
            pauses.append(tape.real.stop_recording())
            pauses[-1].__enter__()
        while len(pauses) > depths[1]:
            pauses.pop().__exit__(None, None, None)
        tape.model.pauses = len(pauses)

    @rule(number=EITHER, watching=st.none() | PLACES)
    def reset(self, number, watching):
        self.tapes[number].real.reset()
        self.tapes[number].model.reset()
        if watching is not None:
            self.watch(number, watching)

    @rule(
        number=EITHER,
        seeded=st.lists(st.tuples(PLACES, st.none() | PLACES), min_size=1, max_size=2),
        places=st.none() | st.lists(PLACES, min_size=1, max_size=2),
    )
    def gradient(self, number, seeded, places):
        tape = self.tapes[number]
        sources = self.variables + self.tensors if places is None else list(map(self.value, places))
        targets = [self.tensor(place) for place, _ in seeded]
        ones = Pair(None, model.Value([1, 1]))
        seeds = [ones if place is None else self.tensor(place) for _, place in seeded]
        arguments = [[pair.real for pair in pairs] for pairs in (targets, sources, seeds)]
        if tape.model.consumed:
            with pytest.raises(RuntimeError, match="consumed"):
                tape.real.gradient(*arguments)
            return
        # What a recorder that came late makes of the pass is for tests/autodiff/test_latecomers.py.
        is_seen = not any(map(tape.model.was_missed_by, self.chain))
        expected = tape.model.gradient(
            self.chain if is_seen else [],
            [(target.model, seed.model) for target, seed in zip(targets, seeds, strict=True)],
            [source.model for source in sources],
        )
        actual = (current() if is_seen else EMPTY).run(tape.real.gradient, *arguments)
        results = list(zip(actual, expected, strict=True))
        for result in results:
            assert_same(*result)
        for result in [result for result in results if result[0] is not None][:2]:
            self.keep(*result)

    # Accumulators

    @rule(number=EITHER, place=PLACES, tangent=ARRAYS | PLACES)
    def give_tangent(self, number, place, tangent):
        acc, x = self.accumulators[number], self.value(place)
        given = self.tensor(tangent) if type(tangent) is int else (tangent, model.Value(tangent))
        acc.real.watch(x.real, given[0])
        acc.model.watch(self.chain, x.model, given[1])

    @rule(number=EITHER, place=PLACES)
    def use_tangent(self, number, place):
        acc, x = self.accumulators[number], self.value(place)
        if acc.model.tracks(x.model):
            expected = model.scale(self.chain, acc.model.jvp(x.model), 0.5)
            self.keep(0.5 * acc.real.jvp(x.real), expected)

    @rule(number=EITHER, popping=st.booleans())
    def push_or_pop(self, number, popping):
        acc = self.accumulators[number]
        if popping and not acc.model.pushes:
            with pytest.raises(RuntimeError, match="without a push_state"):
                acc.real.pop_state()
        else:
            (acc.real.pop_state if popping else acc.real.push_state)()
            acc.model.pushes += -1 if popping else 1

    # Checks

    def assert_known_alike(self, x, depth):
        """Who tracks a value, its tangents, and the tangents of those."""
        for tape in self.tapes:
            expected = tape.model.tracks(x.model) and not tape.model.pauses
            assert tape.model.consumed or tape.real.should_record(x.real) == expected
        for acc in self.accumulators:
            tangent = Pair(acc.real.jvp(x.real), acc.model.jvp(x.model))
            assert_same(*tangent)
            if tangent.real is not None and depth > 1:
                assert acc.real.should_record(x.real)
                self.assert_known_alike(tangent, depth - 1)

    @invariant()
    def lookups_agree(self):
        for x in self.variables + self.tensors[-2:]:
            self.assert_known_alike(x, depth=2)
        for tape in self.tapes:
            watched = [id(w.real) for w in self.variables if w.model in tape.model.variables]
            assert list(map(id, tape.real.watched_variables())) == watched

    @invariant()
    def tapes_record_when_they_should(self):
        for tape in self.tapes:
            for x in [x for x in self.tensors if tape.model.tracks(x.model)][:1]:
                entries = len(tape.real.op_tape)
                probe = -x.real
                recording = tape.model in self.chain and tape.model.on
                assert (len(tape.real.op_tape) > entries) == recording
                del probe

    def teardown(self):
        try:
            # After a failed step, more failures would only hide its report.
            if self.tapes and sys.exception() is None:
                self.last_checks()
        finally:
            for recorder in self.recorders:
                recorder.real.__exit__(None, None, None)

    def last_checks(self):
        # What a tape recorded shows only in a gradient, so ask each for that of all the tensors.
        for number in range(2):
            self.gradient(number, [(place, None) for place in range(len(self.tensors))], None)
        while self.tensors:
            self.assert_known_alike(self.tensors.pop(), depth=3)
        while self.accumulators:
            self.accumulators.pop().real.__exit__(None, None, None)
        assert not any(tape.real.op_tape for tape in self.tapes), "entries outlive their outputs"


TestRecorders = Recorders.TestCase
TestRecorders.settings = share(0.8, stateful_step_count=40)
