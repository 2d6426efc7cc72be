"""Counts the correct derivatives that `check_grads` calls wrong. There should be none.

    PYTHONPATH=. python audits/false_alarms.py [cases] [first seed]

Each case is a random formula, a call from the op table, or a black box with its gradient. Most
are badly scaled, shifted, or put on a zero or a tie on purpose. Every tenth formula is also
checked with a rule that is off by 1%, to show that the silence is not that of a blunt check.
"""

import collections
import sys
import warnings

import numpy as np

import tapelib as tl
from property_tests.support.op_cases import TABLE, cases
from tapelib.testing import check_grads

UNARY = """
    np.sin({}); np.cos({}); np.tan({}); np.exp({}); np.tanh({}); np.arctan({}); np.arcsinh({});
    np.expm1({}); np.log(np.abs({})); np.sqrt(np.abs({})); np.log1p({} ** 2); np.abs({}); 1 / {};
    {} ** 2; {} ** 3; np.log(1 + np.exp({})); 1 - np.cos({}); 1 / (1 + np.exp(-{})); np.sinc({});
    np.cumsum({}); np.cumprod({}); np.sum({}); np.prod({}); np.var({}); np.linalg.norm({});
    np.maximum({}.real, 0); np.max({}.real); np.median({}.real); np.sort(np.ravel({}.real));
    np.floor({}.real); np.clip({}.real, -1, 1); np.fft.fft(np.ravel({})).real
"""
BINARY = """
    {} + {}; {} - {}; {} * {}; {} / {}; np.hypot({}.real, {}.real); np.arctan2({}.real, {}.real);
    np.logaddexp({}.real, {}.real); np.minimum({}.real, {}.real); np.abs({}) ** {}.real
"""
FORMS = [[form.strip() for form in forms.split(";")] for forms in (UNARY, BINARY)]


def magnitude(random, decades):
    return float(10 ** random.uniform(-decades, decades))


def formula(random, depth, decades):
    if depth == 0:
        return random.choice(["x", "x", "y", "x[::-1]", "x[0]"])
    if random.random() < 0.25:
        operator = random.choice(["*", "+"])
        return (
            f"({formula(random, depth - 1, decades)} {operator} {magnitude(random, decades):.3g})"
        )
    arity = 1 + (random.random() < 0.4)
    operands = [formula(random, random.integers(depth), decades) for _ in range(arity)]
    return f"({random.choice(FORMS[arity - 1]).format(*operands)})"


def array(random, size, decades, dtype):
    scales = [magnitude(random, decades) for _ in range(random.choice([1, size]))]
    values = random.normal(size=size) * scales
    if random.random() < 0.15:
        values = random.choice([0.0, 1.0, -1.0, 2.0, values[0]], size)
    if np.dtype(dtype).kind == "c":
        values = values * np.exp(1j * random.uniform(-3, 3, size))
    return values.astype(dtype)


def random_formula(random):
    dtype = random.choice(["float64"] * 6 + ["float32", "complex128"])
    decades = random.choice([0, 1, 3, 8, 15] + [100] * (dtype == "float64"))
    source = f"lambda x, y: {formula(random, random.integers(1, 5), min(decades, 12))}"
    size = random.integers(1, 4)
    args = tuple(array(random, size, decades, dtype) for _ in range(2))
    return source, eval(source, {"np": np}), args


def formula_case(random):
    source, f, args = random_formula(random)
    return source, f, args, {}


def black_box_case(random):
    while True:
        source, f, (x, y) = random_formula(random)
        args, jacobian = (x.real.astype(float), y.real.astype(float)), tl.jacobian(f, (0, 1))
        # Seen from outside, floor(x) is x itself once x is large, and 0 is not its slope. Nor is a
        # gradient that overflowed on its way a correct one.
        if "floor" not in source and np.isfinite(jacobian(*args)).all():
            return f"black box {source}", f, args, {"grad": jacobian}


def table_case(random):
    name = random.choice(sorted(TABLE))
    dtype = "float64" if TABLE[name].real_only or random.random() < 0.7 else "complex128"
    found = cases(name, dtype, seed=int(random.integers(1 << 30)))
    case = found[random.integers(len(found))]
    # The function is reached from inputs of another size, and its result is given another.
    before, after = (magnitude(random, random.choice([0, 4, 12])) for _ in range(2))

    def f(*xs):
        return [after * y for y in case(*[x / before for x in xs])] or [np.float64(0)]

    return name, f, tuple(x * before for x in case.inputs) or (1.0,) * len(case.inputs), {}


def verdict(f, args, options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            check_grads(f, args, **options)
        except AssertionError as error:
            return "wrong", str(error)
    return ("inconclusive", str(caught[0].message)) if caught else ("passed", "")


@tl.custom_gradient
def slightly_off(x):
    return x.copy(), lambda g: 1.01 * g


def varies(f, args):
    """Whether moving the arguments by a millionth changes the result by more than rounding."""
    with np.errstate(all="ignore"):
        wide = [x.astype(np.promote_types(x.dtype, float)) for x in args]
        moved = f(*(x * (1 + 1e-6 * np.cos(np.arange(len(x)) + k)) for k, x in enumerate(wide)))
        return not np.allclose(moved, f(*wide), rtol=1e-13, atol=0)


def main(count=10_000, first_seed=0):
    counts = collections.Counter()
    for seed in range(first_seed, first_seed + count):
        random = np.random.default_rng(seed)
        make = random.choice([formula_case, black_box_case, table_case], p=[0.65, 0.15, 0.2])
        while True:
            with np.errstate(all="ignore"):
                name, f, args, options = make(random)
            if args:
                break
        outcome, message = verdict(f, args, options)
        counts[outcome] += 1
        if outcome == "wrong":
            print(f"seed {seed}: {name}\n{args}\n{message}\n", flush=True)
        elif outcome == "passed" and make is formula_case and seed % 10 == 0 and varies(f, args):
            planted = verdict(lambda *xs, f=f: slightly_off(f(*xs)), args, {})[0]
            counts[f"with a planted fault, {planted}"] += 1
            if planted == "passed":
                print(f"seed {seed}: a planted fault went unseen in {name}\n{args}\n", flush=True)
    print(*(f"{number:6} {outcome}" for outcome, number in sorted(counts.items())), sep="\n")
    return counts["wrong"]


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
