"""The backward pass of a trajectory, whose cost does not grow with the number of parameters.

The cotangent λ of the state obeys λ' = −λᵀ ∂f/∂y, backward in time, and gains that of each sample
as it passes. The share of a parameter is the integral of λᵀ ∂f/∂p. Both need the state, which
cannot be integrated backward stably, and so is computed again from checkpoints.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from tapelib.core.op import Array
from tapelib.graph.composites.composite import Mask, chosen
from tapelib.scipy._integrate import stepping
from tapelib.scipy._integrate.problems import EXPLICIT, Problem
from tapelib.scipy._solving.pure import Pure
from tapelib.transforms.implicit.solutions import shares_of

# In bytes, for the steps that are kept at a time, and for the checkpoints of each level.
BUDGET = 1 << 27
# A step's interpolant is about so many arrays, and so many bytes of Python's objects.
_ARRAYS, _OVERHEAD = 8, 1000


def _stretches(problem: Problem, values: Sequence[Array], span: Any, y0: Array) -> Iterator[Any]:
    """The dense solution in parts that fit the budget, last first."""
    atol, operands = values[1], values[5:]
    most = max(BUDGET // (_ARRAYS * y0.nbytes + _OVERHEAD), 8)
    rate, jacobian = (
        problem.rate.on_values(*operands),
        stepping.jacobian_of(problem, len(y0), operands),
    )
    checkpoints, pieces, stride = [(span[0], y0)], [], most // 2
    for count, stepper in enumerate(stepping.steps(problem, rate, jacobian, span, y0, atol), 1):
        if count <= most:
            pieces.append(stepper.dense_output())
        else:
            pieces.clear()
        if count % stride == 0 and stepper.status == "running":
            checkpoints.append((stepper.t, stepper.y.copy()))
            if len(checkpoints) > most:
                checkpoints, stride = checkpoints[::2], 2 * stride
    if pieces:
        yield stepping.joined(pieces)
    stop = span[1]
    for start, y in () if pieces else reversed(checkpoints):
        yield from _stretches(problem, values, (start, stop), y)
        stop = start


def _rate_of_shares(rate: Pure, wanted: Mask) -> Pure:
    def shares(t: Array, y: Array, cotangent: Array, *operands: Array) -> Array:
        found = shares_of(lambda *xs: rate(t, *xs), [y, *operands], cotangent, (True, *wanted))
        return -np.concatenate([np.ravel(share) for share in found if share is not None])

    return rate.derived(("adjoint", wanted), shares)


def backward(problem: Problem, wanted: Mask, g: Array, values: Sequence[Array]) -> Array:
    """The cotangents of y0 and of the wanted operands of the rate, in one vector."""
    y0, atol, t0, end, times, *operands = values
    size, moving, scale = len(y0), chosen(operands, wanted), np.max(abs(g), initial=0)
    state = np.zeros(size + sum(x.size for x in moving), np.result_type(y0, *moving))
    if not 0 < scale < np.inf:
        return state * scale
    direction, seeds = np.sign(end - t0), g / scale
    pending = [n for n in np.argsort(direction * times) if seeds[n].any()]
    now = direction * np.clip(direction * times[pending[-1]], direction * t0, direction * end)
    forward = problem.derived(problem.rate, size, wanted, 10)
    if problem.origin is None:
        forward = dataclasses.replace(forward, origin=None)
    shares = _rate_of_shares(problem.rate, wanted).on_values(*operands)
    by_state, step = stepping.jacobian_of(forward, size, operands), None
    for solution in _stretches(forward, values, (t0, now), y0) if now != t0 else ():
        stepping.refuse_jumps(forward, solution, operands)

        def rate(t: Array, z: Array, y: Any = solution) -> Array:
            return shares(t, y(t), z[:size] if np.iscomplexobj(y0) else z[:size].real)

        def jacobian(t: Array, z: Array, y: Any = solution) -> Any:
            block = sparse.coo_array(-by_state(t, y(t)).conj().T)
            block.resize(len(z), len(z))
            return block.tocsc() if len(z) > stepping.DENSE else block.toarray()

        # The cotangent is of size one, and is as accurate beside that as the state is.
        extent = max(np.max(abs(solution(solution.ts))), np.max(atol), 1e-100)
        units = [np.ones(size), *[extent / np.maximum(abs(np.ravel(x)), 1) for x in moving]]
        tolerance = min(np.min(atol) / extent, 1e-3 * forward.rtol) * np.concatenate(units)
        tolerance = np.maximum(tolerance, 1e-15 * np.concatenate(units))
        while now != (start := solution.ts[0]):
            while pending and direction * (times[pending[-1]] - now) >= 0:
                state[:size] += seeds[pending.pop()]
            stop = direction * max([direction * start, *direction * times[pending[-1:]]])
            sizes = []
            for stepper in stepping.steps(
                forward, rate, jacobian, (now, stop), state, tolerance, step
            ):
                sizes.append(stepper.step_size)
            # A jump starts a transient, which a stiff method must feel its way into.
            step = 2 * max(sizes[-2:]) if problem.method in EXPLICIT else None
            state, now = stepper.y.copy(), stop
    state[:size] += seeds[pending].sum(0)
    return state * scale
