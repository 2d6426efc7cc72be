"""What tapes, accumulators and variables should do, written plainly and without tapelib.

Nothing here is ever freed, and an op is just its result and one linear map for each input. A
`chain` lists the recorders that see an op, in the order in which they were entered.
"""

import numpy as np


class Value:
    def __init__(self, array, identity=None):
        self.array = np.array(array, float)
        self.identity = identity or object()


class Variable(Value):
    def __init__(self, array, trainable):
        super().__init__(array)
        self.trainable = trainable


def read(chain, value):
    """A variable's reads are snapshots that share its identity."""
    if not isinstance(value, Variable):
        return value
    for recorder in chain:
        if isinstance(recorder, Tape) and recorder.automatic and recorder.on and value.trainable:
            recorder.watch(value)
    return Value(value.array, value.identity)


def apply(chain, array, *slopes):
    """`slopes` pairs each input with a function (chain, derivative) -> derivative."""
    out = Value(array)
    for place, recorder in enumerate(chain):
        recorder.record(chain[:place], out, slopes)
    return out


def unchanged(chain, derivative):
    return derivative


def same(chain, x):
    return apply(chain, x.array, (x, unchanged))


def add(chain, x, y):
    return apply(chain, x.array + y.array, (x, unchanged), (y, unchanged))


def multiply(chain, x, y):
    return apply(
        chain,
        x.array * y.array,
        (x, lambda chain, d: multiply(chain, d, y)),
        (y, lambda chain, d: multiply(chain, d, x)),
    )


def scale(chain, x, factor):
    return multiply(chain, x, Value(factor))


def sin(chain, x, quarter_turns=0):
    def slope(chain, d):
        return multiply(chain, d, sin(chain, x, quarter_turns + 1))

    return apply(chain, np.sin(x.array + quarter_turns * np.pi / 2), (x, slope))


def custom(chain, x, backward, forward):
    """An op with rules of its own. `forward` is also told which accumulator is asking."""
    out = Value(x.array / 2)
    for place, recorder in enumerate(chain):
        rule = forward(recorder) if forward and isinstance(recorder, Accumulator) else backward
        recorder.record(chain[:place], out, [(x, rule)])
    return out


def total(chain, earlier, share):
    return share if earlier is None else add(chain, earlier, share)


class Tape:
    def __init__(self, persistent, automatic):
        self.persistent, self.automatic = persistent, automatic
        self.pauses = 0
        self.reset()

    def reset(self):
        self.tracked, self.variables, self.entries = set(), set(), []
        self.consumed = False

    @property
    def on(self):
        return not self.pauses and not self.consumed

    def tracks(self, value):
        return value.identity in self.tracked

    def watch(self, value):
        self.tracked.add(value.identity)
        if isinstance(value, Variable):
            self.variables.add(value)

    def record(self, outer, out, slopes):
        operands = [x for x, _ in slopes]
        slopes = [(x, slope) for x, slope in slopes if self.tracks(x)]
        if self.on and slopes:
            self.tracked.add(out.identity)
            self.entries.append((out, slopes, operands))

    def was_missed_by(self, other):
        """Whether the other recorder follows an input of one of the ops, but not its output."""
        automatic = isinstance(other, Tape) and other.automatic
        variables = {w.identity for w in self.variables if automatic and w.trainable}
        return getattr(other, "on", True) and any(
            not other.tracks(out) and (other.tracks(x) or x.identity in variables)
            for out, _, operands in self.entries
            for x in operands
        )

    def gradient(self, chain, seeded, sources):
        entries = self.entries.copy()
        if not self.persistent:
            self.consumed, self.tracked = True, set()
        sums = {}
        for target, seed in seeded:
            sums[target.identity] = total(chain, sums.get(target.identity), seed)
        for out, slopes, _ in reversed(entries):
            if out.identity in sums:
                for x, slope in slopes:
                    share = slope(chain, sums[out.identity])
                    sums[x.identity] = total(chain, sums.get(x.identity), share)
        return [same(chain, sums[x.identity]) if x.identity in sums else None for x in sources]


class Accumulator:
    def __init__(self):
        self.tangents = {}
        self.pushes = 0

    def tracks(self, value):
        return value.identity in self.tangents

    def jvp(self, value):
        return self.tangents.get(value.identity)

    def watch(self, chain, value, tangent):
        outer = chain[: chain.index(self)] if self in chain else chain
        self.tangents[value.identity] = total(outer, self.jvp(value), tangent)

    def record(self, outer, out, slopes):
        tangent = None
        for x, slope in slopes:
            if self.tracks(x):
                tangent = total(outer, tangent, slope(outer, self.jvp(x)))
        if tangent is not None:
            self.tangents[out.identity] = same(outer, tangent)
