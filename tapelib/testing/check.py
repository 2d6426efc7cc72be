"""`check_grads`."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapelib.core.chain import EMPTY
from tapelib.core.operands import describe
from tapelib.errors import ConversionError, InvalidTypeError, InvalidValueError, NoRuleError
from tapelib.plumbing.nest import Nest
from tapelib.testing.arguments import Problem
from tapelib.testing.blame import is_on_a_staircase
from tapelib.testing.noise import NOISY_RTOL, is_explained_by_noise
from tapelib.testing.packing import flatten
from tapelib.testing.report import describe_doubt, describe_fault
from tapelib.testing.search import search
from tapelib.testing.subject import Subject, along, scattered
from tapelib.testing.verdict import Finding, Kind

MODES = ("forward", "reverse")
_NOTHING_FINITE = "Every float in the arguments is NaN or infinite, so none can be varied."
_ONE_TRIANGLE = (
    "\nThe derivative is right for changes that keep {0} symmetric. But the function reads one "
    "triangle for both, so an entry there counts twice and its mirror image not at all. To check "
    "symmetric changes only, begin the function with (a + a.T) / 2."
)


class InconclusiveWarning(UserWarning):
    """Finite differences cannot judge a derivative at this point, such as at a kink.

    >>> import warnings
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     tl.testing.check_grads(np.abs, (0.0,))
    >>> caught[0].category is tl.testing.InconclusiveWarning
    True
    """


def check_grads(
    f: Callable[..., Any],
    args: Sequence[Nest],
    order: int = 2,
    modes: Sequence[str] = MODES,
    *,
    grad: Callable[..., Any] | bool | None = None,
    rtol: float = 0.0,
) -> None:
    """Check the derivatives of `f(*args)` against finite differences, up to `order`.

    Every nesting of `modes` is checked, by every float or complex leaf of `args`. A wrong
    derivative raises AssertionError, which names the entry, both values and the op or rule at
    fault. A point at which finite differences cannot tell, such as a kink, gives an
    `InconclusiveWarning`, and the check is repeated close by. Arguments that are all NaN or
    infinite leave nothing to check, and fail. There is no step to choose. If `f` or a rule is
    solved only to a tolerance, `rtol` says by how much a derivative may be off.

    With `grad`, `f` is any function of plain arrays, and `grad(*args)` is checked as its first
    derivative: by the first argument, or a tuple with a gradient or None for each. With
    `grad=True`, `f` returns its value and that gradient, as for SciPy's `jac=True`.

    >>> tl.testing.check_grads(lambda x, y: np.sin(x) * y, (np.array([1.0, 2.0]), 3.0))
    >>> tl.testing.check_grads(np.sin, (0.0,), grad=lambda x: -np.cos(x))
    Traceback (most recent call last):
    AssertionError: Wrong derivative of output by args[0], at args[0] = 0.0:
      the given gradient gives -1
      finite differences give 1 ± ...
    """
    __tracebackhide__ = True
    outcome = examine(f, args, order, modes, grad, rtol)
    if outcome.fault:
        raise AssertionError(outcome.explanation())
    if outcome.doubt == _NOTHING_FINITE:
        raise AssertionError(f"Nothing was checked. {outcome.doubt} Pass finite numbers.")
    if outcome.doubt:
        warnings.warn(outcome.doubt, InconclusiveWarning, stacklevel=2)


class Outcome(NamedTuple):
    fault: Finding | None = None
    doubt: str = ""
    # With no entries in the arguments or the result, the derivative has none that could be wrong.
    is_empty: bool = False
    remark: str = ""
    cause_of_doubt: Finding | None = None

    def explanation(self) -> str:
        """The fault in words. Finding the op to blame takes longer than finding the fault did."""
        assert self.fault is not None
        text = _quietly(describe_fault, self.fault) + self.remark
        if self.doubt:
            text += f"\nThis is close to the given point, which was inconclusive. {self.doubt}"
        return text


def examine(
    f: Callable[..., Any],
    args: Sequence[Nest],
    order: int,
    modes: Sequence[str],
    grad: Any,
    rtol: float = 0.0,
) -> Outcome:
    modes = checked_modes(order, modes)
    if not (isinstance(rtol, int | float | np.floating) and 0 <= rtol <= 0.1):
        raise InvalidValueError(f"rtol must be a number from 0 to 0.1, not {rtol!r}.")
    if grad is True:
        f, grad = (functools.partial(_one_of_pair, f, place) for place in range(2))
    if grad is not None:
        if not callable(grad):
            raise InvalidTypeError(
                f"grad must be a function, or True if `f` returns (value, gradient), not {grad!r}."
            )
        order, modes = 1, ("forward",)
    try:
        return _quietly(lambda: _with_second_thoughts(Problem(f, args, grad), order, modes, rtol))
    except (ConversionError, NoRuleError) as error:
        # A rule from which nothing can be derived may simply be wrong, which is worth more to know.
        for mode in modes if (order, len(modes)) != (1, 1) else ():
            with contextlib.suppress(ConversionError, NoRuleError):
                if (outcome := examine(f, args, 1, [mode], None, rtol)).fault:
                    return outcome
        error.add_note(
            "By default check_grads asks for both modes and for second derivatives. For an opaque "
            "rule, pass order=1 and modes=['reverse']; for an opaque function, pass grad=."
        )
        raise


def _one_of_pair(f: Callable[..., Any], place: int, *args: Any) -> Any:
    if not (isinstance(pair := f(*args), tuple | list) and len(pair) == 2):
        raise InvalidTypeError(
            f"With grad=True the function must return (value, gradient), not {describe(pair)}."
        )
    return pair[place]


def _with_second_thoughts(
    problem: Problem, order: int, modes: Sequence[str], rtol: float
) -> Outcome:
    """The outcome, once a symmetric argument and a noisy function have been allowed for."""
    problem.rtol = rtol
    outcome = _examine(problem, order, modes)
    if outcome.fault and (places := problem.read_by_one_triangle()):
        problem.symmetric = places
        among_symmetric = _examine(problem, order, modes)
        if problem.grad:
            outcome = among_symmetric
        else:
            # A rule is asked for the slope in each entry, and `grad` hands that on.
            problem.symmetric, names = [], " and ".join(problem.names[n] for n in places)
            remark = "" if among_symmetric.fault else _ONE_TRIANGLE.format(names)
            return outcome._replace(remark=remark)
    found = outcome.fault or outcome.cause_of_doubt
    if found and rtol < NOISY_RTOL and is_explained_by_noise(found):
        problem.rtol = NOISY_RTOL
        return _examine(problem, order, modes)
    return outcome


def checked_modes(order: int, modes: Sequence[str]) -> tuple[str, ...]:
    if not isinstance(order, (int, np.integer)) or order < 1:
        raise InvalidValueError(f"order must be a whole number from 1 up, not {order!r}.")
    given = (modes,) if isinstance(modes, str) else tuple(dict.fromkeys(modes))
    if not given or not set(given) <= set(MODES):
        raise InvalidValueError(f"modes must hold 'forward', 'reverse' or both, not {modes!r}.")
    return given


def _quietly(function: Callable[..., Any], *args: Any) -> Any:
    """Call it unseen by the caller's recorders, with no warnings about steps that go too far."""
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return EMPTY.run(function, *args)


