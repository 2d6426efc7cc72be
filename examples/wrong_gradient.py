"""Finds the mistake in a hand-written gradient, and shrinks the input that shows it.

The Huber loss is quadratic for small residuals and linear for large ones. The rule below forgets
that a large residual may be negative, which a test on a few friendly numbers does not notice.
"""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tapelib as tl
from tapelib.testing import check_function, check_grads


def huber_value(residuals):
    return np.where(np.abs(residuals) < 1, residuals**2 / 2, np.abs(residuals) - 0.5)


@tl.custom_gradient
def huber(residuals):
    return huber_value(residuals), lambda g: g * np.where(np.abs(residuals) < 1, residuals, 1)


@tl.custom_gradient
def mended_huber(residuals):
    return huber_value(residuals), lambda g: g * np.clip(residuals, -1, 1)


def mean_loss(loss):
    def of_predictions(predictions, target):
        return np.mean(loss(predictions - target))

    return of_predictions


def main():
    check_grads(mean_loss(huber), (np.array([0.3, 1.2, 2.9]), 0.5))
    print("At one hand-picked point the rule passes. A search finds:\n")

    numbers = st.floats(-10, 10)
    inputs = hnp.arrays(float, st.integers(1, 4), elements=numbers), numbers
    try:
        check_function(mean_loss(huber), *inputs)
    except AssertionError as error:
        print(error)

    check_function(mean_loss(mended_huber), *inputs)
    print("\nThe mended rule passes the same search.")


if __name__ == "__main__":
    main()
