"""Making sure that every unknown of a solver's result is that of a root with a derivative.

The size of the residual proves nothing: it depends on the units of the equations, and for a fine
grid it is small at any smooth function. The Newton step J⁻¹F estimates the error itself, in the
units of the unknowns, so there is one test: the step must be negligible beside each unknown, and
must leave J as it is.

A solver measures its error against the whole vector, or against 1, and so may converge and fail
that test in a small unknown. Its result is then corrected by the step. A step that is not small
even by that measure shows that the solver has not converged.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tapelib.core.chain import EMPTY
from tapelib.core.op import Array
from tapelib.core.tensor import Tensor
from tapelib.errors import ConversionError, InvalidValueError, NoRuleError, StateError
from tapelib.plumbing import nest
from tapelib.plumbing.nest import Nest
from tapelib.transforms.implicit.equations import Equations, is_float, plain_copy, precision_of
from tapelib.transforms.implicit.products import Products, UnsolvableError, singular
from tapelib.transforms.implicit.solver import Solver

# What is negligible. A fixed-point loop that stops at steps of 1e-6, and contracts by 0.99, is 1e-4
# from its root.
_TOLERANCE = 2e-4
# SciPy's optimisers stop when the objective no longer falls, which may be this far from the end.
_LOOSE = 2e-2
# If J changes by this share within a step, the step is no estimate of the error.
_SHARP = 0.1
# Below that share, each correction doubles the digits, and this many reach the rounding.
_CORRECTIONS = 5
# How many roundings an evaluation of the residual may pile up.
_ROUNDINGS = 20
# The relative step of the differences that measure the terms of the equations.
_NUDGE = 1e-7


def is_plainly_root(residual: Any, x: Nest, params: Nest) -> bool:
    """A quick test that spares most calls the Newton step, until a derivative is wanted.

    The residual must be small beside its change if `x` grows by the tolerance. Where that changes
    nothing, as in a homogeneous equation, it must be tiny beside the change for a rough move.
    """

    def at(move: Callable[[Any], Any]) -> Array:
        found = residual(nest.map_leaves(move, x), *nest.map_leaves(plain_copy, params))
        return np.concatenate([plain_copy(y) for y in nest.leaves(found)], axis=None)

    def roughly(leaf: Any) -> Any:
        return leaf * (
            1 + _TOLERANCE * np.sin(np.arange(np.size(leaf)) ** 2).reshape(np.shape(leaf))
        )

    try:
        value = at(plain_copy)
        allowed = abs(at(lambda leaf: leaf * (1 + _TOLERANCE)) - value) / 4
        if not (abs(value) <= allowed).all():
            allowed = allowed + 1e-5 * abs(at(roughly) - value)
    except Exception:  # The whole test has the last word, and gives the residual tensors.
        return False
    is_square = value.size == sum(map(np.size, nest.leaves(x)))
    return is_square and bool(((abs(value) <= allowed) & (allowed < np.inf)).all())


class Verdict(NamedTuple):
    """That of one of SciPy's solvers on its own result."""

    solver: str
    has_converged: bool


