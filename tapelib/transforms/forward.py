"""`jvp` and `hvp`."""

from collections.abc import Callable, Sequence
from typing import Any, Concatenate

from tapelib.autodiff.arguments import tangents_for, zeros_like
from tapelib.autodiff.forward.fast_accumulator import FastAccumulator
from tapelib.core.operands import describe
from tapelib.errors import InvalidTypeError
from tapelib.following.entry import run_followed
from tapelib.plumbing import nest
from tapelib.plumbing.nest import Nest
from tapelib.plumbing.signatures import Arguments, ByFirst
from tapelib.plumbing.wrappers import wraps
from tapelib.transforms.calling import Inputs, export, holds_no_tensor, like, outputs_from
from tapelib.transforms.reverse import grad


def _jvp(f: Callable[[Nest], Any], primals: Nest, tangents: Nest, cast: bool) -> tuple[Any, Any]:
    inputs, accumulator = Inputs(primals), FastAccumulator(has_duals=True)
    checked = tangents_for(nest.rebuild(primals, inputs.keys), tangents, cast)
    for key, tangent in zip(inputs.keys, checked, strict=True):
        accumulator.watch(key, tangent)
    returned = inputs.call(f, accumulator)
    outputs = outputs_from(returned)
    found = [accumulator.final_tangent(output._key) for output in outputs]
    results = [zeros_like(y) if t is None else t for y, t in zip(outputs, found, strict=True)]
    plain = inputs.plain and holds_no_tensor(tangents)
    return (
        like(returned, [export(output, plain) for output in outputs]),
        like(returned, [export(result, plain) for result in results]),
    )


def jvp(
    f: Callable[..., Any], primals: Sequence[Nest], tangents: Sequence[Nest]
) -> tuple[Any, Any]:
    """`f(*primals)`, and its derivative in the direction `tangents`, by forward mode.

    >>> tl.jvp(lambda x, y: x * y, (2.0, 3.0), (1.0, 0.0))
    (np.float64(6.0), np.float64(3.0))
    """
    for name, given in (("primals", primals), ("tangents", tangents)):
        if not isinstance(given, (tuple, list)):
            raise InvalidTypeError(
                f"{name} must be a tuple with one item for each argument of the function, but "
                f"is {describe(given)}. For a single argument, write tl.jvp(f, (x,), (v,))."
            )
    return _jvp(lambda arguments: run_followed(f, *arguments), primals, tangents, cast=False)


def hvp(f: ByFirst[Arguments, Any]) -> Callable[Concatenate[Any, Any, Arguments], Any]:
    """The function `(x, v, *args)` that gives the Hessian of `f(x, *args)` times `v`.

    It costs a few gradients, whatever the size of `x`, and is the `hessp` that
    `scipy.optimize.minimize` takes.

    >>> tl.hvp(lambda x: np.sum(x**3))(np.array([1.0, 2.0]), np.array([1.0, 1.0]))
    array([ 6., 12.])
    """
    gradient = grad(f)

    @wraps(f, hvp, f)
    def product(x: Nest, v: Nest, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        # `v` is cast, because SciPy probes the product with a vector of integers.
        return _jvp(lambda point: gradient(point, *args, **kwargs), x, v, cast=True)[1]

    del product.__wrapped__  # Its signature is not that of f.
    return product
