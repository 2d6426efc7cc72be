"""Solving J u = b and Jᵀu = b, where J is the Jacobian of a function at one point.

A small J is formed and inverted. A large one goes through the methods of `_methods` until one
succeeds. Each proves first that J is regular, and checks the true residual of what it returns.
"""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tapelib.core.op import Array
from tapelib.errors import InvalidValueError, NoRuleError
from tapelib.transforms.forward import jvp
from tapelib.transforms.jacobian import jacobian
from tapelib.transforms.reverse import vjp

# Up to the first size J is always formed, and up to the second if nothing cheaper works.
SMALL, MODERATE = 600, 4000
# How many products with J a Krylov solve may take, at first and as a last resort.
SHORT, LONG = 150, 6000
# With more right-hand sides than this, a factorisation is quicker than iterating for each.
_MANY = 16

# method(sides, transposed) solves for each row, or gives None if it fails to converge.
Method = Callable[[Array, bool], Array | None]


class UnsolvableError(InvalidValueError):
    """The linear system is singular, or no method converged."""


def singular(finding: str) -> UnsolvableError:
    return UnsolvableError(
        f"The root of implicit_root has no derivative here: the Jacobian of the residual by x "
        f"{finding}. If the equations leave something free, such as a constant or a phase, replace "
        "a redundant equation by one that fixes it."
    )


class Linearisation:
    """Products with J, from one recording of the function where possible."""

    def __init__(self, f: Callable[[Array], Array], z: Array) -> None:
        self.f, self.z = f, z
        self.pullback = vjp(f, z)[1]

    def times(self, vector: Array, transposed: bool) -> Array:
        if transposed:
            return self.pullback(vector)[0]
        if self.has_forward:
            return jvp(self.f, (self.z,), (vector,))[1]
        # Good enough to test the root with. A derivative in forward mode fails for the lack anyway.
        length = 1e-5 * (np.max(abs(self.z)) or 1) / (np.max(abs(vector)) or 1)
        above, below = (self.f(self.z + h * vector)._peek() for h in (length, -length))
        return (above - below) / (2 * length)

    @functools.cached_property
    def has_forward(self) -> bool:
        return _has_rule(lambda: jvp(self.f, (self.z,), (np.ones_like(self.z),)))

    @functools.cached_property
    def has_reverse(self) -> bool:
        return _has_rule(lambda: self.pullback(np.ones_like(self.z)))


def _has_rule(attempt: Callable[[], Any]) -> bool:
    try:
        attempt()
    except NoRuleError:
        return False
    return True


class Solver:
    """Sets up on first use, and keeps the set-up. `eps` is the precision to which J is known."""

    def __init__(self, f: Callable[[Array], Array], z: Array, eps: float) -> None:
        self.f, self.z, self.eps = f, z, eps
        self.set_up: dict[Callable[..., Method | None], Method | None] = {}

    @functools.cached_property
    def linear(self) -> Linearisation:
        return Linearisation(self.f, self.z)

    def solve(self, b: Array, transposed: bool) -> Array:
        """The solution for each vector along the last axis of `b`."""
        if not b.size:
            return np.zeros(b.shape)
        sides = b.reshape(-1, b.shape[-1])
        sizes = np.max(abs(sides), axis=1, keepdims=True)
        wanted = (np.isfinite(sizes) & (sizes > 0))[:, 0]
        with np.errstate(all="ignore"):
            # Zero stays zero, and a side that is not finite has no solution to converge to.
            solutions = np.zeros(sides.shape) * sizes
            for prepare in self._methods(len(sides)):
                if prepare not in self.set_up:
                    self.set_up[prepare] = prepare(self)
                method = self.set_up[prepare]
                found = method and method(sides[wanted] / sizes[wanted], transposed)
                if found is not None:
                    solutions[wanted] = found * sizes[wanted]
                    return solutions.reshape(b.shape)
        raise singular(
            f"is singular, or too ill-conditioned: no linear solver converged on its {self.z.size} "
            "unknowns. For an ill-conditioned one, apply a preconditioner inside the residual"
        )

    def _methods(self, count: int) -> Iterator[Callable[["Solver"], Method | None]]:
        size = self.z.size
        if size <= SMALL or (size <= MODERATE and not _has_scipy()):
            yield _dense
            return
        factorisations = [_sparse, _dense] if size <= MODERATE else [_sparse]
        if count <= _MANY and not any(map(self.set_up.get, factorisations)):
            yield _short_krylov
        yield from factorisations
        yield _long_krylov


def _has_scipy() -> bool:
    try:
        _scipy("sparse.linalg")
    except ImportError:
        return False
    return True


def _scipy(module: str) -> Any:
    try:
        return importlib.import_module(f"scipy.{module}")
    except ImportError as error:
        raise ImportError(
            f"For more than {MODERATE} unknowns, implicit_root needs SciPy. Install the extra "
            "`scipy`: in a clone, pip install '.[scipy]'."
        ) from error


def _dense(solver: Solver) -> Method:
    def factorise(matrix: Array) -> Method:
        inverse = np.linalg.inv(matrix)
        return lambda sides, transposed: sides @ (inverse if transposed else inverse.T)

    return _direct(jacobian(solver.f)(solver.z), factorise, solver.eps)