def _examine(problem: Problem, order: int, modes: Sequence[str]) -> Outcome:
    subject = given = problem.subject(list(problem.varied.values()))
    if not (given.point.size and given.centre.size):
        return Outcome(is_empty=True)
    if not given.scales.any():
        return Outcome(doubt=_NOTHING_FINITE)
    if given.inputs.precision() > 1e-10:
        # In single precision, differences would be good to three digits.
        wide = [x.astype(np.promote_types(x.dtype, float)) for x in problem.varied.values()]
        subject = _if_defined(problem, wide) or given

    fault, doubt = _first_fault(subject, order, modes)
    if fault or not doubt:
        loss = "" if fault or subject is given else _lost_precision(given, subject, modes)
        return Outcome(fault, loss)
    # A kink must not keep the rules from being checked at all.
    move = scattered(0.01 * subject.scales, np.random.default_rng(0))
    for point in (subject.point + move, subject.point + np.abs(move), subject.point - np.abs(move)):
        nearby = _if_defined(problem, subject.inputs.arrays(point))
        if nearby and np.isfinite(nearby.centre).sum() >= np.isfinite(subject.centre).sum():
            fault = _first_fault(nearby, order, modes, True)[0]
            break
    return Outcome(fault, describe_doubt(doubt), cause_of_doubt=doubt)


def _if_defined(problem: Problem, arrays: list[Any]) -> Subject | None:
    try:
        return problem.subject(arrays)
    except Exception:  # The user did not ask for this point, and `f` is free to refuse it.
        return None


def _first_fault(
    subject: Subject, order: int, modes: Sequence[str], thorough: bool = False
) -> tuple[Finding | None, Finding | None]:
    """The first fault and the first doubt. Unless `thorough`, a doubt ends the search."""
    random, doubt = np.random.default_rng(0), None
    for derivative in _with_derivatives(subject, order, modes, random):
        for found in search(derivative, modes, random):
            if found.is_fault and is_on_a_staircase(found):
                found = found._replace(kind=Kind.ILL_CONDITIONED)
            if found.is_fault:
                return found, None
            doubt = doubt or found
        if doubt and not thorough:
            break
    return None, doubt


def _with_derivatives(
    subject: Subject, order: int, modes: Sequence[str], random: np.random.Generator
) -> Iterator[Subject]:
    """The subject, and its derivatives below `order` in every nesting, the lower orders first."""
    yield subject
    level = [subject]
    for _ in range(order - 1 if subject.centre.size else 0):
        level = [s.derivative(mode, s.random_seed(mode, random)) for s in level for mode in modes]
        yield from level


def _lost_precision(given: Subject, wide: Subject, modes: Sequence[str]) -> str:
    """Compares the derivatives in the arguments' own precision with those that were checked."""
    random = np.random.default_rng(0)
    if not given.outputs.fits(wide.outputs.examples):
        return ""
    direction = flatten(given.inputs.arrays(given.random_seed("forward", random)))
    weights = given.random_seed("reverse", random)
    for mode in modes:
        single, double = (
            s.forward(s.point, direction)
            if mode == "forward"
            else s.pullback_here(weights) * direction
            for s in (given, wide)
        )
        size = np.abs(double).max(initial=0) + abs(along(np.abs(wide.centre), np.abs(weights)))
        if not np.all(np.abs(single - double) <= given.inputs.precision() ** 0.33 * size):
            return (
                "The derivatives are right in double precision, but in the precision of the "
                f"arguments those of {mode} mode differ from them. The point is ill-conditioned "
                "for that dtype, or a rule depends on the dtype."
            )
    return ""
