"""The methods of random generators.

A draw takes tracked parameters where it is a formula in them. Under `vmap` it is made for each
example, and in a trace it becomes an input of the graph, which each call draws anew. Neither holds
for a generator that the function has seeded itself, since that gives the same in each plain call.
"""

import copy
import operator
import pickle
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tapelib.core.chain import current
from tapelib.core.opaque import NeedsPython
from tapelib.core.operands import as_array, as_tensor, is_numeric
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import StateError
from tapelib.following import seeding
from tapelib.following.access.items import set_item
from tapelib.following.calls import by_own_code
from tapelib.following.copies import Origin
from tapelib.following.drivers.deciding import is_undecided
from tapelib.following.routines import unfollowed
from tapelib.following.stakes import is_at_stake, used
from tapelib.following.state.places import is_generator
from tapelib.following.tables import (
    METHOD_PREPARERS,
    PREPARERS,
    Arguments,
    Keywords,
    Prepared,
)
from tapelib.numpy._dispatch.checks import complain_if
from tapelib.ops.arrays.shapes import stop_gradient
from tapelib.plumbing.frames import user_line


def _batches_for(generator: Any) -> list[Any]:
    """The batchers of the `vmap`s whose examples share this generator, outermost first."""
    mapping: list[Any] = [h for h in current().interceptors() if h.seeding]
    return [h for h in mapping if h.seeding.varies(generator) and not h.in_loop]


def draw(generator: Any, make: Callable[[], Any]) -> Any:
    """`make()`, which takes its numbers from this generator."""
    batches = _batches_for(generator)
    sizes = tuple(batcher.size for batcher in batches)
    make_all = partial(_for_each_example, make, sizes) if batches else make
    journal = current().journal
    for batcher in batches:
        batcher.seeding.note_draw(generator)
    drawn = make_all() if journal is None else journal.draw(generator, make_all)
    for batcher in batches:
        batcher.seeding.note_drawn(generator)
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


def _choice(
    method: Any,
    a: Any,
    size: Any = None,
    replace: Any = True,
    p: Any = None,
    axis: int = 0,
    **more: Any,
) -> Any:
    generator, count = method.__self__, np.shape(a)[axis] if np.ndim(a) else operator.index(a)
    p = None if p is None else stop_gradient(as_array(p))
    if is_undecided(p) and replace and p.shape == (count,):
        # As NumPy does it, and so with the same numbers.
        tolerance = np.sqrt(np.finfo(np.result_type(p, 1.0)).eps)
        is_valid = np.all(p >= 0) & (abs(np.sum(p) - 1) <= tolerance)
        complain_if(~is_valid, ValueError, "probabilities must be non-negative and sum to 1")
        ends, shares = np.cumsum(p, dtype=float), draw(generator, partial(generator.random, size))
        index = np.searchsorted(ends / ends[-1], shares, "right")
    else:
        index = draw(generator, partial(method, count, size, replace, p, **more))
    if not np.ndim(a):
        return index
    is_numbers = is_at_stake((a, index))
    return np.take(as_tensor(a) if is_numbers else a, index, axis)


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
    if isinstance(generator, random.SystemRandom) or (
        name == "seed" and _first(args, kwargs) is None
    ):
        _ask_for_entropy()
    if seeding.seedings() and (found := _without_draw(method, args, kwargs)):
        return found
    if not _is_shared(generator):
        return partial(method, *args, **kwargs) if name == "shuffle" else None
    if is_at_stake((args, kwargs)) and name != "shuffle":
        return None
    return partial(_repeatable, generator, method, args, kwargs)


def _ask_for_entropy() -> None:
    if (journal := current().journal) is not None:
        journal.ask_world("takes random numbers from the system")


def _without_draw(method: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    """Under `vmap`, the methods that read or set the state of a source, or make others from it."""
    source, name, call = method.__self__, method.__name__, partial(method, *args, **kwargs)
    if name in ("seed", "set_state", "setstate"):
        is_seeded = _first(args, kwargs) is not None if name == "seed" else None
        call = partial(seeding.reset, source, call, is_seeded)
    elif name == "spawn":
        call = partial(_spawned, source, call)
    elif name == "jumped":
        call = partial(_jumped, source, call)
    elif name not in ("get_state", "getstate"):
        return None
    if (journal := current().journal) is not None and journal.is_shared(source):
        journal.consume(f"calls {name} of a random generator")
    return call


def _first(args: Arguments, kwargs: Keywords) -> Any:
    return next(iter((*args, *kwargs.values())), None)


def _spawned(parent: Any, make: Callable[[], Any]) -> Any:
    children = make()
    for known in seeding.seedings():
        for child in children:
            known.note(child, known.varies(parent))
    return children


def _jumped(parent: Any, make: Callable[[], Any]) -> Any:
    child = make()
    for known in seeding.seedings():
        known.note(child, known.varies(parent, by_default=False))
    return child


def of_a_source(method: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    """For a bit generator or a seed sequence."""
    return _without_draw(method, args, kwargs) if seeding.seedings() else None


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
    seed, journal = _first(args, kwargs), current().journal

    if is_undecided(seed):
        raise NeedsPython(
            f"A seed cannot be traced or batched. Draw beforehand, and pass that.\n  {user_line()}"
        )

    def create() -> Any:
        source = function(*used(args), **used(kwargs))
        if seed is None and not hasattr(source, "random"):
            _ask_for_entropy()
        elif seed is None and journal is not None:
            # Another unseeded one would be no different from this one's later draws.
            journal.know(source)
        for known in seeding.seedings():
            known.note(source, known.varies_as_seed(seed))
        return source

    return create


def _copying(function: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    if current().interceptor is None:
        return None
    is_python = function is not pickle.loads and is_at_stake((args, kwargs))
    prepared = (is_python and by_own_code(function, args, kwargs)) or unfollowed(
        function, args, kwargs, Origin.NUMERICAL if function is not pickle.loads else Origin.APART
    )
    return partial(seeding.copying, prepared, args)


def sample(method: Any, args: Arguments, kwargs: Keywords) -> Prepared | None:
    """For the method `rvs` of SciPy's distributions."""
    given = kwargs.get("random_state") or next(filter(is_generator, args), None)
    generator = given or getattr(method.__self__, "random_state", None)
    if not hasattr(generator, "standard_normal") or is_at_stake((method.__self__, args, kwargs)):
        return None
    return (
        partial(_repeatable, generator, method, used(args), kwargs)
        if _is_shared(generator)
        else None
    )


METHOD_PREPARERS[random.Random] = of_a_generator
PREPARERS[random.Random] = creating
PREPARERS.update(dict.fromkeys((copy.copy, copy.deepcopy, pickle.loads), _copying))
