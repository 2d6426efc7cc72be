"""Derives the table in tapelib/native/math/coefficients.py, by Remez's exchange. It needs mpmath.

    python audits/fit_polynomials.py

Each polynomial makes the largest relative error of the function that it is part of least. That
error is printed too, as a multiple of the dtype's epsilon.
"""

import textwrap

import mpmath as mp
import numpy as np

mp.mp.dps = 60


def remez(target, weight, low, high, count):
    """The coefficients, from the constant up, and the largest weighted error."""
    size = 40 * count
    grid = [low + (high - low) * mp.sin(mp.pi * (i + 0.5) / size / 2) ** 2 for i in range(size)]
    targets, weights = [target(x) for x in grid], [abs(weight(x)) for x in grid]
    chosen = np.linspace(20, size - 1, count + 1).astype(int)
    for _ in range(6):
        rows = [
            [*(grid[i] ** k for k in range(count)), (-1) ** j / weights[i]]
            for j, i in enumerate(chosen)
        ]
        *found, _ = mp.lu_solve(mp.matrix(rows), mp.matrix([targets[i] for i in chosen]))
        values = [mp.fdot(found, [x**k for k in range(count)]) for x in grid]
        errors = ((np.array(values) - targets) * weights).astype(float)
        runs = np.split(np.arange(size), np.flatnonzero(np.diff(np.sign(errors))) + 1)
        chosen = [run[np.argmax(abs(errors[run]))] for run in runs]
        while len(chosen) > count + 1:
            chosen.pop(0 if abs(errors[chosen[0]]) < abs(errors[chosen[-1]]) else -1)
    return found, abs(errors).max()


def series(function, known, power, reach):
    """For p in `function(x) = known(x) + x**power * p(x**2)`, where `|x| <= reach`."""

    def target(z):
        return (function(mp.sqrt(z)) - known(mp.sqrt(z))) / mp.sqrt(z) ** power

    return target, lambda z: mp.sqrt(z) ** power / function(mp.sqrt(z)), 0, mp.mpf(reach) ** 2


def erfc_tail():
    """For p in `erfc(x) * exp(x**2) * (1 + 2x) = 1 + u * p(u - 1/2)`, where `u = x / (x + 4)`."""

    def target(t):
        x = 4 * (0.5 + t) / (0.5 - t)
        return (mp.erfc(x) * mp.exp(x * x) * (1 + 2 * x) - 1) / (0.5 + t)

    return target, lambda t: 0.5 + t, mp.mpf(-0.5), mp.mpf(0.375)


def log_ratio(s):
    return 2 * mp.atanh(s)


# The problem, and the number of coefficients for float32 and for float64. Each reach is a little
# more than the reduced argument's, which is chosen with rounding errors.
PROBLEMS = {
    "cosh": (series(mp.cosh, lambda x: 1, 2, 0.3467), 3, 5),
    "sinh": (series(mp.sinh, lambda x: x, 3, 0.3467), 2, 5),
    "log": (series(log_ratio, lambda s: 2 * s, 3, 0.1716), 3, 7),
    "long_log": (series(log_ratio, lambda s: 2 * s + 2 * s**3 / 3, 5, 0.1716), 3, 7),
    "sin": (series(mp.sin, lambda x: x, 3, 0.795), 3, 6),
    "cos": (series(mp.cos, lambda x: 1, 2, 0.795), 4, 7),
    "arctan": (series(mp.atan, lambda x: x, 3, 1), 8, 20),
    "erf": (series(mp.erf, lambda x: x, 1, 1), 7, 12),
    "erfc": (erfc_tail(), 11, 22),
}

if __name__ == "__main__":
    for column, dtype in enumerate((np.float32, np.float64)):
        print(f"    F{8 * dtype().itemsize}: {{")
        for name, (problem, *counts) in PROBLEMS.items():
            found, error = remez(*problem, counts[column])
            print(f'        "{name}": (  # {error / np.finfo(dtype).eps:.1g}')
            words = " ".join(f"{dtype(float(c))!s}," for c in found)
            print(textwrap.fill(words, 100, initial_indent=" " * 12, subsequent_indent=" " * 12))
            print("        ),")
        print("    },")
