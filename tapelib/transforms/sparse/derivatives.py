"""`sparse_jacobian` and `sparse_hessian`."""

import functools
from collections.abc import Callable
from typing import Any, Literal, overload

import numpy as np

from tapelib.autodiff.custom.fingerprints import FingerprintingTape
from tapelib.core.chain import EMPTY, current
from tapelib.core.keys import lineage
from tapelib.core.opaque import is_hidden
from tapelib.core.operands import NUMERIC, describe
from tapelib.core.tensor import Tensor
from tapelib.errors import ConversionError, InvalidTypeError, InvalidValueError, StateError
from tapelib.plumbing import extras
from tapelib.plumbing.reserve import Reserve
from tapelib.plumbing.signatures import Arguments, ByFirst
from tapelib.plumbing.wrappers import wraps
from tapelib.transforms.calling import ArgNums, Inputs, Selection
from tapelib.transforms.repeating import Calls
from tapelib.transforms.reverse import grad
from tapelib.transforms.sparse.colouring import FORWARD, REVERSE, Colouring, colourings
from tapelib.transforms.sparse.graph import Pattern
from tapelib.transforms.sparse.labels import pattern_of
from tapelib.transforms.sparse.passes import Linearisation, first_mismatch
from tapelib.transforms.sparse.structure import DetailedTape, Structure, entries_for, structure_of

# How many structures one function remembers.
_REMEMBERED = 4


class _FirstCall(FingerprintingTape, DetailedTape):
    pass


@overload
def sparse_jacobian(
    f: ByFirst[Arguments, Any], argnums: Literal[0] = 0, *, sparsity: Any = None
) -> ByFirst[Arguments, Any]: ...
@overload
def sparse_jacobian(
    f: Callable[..., Any], argnums: ArgNums, *, sparsity: Any = None
) -> Callable[..., Any]: ...
def sparse_jacobian(
    f: Callable[..., Any], argnums: ArgNums = 0, *, sparsity: Any = None
) -> Callable[..., Any]:
    """The function that gives the Jacobian of `f` as a `scipy.sparse.csr_array`.

    It has a row for each element of the output and a column for each of the input, in C order,
    and one leaf after another for nests. Inputs must be real, and a complex output gives
    ∂Re + i∂Im. The result cannot be differentiated again.

    The pattern is found from the ops that `f` runs, never from their values, and is reused while
    those stay the same: keep the function that this returns. Or give it as `sparsity`, a SciPy
    sparse array or a dense mask. A pattern that lacks an entry raises.

    >>> jacobian = tl.sparse_jacobian(lambda x: x[1:] * x[:-1])(np.array([1.0, 2.0, 0.0]))
    >>> jacobian.nnz, jacobian.toarray()
    (4, array([[2., 1., 0.],
           [0., 0., 2.]]))
    """
    _scipy_sparse()
    given = None if sparsity is None else _ColouredPattern(_as_pattern(sparsity))
    recent: _Recent = []
    reserve = Reserve()

    @wraps(f, functools.partial(sparse_jacobian, sparsity=sparsity), f, argnums)
    def derivative(*args: Any, **kwargs: Any) -> Any:
        reserve.note_call()
        call = Selection(f, argnums, args, kwargs)
        inputs = Inputs(call.primals)
        inputs.refuse_complex()
        calls = Calls(call, inputs)
        tape = calls.on_tape(_FirstCall())
        _refuse_observed(calls.outputs)
        at = Linearisation(calls, entries_for(tape, inputs.keys, calls.outputs))
        chain = EMPTY if current().observed() else current()
        return chain.run(_with_given, at, given) if given else chain.run(_with_found, at, recent)

    return derivative


@overload
def sparse_hessian(
    f: ByFirst[Arguments, Any], argnums: Literal[0] = 0, *, sparsity: Any = None
) -> ByFirst[Arguments, Any]: ...
@overload
def sparse_hessian(
    f: Callable[..., Any], argnums: ArgNums, *, sparsity: Any = None
) -> Callable[..., Any]: ...
def sparse_hessian(
    f: Callable[..., Any], argnums: ArgNums = 0, *, sparsity: Any = None
) -> Callable[..., Any]:
    """The function that gives the Hessian of the real scalar `f` as a `scipy.sparse.csr_array`.

    It is the `sparse_jacobian` of the gradient. `sparsity` must have both triangles.

    >>> tl.sparse_hessian(lambda x: np.sum(np.diff(x) ** 2))(np.zeros(3)).toarray()
    array([[ 2., -2.,  0.],
           [-2.,  4., -2.],
           [ 0., -2.,  2.]])
    """
    return sparse_jacobian(grad(f, argnums), argnums, sparsity=sparsity)


def _scipy_sparse() -> Any:
    with extras.needed("scipy", by="A sparse Jacobian or Hessian"):
        import scipy.sparse
    return scipy.sparse