def _sparse(solver: Solver) -> Method | None:
    def factorise(matrix: Array) -> Method:
        lu = _scipy("sparse.linalg").splu(matrix.tocsc())
        return lambda sides, transposed: lu.solve(sides.T, "T" if transposed else "N").T

    matrix = None
    return None if matrix is None else _direct(matrix, factorise, solver.eps)


def _direct(matrix: Array, factorise: Callable[[Array], Any], eps: float) -> Method:
    """A method from a factorisation of a dense or sparse matrix."""
    if not np.isfinite(abs(matrix).max()):
        raise singular("holds NaN or infinity, so it is as good as singular")
    # Pivoting goes by size, and must not be misled by units. Powers of two round nothing.
    rows, columns = np.ones((2, matrix.shape[0]))
    for _ in range(12):
        magnitudes = abs(matrix)
        down, across = (_balancing(magnitudes.max(axis=axis)) for axis in (1, 0))
        if np.all(down == 1) and np.all(across == 1):
            break
        matrix, rows, columns = matrix * down[:, None] * across, rows * down, columns * across
    try:
        inverse = factorise(matrix)
    except (np.linalg.LinAlgError, RuntimeError):
        raise singular("is singular") from None
    if not (condition := _condition(abs(matrix), inverse)) < 0.05 / eps:
        raise singular(f"is numerically singular, with a condition number of {condition:.0e}")

    def method(sides: Array, transposed: bool) -> Array | None:
        a, before, after = (matrix.T, columns, rows) if transposed else (matrix, rows, columns)
        sides = sides * before
        solutions = inverse(sides, transposed)
        for _ in range(4):
            solutions = solutions + inverse(sides - (a @ solutions.T).T, transposed)
            left, terms = sides - (a @ solutions.T).T, (abs(a) @ abs(solutions).T).T
            if np.all(abs(left).max(axis=1) <= 1e-13 * terms.max(axis=1)):
                return solutions * after
        return None

    return method


def _balancing(largest: Array) -> Array:
    largest = largest if isinstance(largest, np.ndarray) else largest.toarray().ravel()
    return np.ldexp(1.0, -(np.frexp(largest)[1] // 2))


def _condition(magnitudes: Array, inverse: Any) -> float:
    """An estimate of the spectral radius of |J⁻¹||J|, the condition number in the best units."""
    vector = np.random.default_rng(0).uniform(0.5, 1, magnitudes.shape[0])
    # If J is nearly singular, these are the signs of the combination of rows that nearly cancels.
    signs = np.copysign(1, inverse(vector[None], True))
    for _ in range(4):
        vector = abs(inverse(signs * (magnitudes @ (vector / vector.max())), False))[0]
    return vector.max()


def _krylov(solver: Solver, budget: int) -> Method | None:
    linalg, linear, size = _scipy("sparse.linalg"), solver.linear, solver.z.size
    random = np.random.default_rng(0)
    rows, columns = _estimated_scales(linear, random)

    def solve_one(side: Array, transposed: bool) -> Array | None:
        before, after = (columns, rows) if transposed else (rows, columns)
        a = linalg.LinearOperator(
            (size, size),
            lambda v: before * linear.times(after * v.ravel(), transposed),
            dtype=float,
        )
        side = side * before
        norm = np.linalg.norm(side)
        tolerance = 1e-10 if transposed or linear.has_forward else 1e-6
        # GCROT keeps a subspace across its restarts, and goes on where restarted GMRES stalls.
        unit, _ = linalg.gcrotmk(a, side / norm, rtol=tolerance / 100, m=20, maxiter=budget // 20)
        converged = np.linalg.norm(side / norm - a @ unit) <= tolerance
        return unit * norm * after if converged else None

    def method(sides: Array, transposed: bool) -> Array | None:
        solutions = np.empty_like(sides)
        for solution, side in zip(solutions, sides, strict=True):
            if (found := solve_one(side, transposed)) is None:
                return None
            solution[:] = found
        return solutions

    # A singular system can have a solution for the side that is asked for, but not for a random one.
    transposed = linear.has_reverse
    scale = columns if transposed else rows
    if not np.isfinite(rows * columns).all():
        return None
    probe = solve_one(random.normal(size=size) / scale, transposed)
    return None if probe is None else method


def _estimated_scales(linear: Linearisation, random: np.random.Generator) -> tuple[Array, Array]:
    """Factors for the rows and columns of J that bring their norms to one, from a few products."""
    scales = [np.ones(linear.z.size), np.ones(linear.z.size)]
    for transposed in (False, True) * 3:
        if transposed and not linear.has_reverse:
            continue
        probes = random.uniform(0.9, 1.1, (8, linear.z.size)) * random.choice(
            [-1, 1], (8, linear.z.size)
        )
        images = [linear.times(probe * scales[not transposed], transposed) for probe in probes]
        norms = np.max(np.abs(images), axis=0) * scales[transposed]
        # The estimates are rough, and would scatter the spectrum of a J that is balanced already.
        typical = np.median(norms)
        outlying = (norms > 30 * typical) | (norms < typical / 30)
        scales[transposed] /= norms if outlying.any() else typical
        if transposed and not outlying.any():
            break
    return scales[0], scales[1]


_short_krylov = functools.partial(_krylov, budget=SHORT)
_long_krylov = functools.partial(_krylov, budget=LONG)
