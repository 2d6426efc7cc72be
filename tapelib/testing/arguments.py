"""From the user's function and arguments to a subject."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tapelib.autodiff.user_state.repeatability import same_results
from tapelib.core.foreign import is_pandas, is_xarray
from tapelib.core.op import Array
from tapelib.core.operands import as_array, describe, is_inexact
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import InvalidTypeError, InvalidValueError, StateError
from tapelib.following.entry import run_followed
from tapelib.following.state.places import is_generator
from tapelib.numpy._labelled.relabelling import opened
from tapelib.plumbing import nest
from tapelib.plumbing.nest import Nest
from tapelib.testing.packing import Packing, flatten, raw
from tapelib.testing.subject import BlackBox, Subject
from tapelib.transforms.calling import arrange, outputs_from
from tapelib.transforms.stale_attributes import without_stale_attributes


class NothingToVary(InvalidTypeError):
    pass


class Problem:
    """`f` as a function of the float and complex leaves of `args`. The others are held fixed."""

    def __init__(
        self, f: Callable[..., Any], args: Sequence[Nest], grad: Callable[..., Any] | None
    ) -> None:
        if not isinstance(args, (tuple, list)):
            raise InvalidTypeError(
                "args must be a tuple with one item for each argument of the function, but is "
                f"{describe(args)}. For a single argument, write check_grads(f, (x,))."
            )
        if grad is not None and args and isinstance(args[0], list):
            # As for SciPy, [1, 2.5] is a vector of floats.
            args = [[float(x) if type(x) is int else x for x in args[0]], *args[1:]]
        self.f, self.args, self.grad = f, tuple(args), grad
        self.leaves, self.names = nest.leaves(self.args), list(nest.paths(self.args, "args"))
        found = enumerate(map(_differentiable, self.leaves))
        # By their places among the leaves.
        self.varied = {place: array for place, array in found if array is not None}
        if not self.varied:
            raise NothingToVary(
                "The arguments hold no floats to differentiate by, and integers are held fixed. "
                "Pass floats: 2.0 for 2, or x.astype(float)."
            )
        # The places of the matrices that `f` and `grad` get only the symmetric part of.
        self.symmetric: list[int] = []
        self.rtol = 0.0
        if grad is not None:
            self._hold_fixed_what_grad_leaves_out()

    def subject(self, arrays: list[Array]) -> Subject:
        """The subject at these values of the leaves. What `f` raises for them is passed on."""
        inputs = Packing(arrays, [self.names[place] for place in self.varied])
        runs = []
        for _ in range(2):
            given = inputs.arrays(flatten(arrays))
            returned = self._call(self.f, given if self.grad else list(map(wrap, given)))
            runs.append([y._value for y in outputs_from(returned)])
        if not same_results(*runs):
            raise StateError(
                "The function gave different results for the same arguments, so it has no "
                "derivative to check. Seed its random numbers, or pass them in as an argument."
            )
        paths = zip(nest.paths(returned, "output"), runs[1], strict=True)
        outputs = Packing(
            list(filter(is_inexact, runs[1])), [path for path, y in paths if is_inexact(y)]
        )
        if not outputs.examples:
            raise InvalidTypeError(
                f"The function returned no floats to differentiate, only {describe(returned)}."
            )
        if self.grad is None:
            return Subject(self._flat, inputs, outputs, self.rtol)
        black_box = BlackBox(self._flat, inputs, outputs, self.rtol)
        black_box.jacobian = lambda arrays: self._jacobian(arrays, outputs)
        return black_box

    def followed(self, *arrays: Array) -> Any:
        return self._call(self.f, arrays)

    def read_by_one_triangle(self) -> list[int]:
        """The places of the symmetric matrices of which `f` takes one triangle for the whole."""
        given, found = self.subject(list(self.varied.values())), []
        for number, (place, x) in enumerate(self.varied.items()):
            is_square = x.ndim > 1 and x.shape[-1] == x.shape[-2] > 1
            if is_square and np.allclose(x, _symmetric_part(x), 1e3 * np.finfo(x.dtype).eps, 0):
                change = np.tril(np.ones_like(x), -1) * (np.abs(x).max() or 1) * 1e-3
                for half in (change, change.mT):
                    moved = [
                        y + half if n == number else y for n, y in enumerate(self.varied.values())
                    ]
                    value = given.value(flatten(moved))
                    if np.array_equal(value, given.centre) or np.isnan(value).all():
                        found += [] if self._has_slopes_only_in(place, half) else [place]
                        break
        return found

    def _has_slopes_only_in(self, place: int, half: Array) -> bool:
        """Whether `grad` is for a triangular matrix, and has taken the wrong triangle."""
        if self.grad is None:
            return False
        [result] = self.subject(list(self.varied.values())).outputs.examples
        block = self._blocks(map(copied, self.varied.values()), result.shape)[place]
        return isinstance(block, np.ndarray) and not np.any(block * half.mT)

    def arguments(self, given: dict[int, Array]) -> list[Any]:
        """The leaves, with these in place of the ones that are varied, and with their labels."""
        return [
            _with_labels(leaf, given[n]) if n in given else copied(leaf)
            for n, leaf in enumerate(self.leaves)
        ]

    def _call(self, function: Callable[..., Any], arrays: Iterable[Array]) -> Any:
        given = dict(zip(self.varied, arrays, strict=True))
        given |= {place: _symmetric_part(given[place]) for place in self.symmetric}
        if self.grad:
            return function(*nest.rebuild(self.args, self.arguments(given)))
        leaves = (given[n] if n in given else copied(leaf) for n, leaf in enumerate(self.leaves))
        return run_followed(function, *arrange(self.args, leaves, without_stale_attributes))

    def _flat(self, *arrays: Array) -> list[Array]:
        return list(filter(is_inexact, outputs_from(self._call(self.f, arrays))))

    def _hold_fixed_what_grad_leaves_out(self) -> None:
        """SciPy's convention is that `grad(x, *data)` is the gradient by `x` alone."""
        result = outputs_from(self._call(self.f, map(copied, self.varied.values())))
        if len(result) != 1 or result[0].dtype.kind != "f":
            raise InvalidTypeError(
                "With grad=, the function must return one real number or array. For other "
                "results, check tl.primitive(f, vjp=...) with order=1 and modes=('reverse',)."
            )
        blocks = self._blocks(map(copied, self.varied.values()), result[0].shape)
        self.varied = {place: x for place, x in self.varied.items() if blocks[place] is not None}
        if not self.varied:
            raise InvalidValueError("grad returned no gradient for any float argument.")

    def _blocks(self, arrays: Iterable[Array], shape: tuple[int, ...]) -> list[Array | None]:
        """For each leaf of the arguments, its block of what `grad` returns, or None."""
        assert self.grad is not None
        returned = self._call(self.grad, arrays)
        if isinstance(returned, (tuple, list)) and len(returned) == len(self.args):
            with contextlib.suppress(InvalidValueError):
                return _blocks_like(self.args, returned, shape)
        return _blocks_like(self.args, [returned, *[None] * (len(self.args) - 1)], shape)

    def _jacobian(self, arrays: list[Array], outputs: Packing) -> list[Any]:
        """A dense or sparse matrix for each leaf that is varied."""
        [result] = outputs.examples
        blocks: Any = self._blocks(arrays, result.shape)
        for place in self.symmetric:
            blocks[place] = _symmetric_part(blocks[place])
        return [
            flatten([blocks[n].astype(np.result_type(x, blocks[n]))]).reshape(result.size, -1)
            if isinstance(blocks[n], np.ndarray | np.generic)
            else blocks[n]
            for n, x in zip(self.varied, arrays, strict=True)
        ]


