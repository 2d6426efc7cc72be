"""What all distributions share: parameters, location and scale, the support, and freezing."""

import functools
import inspect
from typing import Any

import numpy as np
import scipy.stats

from tapelib.core.op import Array
from tapelib.core.operands import as_array, as_tensor
from tapelib.errors import InvalidTypeError
from tapelib.numpy._dispatch.arguments import in_dtype
from tapelib.numpy._dispatch.declare import holds_tracked
from tapelib.ops.declaring.table import Domain, Draw, Sample, Samples, call, enter
from tapelib.scipy._declare import VERSIONS, Function, for_tensors, no_rule, version_named
from tapelib.scipy._stats.tails import Tails
from tapelib.scipy._values import on_values


class _StandIn:
    """For an object of SciPy's, which draws the samples and so must get any new generator."""

    _original: Any

    @property
    def random_state(self) -> Any:
        return self._original.random_state

    @random_state.setter
    def random_state(self, seed: Any) -> None:
        self._original.random_state = seed


class Distribution(_StandIn):
    """One of SciPy's distributions, some of whose methods take tensors."""

    def __init__(self, name: str) -> None:
        self._name = f"scipy.stats.{name}"
        self._original = getattr(scipy.stats, name)
        self._methods: dict[str, Function] = {}
        self.__doc__ = self._original.__doc__
        VERSIONS[scipy.stats][name] = self

    def declare(self, method: str, implementation: Function, samples: Samples) -> None:
        name, original = f"{self._name}.{method}", getattr(self._original, method)
        self._methods[method] = for_tensors(name, original, implementation)
        enter(name, self._methods[method], samples, real_only=True)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._methods.get(name) or getattr(self._original, name)

    def __call__(self, *args: Any, **kwargs: Any) -> "Frozen":
        return Frozen(self, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return version_named, (self._name,)


class Frozen(_StandIn):
    """A distribution with its parameters, as in `norm(mu, sigma)`."""

    def __init__(
        self, family: Distribution, args: tuple[Any, ...], kwargs: dict[str, Any], **sampling: Any
    ) -> None:
        self._family, self.args, self.kwds, self._sampling = family, args, kwargs, sampling

    @functools.cached_property
    def _original(self) -> Any:
        # SciPy takes far longer to freeze a distribution than to evaluate it.
        return self._family._original(*self.args, **self.kwds, **self._sampling)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        method = self._family._methods.get(name)
        if method is None:
            return getattr(self._original, name)
        return functools.partial(self._call, method)

    def _call(self, method: Function, x: Any) -> Any:
        return method(x, *self.args, **self.kwds)


def double(value: Any) -> Array:
    """SciPy's distributions give double precision whatever they get."""
    return in_dtype(as_array(value), float)


def _all_positive(*shapes: Array) -> Array:
    return functools.reduce(lambda valid, shape: valid & (shape > 0), shapes, np.True_)


def _or_nan(result: Array, valid: Array, x: Array) -> Array:
    return np.where(valid & ~np.isnan(x), result, np.nan)[()]


# What each is below the support, and above.
_BEYOND = {"cdf": (0, 1), "sf": (1, 0), "logcdf": (-np.inf, 0), "logsf": (0, -np.inf)}


class Univariate(Distribution):
    """A family of one variable, declared by formulas for location 0 and scale 1.

    `valid(*shapes)` says which shape parameters are allowed. The `ends` of the support are a pair,
    or a function of those. The formulas run everywhere, and their results are then replaced outside
    the support, where zero wins over their slopes.
    """

    _placing: tuple[tuple[str, int], ...]

    def __init__(self, name: str, valid: Function, ends: Any) -> None:
        super().__init__(name)
        self._valid, self._ends = valid, ends if callable(ends) else lambda *_: ends
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        shapes = (self._original.shapes or "").replace(",", " ").split()
        self._shape_count = len(shapes)
        self._signature = inspect.Signature(
            [inspect.Parameter(shape, kind) for shape in shapes]
            + [inspect.Parameter(name, kind, default=value) for name, value in self._placing]
        )

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Array]:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidTypeError(f"{self._name} takes {self._signature}: {error}.") from None
        bound.apply_defaults()
        return list(map(double, bound.args))


