"""The methods of random generators.

A draw takes tracked parameters where it is a formula in them. Under `vmap` it is made for each
example, and in a trace it becomes an input of the graph, which each call draws anew. Neither holds
for a generator that the function has seeded itself, since that gives the same in each plain call.
"""

import copy
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tapelib.core.chain import current
from tapelib.core.operands import as_array, is_numeric
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import StateError
from tapelib.following.access import set_item
from tapelib.following.stakes import is_at_stake, used
from tapelib.following.tables import (
    METHOD_PREPARERS,
    PREPARERS,
    Arguments,
    Keywords,
    Prepared,
)
from tapelib.plumbing.frames import user_line

_SEEDING = ("seed", "set_state", "setstate")


def _batches_for(generator: Any) -> list[Any]:
    """The batchers of the `vmap`s whose examples share this generator, outermost first."""
    mapping: list[Any] = [h for h in current().interceptors() if h.own_generators is not None]
    return [h for h in mapping if id(generator) not in h.own_generators and not h.in_loop]


def draw(generator: Any, make: Callable[[], Any]) -> Any:
    """`make()`, which takes its numbers from this generator."""
    batches = _batches_for(generator)
    sizes = tuple(batcher.size for batcher in batches)
    make_all = partial(_for_each_example, make, sizes) if batches else make
    journal = current().journal
    drawn = make_all() if journal is None else journal.draw(generator, make_all)
    if batches and drawn is not None:
        drawn = drawn if isinstance(drawn, Tensor) else wrap(drawn)
        for batcher in batches:
            drawn = batcher.example(drawn)
    return drawn


def _for_each_example(make: Callable[[], Any], sizes: tuple[int, ...]) -> Any:
    draws = [make() for _ in range(max(1, int(np.prod(sizes))))]
    if not all(map(is_numeric, draws)):
        raise StateError(
            "Under vmap each example gets a draw of its own, so that has to be an array or a "
            f"number. Draw an index, or draw beforehand and map over the draws.\n  {user_line()}"
        )
    stacked = np.array(draws)
    return stacked[: int(np.prod(sizes))].reshape(sizes + stacked.shape[1:])


def _note_seeded(generator: Any) -> Any:
    for handler in current().interceptors():
        if handler.own_generators is not None:
            handler.own_generators[id(generator)] = generator
    return generator


def _is_shared(generator: Any) -> bool:
    """Whether its draws differ from one call or example to the next."""
    journal = current().journal
    return bool(_batches_for(generator)) or (journal is not None and journal.is_shared(generator))


def _placed(method: Any, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
    loc, scale = as_array(loc), as_array(scale)
    return loc + scale * _standard(method, size, loc, scale)


def _standard(method: Any, size: Any, *parameters: Any) -> Any:
    shape = np.broadcast_shapes(*map(np.shape, parameters)) if size is None else size
    return draw(
        method.__self__, partial(method, size=None if size is None and not shape else shape)
    )


def _uniform(method: Any, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
    return _placed(method, low, as_array(high) - low, size)


def _scaled(method: Any, scale: Any = 1.0, size: Any = None) -> Any:
    return _placed(method, 0.0, scale, size)


def _lognormal(method: Any, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
    return np.exp(_placed(method.__self__.normal, mean, sigma, size))


def _order(generator: Any, length: int) -> Any:
    # NumPy's own permutation shuffles a range, and so takes the same numbers as a shuffle does.
    return draw(generator, partial(generator.permutation, length))


def _permutation(method: Any, x: Any, axis: int = 0) -> Any:
    return np.take(x := as_array(x), _order(method.__self__, x.shape[axis]), axis)


def _shuffle(method: Any, x: Any, axis: int = 0) -> None:
    set_item(x, ..., _permutation(method, x, axis))


def _choice(method: Any, a: Any, *args: Any, axis: int = 0, **kwargs: Any) -> Any:
    a = as_array(a)
    return np.take(a, draw(method.__self__, partial(method, a.shape[axis], *args, **kwargs)), axis)


def _python_normal(method: Any, mu: Any = 0.0, sigma: Any = 1.0) -> Any:
    return mu + draw(method.__self__, partial(method, 0.0, 1.0)) * sigma


def _python_uniform(method: Any, a: Any, b: Any) -> Any:
    return a + (b - a) * draw(method.__self__, method.__self__.random)


_OF_NUMPY: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("gumbel", "laplace", "logistic", "normal"), _placed),
    **dict.fromkeys(("exponential", "rayleigh"), _scaled),
    "choice": _choice,
    "lognormal": _lognormal,
    "permutation": _permutation,
    "shuffle": _shuffle,
    "uniform": _uniform,
}
_OF_PYTHON: dict[str, Callable[..., Any]] = {
    "gauss": _python_normal,
    "normalvariate": _python_normal,
    "uniform": _python_uniform,
}


def of_a_generator(method: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    generator, name = method.__self__, method.__name__
    args, kwargs, is_pythons = used(args), used(kwargs), isinstance(generator, random.Random)
    formula = (_OF_PYTHON if is_pythons else _OF_NUMPY).get(name)
    first = args[0] if args else kwargs.get("x")
    is_floats = isinstance(first, np.ndarray) and first.dtype.kind in "fc"
    needs_formula = is_at_stake((args, kwargs))
    if name == "shuffle":
        # NumPy shuffles a Tensor by swapping its rows, which are views, and so would lose some.
        needs_formula = isinstance(first, Tensor) or (is_floats and _is_shared(generator))
    if formula and needs_formula:
        return partial(formula, method, *args, **kwargs)
    if name in _SEEDING and (args or kwargs):
        _note_seeded(generator)
    if not _is_shared(generator):
        return partial(method, *args, **kwargs) if name == "shuffle" else None
    if is_at_stake((args, kwargs)) and name != "shuffle":
        return None
    return partial(_repeatable, generator, method, args, kwargs)


def _repeatable(generator: Any, method: Any, args: Arguments, kwargs: Keywords) -> Any:
    # A choice among such as [1, 2.5] has no one type.
    is_mixed = any(isinstance(x, (list, tuple)) and len(set(map(type, x))) > 1 for x in args)
    is_mixed &= method.__name__ == "choice"
    if method.__name__ != "shuffle" and kwargs.get("out") is None and not is_mixed:
        # The function may go on to change the arrays among them.
        args = tuple(copy.copy(x) if isinstance(x, (np.ndarray, list)) else x for x in args)
        return draw(generator, partial(method, *args, **kwargs))
    if _batches_for(generator):
        _for_each_example(lambda: None, ())
    current().journal.consume(f"calls {method.__name__} of a random generator")
    return method(*args, **kwargs)


def creating(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    if current().interceptor is None:
        return None
    seed = next(iter((*args, *kwargs.values())), None)
    journal = current().journal

    def create() -> Any:
        generator = function(*used(args), **used(kwargs))
        if seed is None and journal is not None:
            # Another unseeded one would be no different from this one's later draws.
            journal.know(generator)
        return generator if seed is None or generator is seed else _note_seeded(generator)

    return create


def sample(method: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    """For the method `rvs` of SciPy's distributions."""
    generator = kwargs.get("random_state") or getattr(method.__self__, "random_state", None)
    if not hasattr(generator, "standard_normal") or is_at_stake((method.__self__, args, kwargs)):
        return None
    return (
        partial(_repeatable, generator, method, used(args), kwargs)
        if _is_shared(generator)
        else None
    )


METHOD_PREPARERS[random.Random] = of_a_generator
PREPARERS[random.Random] = creating
