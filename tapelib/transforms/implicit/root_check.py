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
from typing import Any

import numpy as np

from tapelib.core.chain import EMPTY
from tapelib.core.op import Array
from tapelib.core.tensor import Tensor
from tapelib.errors import ConversionError, InvalidValueError, NoRuleError, StateError
from tapelib.transforms.implicit.equations import Equations, is_float, precision_of
from tapelib.transforms.implicit.products import Products, UnsolvableError, singular
from tapelib.transforms.implicit.solver import Solver

# What is negligible. A fixed-point loop that stops at steps of 1e-6, and contracts by 0.99, is 1e-4
# from its root.
_TOLERANCE = 2e-4
# If J changes by this share within a step, the step is no estimate of the error.
_SHARP = 0.1
# Below that share, each correction doubles the digits, and this many reach the rounding.
_CORRECTIONS = 5
# How many roundings an evaluation of the residual may pile up.
_ROUNDINGS = 20
# The relative step of the differences that measure the terms of the equations.
_NUDGE = 1e-7


class CheckedRoot:
    """A solver's result that has passed as much of the test as can be made without a derivative."""

    def __init__(self, equations: Equations, value: Tensor) -> None:
        self.equations, self.value = equations, value._peek()
        self.solver = Solver(Products(equations, self.z))
        self.random = np.random.default_rng(0)
        self.is_corrected, self.is_regular = False, not self.z.size
        if not np.isfinite(self.value).all():
            raise _no_root("the residual there is NaN or infinite")
        if self.value.any():
            with np.errstate(all="ignore"):
                self._check_value()
        self.fingerprint = equations.fingerprint() if equations.tracked else None

    @property
    def z(self) -> Array:
        return self.equations.z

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
            raise _no_root(f"the residual there reaches {excess.max():.3g}")

    def _correct(self) -> None:
        # An unknown whose root is zero gets no relative accuracy, and stops at this.
        floor = self.equations.eps * abs(self.z)
        for count in range(_CORRECTIONS):
            step = self.solver.solve(self.value, False)
            error, size = abs(step), abs(self.z - step)
            if np.any(wrong := ~(error <= _TOLERANCE * size + floor)):
                noise = np.maximum(abs(self._noise()), abs(self._noise()))
                wrong &= ~(error <= _ROUNDINGS * noise)
            if np.any(far := wrong & ~(error <= _TOLERANCE * max(size.max(), 1))):
                worst = np.argmax(np.where(far, error, 0))
                raise _no_root(
                    f"a Newton step would move unknown {worst} from {self.z[worst]:.6g} to "
                    f"{self.z[worst] - step[worst]:.6g}"
                )
            # The step is also short next to a pole, or where x is large and F oscillates.
            if not (bend := self._bend(step)) < _SHARP:
                raise _no_root("the Jacobian changes sharply within one Newton step, as at a pole")
            if not wrong.any() and bend < _TOLERANCE:
                return
            self.equations.move_to(self.z - step)
            self.value, self.is_corrected = self._at(self.z), True
            # The old J serves unless it has changed, or has failed to, as across a kink.
            if count or bend >= _TOLERANCE:
                self.solver = Solver(Products(self.equations, self.z))

    def _check_derivative(self) -> None:
        now = self._at(self.z)
        change = abs(now - self.value)
        same = not change.any() or np.all(change <= _ROUNDINGS * self._rounding)
        if not same or self.equations.fingerprint() != self.fingerprint:
            raise StateError(
                "The residual of implicit_root no longer computes what it did when the root was "
                "found, so its derivative would be that of other equations. Pass it, as "
                "parameters, whatever it uses that changes later."
            )
        if not self.is_regular:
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

    def _at(self, z: Array) -> Array:
        return self.equations(z)._peek()


def _scaled(x: Any, factor: Array) -> Any:
    product = x * np.asarray(factor)
    return product.item() if type(x) in (float, complex) else product


def _no_root(evidence: str) -> InvalidValueError:
    return InvalidValueError(
        f"What `solve` returned to implicit_root is not a root of the residual: {evidence}. Check "
        "that the solver converged, tighten its tolerance, and check that both functions describe "
        "the same equations. Solvers also stop short of a double root, where the Jacobian is "
        "singular and there is no derivative."
    )