class Continuous(Univariate):
    """If its support `is_open`, the density is 0 at the ends. `example` has shapes to test with."""

    _placing = (("loc", 0), ("scale", 1))

    def __init__(
        self,
        name: str,
        logpdf: Function,
        tails: Tails,
        ends: Any = (-np.inf, np.inf),
        pdf: Function | None = None,
        *,
        valid: Function = _all_positive,
        is_open: bool = False,
        example: tuple[float, ...] = (),
    ) -> None:
        super().__init__(name, valid, ends)
        self._example = example or (1.5,) * self._shape_count

        def within(z: Array, shapes: Any, inside: Array, outside: float) -> Array:
            low, high = self._ends(*shapes)
            is_inside = (z > low) & (z < high) if is_open else (z >= low) & (z <= high)
            return np.where(is_inside, inside, outside)

        def log_density(z: Array, scale: Array, *shapes: Array) -> Array:
            return within(z, shapes, logpdf(z, *shapes) - np.log(scale), -np.inf)

        def density(z: Array, scale: Array, *shapes: Array) -> Array:
            standard = np.exp(logpdf(z, *shapes)) if pdf is None else pdf(z, *shapes)
            return within(z, shapes, standard / scale, 0)

        def tail(method: str, z: Array, scale: Array, *shapes: Array) -> Array:
            (low, high), (below, above) = self._ends(*shapes), _BEYOND[method]
            inside = getattr(tails, method)(z, *shapes)
            return np.where(z <= low, below, np.where(z >= high, above, inside))

        self._declare_standardised("logpdf", log_density)
        self._declare_standardised("pdf", density)
        for method in _BEYOND:
            self._declare_standardised(method, functools.partial(tail, method))
        self._declare_quantile("ppf", tails.ppf, (0, 1))
        self._declare_quantile("isf", tails.isf, (1, 0))

    def _declare_standardised(self, method: str, formula: Function) -> None:
        """Declare a method by `formula(z, scale, *shapes)`, where z is (x - loc) / scale."""

        def implementation(x: Any, *args: Any, **kwargs: Any) -> Array:
            *shapes, loc, scale = self._bind(args, kwargs)
            with np.errstate(all="ignore"):
                z = (double(x) - loc) / scale
                return _or_nan(formula(z, scale, *shapes), self._valid(*shapes) & (scale > 0), z)

        self.declare(method, implementation, functools.partial(self._samples, False))

    def _declare_quantile(self, method: str, formula: Function, at_ends: tuple[int, int]) -> None:
        def implementation(q: Any, *args: Any, **kwargs: Any) -> Array:
            *shapes, loc, scale = self._bind(args, kwargs)
            q = double(q)
            with np.errstate(all="ignore"):
                z = formula(q, *shapes)
                for share, end in zip(at_ends, self._ends(*shapes), strict=True):
                    z = np.where(q == share, end, z)
                valid = self._valid(*shapes) & (scale > 0) & (q >= 0) & (q <= 1)
                return _or_nan(z * scale + loc, valid, q)

        self.declare(method, implementation, functools.partial(self._samples, True))

    def _samples(self, is_quantile: bool, draw: Draw) -> list[Sample]:
        x = draw(2, 3, domain=Domain(0.3, 0.8))
        if not is_quantile:
            x = (1.5 * self._original.ppf(x, *self._example)).astype(x.dtype)
        shapes = [draw(3, domain=Domain(0.9, 1.1)) * shape for shape in self._example]
        loc, scale = draw(3, domain=Domain(-0.02, 0.02)), draw(domain=Domain(1.4, 1.6))
        return [call(x, *shapes, loc, scale=scale)]


class Discrete(Univariate):
    """A family of counts. So many of its first shape parameters are `counts` too."""

    _placing = (("loc", 0),)

    def __init__(
        self,
        name: str,
        logpmf: Function,
        pmf: Function,
        tails: Tails,
        valid: Function,
        ends: Any = (0, np.inf),
        counts: int = 0,
    ) -> None:
        super().__init__(name, valid, ends)
        self._counts = counts

        def mass(formula: Function, outside: float, k: Array, *shapes: Array) -> Array:
            low, high = self._ends(*shapes)
            is_possible = (k >= low) & (k <= high) & (k == np.floor(k))
            return np.where(is_possible, formula(k, *shapes), outside)

        def tail(method: str, k: Array, *shapes: Array) -> Array:
            (low, high), (below, above) = self._ends(*shapes), _BEYOND[method]
            inside = getattr(tails, method)(np.floor(k), *shapes)
            return np.where(k < low, below, np.where(k >= high, above, inside))

        self._declare_at_counts("logpmf", functools.partial(mass, logpmf, -np.inf))
        self._declare_at_counts("pmf", functools.partial(mass, pmf, 0))
        for method in _BEYOND:
            self._declare_at_counts(method, functools.partial(tail, method))
        for method in ("ppf", "isf"):
            self._declare_steps(method)

    def _declare_at_counts(self, method: str, formula: Function) -> None:
        def implementation(k: Any, *args: Any, **kwargs: Any) -> Array:
            *shapes, loc = self._bind(args, kwargs)
            k = double(k) - loc
            if holds_tracked((k, *shapes[: self._counts])):
                raise no_rule(f"{self._name}.{method}", "a count or `loc`")
            with np.errstate(all="ignore"):
                return _or_nan(formula(k, *shapes), self._valid(*shapes), k)

        self.declare(method, implementation, self._samples)

    def _declare_steps(self, method: str) -> None:
        """A quantile is a count, and so has no slope."""

        def implementation(q: Any, *args: Any, **kwargs: Any) -> Array:
            *shapes, loc = self._bind(args, kwargs)
            original = getattr(self._original, method)
            return as_tensor(on_values(lambda *xs: original(*xs), double(q), *shapes)) + loc

        self._methods[method] = for_tensors(
            f"{self._name}.{method}", getattr(self._original, method), implementation
        )

    def _samples(self, draw: Draw) -> list[Sample]:
        real = range(self._shape_count - self._counts)
        shapes = [*[5] * self._counts, *[draw(2, 1, domain=Domain(0.2, 0.8)) for _ in real]]
        low, high = self._ends(*shapes)
        return [call(np.minimum([low + 1, low + 2, low + 4], high).astype(int), *shapes, loc=1)]
