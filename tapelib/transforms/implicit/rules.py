"""`implicit_root`: derivatives through a solver, by the implicit function theorem.

If F(x, p) = 0, then J dx = -(∂F/∂p) dp with J = ∂F/∂x. So there are two ops, the root and the
product with J⁻¹. The rules of each are made of derivatives of F and of the second op, which is all
that higher orders take.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from tapelib.autodiff.custom.custom_op import CustomOp
from tapelib.autodiff.user_state.body_scope import StandIn, name_of
from tapelib.core.chain import EMPTY, current
from tapelib.core.dispatch import apply, unpack
from tapelib.core.elsewhere import interceptor_for
from tapelib.core.keys import Key
from tapelib.core.op import OUT, Array, Op, Pull, Saved
from tapelib.core.opaque import is_hidden
from tapelib.core.operands import as_tensor, describe
from tapelib.core.tensor import Tensor
from tapelib.errors import CaptureError, ConversionError, InvalidTypeError, StateError
from tapelib.ops.arrays.shapes import stop_gradient
from tapelib.ops.results.inference import ArrayType
from tapelib.plumbing import nest
from tapelib.plumbing.nest import Nest
from tapelib.plumbing.wrappers import wraps
from tapelib.transforms.calling import holds_no_tensor
from tapelib.transforms.forward import jvp
from tapelib.transforms.implicit.equations import (
    Equations,
    as_root,
    as_vector,
    from_vector,
    plain_copy,
)
from tapelib.transforms.implicit.root_check import CheckedRoot, Verdict, is_plainly_root
from tapelib.transforms.implicit.solutions import change_of
from tapelib.transforms.reverse import grad, vjp
from tapelib.transforms.vmap import vmap


def implicit_root(
    residual: Callable[..., Any],
    solve: Callable[..., Any],
    linear_solve: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """`solve`, with the derivatives that follow from `residual(solve(*params), *params) = 0`.

    `solve(*params)` is any code for plain arrays. It gets copies, runs once per call (under `vmap`,
    once per example) and is not recorded. `residual(x, *params)` must be differentiable, and return
    as many numbers as `x` has. Both `x` and the parameters may be nests.

    Small unknowns that the solver's tolerance left inaccurate are corrected by Newton's method. A
    result that is no root is a ValueError, and so is asking for a derivative where the Jacobian
    of the residual by `x` is singular. Large systems need the extra `scipy`.

    `linear_solve(b, transposed, x, *params)` solves with that Jacobian or its transpose, on plain
    arrays, for a `b` like `x`. Give it if you know a better way than a general factorisation.

    >>> def newton(p):
    ...     x = p
    ...     while abs(x * x - p) > 1e-12:
    ...         x = (x + p / x) / 2
    ...     return x
    >>> sqrt = tl.implicit_root(lambda x, p: x * x - p, newton)
    >>> print(tl.grad(sqrt)(4.0).round(9), tl.hessian(sqrt)(4.0).round(9))
    0.25 -0.03125
    """
    for role, function in (("residual", residual), ("solve", solve)):
        if not callable(function):
            raise InvalidTypeError(f"{role} must be a function, but is {describe(function)}.")
    name = f"implicit_root of {name_of(solve)}"

    @wraps(solve, implicit_root, residual, solve, linear_solve)
    def root_of(*params: Any, **keywords: Any) -> Any:
        if keywords:
            raise InvalidTypeError(
                f"The {name} got the keyword argument {next(iter(keywords))!r}. Pass parameters by "
                "position, since `residual` gets them too, and bind an option of the solver with "
                "functools.partial(solve, ...)."
            )
        if not current().handlers and holds_no_tensor(params):
            return found(*params)
        params = nest.map_leaves(lambda p: as_tensor(p) if isinstance(p, Tensor) else p, params)
        x = found(*params)
        return (
            x if holds_no_tensor(params) else _with_rules(name, residual, linear_solve, x, params)
        )

    def found(*params: Any) -> Nest:
        if (interceptor := interceptor_for((params, {}))) is not None:
            fixed = nest.map_leaves(
                lambda p: stop_gradient(p) if isinstance(p, Tensor) else p, params
            )
            return interceptor.call_elsewhere(found, (fixed, {}), None)
        x = as_root(
            _sealed("The `solve` of implicit_root", solve, *nest.map_leaves(plain_copy, params))
        )
        if _sealed("The `residual` of implicit_root", is_plainly_root, residual, x, params):
            return x
        root = _as_checked(Equations(residual, x, params), linear_solve)
        EMPTY.run(root.check_value)
        pairs = zip(nest.leaves(root.equations.x), nest.leaves(x), strict=True)
        return nest.rebuild(x, [_as_kind_of(old, new) for new, old in pairs])

    found.__name__ = name_of(solve)
    return root_of


def root_found_by(
    solver: str, residual: Callable[..., Any], x: Array, params: Sequence[Array], has_converged: Any
) -> Array:
    """The result of one of SciPy's solvers, which stays as it is and is checked only by a rule."""
    return _with_rules(solver, residual, None, x, tuple(params), has_converged)