class CheckedRoot:
    """A solver's result, which is tested when its derivative is first wanted."""

    def __init__(
        self, equations: Equations, value: Tensor, linear_solve: Any, verdict: Verdict | None
    ) -> None:
        self.equations, self.value, self._given = equations, value._peek(), equations.z
        self._linear_solve, self._verdict = linear_solve, verdict
        self.solver = Solver(Products(equations, self.z), linear_solve)
        self.is_regular = not self.z.size
        self.fingerprint = equations.fingerprint() if equations.tracked else None

    @property
    def z(self) -> Array:
        return self.equations.z

    @property
    def correction(self) -> Array:
        return self.z - self._given

    @functools.cached_property
    def random(self) -> "np.random.Generator":
        return np.random.default_rng(0)

    def check_value(self) -> None:
        if not np.isfinite(self.value).all():
            raise self._no_root("the residual there is NaN or infinite")
        if self.value.any():
            with np.errstate(all="ignore"):
                self._check_value()

    def require_derivative(self) -> None:
        with np.errstate(all="ignore"):
            EMPTY.run(self._check_derivative)

    def _check_value(self) -> None:
        # No solver could do better than rounding allows, and that is known without a Jacobian.
        if np.all(abs(self.value) <= _ROUNDINGS * np.finfo(float).eps * self._terms):
            return
        try:
            self._correct()
        # These stand in the way of a derivative only, and are raised again if one is wanted.
        except (UnsolvableError, ConversionError, NoRuleError, ImportError):
            self._check_size()

    def _check_size(self) -> None:
        """Where there is no Newton step: could errors within the tolerance leave this residual?"""
        # The moves of one sample can cancel in an equation.
        moves = _TOLERANCE * np.maximum(abs(self.z), 1) * self._signed((4, self.z.size))
        changes = np.max([abs(self._at(self.z + move) - self.value) for move in moves], axis=0)
        allowed = _TOLERANCE * self._terms + np.nan_to_num(changes, nan=np.inf)
        if (excess := abs(self.value)[abs(self.value) > allowed]).size:
            raise self._no_root(f"the residual there reaches {excess.max():.3g}")

    def _correct(self) -> None:
        # An unknown whose root is zero gets no relative accuracy, and stops at this.
        floor = self.equations.eps * abs(self.z)
        farthest = _LOOSE if self._verdict and self._verdict.has_converged else _TOLERANCE
        first = np.zeros(0)
        for count in range(_CORRECTIONS):
            step = self.solver.solve(self.value, False)
            error, size = abs(step), abs(self.z - step)
            first = first if count else error
            if np.any(wrong := ~(error <= _TOLERANCE * size + floor)):
                noise = np.maximum(abs(self._noise()), abs(self._noise()))
                wrong &= ~(error <= _ROUNDINGS * noise)
            if np.any(far := wrong & ~(error <= farthest * max(size.max(), 1))):
                worst = np.argmax(np.where(far, error, 0))
                raise self._no_root(
                    f"a Newton step would move unknown {worst} from {self.z[worst]:.6g} to "
                    f"{self.z[worst] - step[worst]:.6g}"
                )
            # The step is also short next to a pole, or where x is large and F oscillates.
            if not (bend := self._bend(step)) < _SHARP:
                raise self._no_root(
                    "the Jacobian changes sharply within one Newton step, as at a pole"
                )
            if not wrong.any() and bend < _TOLERANCE:
                return
            self.equations.move_to(self.z - step)
            self.value = self._at(self.z)
            # The step has left the rounding errors of the other unknowns' steps in it.
            floor = np.maximum(floor, _ROUNDINGS * np.finfo(float).eps ** 2 * size.max())
            # The old J serves unless it has changed, or has failed to, as across a kink.
            if count or bend >= _TOLERANCE:
                self.solver = Solver(Products(self.equations, self.z), self._linear_solve)
        if np.max(error) > np.max(first) / 10:
            raise self._no_root("Newton's method does not converge from there, as at a kink")

    def _check_derivative(self) -> None:
        now = self._at(self.z)
        change = abs(now - self.value)
        same = np.array_equal(now, self.value, True) or np.all(
            change <= _ROUNDINGS * self._rounding
        )
        if not same or self.equations.fingerprint() != self.fingerprint:
            raise StateError(
                "The residual of implicit_root no longer computes what it did when the root was "
                "found, so its derivative would be that of other equations. Pass it, as "
                "parameters, whatever it uses that changes later."
            )
        if not self.is_regular:
            try:
                self.check_value()
            finally:
                self.fingerprint = self.equations.fingerprint()
            # At a double root the residual can round to zero while J is not quite zero.
            if not self._bend(self._noise() + 2 * self.equations.eps * self.z) < _SHARP:
                raise singular("is singular within the accuracy of the root, as at a double root")
            self.is_regular = True

    def _bend(self, step: Array) -> float:
        """By what share J changes over this step: the spectral radius of J⁻¹ΔJ, which has no unit.

        A kink changes J over any step that crosses it, and is no fault. So this looks at a stretch
        on either side of the root, and takes the smaller change.
        """
        if (first := self._bend_beyond(step)) < _TOLERANCE:
            return first
        return float(np.fmin(first, self._bend_beyond(-step)))

    def _bend_beyond(self, step: Array) -> float:
        transposed = self.solver.products.has_reverse
        one, other = (Products(self.equations, self.z + move) for move in (step, 2 * step))
        vector, growth = self._signed(self.z.size), 0.0
        for _ in range(3):
            change = one.times(vector, transposed) - other.times(vector, transposed)
            image = self.solver.solve(change, transposed)
            if np.all(abs(image) <= _TOLERANCE / 2 * abs(vector)):
                return 0.0
            growth = np.max(abs(image)) / np.max(abs(vector))
            vector = image / np.max(abs(image))
        return growth

    def _noise(self) -> Array:
        """A sample of how far the root moves if each equation is off by a rounding error."""
        return self.solver.solve(self._signed(self.z.size) * self._rounding, False)

    def _signed(self, shape: Any) -> Array:
        """Random numbers of about one in size."""
        return self.random.uniform(0.5, 1, shape) * self.random.choice([-1, 1], shape)

    @functools.cached_property
    def _terms(self) -> Array:
        """The size of the terms of each equation: its change per relative change of the inputs."""
        return self._response([1.0] * (1 + len(self.equations.values)))

    @functools.cached_property
    def _rounding(self) -> Array:
        """The change of each equation if each input is rounded to its own precision."""
        spacings = [self.equations.eps, *map(precision_of, self.equations.values)]
        if len(set(spacings)) == 1:
            return spacings[0] * self._terms
        return max(spacings) * self._response([eps / max(spacings) for eps in spacings])

    def _response(self, weights: list[float]) -> Array:
        # The terms of one random sample can cancel.
        return np.maximum(self._sample_response(weights), self._sample_response(weights))

    def _sample_response(self, weights: list[float]) -> Array:
        inputs = [self.z, *self.equations.values]
        shares = [
            _NUDGE * weight * self.random.normal(size=np.shape(x)) if is_float(x) else 0
            for x, weight in zip(inputs, weights, strict=True)
        ]

        def moved(sign: int) -> Array:
            z, *values = [
                _scaled(x, 1 + sign * share) if is_float(x) else x
                for x, share in zip(inputs, shares, strict=True)
            ]
            return self.equations.evaluate(z, values)._peek()

        try:
            up, down = moved(1), moved(-1)
        except Exception:  # The user did not ask for these points, which the residual may refuse.
            return np.zeros_like(self.z)
        # The least of the three, so that a branch on a parameter does not pass for a steep slope.
        least = np.min(np.abs([up - self.value, down - self.value, (up - down) / 2]), axis=0)
        return np.nan_to_num(least / _NUDGE, posinf=0)

    def _no_root(self, evidence: str) -> InvalidValueError:
        if self._verdict is not None:
            return InvalidValueError(
                f"The result of {self._verdict.solver} has no derivative, since it is no smooth "
                f"solution of its equations: {evidence}. Check that the solver converged, and "
                "tighten its tolerance."
            )
        return InvalidValueError(
            f"What `solve` returned to implicit_root is not a root of the residual: {evidence}. "
            "Check that the solver converged, tighten its tolerance, and check that both functions "
            "describe the same equations. Solvers also stop short of a double root, where the "
            "Jacobian is singular and there is no derivative."
        )

    def _at(self, z: Array) -> Array:
        return self.equations(z)._peek()


def _scaled(x: Any, factor: Array) -> Any:
    product = x * np.asarray(factor)
    return product.item() if type(x) in (float, complex) else product
