"""Deciding whether what a solver returned is a root, and whether it has a derivative.

The size of the residual proves nothing: it depends on the units of the equations, and for a fine
grid it is small at any smooth function. The Newton step J⁻¹F estimates the error itself, in the
units of the unknowns, so that is what is judged.
"""

import functools
from typing import Any

import numpy as np

from tapelib import nest
from tapelib.core.chain import EMPTY
from tapelib.core.op import Array
from tapelib.core.tensor import Tensor
from tapelib.errors import ConversionError, InvalidValueError, NoRuleError, StateError
from tapelib.transforms.implicit.equations import Equations, as_vector, is_float, precision_of
from tapelib.transforms.implicit.products import Products, UnsolvableError, singular
from tapelib.transforms.implicit.solver import Solver

# The relative error that passes. A fixed-point loop that stops at steps of 1e-6, and contracts by
# 0.99, is 1e-4 from its root.
_RELATIVE = 2e-4
# Near zero, solvers stop at an absolute error, and this is the largest that can pass.
_ABSOLUTE = 2e-5
# A change of J by this share, within the error of the root, leaves no digit of a derivative.
_SHARP = 0.1
# An array with more entries than this is taken for a field, whose entries share one unit.
_FIELD = 16
# The relative step of the differences that measure the terms of the equations.
_NUDGE = 1e-7


