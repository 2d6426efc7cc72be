"""`quad` and `quad_vec`, by Leibniz's rule: the derivative of an integral is another integral."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import integrate

from tapelib.core.op import Array
from tapelib.errors import InvalidValueError
from tapelib.following.calls import by_own_code, run_followed
from tapelib.following.stakes import is_at_stake
from tapelib.following.tables import PREPARERS, Arguments, Keywords, Prepared
from tapelib.graph.composites.composite import Mask, chosen, merged
from tapelib.numpy._dispatch.checks import complain_if
from tapelib.numpy._dispatch.declare import holds_tracked, unsupported
from tapelib.ops.arrays import shapes
from tapelib.ops.declaring.rules import conjugate
from tapelib.ops.results.inference import ArrayType
from tapelib.scipy._declare import refusal
from tapelib.scipy._solving.callbacks import Solve, needs_values, reaches_stakes, solver
from tapelib.scipy._solving.pure import Pure
from tapelib.scipy._solving.solver_op import SolverOp, inward, parts_of, size_of
from tapelib.scipy._solving.switches import Switches
from tapelib.scipy._values import detached, double, is_concrete, on_values
from tapelib.transforms.implicit.solutions import change_of, shares_of

# Up to so many components are integrated one by one, each to its own relative tolerance.
_FEW = 32


@dataclasses.dataclass(eq=False)
class _Integral:
    """Of `integrand(x, *operands)`. The op's operands are the limits and those."""

    name: str
    integrand: Pure
    like: ArrayType
    # Those of `quad` that bear on the derivative too.
    options: dict[str, Any]
    switches: tuple[Switches, ...] = ()

    def derived(self, key: Any, integrand: Any, like: ArrayType, moving: Mask) -> "_Integral":
        switches = *self.switches, Switches(self.integrand, 1, (False, *moving))
        return _Integral(
            self.name, self.integrand.derived(key, integrand), like, self.options, switches
        )


def _near(limit: Array, other: Array, share: float = 0.0) -> Array:
    """A place within the interval at one limit, and any finite one if that is infinite."""
    anchor = np.where(np.isfinite(other), other, 0.0)
    limit = np.where(np.isfinite(limit), limit, anchor + np.sign(shapes.stop_gradient(limit)))[()]
    length = shapes.stop_gradient(np.where(np.isfinite(other), other - limit, np.sign(other)))
    return inward(limit + share * length, other)


class _Quadrature(SolverOp):
    def result_type(self, task: _Integral, types: list[ArrayType]) -> ArrayType:
        return task.like

    def compute(self, task: _Integral, values: Sequence[Array]) -> Array:
        a, b, *operands = values
        plain, options = task.integrand.on_values(*operands), dict(task.options)
        nodes, allowed = list[float](), options.pop("epsabs", 1.49e-8)
        relative = options["epsrel"] = max(options.get("epsrel", 1.49e-8), 1e-13)
        options["limit"] = max(options.get("limit", 0), 200)

        def integrand(x: float) -> Array:
            nodes.append(x)
            return (
                np.ravel(plain(np.float64(x)))
                .astype(np.result_type(task.like.dtype, float))
                .view(float)
            )

        count = math.prod(task.like.shape) * (1 + (task.like.dtype.kind == "c"))
        if count <= _FEW or "weight" in options:
            # Only a Fourier integral to infinity cannot do without an absolute tolerance.
            options["epsabs"] = allowed * ("weight" in options and np.isinf([a, b]).any())
            shared = functools.cache(integrand)
            parts = [
                integrate.quad(lambda x, n=n: shared(x)[n], a, b, full_output=1, **options)[:2]
                for n in range(count)
            ]
            totals, errors = np.reshape(parts, (-1, 2)).T
        else:
            points = options.get("points")
            totals, errors = integrate.quad_vec(
                integrand, a, b, epsrel=relative, norm="max", points=points
            )
        self._refuse_jumps(task, nodes, (a, b), operands)
        if np.any(errors > 100 * (allowed + relative * np.max(abs(totals), initial=0))):
            raise InvalidValueError(
                f"The integral for the derivative of {task.name} does not converge, and has an "
                f"error of {np.max(errors):.2g}. It may not exist, as at a singularity that moves."
            )
        wide = np.ascontiguousarray(totals).view(np.result_type(task.like.dtype, float))
        return wide.astype(task.like.dtype).reshape(task.like.shape)[()]

    def _refuse_jumps(self, task: _Integral, nodes: Any, limits: Any, operands: Any) -> None:
        def message(x: float) -> str:
            return (
                f"The {'slope of the ' * (level > 0)}integrand of {task.name} jumps at {x:.6g}, "
                "and the derivative would miss that this place moves. Split the integral there."
            )

        a, b = limits
        places = np.unique([*nodes, _near(a, b, 1e-9), _near(b, a, 1e-9)])
        for level, switches in enumerate(task.switches):  # noqa: B007
            if nodes:
                switches.refuse(lambda x: [x, *operands], places, message)

    def _at_limit(self, task: _Integral, xs: list[Array], place: int) -> Array:
        """The slope of the integral in its lower limit or in its upper one."""
        if "weight" in task.options:
            raise refusal(f"{task.name} with a weight and a tracked limit")
        ends, operands = (xs[place], xs[1 - place]), xs[2:]
        value = task.integrand(_near(*ends), *operands)
        complain_if(
            _is_singular(lambda x: task.integrand(x, *operands), *ends),
            InvalidValueError,
            f"The integrand of {task.name} is infinite at a tracked limit. Change the variable of "
            "integration so that the limit is fixed, as with x = b * u.",
        )
        return np.where(np.isfinite(ends[0]), value if place else -value, 0)[()]

    def change(self, task: _Integral, out: Array, xs: list[Array], tangents: list[Any]) -> Array:
        terms = [
            self._at_limit(task, xs, n) * t for n, t in enumerate(tangents[:2]) if t is not None
        ]
        if any(moving := tuple(t is not None for t in tangents[2:])):
            integrand, size = task.integrand, size_of(tangents[2:])

            def changed(x: Array, *rest: Array) -> Array:
                moves = merged([None] * len(moving), moving, rest[len(moving) :])
                return change_of(functools.partial(integrand, x), rest[: len(moving)], moves)

            moves = [(t / size).astype(t.dtype) for t in chosen(tangents[2:], moving)]
            terms.append(
                size
                * self(task.derived(("tangent", moving), changed, task.like, moving), [*xs, *moves])
            )
        return sum(terms[1:], terms[0])

    def shares(
        self, task: _Integral, out: Array, xs: list[Array], g: Array, wanted: Mask
    ) -> list[Any]:
        found = [
            np.sum((conjugate(self._at_limit(task, xs, n)) * g).real) if wanted[n] else None
            for n in range(2)
        ]
        moving, integrand, size = wanted[2:], task.integrand, size_of([g])
        if not (arrays := chosen(xs[2:], moving)):
            return [*found, *[None] * len(moving)]

        def pulled(x: Array, *rest: Array) -> Array:
            shares = shares_of(functools.partial(integrand, x), rest[:-1], rest[-1], moving)
            return np.concatenate([np.ravel(share) for share in chosen(shares, moving)])

        like = ArrayType((sum(x.size for x in arrays),), np.result_type(*[x.dtype for x in arrays]))
        flat = size * self(task.derived(("adjoint", moving), pulled, like, moving), [*xs, g / size])
        return [*found, *merged([None] * len(moving), moving, parts_of(flat, arrays))]


