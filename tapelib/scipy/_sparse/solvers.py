"""Direct and iterative solvers, and the action of a matrix exponential."""

import functools
import warnings
import weakref
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from tapelib.core.chain import current
from tapelib.core.op import Array
from tapelib.core.operands import as_array, as_tensor
from tapelib.core.snapshots import snapshot
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import InvalidValueError
from tapelib.following.calls import run_followed
from tapelib.following.stakes import is_at_stake
from tapelib.following.tables import METHOD_PREPARERS, PREPARERS, Arguments, Keywords, Prepared
from tapelib.numpy._dispatch.arguments import as_floats, in_dtype
from tapelib.numpy._dispatch.checks import complain_if
from tapelib.numpy._dispatch.declare import unsupported
from tapelib.ops.declaring.rules import conjugate
from tapelib.scipy._declare import refusal
from tapelib.scipy._integrate.problems import Problem
from tapelib.scipy._integrate.trajectories import trajectory
from tapelib.scipy._solving.callbacks import Solve, reaches_stakes, solver
from tapelib.scipy._solving.pure import Callback, Pure
from tapelib.scipy._solving.solver_op import size_of
from tapelib.scipy._solving.watching import detaching, is_guiding
from tapelib.scipy._sparse import ops
from tapelib.scipy._sparse.building import as_sparse
from tapelib.scipy._sparse.entries import (
    compressed,
    data_of,
    plain,
    version_for,
    with_data,
)
from tapelib.scipy._sparse.ops import Factors, Operator
from tapelib.scipy._values import StandIn, detached, double, is_concrete, on_values, require
from tapelib.transforms.implicit.solutions import solution
from tapelib.transforms.reverse import vjp


class _Factorisation(StandIn):
    _original = linalg.SuperLU
    # The last one, for as long as a tape holds it. A loop may well solve with one matrix.
    _latest: Any = staticmethod(lambda: None)

    def __init__(self, matrix: Any, options: dict[str, Any], may_be_singular: bool) -> None:
        if matrix.shape[0] != matrix.shape[1]:
            raise InvalidValueError(f"matrix must be square (has shape {matrix.shape})")
        data, pattern, self._flipped = Operator.of(matrix)
        data, self.shape = as_floats(data), matrix.shape
        self._data = as_tensor(data) if isinstance(data, Tensor) else wrap(snapshot(data))
        self._factors = Factors(pattern, options, may_be_singular)
        if is_concrete(data):
            latest, value = self._latest(), self._data._peek()
            if latest is not None and latest.is_like(self._factors, value):
                self._factors = latest
            _Factorisation._latest = weakref.ref(self._factors)
            if self._factors.of(value) is None:
                warnings.warn("Matrix is exactly singular", linalg.MatrixRankWarning, stacklevel=5)

    def solve(self, rhs: Any, trans: str = "N") -> Array:
        b = as_floats(rhs)
        if b.shape[:1] != self.shape[:1] or b.ndim > 2:
            raise InvalidValueError(f"The shapes {self.shape} and {b.shape} form no linear system.")
        flip = conjugate if trans == "H" else lambda x: x
        return flip(ops.solve(self._data, flip(b), self._factors, self._flipped == (trans == "N")))


@version_for(linalg.spsolve)
def _spsolve(original: Any, A: Any, b: Any, permc_spec: Any = None, use_umfpack: Any = True) -> Any:
    if sparse.issparse(b) and b.shape[1:] not in ((), (1,)):
        unsupported("a sparse matrix as the right side")
    b, a = as_array(run_followed(b.toarray) if sparse.issparse(b) else b), as_sparse(A)
    a = with_data(a, in_dtype(data_of(a), np.result_type(a.dtype, b.dtype.type(0).real, 1.0)))
    x = _Factorisation(a, {"permc_spec": permc_spec}, may_be_singular=True).solve(b)
    return np.ravel(x) if b.shape[1:] == (1,) else x


@version_for(linalg.spsolve_triangular)
def _spsolve_triangular(
    original: Any,
    A: Any,
    b: Any,
    lower: bool = True,
    *_: Any,
    unit_diagonal: bool = False,
    **__: Any,
) -> Array:
    sign, a = 1 if lower else -1, as_sparse(A)
    a = run_followed(sparse.tril if lower else sparse.triu, a, -sign * unit_diagonal, "csr")
    if unit_diagonal:
        a = run_followed(a.__add__, sparse.eye_array(a.shape[0]))
    return _Factorisation(a, {"permc_spec": "NATURAL"}, may_be_singular=False).solve(b)