def _as_checked(equations: Equations, linear_solve: Any, verdict: Any = None) -> CheckedRoot:
    value = _sealed("The `residual` of implicit_root", equations.at_root)
    return EMPTY.run(CheckedRoot, equations, value, linear_solve, verdict)


def _with_rules(
    name: str, residual: Any, linear_solve: Any, x: Nest, params: Nest, has_converged: Any = None
) -> Nest:
    """A graph runs this again for its derivative, which is why the solver is no part of it."""

    def attached(x: Nest, params: Nest, has_converged: Any) -> Nest:
        # Each interceptor takes one layer off, and those outside it are asked in turn.
        arguments: Any = (x, params, has_converged), {}
        if (interceptor := interceptor_for(arguments)) is not None:
            return interceptor.call_elsewhere(attached, arguments, None)
        x = nest.map_leaves(plain_copy, x)
        equations = Equations(residual, x, params)
        outputs = list(map(as_tensor, nest.leaves(x)))
        if not equations.tracked:
            return nest.rebuild(x, outputs)
        verdict = None if has_converged is None else Verdict(name, bool(has_converged))
        root = _as_checked(equations, linear_solve, verdict)
        rules = functools.partial(_backward, root), functools.partial(_forward, root)
        inputs = [nest.leaves(params)[place] for place in equations.tracked]
        return nest.rebuild(x, CustomOp(name, *rules, reads_values=True).record(outputs, inputs))

    attached.__name__ = name
    return attached(x, params, has_converged)


def _sealed(name: str, function: Callable[..., Any], *args: Any) -> Any:
    return _Sealed(name).call(function, *args) if current().handlers else function(*args)


def _as_kind_of(old: Any, new: Any) -> Any:
    return np.array(new) if isinstance(old, np.ndarray) else type(old)(new)


class _Sealed(StandIn):
    """Runs code as if nothing were recording, except that it may use no tracked tensor."""

    def __init__(self, name: str) -> None:
        super().__init__(name, current().active_recorders())
        self.met_tracked = False

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            if self.outside:
                result = EMPTY.run(self.run, function, args, {})
            else:
                result = EMPTY.run(function, *args)
        except (ConversionError, StateError) as error:
            if self.met_tracked:
                raise self.capture_error() from error
            if current().interceptor is not None and "batched" in str(error):
                raise self._batch_error() from error
            raise
        for leaf in nest.leaves(result):
            if isinstance(leaf, Tensor):
                self.meet(*unpack(leaf))
                if is_hidden(leaf._value):
                    raise self._batch_error()
        return result

    def tracks(self, key: Key) -> bool:
        tracked = super().tracks(key)
        self.met_tracked |= tracked
        return tracked

    def _batch_error(self) -> CaptureError:
        return CaptureError(
            f"{self.name} uses a Tensor that vmap has batched and that is not among its "
            "arguments. Pass it as a positional argument."
        )


