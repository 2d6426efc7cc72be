"""`check_function`: letting Hypothesis choose the points for `check_grads`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapelib.errors import InvalidTypeError
from tapelib.plumbing import extras, nest
from tapelib.testing.arguments import NothingToVary
from tapelib.testing.check import MODES, Outcome, checked_modes, examine
from tapelib.testing.packing import raw


class _Failure(AssertionError):
    """Carries a fault through Hypothesis, which tries hundreds of them while it shrinks."""

    def __init__(self, args: tuple[Any, ...], outcome: Outcome) -> None:
        self.example, self.outcome = args, outcome


def check_function(
    f: Callable[..., Any],
    *strategies: Any,
    order: int = 2,
    modes: Sequence[str] = MODES,
    grad: Callable[..., Any] | bool | None = None,
    rtol: float = 0.0,
) -> None:
    """Search for arguments at which `check_grads` fails, given a Hypothesis strategy for each.

    The failing arguments are shrunk, and the AssertionError of `check_grads` is raised for the
    simplest. Inconclusive points are passed over, but the search fails if it has checked no
    derivative at all. The current Hypothesis profile sets the number of examples and the seed.

    >>> from hypothesis import strategies as st
    >>> tl.testing.check_function(np.tanh, st.floats(-5, 5))
    """
    __tracebackhide__ = True
    with extras.needed("testing", by="check_function"):
        import hypothesis
        from hypothesis import strategies as st

    checked_modes(order, modes)
    if not strategies or not all(isinstance(given, st.SearchStrategy) for given in strategies):
        raise InvalidTypeError(
            "check_function takes a Hypothesis strategy for each argument of the function. Write "
            "hypothesis.strategies.just(value) for a fixed one, or use check_grads for one point."
        )
    doubts: list[str] = []
    failures: list[_Failure] = []

    # No database: all calls share the test below, and would replay each other's examples.
    @hypothesis.settings(
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=set(hypothesis.settings().phases) - {hypothesis.Phase.explain},
    )
    @hypothesis.given(st.tuples(*strategies))
    def derivatives_are_right(args: tuple[Any, ...]) -> None:
        try:
            outcome = examine(f, args, order, modes, grad, rtol)
        except NothingToVary as error:
            outcome = Outcome(doubt=str(error))
        if outcome.fault and outcome.doubt:
            # The fault is beside this point. Shrinking should end at one that has it itself.
            failures.append(_Failure(args, outcome))
        elif outcome.fault:
            raise _Failure(args, outcome)
        doubts.append(
            "The arguments or the result are empty." if outcome.is_empty else outcome.doubt
        )

    try:
        derivatives_are_right()
    except _Failure as failure:
        failures.insert(0, failure)
    except hypothesis.errors.Unsatisfiable as error:
        raise AssertionError(
            "Nothing was checked: every example was rejected. Loosen the filters and assumptions."
        ) from error
    for found in failures[:1]:
        with np.printoptions(floatmode="unique"):
            example = repr(nest.map_leaves(raw, found.example))
        raise AssertionError(f"{found.outcome.explanation()}\nFailing input: args = {example}")
    if all(doubts):
        raise AssertionError(
            f"Nothing was checked: all {len(doubts)} examples were inconclusive. "
            f"{''.join(doubts[-1:])}\nChoose strategies for points at which the function is smooth "
            "and finite, or a lower order."
        )