class Root:
    """A solver's result that has passed as much of the test as can be made without a derivative."""

    def __init__(self, equations: Equations, value: Tensor) -> None:
        self.equations, self.z, self.value = equations, equations.z, value._peek()
        self.solver = Solver(self._products(self.z))
        self.random = np.random.default_rng(0)
        self.is_root = self.is_regular = not self.z.size
        if not np.isfinite(self.value).all():
            raise _no_root("the residual there is NaN or infinite")
        if self.value.any():
            with np.errstate(all="ignore"):
                self._check_value()

    def require_derivative(self) -> None:
        with np.errstate(all="ignore"):
            EMPTY.run(self._check_derivative)

    def _check_value(self) -> None:
        # No solver could do better than rounding allows, and that is known without a Jacobian.
        if np.all(abs(self.value) <= 8 * np.finfo(float).eps * self._terms):
            return
        try:
            self._check_step()
        # These stand in the way of a derivative only, and are raised again if one is wanted.
        except UnsolvableError:
            self._check_size(np.minimum(self._allowance(), np.max(self._terms) / 100))
        except (ConversionError, NoRuleError, ImportError):
            self._check_size(self._allowance())

    def _check_size(self, allowed: Array) -> None:
        """The rough test that is left where there is no Newton step."""
        if (excess := abs(self.value)[abs(self.value) > allowed]).size:
            raise _no_root(f"the residual there reaches {excess.max():.3g}")

    def _allowance(self) -> Array:
        """For each equation, a share of its terms and what an absolute error in `x` would cause."""
        length = max(10 * _ABSOLUTE, 1e-8 * np.max(abs(self.z)))
        # The moves of one sample can cancel in an equation.
        moves = length * self.random.uniform(1, 2, (4, self.z.size))
        slack = np.max([abs(self._at(self.z + move) - self.value) for move in moves], axis=0)
        return self._terms / 100 + np.nan_to_num(slack, nan=np.inf)

    def _check_derivative(self) -> None:
        now = self._at(self.z)
        same = np.array_equal(now, self.value)
        if not (same or np.all(abs(now - self.value) <= 100 * self._rounding)):
            raise StateError(
                "The residual of implicit_root no longer gives what it gave when the root was "
                "found, so its derivative would be that of other equations. Pass it, as "
                "parameters, whatever it uses that changes later."
            )
        if not self.is_root:
            self._check_step()
        if not self.is_regular:
            # At a double root the residual can round to zero while J is not quite zero.
            if not self._bend(self._noise() + 2 * self.equations.eps * self.z) < _SHARP:
                raise singular("is singular within the accuracy of the root, as at a double root")
            self.is_regular = True

    def _check_step(self) -> None:
        step = self.solver.solve(self.value, False)
        error, size = abs(step), abs(self.z - step)
        doubtful = ~(error <= _RELATIVE * size)
        if doubtful.any():
            doubtful &= ~(error <= 20 * np.maximum(abs(self._noise()), abs(self._noise())))
        if doubtful.any() and not self._is_near_zero(doubtful, step):
            worst = np.argmax(np.where(doubtful, error, 0))
            raise _no_root(
                f"a Newton step would move unknown {worst} from {self.z[worst]:.6g} to "
                f"{self.z[worst] - step[worst]:.6g}"
            )
        # The step is also short next to a pole, or where x is large and F oscillates.
        if step.any() and not self._bend(step) < _SHARP:
            raise _no_root("the Jacobian changes sharply within one Newton step, as at a pole")
        self.is_root = True

    def _is_near_zero(self, doubtful: Array, step: Array) -> bool:
        """Whether these unknowns are zero but for a solver's absolute error, or else just small.

        Their own size cannot tell. They pass if there is a larger scale against which they are
        zero, and if the error makes no difference to the Jacobian.
        """
        error, size = abs(step), abs(self.z - step)
        if not self._bend(np.where(doubtful, step, 0)) < 10 * _RELATIVE:
            return False
        evident = ~doubtful & (error > 1000 * self.equations.eps * size)
        doubtful = doubtful & (error > _RELATIVE * self._field_scale(size))
        if not doubtful.any() or self._is_lost_among_others(np.where(doubtful, step, 0)):
            return True
        if np.any(doubtful & ~(error <= max(_ABSOLUTE, 1e-8 * size.max()))):
            return False
        # An error as large as the root looks like a mistake in small units. It is none if the
        # solver left as much in the larger unknowns, or if the equations themselves have a scale
        # of about one, by bending over that distance.
        doubtful &= (size < 200 * error) & (error < 100 * size)
        doubtful &= error > 10 * np.max(error, initial=0, where=evident)
        return not (doubtful.any() and self._bend(doubtful / 4) < 10 * _RELATIVE)

    def _is_lost_among_others(self, errors: Array) -> bool:
        """Whether in every equation these errors are tiny beside the terms of the unknowns."""
        # With their own signs, smooth errors would cancel in a difference operator.
        moved = self._at(self.z + errors * self.random.choice([-1, 1], self.z.size))
        terms = self._response([1.0] + [0.0] * len(self.equations.values))
        return bool(np.all(abs(moved - self.value) <= _RELATIVE / 10 * terms))

    def _field_scale(self, sizes: Array) -> Array:
        """For each unknown the largest size in its field, or its own if it is not in one."""
        counts = [as_vector([leaf]).size for leaf in nest.leaves(self.equations.x)]
        parts = np.split(sizes, np.cumsum(counts)[:-1])
        return np.concatenate([np.full_like(p, p.max()) if p.size > _FIELD else p for p in parts])

    def _bend(self, step: Array) -> float:
        """By what share J changes over this step: the spectral radius of J⁻¹ΔJ, which has no unit.

        A kink changes J over any step that crosses it, and is no fault. So this looks at a stretch
        on either side of the root, and takes the smaller change.
        """
        first = self._bend_between(step, 2 * step)
        return (
            first
            if first < _RELATIVE
            else float(np.fmin(first, self._bend_between(-step, -2 * step)))
        )

    def _bend_between(self, near: Array, far: Array) -> float:
        transposed = self.solver.products.has_reverse
        one, other = (self._products(self.z + step) for step in (near, far))
        vector, growth = self.random.normal(size=self.z.size), 0.0
        for _ in range(3):
            change = one.times(vector, transposed) - other.times(vector, transposed)
            image = self.solver.solve(change, transposed)
            if np.all(abs(image) <= _RELATIVE / 2 * self._field_scale(abs(vector))):
                return 0.0
            growth = np.max(abs(image)) / np.max(abs(vector))
            vector = image / np.max(abs(image))
        return growth

    def _noise(self) -> Array:
        """A sample of how far the root moves if each equation is off by a rounding error."""
        shares = self.random.uniform(0.5, 1, self.z.size) * self.random.choice([-1, 1], self.z.size)
        return self.solver.solve(shares * self._rounding, False)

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

    def _products(self, z: Array) -> Products:
        return Products(self.equations, z, self.equations.eps)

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