def _refuse_observed(outputs: list[Tensor]) -> None:
    keys = [key for output in outputs for key in lineage(output._key)]
    is_tracked = any(r.tracks(key) for r in current().active_recorders() for key in keys)
    if is_tracked or any(is_hidden(y._value) for y in outputs):
        raise ConversionError(
            "A sparse Jacobian or Hessian is a SciPy array, which can carry neither a derivative "
            "nor a batch, but this one depends on a Tensor that an enclosing tape, accumulator or "
            "vmap is following. Use tl.jacobian or tl.hessian, or tl.stop_gradient on that Tensor "
            "if no derivative is wanted. In place of vmap, use a loop."
        )


def _as_pattern(sparsity: Any) -> Pattern:
    """A sparse array's stored entries, zero or not, and a dense one's nonzeros."""
    sparse = _scipy_sparse()
    wanted = "sparsity must be a SciPy sparse array or a mask, of shape (output size, input size)"
    try:
        matrix = sparsity if sparse.issparse(sparsity) else np.asarray(sparsity)
    except ValueError as error:
        raise InvalidValueError(f"{wanted}. {error}") from None
    if matrix.dtype.kind not in NUMERIC:
        raise InvalidTypeError(f"{wanted}, but is {describe(sparsity)}.")
    if matrix.ndim != 2:
        raise InvalidValueError(f"{wanted}, but has shape {matrix.shape}.")
    if not sparse.issparse(matrix):
        return Pattern(matrix.shape, *np.nonzero(matrix))
    matrix = sparse.csr_array(matrix, copy=True)
    matrix.sum_duplicates()
    rows = np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
    return Pattern(matrix.shape, rows, matrix.indices.astype(np.intp))


class _ColouredPattern:
    """A pattern, and all the work on it that calls can share."""

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern
        small = max(*pattern.shape, len(pattern.rows)) < 2**31
        dtype = np.int32 if small else np.int64
        self._columns = pattern.columns.astype(dtype)
        self._starts = np.searchsorted(pattern.rows, np.arange(pattern.shape[0] + 1)).astype(dtype)
        self._colourings: dict[tuple[int, ...], list[Colouring]] = {}

    def evaluate(self, at: Linearisation, checked: bool) -> tuple[Any, str | None]:
        """The matrix, and if it is `checked` and wrong, the row or column where it is."""
        # A custom rule may work in one mode only, and then fails in any way that it likes in the
        # other. And forward mode needs a function that repeats itself.
        errors = []
        for modes in [(REVERSE, FORWARD), (REVERSE,), (FORWARD,)]:
            try:
                matrix = self._in_modes(at, modes)
                line = first_mismatch(at, matrix, modes[0]) if checked else None
            except Exception as error:
                if not (at.custom or isinstance(error, StateError)):
                    raise
                errors.append(error)
            else:
                kind = "column" if modes[0] == REVERSE else "row"
                return matrix, None if line is None else f"{kind} {line}"
        raise errors[1]

    def _in_modes(self, at: Linearisation, modes: tuple[int, ...]) -> Any:
        if modes not in self._colourings:
            self._colourings[modes] = colourings(self.pattern, modes)
        values = at.values(self._colourings[modes], len(self._columns))
        arrays = (values, self._columns.copy(), self._starts.copy())
        return _scipy_sparse().csr_array(arrays, shape=self.pattern.shape)


# The signatures of the structures that were seen last, newest first, each with its pattern.
_Recent = list[tuple[Any, _ColouredPattern]]


def _recalled(structure: Structure, recent: _Recent) -> _ColouredPattern:
    # A copy, since another thread may change the list. At worst, one of them forgets a pattern.
    signature, known = structure.signature(), recent.copy()
    found = next((pair for pair in known if pair[0] == signature), None)
    found = found or (signature, _ColouredPattern(pattern_of(structure)))
    recent[:] = [found, *[pair for pair in known if pair is not found]][:_REMEMBERED]
    return found[1]


def _with_found(at: Linearisation, recent: _Recent, read_rules: bool = True) -> Any:
    structure = structure_of(at.entries, at.inputs.keys, at.outputs, read_rules)
    # A rule can hide what it does, by stop_gradient or by branching on its cotangent. So a
    # pattern that relies on one is checked, and if it fails, custom ops count as dense.
    checked = any(step.rule for step in structure.steps)
    matrix, wrong = _recalled(structure, recent).evaluate(at, checked)
    return _with_found(at, recent, read_rules=False) if wrong else matrix


def _with_given(at: Linearisation, given: _ColouredPattern) -> Any:
    if given.pattern.shape != at.shape:
        raise InvalidValueError(
            f"sparsity has shape {given.pattern.shape}, but this derivative has shape {at.shape}: "
            "a row for each element of the output, and a column for each element of the input."
        )
    matrix, wrong = given.evaluate(at, checked=True)
    if wrong:
        raise InvalidValueError(
            f"sparsity lacks an entry in {wrong}: the derivative is not zero outside the pattern, "
            "so the result would be wrong. Add the entries that are missing (for a Hessian, in "
            "both triangles), or leave sparsity out to have the pattern found."
        )
    return matrix
