"""Results of ops on stacks of vectors and matrices."""

import re
from typing import Any

import numpy as np

from tapelib.errors import InvalidValueError
from tapelib.ops.results import lengths
from tapelib.ops.results.inference import Allowed, ArrayType, ResultRule, Types, Use, taking
from tapelib.ops.results.lengths import Lengths, shrunk
from tapelib.ops.results.params import FLAG, LENGTH, keywords

# The work of `cofactors` grows with the factorial of this.
_MOST_DIRECTIONS = 8


def _labels(text: str) -> list[list[str]]:
    return [re.findall(r"\w+", core) for core in re.findall(r"\((.*?)\)", text)]


def _match(use: Use, signature: str, stacks: bool = True) -> tuple[list[Lengths], list[Lengths]]:
    """The shapes of the results, and tiny shapes for the operands that fit together."""
    inputs, outputs = map(_labels, signature.split("->"))
    known: dict[str, Any] = {"1": 1}
    batches = []
    for position, (shape, core) in enumerate(zip(use.shapes, inputs, strict=True)):
        extra = len(shape) - len(core)
        fits = extra == 0 or (stacks and extra > 0)
        for label, length in zip(core, shape[extra:], strict=True) if fits else ():
            fits &= lengths.agree(known.get(label), length)
            if known.get(label) is None:
                known[label] = length
        if not fits:
            # NumPy blames a matrix that is unfit in itself, but leaves a mismatch to the gufunc.
            error = InvalidValueError if position and stacks else np.linalg.LinAlgError
            raise error(f"{use.op.name} maps {signature}, and cannot take the shapes {use.shapes}.")
        batches.append(shape[:extra])
    batch = lengths.broadcast(batches)
    known["min"] = lengths.shorter(known.get("m"), known.get("n"))
    # Some kernels have a path of their own for 1 × 1 matrices, with other dtypes.
    tiny = [
        shrunk(own) + shrunk(tuple(map(known.get, core)), 2)
        for own, core in zip(batches, inputs, strict=True)
    ]
    return [(*batch, *map(known.get, core)) for core in outputs], tiny


def gufunc(signature: str, *params: Allowed, stacks: bool = True) -> ResultRule:
    """The last axes follow a signature such as "(n,n),(n,k)->(n,k)", and the others broadcast.

    `min` is the smaller of `m` and `n`.
    """
    ranks = tuple(map(len, _labels(signature.partition("->")[0]))) if stacks else None
    return ResultRule(lambda use: _mapped(use, signature, stacks), params, ranks)


def _mapped(use: Use, signature: str, stacks: bool = True) -> Types:
    shapes, tiny = _match(use, signature, stacks)
    return use.typed(*shapes, tiny=tiny)


def like_first(signature: str, *params: Allowed) -> ResultRule:
    """Like `gufunc`, for a result with the dtype of the first operand."""
    return gufunc(signature, *params)._replace(
        function=lambda use: (ArrayType(_match(use, signature)[0][0], use.types[0].dtype),)
    )


def factors(form: Allowed, signatures: dict[Any, str]) -> ResultRule:
    """Like `gufunc`, for a decomposition whose signature depends on its param."""
    return ResultRule(lambda use: _mapped(use, signatures[use.params[0]]), (form,), (2,))


@taking()
def matrix_product(use: Use) -> Types:
    left, right = use.shapes
    if not (left and right and lengths.agree(left[-1], right[-2:][0])):
        raise InvalidValueError(
            f"matmul: the shapes {left} and {right} are not aligned. It maps (m,k),(k,n)->(m,n)."
        )
    shape = (*lengths.broadcast([left[:-2], right[:-2]]), *left[-2:-1], *right[1:][-1:])
    return (ArrayType(shape, np.result_type(*[x.dtype for x in use.types])),)


@taking()
def cofactor_matrices(use: Use) -> Types:
    shapes, tiny = _match(use, "(n,n),(k,n,n)->(n,n)")
    lengths.common([shapes[0], use.shapes[0]], "The stacks of matrices and of directions")
    if (use.shapes[1][-3] or 0) > _MOST_DIRECTIONS:
        raise InvalidValueError(
            f"A graph holds derivatives of det to order {_MOST_DIRECTIONS + 1}."
        )
    return use.typed(*shapes, tiny=tiny)


@taking()
def coefficients_of_matrix(use: Use) -> Types:
    [(size,)], tiny = _match(use, "(n,n)->(n)", stacks=False)
    return use.typed((lengths.plus(size, 1),), tiny=tiny)


@taking()
def flags_beside_spectrum(use: Use) -> Types:
    values, spectrum = use.shapes
    lengths.check_axes([0], len(spectrum))
    padding = (1,) * (len(values) + 1 - len(spectrum))
    return use.typed(lengths.broadcast([values, spectrum[:-1] + padding]))


@taking(LENGTH, LENGTH, FLAG)
def banded_solution(use: Use) -> Types:
    shapes, _ = _match(use, "(bands,n),(n,k)->(n,k)")
    below, above, _ = use.params
    if not lengths.agree(use.shapes[0][-2], below + above + 1):
        raise InvalidValueError(
            f"Bands of shape {use.shapes[0]} are not {below} below the diagonal and {above} above."
        )
    return use.typed(*shapes, tiny=[(1, 1), (1, 1)], params=(0, 0, False))


@taking(keywords("lower", "type", "driver", "subset_by_index", "subset_by_value"))
def signs_of_vectors(use: Use) -> Types:
    second = "(n,n)" if use.shapes[2] else "()"
    shapes, _ = _match(use, f"(n,k),(n,n),{second}->(1,k)")
    return use.typed(*shapes, tiny=[(1, 1), (1, 1), (1, 1) if use.shapes[2] else ()], params=((),))