_QUADRATURE = _Quadrature("quad")


def _is_singular(f: Callable[[Array], Array], limit: Array, other: Array) -> Array:
    nearer, farther = (abs(shapes.stop_gradient(f(_near(limit, other, x)))) for x in (1e-12, 1e-9))
    return np.isfinite(limit) & np.any(~(nearer <= 1.01 * farther))


def _integral(solve: Solve, f: Any, args: Any, limits: Any, options: Any, settings: Any) -> Any:
    """SciPy's whole result, whose first item has a derivative, taken with the `settings`."""
    a, b = map(double, limits)
    if not is_concrete(options) or holds_tracked(options.get("wvar")):
        unsupported("wvar, or another option, that is not a constant")
    args, options = args if isinstance(args, tuple) else (args,), detached(options)

    def integrand(x: Array) -> Array:
        value = double(run_followed(f, x, *args))
        return value.reshape(()) if solve.original is integrate.quad else value

    def run(plain: Any, a: Array, b: Array) -> Any:
        return solve.original(lambda x: plain(np.float64(x)), a, b, **options)

    middle = _near(shapes.stop_gradient(a), shapes.stop_gradient(b), 0.4)
    callback = solve.traced(integrand, f, middle)
    if callback is None:
        plain = solve.watched.plain(integrand, ())
        result, callback = (
            on_values(functools.partial(run, plain), a, b),
            solve.watched.callback(integrand, (), middle),
        )
    elif solve.is_hidden and options.get("full_output"):
        raise needs_values(f"{solve.name} with full_output")
    else:
        on_plain = callback.function.on_values
        result = on_values(lambda xs, a, b: run(on_plain(*xs), a, b), list(callback.operands), a, b)
    function, operands = callback
    if not is_at_stake((a, b, operands)):
        return result
    value, kept = (
        double(result[0]),
        {name: x for name, x in options.items() if name in settings and x is not None},
    )
    task = _Integral(solve.name, function, ArrayType(value.shape, value.dtype), kept)
    return _QUADRATURE(task, [a, b, *operands], value), *result[1:]


@solver(integrate.quad)
def _quad(
    solve: Solve, func: Any, a: Any, b: Any, args: Any = (), *rest: Any, **options: Any
) -> Any:
    names = "full_output epsabs epsrel limit points weight wvar".split()  # noqa: SIM905
    options |= dict(zip(names, rest, strict=False))
    return _integral(solve, func, args, (a, b), options, names[1:])


@solver(integrate.quad_vec)
def _quad_vec(
    solve: Solve, f: Any, a: Any, b: Any, *rest: Any, args: Any = (), **options: Any
) -> Any:
    options |= dict(zip(("epsabs", "epsrel", "norm"), rest, strict=False)) | {"workers": 1}
    return _integral(solve, f, args, (a, b), options, ("epsrel", "points"))


@solver(integrate.nquad)
def _nquad(
    solve: Solve,
    func: Any,
    ranges: Any,
    args: Any = None,
    opts: Any = None,
    full_output: bool = False,
) -> Any:
    """The first range is the innermost. The error that it gives is that of the outermost."""
    if full_output:
        unsupported("full_output")
    each = [opts or {}] * len(ranges) if opts is None or isinstance(opts, dict) else opts

    def over(count: int, *outer: Any) -> Any:
        limits, options = (
            run_followed(x, *outer) if callable(x) else x
            for x in (ranges[count - 1], each[count - 1])
        )
        inner = func if count == 1 else lambda *given: over(count - 1, *given)[0]
        return run_followed(integrate.quad, inner, *limits, outer, **options)

    return over(len(ranges), *(() if args is None else args))


def _followed(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    return by_own_code(function, args, kwargs) if reaches_stakes((args, kwargs)) else None


PREPARERS.update(
    dict.fromkeys([integrate.dblquad, integrate.fixed_quad, integrate.tplquad], _followed)
)
