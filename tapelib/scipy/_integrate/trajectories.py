"""The op that samples the solution of an initial value problem.

A tangent obeys the linearised equation, so the state and its tangents solve a larger problem of the
same kind, whose error the solver controls. With few parameters, both modes take all their tangents
at once, as the *sensitivities*. With many, forward mode takes one, and reverse mode the adjoint.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tapelib.core.op import Array
from tapelib.core.operands import as_tensor
from tapelib.errors import InvalidValueError
from tapelib.graph.composites.composite import FlatFunction, Mask, chosen, merged
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.rules import conjugate
from tapelib.ops.declaring.zero_wins import times as times_zero_wins
from tapelib.ops.linalg.matmul import product
from tapelib.ops.results.inference import ArrayType
from tapelib.scipy._integrate import adjoints, compiled, stepping
from tapelib.scipy._integrate.problems import Problem
from tapelib.scipy._solving.pure import Pure
from tapelib.scipy._solving.solver_op import UNKNOWN, SolverOp, inward, parts_of, size_of
from tapelib.transforms.forward import jvp
from tapelib.transforms.implicit.solutions import change_of, shares_of
from tapelib.transforms.vmap import vmap

# An array of up to so many elements costs NumPy little more than one of a few.
_SMALL = 1 << 12
# The adjoint costs about as much as so many tangents.
_FEW = 4
_MOST_KEPT = 1 << 22


def at_each(function: Pure, times: Array, states: Array, operands: Sequence[Array]) -> Array:
    def at(t: Array, y: Array) -> Array:
        return function(t, y, *operands)

    if function.is_traceable:
        return vmap(at)(times, states)
    return np.stack([at(*pair) for pair in zip(times, states, strict=True)])


def _with_tangents(
    rate: Pure, moving: Mask, t: Array, z: Array, operands: Any, moves: Any
) -> Array:
    """The rate of a state and of its tangents, the rows of `z`, as the operands have `moves`."""

    def changed(*directions: Array) -> Any:
        point = z[0], *chosen(operands, moving)
        return jvp(lambda y, *xs: rate(t, y, *merged(operands, moving, xs)), point, directions)

    if len(z) == 2:
        return np.concatenate(changed(z[1], *[move[0] for move in moves]))
    value, changes = vmap(changed, out_axes=(None, 0))(z[1:], *moves)
    return np.concatenate([value, np.ravel(changes)])


def _units(arrays: Sequence[Array]) -> list[Array]:
    """For each array its part of all the unit directions, of which a complex number has two."""
    own = [
        np.kron([[1], [1j]] if x.dtype.kind == "c" else [[1]], np.eye(x.size)).astype(x.dtype)
        for x in arrays
    ]
    starts = np.cumsum([0, *map(len, own)])
    return [
        np.pad(part, [(start, starts[-1] - start - len(part)), (0, 0)]).reshape(-1, *x.shape)
        for part, start, x in zip(own, starts, arrays, strict=False)
    ]


def _components(arrays: Sequence[Array]) -> Array:
    """Along those directions."""
    parts = [(x.real, x.imag) if x.dtype.kind == "c" else (x,) for x in map(np.ravel, arrays)]
    return np.concatenate([part for pair in parts for part in pair])


def _scale(x: Array) -> Array:
    """A tangent's tolerance is the state's, for a change of a parameter by this much."""
    return np.maximum(abs(shapes.stop_gradient(x)), 1)


class _Trajectory(SolverOp):
    """It has a row for each time."""

    def compute(self, task: Problem, values: Sequence[Array]) -> Array:
        if task.call is None:
            return stepping.samples(task, values)
        return np.ascontiguousarray(task.call(task.rate.on_values(*values[5:]), *values[:5]))

    def result_type(self, task: Problem, types: list[ArrayType]) -> ArrayType:
        return ArrayType((*types[4].shape, *types[0].shape), types[0].dtype)

    def in_machine_code(self, types: list[ArrayType], task: Problem) -> FlatFunction | None:
        in_python = dataclasses.replace(task, may_compile=False)
        loop = compiled.as_loop(task, types[1:], lambda *xs: self(in_python, xs))
        return loop and (lambda _, *xs: [loop(*xs)]) if types[0].dtype == bool else None

    def _has_few(self, task: Problem, xs: list[Array], moving: Mask, least: int) -> bool:
        """Whether the sensitivities cost about as little as `least` tangents, or less."""
        y0, _, t0, _, times, *operands = xs
        count, work = sum(x.size for x in chosen([y0, *operands], moving)), y0.size
        if task.rate.is_traceable:
            types = task.rate.body([t0, y0, *operands]).nodes
            work = max([work, *[math.prod(y.shape) for n in types if n.inputs for y in n.types]])
        is_small = count * work <= _SMALL and count * times.size * y0.size <= _MOST_KEPT
        return count <= least or is_small

    def _sensitivities(self, task: Problem, xs: list[Array], moving: Mask) -> Array:
        """By time, by unit direction of y0 and the operands that are `moving`, and by unknown."""
        y0, atol, *when = xs[:5]
        arrays, operands = chosen([y0, *xs[5:]], moving), xs[5:]
        units, size, of_rate = _units(arrays), len(y0), moving[1:]
        count, moves, rate = len(units[0]), units[moving[0] :], task.rate

        def with_tangents(t: Array, z: Array, *operands: Array) -> Array:
            return _with_tangents(rate, of_rate, t, z.reshape(-1, size), operands, moves)

        if moving not in task.kept:
            derived = rate.derived(("sensitivities", moving), with_tangents)
            task.kept[moving] = task.derived(derived, size, of_rate, 1 + count)
        start = np.ravel(units[0]) if moving[0] else np.zeros(count * size, y0.dtype)
        scales = _components([_scale(x) * (1 + 1j if x.dtype.kind == "c" else 1) for x in arrays])
        atols = np.concatenate([atol, np.ravel(atol / scales[:, None])]) / math.sqrt(1 + count)
        states = self(task.kept[moving], [np.concatenate([y0, start]), atols, *when, *operands])
        return states[:, size:].reshape(-1, count, size)

    def _tangent(self, task: Problem, xs: list[Array], tangents: list[Any]) -> Array:
        """Given those of y0 and of the operands."""
        y0, atol, *when = xs[:5]
        operands, size, rate = xs[5:], len(y0), task.rate
        moving = tuple(t is not None for t in tangents[1:])

        def with_tangent(t: Array, z: Array, *rest: Array) -> Array:
            moves = [move[None] for move in rest[len(moving) :]]
            return _with_tangents(rate, moving, t, z.reshape(2, size), rest[: len(moving)], moves)

        derived = task.derived(rate.derived(("tangent", moving), with_tangent), size, moving, 2)
        pairs = zip(tangents, [y0, *operands], strict=True)
        atols = np.concatenate(
            [atol, atol * size_of([t / _scale(x) for t, x in pairs if t is not None])]
        )
        start = np.concatenate(
            [y0, np.zeros(size, y0.dtype) if tangents[0] is None else tangents[0]]
        )
        given = [start, atols / math.sqrt(2), *when, *operands, *chosen(tangents[1:], moving)]
        return self(derived, given)[:, size:]

    def change(self, task: Problem, out: Array, xs: list[Array], tangents: list[Any]) -> Array:
        _refuse_failure(task)
        y0, _, t0, end, times, *operands = xs
        moves, total = [tangents[0], *tangents[5:]], np.zeros(out.shape, out.dtype)
        if tangents[2] is not None:
            shift = -task.rate(inward(t0, end), y0, *operands) * tangents[2]
            moves[0] = shift if moves[0] is None else moves[0] + shift
        if any(moving := tuple(move is not None for move in moves)):
            if self._has_few(task, xs, moving, 1):
                components = _components(chosen(moves, moving))
                total = product(components[None], self._sensitivities(task, xs, moving))[:, 0]
            else:
                total = self._tangent(task, xs, moves)
        if tangents[4] is not None and times.size:
            rates = at_each(task.rate, inward(times, t0), out, operands)
            total = total + times_zero_wins(tangents[4][:, None], rates)
        return total

    def shares(
        self, task: Problem, out: Array, xs: list[Array], g: Array, wanted: Mask
    ) -> list[Any]:
        _refuse_failure(task)
        y0, _, t0, end, times, *operands = xs
        moving, found = (wanted[0] or wanted[2], *wanted[5:]), [None] * (1 + len(operands))
        if any(moving) and self._has_few(task, xs, moving, _FEW):
            terms = times_zero_wins(g[:, None], self._sensitivities(task, xs, moving), True)
            along, arrays = np.sum(terms.real, (0, 2)), chosen([y0, *operands], moving)
            found = merged(found, moving, _from_components(along, arrays))
        elif any(moving):
            moving = (True, *moving[1:])
            flat = ADJOINT(_Backward(task, moving[1:]), [g, *xs])
            found = merged(found, moving, parts_of(flat, chosen([y0, *operands], moving)))
        by_start = by_times = None
        if wanted[2]:
            by_start = -np.sum(
                (conjugate(task.rate(inward(t0, end), y0, *operands)) * found[0]).real
            )
        if wanted[4] and times.size:
            rates = at_each(task.rate, inward(times, t0), out, operands)
            by_times = np.sum(times_zero_wins(g, rates, True).real, 1)
        return [found[0], None, by_start, None, by_times, *found[1:]]


def _from_components(along: Array, likes: Sequence[Array]) -> list[Array]:
    found = []
    for x in likes:
        part, along = along[: x.size], along[x.size :]
        if x.dtype.kind == "c":
            part, along = part + 1j * along[: x.size], along[x.size :]
        found.append(part.reshape(x.shape))
    return found


def _refuse_failure(task: Problem) -> None:
    if task.failure is not None:
        raise InvalidValueError(f"{task.name} failed, so it has no derivative: {task.failure}")


class _Backward(NamedTuple):
    problem: Problem
    wanted: Mask


class _Adjoint(SolverOp):
    """The gradient of ⟨g, trajectory⟩, for the operands g and the trajectory's.

    Second derivatives are symmetric, so its own rules are the gradient of a tangent.
    """

    def compute(self, task: _Backward, values: Sequence[Array]) -> Array:
        return adjoints.backward(*task, values[0], values[1:])

    def result_type(self, task: _Backward, types: list[ArrayType]) -> ArrayType:
        likes = [types[1], *chosen(types[6:], task.wanted)]
        size = sum(math.prod(like.shape) for like in likes)
        return ArrayType((size,), np.result_type(*[like.dtype for like in likes]))

    def _along(self, task: _Backward, directions: list[Any]) -> Any:
        return lambda *xs: change_of(lambda *x: TRAJECTORY(task.problem, x), xs, directions)

    def change(self, task: _Backward, out: Array, xs: list[Array], tangents: list[Any]) -> Array:
        total = 0 if tangents[0] is None else self(task, [tangents[0], *xs[1:]])
        if any(t is not None for t in tangents[1:]):
            mask = (True, False, False, False, False, *task.wanted)
            found = shares_of(self._along(task, tangents[1:]), xs[1:], xs[0], mask)
            total = total + np.concatenate([np.ravel(share) for share in chosen(found, mask)])
        return total

    def shares(
        self, task: _Backward, out: Array, xs: list[Array], g: Array, wanted: Mask
    ) -> list[Any]:
        mask = (True, False, False, False, False, *task.wanted)
        tangent = self._along(
            task, merged([None] * len(mask), mask, parts_of(g, chosen(xs[1:], mask)))
        )
        found = (
            shares_of(tangent, xs[1:], xs[0], wanted[1:]) if any(wanted[1:]) else [None] * len(mask)
        )
        return [tangent(*xs[1:]) if wanted[0] else None, *found]


TRAJECTORY, ADJOINT = _Trajectory("solve_ivp"), _Adjoint("solve_ivp_adjoint")


def trajectory(
    problem: Problem,
    operands: Sequence[Array],
    y0: Array,
    atol: Any,
    span: tuple[Any, Any],
    times: Array,
    known: Array = UNKNOWN,
) -> Array:
    """`known` is the result, if SciPy has given it."""
    atol, end = (shapes.stop_gradient(as_tensor(x)) for x in (atol * np.ones(len(y0)), span[1]))
    return TRAJECTORY(problem, [y0, atol, span[0], end, times, *operands], known)