def _backward(
    root: CheckedRoot, op: CustomOp, gradients: list[Any], saved: Saved
) -> Sequence[Array]:
    root.require_derivative()
    xs, params = saved[OUT], saved[1:]
    z = as_vector(xs) + root.correction
    seed = as_vector(
        [np.zeros(x.shape, x.dtype) if g is None else g for g, x in zip(gradients, xs, strict=True)]
    )
    _, pullback = vjp(functools.partial(root.equations, z), *params)
    return pullback(-apply(_INVERSE, seed, z, *params, root, True))


def _forward(root: CheckedRoot, op: CustomOp, tangents: list[Any], saved: Saved) -> Sequence[Array]:
    root.require_derivative()
    z, params = as_vector(saved[OUT]) + root.correction, saved[1:]
    change = change_of(functools.partial(root.equations, z), params, tangents)
    return from_vector(-apply(_INVERSE, change, z, *params, root, False), saved[OUT])


def _products(
    root: CheckedRoot, vectors: Array, transposed: bool, z: Array, *params: Array
) -> Array:
    """J or Jᵀ times each vector along the last axis, as a function of where J is taken."""

    def of_unknowns(z: Array) -> Array:
        return root.equations(z, *params)

    def product(vector: Array) -> Nest:
        if transposed:
            return vjp(of_unknowns, z)[1](vector)[0]
        return jvp(of_unknowns, (z,), (vector,))[1]

    return functools.reduce(lambda f, _: vmap(f), vectors.shape[:-1], product)(vectors)


class _Inverse(Op):
    """J⁻¹b or J⁻ᵀb along the last axis of `b`, for the operands `b, z, *params`.

    The params of the op are the root, which holds the solver for J, and whether to transpose. The
    kernel has no use for `z` and `params`: they are there because J depends on them. They are never
    batched, since each example of a batch has a root of its own.
    """

    differentiable = stays_on_host = True

    def __init__(self) -> None:
        super().__init__("implicit_solve", self._solve, param_count=2)
        self.batch = lambda batch: batch.run(*batch.operands, *batch.params)
        self.infer = lambda operands, params: (ArrayType(operands[0].shape, operands[0].dtype),)

    def _solve(self, b: Array, *others: Any) -> Array:
        root, transposed = others[-2:]
        return EMPTY.run(root.solver.solve, b, transposed)

    def reads(self, position: int) -> Collection[int]:
        return ()

    def plan(self, tracked: tuple[bool, ...]) -> Any:
        keeps_operand = (False, *[True] * (len(tracked) - 1))
        return super().plan(tracked)._replace(keeps_out=True, keeps_operand=keeps_operand)

    def pull(self, position: int) -> Pull:
        return lambda shares, saved, like: shares(position)

    def common(self, g: Array, saved: Saved) -> Callable[[int], Array]:
        out, root, transposed, _, *point = saved
        root.require_derivative()
        share = apply(self, g, *point, root, not transposed)
        left, right = (out, share) if transposed else (share, out)

        # Only on demand: a residual may have no second derivative, and `b` needs none.
        @functools.cache
        def of_point() -> Sequence[Array]:
            return grad(lambda at: -np.sum(_products(root, left, True, *at) * right))(point)

        return lambda position: of_point()[position - 1] if position else share

    def jvp(self, tangents: Sequence[Array | None], saved: Saved, out: Any) -> Array:
        solution, root, transposed, _, *point = saved
        side, *moves = tangents
        if any(move is not None for move in moves):
            change = change_of(
                functools.partial(_products, root, solution, transposed), point, moves
            )
            side = -change if side is None else side - change
        return apply(self, side, *point, root, transposed)


_INVERSE = _Inverse()
