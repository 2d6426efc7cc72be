"""A residual and its root, as a function from one real vector to another.

A complex number counts as two real ones, so a residual need not be holomorphic. The vectors are in
double precision whatever the root is in, which keeps rounding out of the test of the root.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tapelib.autodiff.custom.fingerprints import FingerprintingTape
from tapelib.autodiff.user_state.body_scope import frozen
from tapelib.core.conversions import DIFFERENTIATING_RULE, is_tracked
from tapelib.core.op import Array
from tapelib.core.operands import SCALARS, as_array, as_tensor, describe, is_inexact, is_numeric
from tapelib.core.storage import ensure_key
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import ConversionError, InvalidTypeError, InvalidValueError, NoRuleError
from tapelib.following.entry import run_followed
from tapelib.plumbing import nest
from tapelib.plumbing.contexts import run_with
from tapelib.plumbing.nest import Nest


class Equations:
    """Called with the vector of unknowns and the tracked parameters, it gives the residual."""

    def __init__(self, residual: Callable[..., Any], x: Nest, params: Nest) -> None:
        self.residual = residual
        self.x = nest.map_leaves(lambda leaf: np.array(leaf)[()], x)
        self.z = as_vector(nest.leaves(self.x))
        leaves = nest.leaves(params)
        self.tracked = [
            place
            for place, leaf in enumerate(leaves)
            if isinstance(leaf, Tensor) and is_inexact(leaf) and is_tracked(leaf._key)
        ]
        self.values = [p._peek() if isinstance(p, Tensor) else frozen(p) for p in leaves]
        self.params = nest.rebuild(params, self.values)
        self.eps = precision_of(self.x)

    def __call__(self, z: Array, *tracked: Array) -> Tensor:
        values = self.values.copy()
        for place, value in zip(self.tracked, tracked, strict=False):
            values[place] = value
        return self.evaluate(z, values)

    def move_to(self, z: Array) -> None:
        """Take another point for the root, rounded to the dtypes of `x`."""
        leaves = nest.leaves(self.x)
        pairs = zip(from_vector(z, leaves), leaves, strict=True)
        self.x = nest.rebuild(self.x, [np.array(new, old.dtype)[()] for new, old in pairs])
        self.z = as_vector(nest.leaves(self.x))

    def fingerprint(self) -> int | None:
        """That of the residual's ops and constants, or None if it cannot be differentiated."""
        point = [wrap(self.z), *[wrap(self.values[place]) for place in self.tracked]]
        tape = FingerprintingTape()
        for number, key in enumerate(map(ensure_key, point)):
            tape.watch(key)
            tape.set_print(key, number)
        try:
            with np.errstate(all="ignore"):
                tape.add_results([tape.around(self, *point)])
        except (ConversionError, NoRuleError):
            return None
        return tape.total

    def at_root(self) -> Tensor:
        # What is not finite gets an error of its own.
        with np.errstate(all="ignore"):
            return self(self.z)

    def evaluate(self, z: Array, values: Sequence[Any]) -> Tensor:
        """The residual, given all the leaves of the parameters."""
        x = nest.rebuild(self.x, map(_argument, from_vector(z, nest.leaves(self.x))))
        # The residual is the user's function, not a rule, and may call .item().
        params = nest.rebuild(self.params, map(_argument, values))
        returned = run_with(DIFFERENTIATING_RULE, (), run_followed, self.residual, x, *params)
        parts = [as_tensor(_numbers(leaf, "residual")) for leaf in nest.leaves(returned)]
        vector = as_tensor(as_vector(parts))
        if vector.size != self.z.size:
            any_complex = any(part.dtype.kind == "c" for part in parts + nest.leaves(self.x))
            raise InvalidValueError(
                f"The residual of implicit_root has size {vector.size}, but the root has size "
                f"{self.z.size}{', with a complex number counting as two' * any_complex}. Return "
                "one equation for each unknown. For a minimum or a least-squares fit, the residual "
                "is the gradient of the objective."
            )
        return vector


def is_float(leaf: Any) -> bool:
    return is_numeric(leaf) and is_inexact(as_array(leaf))


def plain_copy(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        leaf = leaf._peek()
    return leaf.copy("K") if isinstance(leaf, np.ndarray) else leaf


def as_root(returned: Any) -> Nest:
    """What `solve` returned, as a nest of plain floats. A list of numbers is an array."""
    is_scipys = any(kind.__module__.startswith("scipy.") for kind in type(returned).__mro__)
    for field in ("x", "root"):
        if is_scipys and hasattr(returned, field):
            raise InvalidTypeError(
                f"The `solve` of implicit_root returned a {type(returned).__name__}, the solver's "
                f"whole report. Return its `.{field}`."
            )
    if returned is None:
        raise InvalidTypeError(
            "The `solve` of implicit_root returned None. Is its `return` statement missing?"
        )
    if type(returned) is list and all(type(item) in SCALARS for item in returned):
        returned = np.array(returned)
    return nest.map_leaves(_root_leaf, returned)


def _root_leaf(leaf: Any) -> Any:
    value = plain_copy(leaf if is_numeric(leaf) else _numbers(leaf, "solve"))
    if not np.isfinite(value).all():
        raise InvalidValueError(
            "The `solve` of implicit_root returned NaN or infinity, which is no root. Check that "
            "the solver converged, and that there is a root for these parameters."
        )
    return value if is_float(value) else value + 0.0


def _numbers(leaf: Any, role: str) -> Array:
    try:
        return as_array(leaf)
    except InvalidTypeError:
        advice = " If the solver also gives a report, return the root alone." * (role == "solve")
        raise InvalidTypeError(
            f"The `{role}` of implicit_root must return only numbers, arrays or nests of them, "
            f"but its result holds {describe(leaf)}.{advice}"
        ) from None


def precision_of(values: Nest) -> float:
    """The spacing near one of the coarsest floats among the values."""
    dtypes: list[Any] = [as_array(leaf).dtype for leaf in nest.leaves(values) if is_float(leaf)]
    return max(float(np.finfo(dtype).eps) for dtype in dtypes or [float])


def _argument(leaf: Any) -> Any:
    """A value that the residual may write to, and write tensors into."""
    if isinstance(leaf, Tensor):
        return as_tensor(_in_double(leaf) if is_inexact(leaf) else leaf)
    if isinstance(leaf, (np.ndarray, np.generic)) and is_float(leaf):
        return wrap(_in_double(leaf))
    return plain_copy(leaf)


def _in_double(array: Array) -> Array:
    dtype = complex if array.dtype.kind == "c" else float
    return array if array.dtype == dtype else array.astype(dtype)


def as_vector(arrays: Sequence[Array]) -> Array:
    parts = []
    for array in arrays:
        flat = np.ravel(_in_double(array))
        parts += [flat.real, flat.imag] if flat.dtype.kind == "c" else [flat]
    return parts[0] if len(parts) == 1 else np.concatenate(parts or [np.zeros(0)])


def from_vector(vector: Array, likes: Sequence[Array]) -> list[Array]:
    """The inverse of `as_vector`, except that the arrays stay in double precision."""
    arrays, start = [], 0
    for like in likes:
        size = math.prod(like.shape)
        flat, start = vector[start : start + size], start + size
        if like.dtype.kind == "c":
            flat, start = flat + 1j * vector[start : start + size], start + size
        arrays.append(flat.reshape(like.shape) if like.shape else flat[0])
    return arrays
