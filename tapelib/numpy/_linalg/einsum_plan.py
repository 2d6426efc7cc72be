"""From einsum's subscripts and the operands' shapes to a series of matrix products.

Nothing here touches data, so a plan is worked out once and then remembered.
"""

import functools
import math
import string
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tapelib.core.keys import Shape
from tapelib.errors import InvalidValueError

# In the order of their numbers in the sublist form, which is also that of an implicit output.
LETTERS = string.ascii_uppercase + string.ascii_lowercase


class Arrangement(NamedTuple):
    """What is done to an array before it is used: a sum, a transpose and a reshape."""

    summed: tuple[int, ...]
    order: tuple[int, ...] | None
    shape: Shape


class Product(NamedTuple):
    """It takes two arrays off the list of operands and appends its result."""

    positions: tuple[int, int]
    left: Arrangement
    right: Arrangement
    # If not, the product is elementwise.
    by_matmul: bool
    shape: Shape


class Contraction(NamedTuple):
    """All that one call of einsum does, in this order."""

    # For each operand that repeats a label, the subscripts that read its diagonal.
    diagonals: tuple[str | None, ...]
    products: tuple[Product, ...]
    finish: Arrangement
    # The subscripts without an ellipsis, if the result is a view of the only operand.
    view: str | None


class _Term(NamedTuple):
    labels: str
    shape: Shape


@functools.lru_cache(maxsize=1024)
def plan(subscripts: str, shapes: tuple[Shape, ...], optimize: Any) -> Contraction:
    inputs, output = _parse(subscripts, shapes)
    sizes = _sizes(inputs, shapes)
    terms = list(map(_without_repeats, inputs, shapes))
    diagonals = tuple(
        None if term.labels == labels else f"{labels}->{term.labels}"
        for labels, term in zip(inputs, terms, strict=True)
    )
    view = f"{inputs[0]}->{output}" if len(inputs) == 1 and len(output) == len(sizes) else None
    # An axis that is broadcast gets no label: it holds nothing that a sum could add up.
    terms = [
        _Term("".join(x if n == sizes[x] else "_" for x, n in zip(*term, strict=True)), term.shape)
        for term in terms
    ]
    products = []
    for first, second in _pairs(terms, output, sizes, optimize):
        right, left = terms.pop(second), terms.pop(first)
        needed = output + "".join(term.labels for term in terms)
        product, result = _product((first, second), left, right, needed.replace("_", ""), sizes)
        products.append(product)
        terms.append(result)
    return Contraction(
        diagonals, tuple(products), _arrangement(terms[0], list(output), sizes), view
    )


def _parse(subscripts: str, shapes: Sequence[Shape]) -> tuple[list[str], str]:
    """The labels of the operands and of the output, with letters for the ellipses."""
    # NumPy checks the syntax, on arrays of one element.
    np.einsum(subscripts, *(np.zeros((1,) * len(shape)) for shape in shapes))
    left, arrow, output = subscripts.replace(" ", "").partition("->")
    inputs = left.split(",")
    widths = [
        len(shape) - len(x.replace("...", "")) for x, shape in zip(inputs, shapes, strict=True)
    ]
    spare = "".join(letter for letter in LETTERS if letter not in subscripts)[: max(widths)]
    if not arrow:
        counts = Counter(left)
        output = "..." + "".join(letter for letter in LETTERS if counts[letter] == 1)
    inputs = [
        labels.replace("...", spare[len(spare) - width :])
        for labels, width in zip(inputs, widths, strict=True)
    ]
    return inputs, output.replace("...", spare)


def _sizes(inputs: Sequence[str], shapes: Sequence[Shape]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for labels, shape in zip(inputs, shapes, strict=True):
        for label, length in zip(labels, shape, strict=True):
            known = sizes.get(label, 1)
            if length != shape[labels.index(label)] or (
                known != length and 1 not in (known, length)
            ):
                raise InvalidValueError(
                    f"The operands of einsum, of shapes {list(shapes)}, do not fit the subscripts "
                    f"{','.join(inputs)!r}: the axes labelled {label!r} differ in length."
                )
            sizes[label] = length if known == 1 else known
    return sizes


def _without_repeats(labels: str, shape: Shape) -> _Term:
    lengths = dict(zip(labels, shape, strict=True))
    return _Term("".join(lengths), tuple(lengths.values()))


def _pairs(
    terms: Sequence[_Term], output: str, sizes: dict[str, int], optimize: Any
) -> list[tuple[int, int]]:
    """The positions of the two operands of each product, in the list as it then is."""
    if isinstance(optimize, bool) or optimize is None:
        if len(terms) <= 2:
            return [(0, 1)] * (len(terms) - 1)
        optimize = "optimal" if len(terms) <= 5 else "greedy"
    if isinstance(optimize, str):
        # By default NumPy allows no intermediate larger than an operand, and falls back on loops.
        optimize = (optimize, 2**62)
    inputs = [term.labels.replace("_", "") for term in terms]
    stand_ins = [np.broadcast_to(0.0, [sizes[label] for label in labels]) for labels in inputs]
    path, _ = np.einsum_path(f"{','.join(inputs)}->{output}", *stand_ins, optimize=list(optimize))

    # NumPy's groups may have any size. Both lists hold, for each array, a number that names it.
    theirs, ours = list(range(len(terms))), list(range(len(terms)))
    pairs = []
    for group in path[1:]:
        merged, *others = (theirs.pop(position) for position in sorted(group, reverse=True))
        for other in others:
            first, second = sorted((ours.index(merged), ours.index(other)))
            pairs.append((first, second))
            ours = [name for name in ours if name not in (merged, other)] + [merged]
        theirs.append(merged)
    return pairs


def _product(
    positions: tuple[int, int], left: _Term, right: _Term, needed: str, sizes: dict[str, int]
) -> tuple[Product, _Term]:
    shared = [label for label in left.labels if label in right.labels and label != "_"]
    batch = "".join(label for label in shared if label in needed)
    inner = "".join(label for label in shared if label not in needed)
    rows, columns = (
        "".join(label for label in term.labels if label in needed and label not in shared)
        for term in (left, right)
    )
    # A stack of inner products is quicker as an elementwise product, which the next use sums.
    by_matmul = bool(inner and (rows or columns or not batch))
    groups: tuple[Iterable[str], Iterable[str]]
    if not by_matmul:
        labels = "".join(
            dict.fromkeys(x for x in left.labels + right.labels if x in needed + inner)
        )
        groups = (
            [label if label in left.labels else "" for label in labels],
            [label if label in right.labels else "" for label in labels],
        )
    else:
        labels = batch + rows + columns
        groups = [batch, rows, inner], [batch, inner, columns]
        if not batch:
            groups = filter(None, groups[0]), filter(None, groups[1])
    shape = tuple(sizes[label] for label in labels)
    arrangements = _arrangement(left, groups[0], sizes), _arrangement(right, groups[1], sizes)
    return Product(positions, *arrangements, by_matmul, shape), _Term(labels, shape)


def _arrangement(term: _Term, groups: Iterable[str], sizes: dict[str, int]) -> Arrangement:
    """How to give `term` one axis for each group of labels, and sum over its other labels."""
    groups = list(groups)
    wanted = "".join(groups)
    summed = tuple(axis for axis, label in enumerate(term.labels) if label not in wanted)
    remaining = [label for label in term.labels if label in wanted]
    order = tuple(map(remaining.index, wanted))
    shape = tuple(math.prod(sizes[label] for label in group) for group in groups)
    return Arrangement(summed, None if remaining == list(wanted) else order, shape)
