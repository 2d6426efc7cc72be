"""What all distributions share: parameters, location and scale, the support, and freezing."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.stats

from tapelib.core.op import Array
from tapelib.core.operands import as_array
from tapelib.errors import InvalidTypeError
from tapelib.numpy._dispatch.arguments import in_dtype
from tapelib.numpy._dispatch.declare import holds_tracked
from tapelib.ops.declaring.table import POSITIVE, Domain, Draw, Sample, Samples, call, enter
from tapelib.scipy._declare import VERSIONS, Function, for_tensors, no_rule, version_named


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
        self._family, self._args, self._kwargs, self._sampling = family, args, kwargs, sampling

    @functools.cached_property
    def _original(self) -> Any:
        # SciPy takes far longer to freeze a distribution than to evaluate it.
        return self._family._original(*self._args, **self._kwargs, **self._sampling)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        method = self._family._methods.get(name)
        if method is None:
            return getattr(self._original, name)
        return functools.partial(self._call, method)

    def _call(self, method: Function, x: Any) -> Any:
        return method(x, *self._args, **self._kwargs)


def double(value: Any) -> Array:
    """SciPy's distributions give double precision whatever they get."""
    return in_dtype(as_array(value), float)


class Univariate(Distribution):
    """A family of one variable, declared by formulas for location 0 and scale 1.

    `valid(*shapes)` says which shape parameters are allowed. The formulas run everywhere, and
    their results are then replaced outside the support, where zero wins over their slopes.
    """

    _placing: tuple[tuple[str, int], ...]

    def __init__(self, name: str, valid: Callable[..., Array]) -> None:
        super().__init__(name)
        self._valid = valid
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


def _or_nan(result: Array, valid: Array, x: Array) -> Array:
    return np.where(valid & ~np.isnan(x), result, np.nan)[()]


class Continuous(Univariate):
    _placing = (("loc", 0), ("scale", 1))

    def __init__(
        self,
        name: str,
        logpdf: Function,
        pdf: Function | None = None,
        support: Callable[[Array], Array] = lambda z: np.True_,
    ) -> None:
        super().__init__(name, lambda *shapes: functools.reduce(_and_positive, shapes, np.True_))

        def log_density(z: Array, scale: Array, *shapes: Array) -> Array:
            return np.where(support(z), logpdf(z, *shapes) - np.log(scale), -np.inf)

        def density(z: Array, scale: Array, *shapes: Array) -> Array:
            standard = np.exp(logpdf(z, *shapes)) if pdf is None else pdf(z, *shapes)
            return np.where(support(z), standard / scale, 0)

        self.declare_standardised("logpdf", log_density)
        self.declare_standardised("pdf", density)

    def declare_standardised(self, method: str, formula: Function) -> None:
        """Declare a method by `formula(z, scale, *shapes)`, where z is (x - loc) / scale."""

        def implementation(x: Any, *args: Any, **kwargs: Any) -> Array:
            *shapes, loc, scale = self._bind(args, kwargs)
            with np.errstate(all="ignore"):
                z = (double(x) - loc) / scale
                return _or_nan(formula(z, scale, *shapes), self._valid(*shapes) & (scale > 0), z)

        self.declare(method, implementation, self._samples)

    def declare_quantile(self, method: str, formula: Function) -> None:
        """Declare a method by `formula(q, *shapes)`, which gives a standardised variable."""

        def implementation(q: Any, *args: Any, **kwargs: Any) -> Array:
            *shapes, loc, scale = self._bind(args, kwargs)
            q = double(q)
            with np.errstate(all="ignore"):
                x = formula(q, *shapes) * scale + loc
                return _or_nan(x, self._valid(*shapes) & (scale > 0), q)

        self.declare(method, implementation, self._samples)

    def _samples(self, draw: Draw) -> list[Sample]:
        x, shapes = draw(2, 3, domain=Domain(0.3, 0.8)), range(self._shape_count)
        loc, scale = draw(3, domain=Domain(-0.1, 0.1)), draw(domain=Domain(1.2, 2))
        return [call(x, *(draw(3, domain=POSITIVE) for _ in shapes), loc, scale=scale)]


def _and_positive(valid: Array, shape: Array) -> Array:
    return valid & (shape > 0)


class Discrete(Univariate):
    """A family of counts. Only its last shape parameter is continuous."""

    _placing = (("loc", 0),)

    def __init__(
        self,
        name: str,
        logpmf: Function,
        pmf: Function,
        valid: Callable[..., Array],
        largest: Callable[..., Array],
    ) -> None:
        super().__init__(name, valid)
        self._largest = largest
        self._declare_mass("logpmf", logpmf, -np.inf)
        self._declare_mass("pmf", pmf, 0)

    def _declare_mass(self, method: str, formula: Function, outside: float) -> None:
        def implementation(k: Any, *args: Any, **kwargs: Any) -> Array:
            *shapes, loc = self._bind(args, kwargs)
            k = double(k) - loc
            if holds_tracked((k, *shapes[:-1])):
                raise no_rule(f"{self._name}.{method}", "a count or `loc`")
            with np.errstate(all="ignore"):
                possible = (k >= 0) & (k <= self._largest(*shapes)) & (k == np.floor(k))
                result = np.where(possible, formula(k, *shapes), outside)
                return _or_nan(result, self._valid(*shapes), k)

        counts = [5] * (self._shape_count - 1)
        self.declare(
            method,
            implementation,
            lambda draw: [call([1, 3, 6], *counts, draw(2, 1, domain=Domain(0.2, 0.8)), loc=1)],
        )