@version_for(linalg.splu)
def _splu(original: Any, A: Any, permc_spec: Any = None, **options: Any) -> _Factorisation:
    by_columns = run_followed(as_sparse(A).tocsc)
    return _Factorisation(by_columns, {"permc_spec": permc_spec, **options}, may_be_singular=False)


@version_for(linalg.factorized)
def _factorized(original: Any, A: Any) -> Any:
    return _splu(None, A).solve


@version_for(linalg.spilu)
def _spilu(original: Any, A: Any, *args: Any, **options: Any) -> Any:
    return _Preconditioner(original(plain(A), *args, **options))


class _Preconditioner(StandIn):
    """It has no derivative, and needs none so long as it only guides a solver."""

    _original = linalg.SuperLU

    def __init__(self, factors: Any) -> None:
        self._factors, self.shape = factors, factors.shape

    def solve(self, rhs: Any, trans: str = "N") -> Array:
        # LinearOperator tries its function on integer zeros, to learn the dtype.
        if current().observed() and not is_guiding() and (is_at_stake(rhs) or np.any(rhs)):
            raise refusal("spilu, other than as a preconditioner,")
        return self._factors.solve(detached(rhs), trans)


def _with_constant_factors(method: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    if not is_at_stake((args, kwargs)):
        return None

    def solve(rhs: Any, trans: str = "N") -> Array:
        b = as_floats(rhs)
        flip = conjugate if trans == "H" else lambda x: x
        return flip(ops.constant_solve(flip(b), method.__self__, trans != "N"))

    return functools.partial(solve, *args, **kwargs)


METHOD_PREPARERS[linalg.SuperLU] = _with_constant_factors


def _operator(kind: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    """SciPy learns a missing dtype from a product, which it would convert to an ndarray."""
    given = (
        dict(zip(("shape", "matvec", "rmatvec", "matmat", "dtype"), args, strict=False)) | kwargs
    )
    if len(args) > 5 or given.get("dtype") is not None or not reaches_stakes(given.get("matvec")):
        return None
    probe = run_followed(given["matvec"], np.zeros(given["shape"][-1], np.int8))
    return functools.partial(kind, **given | {"dtype": as_array(probe).dtype})


PREPARERS[linalg.LinearOperator] = _operator


def _as_callback(solve: Solve, matrix: Any, like: Array) -> Callback:
    """The product with a matrix of any kind, or with a `LinearOperator`."""
    if isinstance(matrix, linalg.LinearOperator):
        # It is what SciPy tells a subclass to define. `matvec` would convert its result.
        return solve.callback(
            lambda x: np.ravel(as_array(run_followed(matrix._matvec, x))), (), like
        )
    if not sparse.issparse(matrix):
        dense = np.asarray(matrix) if type(matrix) is np.matrix else matrix
        return Callback(Pure(lambda x, a: a @ x), [as_tensor(dense)])
    data, pattern, flipped = Operator.of(matrix)
    return Callback(
        Pure(lambda x, data: Operator(data, pattern, flipped).times(x)), [as_tensor(data)]
    )


_SYMMETRIC = (linalg.cg, linalg.minres)
_ITERATIVE = (*_SYMMETRIC, linalg.bicgstab, linalg.cgs, linalg.gcrotmk, linalg.gmres, linalg.lgmres)


@solver(*_ITERATIVE)
def _iterate(solve: Solve, A: Any, b: Any, x0: Any = None, **options: Any) -> Any:
    """Each derivative is one more solve by the same method, to the same relative tolerance."""
    b, name, original = np.ravel(as_floats(b)), solve.name, solve.original
    A = compressed(A) if sparse.issparse(A) else A
    if options.get("shift"):
        unsupported("a shift")
    dtype, size, is_operator = (
        np.result_type(A.dtype, b.dtype),
        len(b),
        isinstance(A, linalg.LinearOperator),
    )
    # A graph keeps the functions below, which must not keep its traced values.
    layout = with_data(A, np.zeros(A.data.shape, A.dtype)) if sparse.issparse(A) else None
    (product, operands), guide = (
        _as_callback(solve, A, np.ones(len(b), dtype)),
        options.pop("M", None),
    )
    if solve.is_hidden and reaches_stakes(guide):
        guide = None
    elif guide is not None:
        guide = linalg.aslinearoperator(plain(guide) if sparse.issparse(guide) else detached(guide))
        guide = linalg.LinearOperator(guide.shape, detaching(guide.matvec), dtype=dtype)
    if options.get("callback"):
        options["callback"] = detaching(options["callback"])

    def solved(transposed: bool, b: Array, x0: Any, operands: Any, options: Any) -> Any:
        if not is_operator:
            matrix = operands[0] if layout is None else with_data(layout, operands[0])
            matrix = matrix.conj().T if transposed else matrix
        else:
            times = product.on_values(*operands)
            if transposed and original not in _SYMMETRIC:
                pullback = vjp(lambda x: product(x, *operands), np.zeros(size, dtype))[1]
                times = lambda g: detached(pullback(g)[0])  # noqa: E731
            matrix = linalg.LinearOperator((size, size), lambda x: times(np.ravel(x)), dtype=dtype)
        return original(matrix, b, x0, M=guide, **options)

    def for_derivative(transposed: bool, b: Array, operands: Any) -> Array:
        settings = {key: x for key, x in options.items() if key not in ("atol", "callback")}
        if not settings.get("rtol", 1):
            settings["rtol"] = 1e-10
        scale = np.max(abs(b), initial=0) or 1
        x, info = solved(transposed, b / scale, None, operands, detached(settings))
        if info and np.isfinite(scale):
            raise InvalidValueError(
                f"{name} did not converge on the system for its derivative. Raise its maxiter, or "
                "use spsolve."
            )
        return x * scale

    def inverse(side: Array, transposed: bool, _: Array, __: Array, *operands: Array) -> Array:
        complain_if(info != 0, ValueError, f"{name} did not converge, so it has no derivative.")
        x = on_values(functools.partial(for_derivative, transposed), side, operands)
        return attached(x, side, transposed, operands)

    def attached(x: Array, b: Array, transposed: bool, operands: Any) -> Array:
        def residual(x: Array, b: Array, *operands: Array) -> Array:
            if not transposed:
                return product(x, *operands) - b
            return vjp(lambda v: product(v, *operands), np.zeros(len(b), dtype))[1](x)[0] - b

        def its_inverse(side: Array, flipped: bool, *point: Array) -> Array:
            return inverse(side, flipped != transposed, *point)

        return solution(name, x, [b, *operands], residual, its_inverse)

    x, info = on_values(functools.partial(solved, False), b, x0, list(operands), options)
    return attached(x, b, False, operands), info


@version_for(linalg.expm_multiply)
def _expm_multiply(
    original: Any,
    A: Any,
    B: Any,
    start: Any = None,
    stop: Any = None,
    num: Any = None,
    endpoint: Any = None,
    traceA: Any = None,
) -> Array:
    """It solves y' = A y, and has the derivatives of that."""
    if isinstance(A, linalg.LinearOperator) or sparse.issparse(B):
        unsupported("a LinearOperator, or a sparse B")
    a, b = compressed(as_sparse(A)), double(B)
    b = in_dtype(b, np.result_type(a.dtype, b.dtype))

    def run(data: Array, b: Array, *times: Any) -> Array:
        return original(with_data(a, data).copy(), b, *times, num, endpoint)

    values = on_values(run, data_of(a), b, start, stop)
    times = np.ones(1)
    if start is not None:
        times = np.linspace(double(start), double(stop), len(values), endpoint is not False)
    (data, pattern, flipped), size, shape = Operator.of(a), size_of([b]), b.shape
    rate = Pure(
        lambda t, y, data: np.ravel(Operator(data, pattern, flipped).times(y.reshape(shape)))
    )
    problem = Problem("expm_multiply", rate, "DOP853", 1e-11)
    span, known = (0.0, times[np.argmax(abs(times))]), values.reshape(len(times), -1)
    require(times * span[1] >= 0, "expm_multiply has no derivative for times of both signs.")
    return trajectory(problem, [data], np.ravel(b), 1e-14 * size, span, times, known).reshape(
        values.shape
    )
