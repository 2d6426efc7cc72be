"""`check_transforms`."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapelib.core.chain import EMPTY
from tapelib.core.operands import describe
from tapelib.errors import InvalidTypeError, InvalidValueError
from tapelib.graph.calling.function import function
from tapelib.plumbing import nest
from tapelib.plumbing.nest import Nest
from tapelib.testing.arguments import Problem, copied
from tapelib.testing.packing import raw
from tapelib.transforms.vmap import vmap

TRANSFORMS = ("function", "jit_compile", "vmap")

# By its path, each leaf of a call's result, and of its arguments afterwards.
Outcome = dict[str, Any]
_AFTERWARDS = " afterwards"


def check_transforms(
    f: Callable[..., Any],
    args: Sequence[Nest],
    transforms: Sequence[str] = TRANSFORMS,
    *,
    rtol: float | None = None,
) -> None:
    """Check that `f(*args)` gives the same under `function`, `jit_compile` and `vmap` as plainly.

    It is called at `args`, and then with its floats some percent away, which shows a value that a
    trace has taken for a constant. The results are compared, and what `f` writes to its arguments,
    except that `vmap` gives it copies. Floats may differ by `rtol` of an array's largest entry, by
    default in half of their digits.
    To check a derivative too, pass `tl.grad(f)`.

    >>> tl.testing.check_transforms(lambda x: np.cumsum(x) if x[0] > 0 else -x, (np.ones(3),))
    """
    __tracebackhide__ = True
    names = (transforms,) if isinstance(transforms, str) else tuple(transforms)
    if not names or not set(names) <= set(TRANSFORMS):
        raise InvalidValueError(f"transforms must be some of {TRANSFORMS}, not {transforms!r}.")
    if not callable(f):
        raise InvalidTypeError(f"check_transforms takes a function first, not {describe(f)}.")
    if fault := EMPTY.run(_first_fault, Problem(f, args, None), names, rtol):
        raise AssertionError(fault)


def _first_fault(problem: Problem, names: Sequence[str], rtol: float | None) -> str:
    points = [list(problem.varied.values())]
    plain = [_outcome(problem, problem.f, points[0])]
    for sign in (1, -1):
        # One factor for a whole array keeps it symmetric, positive or sorted.
        point = [x * (1 + sign * 0.03 / (1 + n % 5)) for n, x in enumerate(points[0])]
        point = [x if x.any() else x + 0.03 * sign for x in point]
        try:
            plain.append(_outcome(problem, problem.f, point))
            points.append(point)
        except Exception:  # The user did not ask for this point, and `f` is free to refuse it.
            continue
    for name in names:
        try:
            found = _under(name, problem, points)
        except Exception as error:
            error.add_note(f"check_transforms met this under {name}. The plain call works.")
            raise
        for number, (got, wanted) in enumerate(zip(found, plain, strict=True)):
            if name == "vmap":
                wanted = {path: x for path, x in wanted.items() if not path.endswith(_AFTERWARDS)}
            difference = _difference(got, wanted, rtol, {})
            if difference and rtol is None:
                difference = _difference(
                    got, wanted, rtol, _rounding(problem, points[number], plain[number])
                )
            if difference:
                place = (
                    "some percent from the given arguments" if number else "at the given arguments"
                )
                return f"Under {name}, {place}, {difference}"
    return ""


def _arguments(problem: Problem, arrays: Sequence[Any]) -> Nest:
    return nest.rebuild(
        problem.args, problem.arguments(dict(zip(problem.varied, arrays, strict=True)))
    )


def _as_given(problem: Problem, arrays: Sequence[Any]) -> list[Any]:
    """New arrays. A Python number stays one, since it takes on the dtype of what it meets."""
    kinds = [type(problem.leaves[place]) for place in problem.varied]
    return [
        k(x) if k in (float, complex) else copied(x) for k, x in zip(kinds, arrays, strict=True)
    ]


def _by_path(returned: Nest) -> Outcome:
    return dict(
        zip(nest.paths(returned, "output"), map(copied, nest.leaves(returned)), strict=True)
    )


def _outcome(problem: Problem, f: Callable[..., Any], point: Sequence[Any]) -> Outcome:
    arrays = _as_given(problem, point)
    names = [problem.names[place] + _AFTERWARDS for place in problem.varied]
    return _by_path(f(*_arguments(problem, arrays))) | dict(zip(names, arrays, strict=True))


def _rounding(problem: Problem, point: Sequence[Any], plain: Outcome) -> Outcome:
    """How far each leaf moves if the arguments are rounded otherwise, as one that cancels does."""
    random, gaps = np.random.default_rng(0), dict.fromkeys(plain, 0.0)
    # More than this is a jump, or a function that does not repeat itself.
    most = max(np.finfo(x.dtype).eps ** 0.5 * np.nanmax(abs(x), initial=0) for x in point)
    for _ in range(4):
        steps = [np.finfo(x.dtype).eps * random.integers(-2, 3, x.shape) for x in point]
        moved = [(x + x * step).astype(x.dtype) for x, step in zip(point, steps, strict=True)]
        with contextlib.suppress(Exception):
            for path, leaf in _outcome(problem, problem.f, moved).items():
                if np.asarray(raw(leaf)).dtype.kind in "fc":
                    gap = np.minimum(16 * abs(raw(leaf) - raw(plain[path])), most)
                    gaps[path] = np.fmax(gaps[path], gap)
    return gaps


def _under(name: str, problem: Problem, points: list[list[Any]]) -> list[Outcome]:
    if name != "vmap":
        traced = function(problem.f, jit_compile=name == "jit_compile")
        return list(map(functools.partial(_outcome, problem, traced), points))
    batches = list(map(np.stack, zip(*points, strict=True)))
    found = _by_path(vmap(problem.followed)(*batches))
    return [{path: x[n] for path, x in found.items()} for n in range(len(points))]


def _difference(got: Outcome, wanted: Outcome, rtol: float | None, rounding: Outcome) -> str:
    if got.keys() != wanted.keys():
        return f"the result has the leaves {list(got)}, and plainly {list(wanted)}."
    for path, leaf in wanted.items():
        x, y = np.asarray(raw(got[path])), np.asarray(raw(leaf))
        if x.shape != y.shape:
            return f"{path} has the shape {x.shape}, and plainly {y.shape}."
        wrong = x != y
        if y.dtype.kind in "fc":
            size = np.abs(y[np.isfinite(y)]).max(initial=0)
            allowed = size * (np.finfo(y.dtype).eps ** 0.5 if rtol is None else rtol)
            allowed += rounding.get(path, 0)
            wrong = ~np.isclose(x, y, 0, allowed, equal_nan=True)
        for index in np.argwhere(wrong)[:1]:
            entry = f"{path}, at {index.tolist()}," if y.ndim else path
            return f"{entry} is {x[tuple(index)]}, and plainly {y[tuple(index)]}."
    return ""
