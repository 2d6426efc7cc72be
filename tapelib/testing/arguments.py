"""From the user's function and arguments to a subject."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tapelib import nest
from tapelib.autodiff.user_state.repeatability import same_results
from tapelib.core.op import Array
from tapelib.core.operands import as_array, describe, is_inexact
from tapelib.core.tensor import Tensor, wrap
from tapelib.errors import InvalidTypeError, InvalidValueError, StateError
from tapelib.following.entry import run_followed
from tapelib.nest import Nest
from tapelib.testing.packing import Packing, Vector, flatten, raw
from tapelib.testing.subject import BlackBox, Subject
from tapelib.transforms.calling import arrange, outputs_from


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
            return Subject(self._flat, inputs, outputs)
        black_box = BlackBox(self._flat, inputs, outputs)
        black_box.jacobian = lambda arrays: self._jacobian(arrays, outputs)
        return black_box

    def _call(self, function: Callable[..., Any], arrays: Iterable[Array]) -> Any:
        given = dict(zip(self.varied, arrays, strict=True))
        leaves = (given[n] if n in given else _copied(leaf) for n, leaf in enumerate(self.leaves))
        if self.grad:
            return function(*nest.rebuild(self.args, leaves))
        return run_followed(function, *arrange(self.args, leaves))

    def _flat(self, *arrays: Array) -> list[Array]:
        return list(filter(is_inexact, outputs_from(self._call(self.f, arrays))))

    def _hold_fixed_what_grad_leaves_out(self) -> None:
        """SciPy's convention is that `grad(x, *data)` is the gradient by `x` alone."""
        result = outputs_from(self._call(self.f, map(_copied, self.varied.values())))
        if len(result) != 1 or result[0].dtype.kind != "f":
            raise InvalidTypeError(
                "With grad=, the function must return one real number or array. For other "
                "results, check tl.primitive(f, vjp=...) with order=1 and modes=('reverse',)."
            )
        blocks = self._blocks(map(_copied, self.varied.values()), result[0].shape)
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

    def _jacobian(self, arrays: list[Array], outputs: Packing) -> Vector:
        [result] = outputs.examples
        blocks: Any = self._blocks(arrays, result.shape)
        columns = [
            flatten([blocks[n].astype(np.result_type(x, blocks[n]))]).reshape(result.size, -1)
            for n, x in zip(self.varied, arrays, strict=True)
        ]
        return np.concatenate(columns, axis=1)


def _blocks_like(argument: Nest, gradient: Any, shape: tuple[int, ...]) -> list[Array | None]:
    leaves = nest.leaves(argument)
    if gradient is None or not any(_differentiable(leaf) is not None for leaf in leaves):
        return [None] * len(leaves)
    if isinstance(argument, (tuple, list)):
        if isinstance(gradient, np.ndarray) and gradient.ndim > len(shape):
            gradient = list(np.moveaxis(gradient, len(shape), 0))
        pairs = nest.paired_children(argument, gradient, "What grad returns", "its argument")
        return [block for pair in pairs for block in _blocks_like(*pair, shape)]
    if not nest.is_leaf(argument):
        parts = nest.leaves_like(argument, gradient, "What grad returns", "its argument")
        return [b for pair in zip(leaves, parts, strict=True) for b in _blocks_like(*pair, shape)]
    wanted = shape + np.shape(argument)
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


def _copied(leaf: Any) -> Any:
    return leaf.copy(order="K") if isinstance(leaf, (np.ndarray, Tensor)) else leaf