def _with_labels(original: Any, array: Array) -> Any:
    has_labels = is_pandas(original) or is_xarray(original)
    return nest.rebuild(opened(original), [array]) if has_labels else array


def _symmetric_part(x: Array) -> Array:
    return (x + np.conj(np.swapaxes(x, -1, -2))) / 2


def _blocks_like(argument: Nest, gradient: Any, shape: tuple[int, ...]) -> list[Array | None]:
    leaves = nest.leaves(argument)
    if gradient is None or not any(_differentiable(leaf) is not None for leaf in leaves):
        return [None] * len(leaves)
    if isinstance(argument, (tuple, list)):
        gradient = gradient.toarray() if hasattr(gradient, "tocsc") else gradient
        if shape and type(gradient) is list and all(map(np.isscalar, argument)):
            # The rows of a Jacobian, as for SciPy.
            gradient = as_array(gradient)
        if isinstance(gradient, np.ndarray) and gradient.ndim > len(shape):
            gradient = list(np.moveaxis(gradient, len(shape), 0))
        pairs = nest.paired_children(argument, gradient, "What grad returns", "its argument")
        return [block for pair in pairs for block in _blocks_like(*pair, shape)]
    if not nest.is_leaf(argument):
        parts = nest.leaves_like(argument, gradient, "What grad returns", "its argument")
        return [b for pair in zip(leaves, parts, strict=True) for b in _blocks_like(*pair, shape)]
    wanted = shape + np.shape(argument)
    if hasattr(gradient, "tocsc"):
        sizes = math.prod(shape), np.size(argument)
        if gradient.shape == sizes and not np.iscomplexobj(argument) and gradient.dtype.kind != "c":
            return [gradient.tocsc()]
        gradient = gradient.toarray()
    if isinstance(gradient, (tuple, list)) and len({np.shape(part) for part in gradient}) > 1:
        raise InvalidValueError(
            f"grad must return an array of shape {wanted}, or one per argument."
        )
    block = raw(as_array(gradient))
    if block.shape != wanted or (block.dtype.kind == "c" and not np.iscomplexobj(argument)):
        raise InvalidValueError(
            f"grad returned {describe(block)} for {describe(_differentiable(argument))}. It must "
            f"have the shape {wanted}, the result's followed by the argument's, and be real if "
            "the argument is."
        )
    return [block]


def _differentiable(leaf: Any) -> Array | None:
    """The leaf as a float or complex array or scalar, if it is one."""
    if not (hasattr(leaf, "__array__") or isinstance(leaf, (float, complex))):
        return None
    if getattr(getattr(leaf, "dtype", None), "kind", "O") not in "fcO":
        return None
    array = raw(as_array(leaf))
    return array if is_inexact(array) else None


def copied(leaf: Any) -> Any:
    if is_generator(leaf):
        return run_followed(copy.deepcopy, leaf)
    return leaf.copy(order="K") if isinstance(leaf, (np.ndarray, Tensor)) else leaf
