"""Asking an op for the types of its results directly, in the terms of a NumPy call."""

import operator
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tapelib.core.op import Op
from tapelib.core.operands import PYTHON_SCALARS, as_operand
from tapelib.errors import InvalidTypeError
from tapelib.numpy._dispatch.declare import axes_of
from tapelib.ops.arrays.indices import normalise_index
from tapelib.ops.declaring.registry import REGISTRY, op_named
from tapelib.ops.results.inference import ArrayType, Inference, Types, check_type, infer
from tapelib.ops.results.lengths import plus, size_of, with_length

# NumPy's name for what one op does, or several side by side, as far as types go.
_OPS = {
    "around": "round_to",
    "astype": "cast",
    "clip": "_clip_between",
    "cumprod": "cumsum_along",
    "cumsum": "cumsum_along",
    "divmod": "floor_divide remainder",
    "frexp": "_fractional_part _binary_exponent",
    "inv": "inverse",
    "max": "max_over",
    "min": "min_over",
    "modf": "_fractional_part _whole_part",
    "prod": "prod_over",
    "round": "round_to",
    "sum": "sum_over",
    "svdvals": "singular_values",
    "where": "select",
}
_SPELLINGS = {"UPLO": "triangle", "full_matrices": "full"}
_DEFAULTS: dict[str, Any] = {
    "axes": None,
    "axis": None,
    "bounds": None,
    "copy": False,
    "decimals": 0,
    "donate": False,
    "full": True,
    "mode": "reduced",
    "n": None,
    "norm": "backward",
    "offset": 0,
    "options": (),
    "triangle": "L",
    "window": None,
}
_FOURIER = ("fft", "ifft", "rfft", "irfft")
_OWN_DEFAULTS: dict[str, dict[str, Any]] = {
    "copy": {"order": "K"},
    **{name: {"axis": 0} for name in ("concatenate", "stack")},
    **{name: {"axis": -1} for name in ("argsort", *_FOURIER)},
}


def infer_shapes(op_type: Any, *inputs: Any, **attributes: Any) -> tuple[ArrayType, ...]:
    """The shape and dtype of each result of an op, without running it.

    `op_type` is the `op_type` of a node, a ufunc, or the name of a NumPy function that is one op,
    such as "sum" or "where". An input is an `ArrayType`, in which None stands for an unknown
    length, or a constant. The attributes are the op's, by name, and have NumPy's defaults.
    Shapes that contradict each other raise what NumPy would.

    >>> from tapelib.graph import ArrayType, infer_shapes
    >>> x = ArrayType((None, 3), "float32")
    >>> infer_shapes("matmul", x, ArrayType((None, 5), "float32"))
    (ArrayType(shape=(None, 5), dtype=dtype('float32')),)
    >>> infer_shapes(np.add, x, np.ones((4, 1)))
    (ArrayType(shape=(4, 3), dtype=dtype('float64')),)
    >>> infer_shapes("sum", x, axis=-1, keepdims=True)
    (ArrayType(shape=(None, 1), dtype=dtype('float32')),)
    """
    name = _name_of(op_type)
    if name in ("concatenate", "stack") and len(inputs) == 1 and type(inputs[0]) in (list, tuple):
        inputs = (*inputs[0],)
    if name == "reshape" and len(inputs) == 2 and type(inputs[-1]) is not ArrayType:
        inputs, attributes = inputs[:1], {"shape": inputs[-1], **attributes}
    operands = list(map(_operand, inputs))
    if name == "mean":
        return infer_shapes("divide", *infer_shapes("sum", *operands, **attributes), 1)
    ops = map(op_named, _OPS[name].split() if name in _OPS else [name])
    return tuple(result for op in ops for result in _ask(op, operands, attributes))


def _name_of(op_type: Any) -> str:
    name = op_type if isinstance(op_type, str) else getattr(op_type, "__name__", None)
    if not isinstance(name, str):
        raise InvalidTypeError(f"op_type must be the name of an op or a ufunc, not {op_type!r}.")
    namesake = vars(np).get(name)
    if isinstance(op_type, np.ufunc) and op_type is not namesake:
        return f"scipy.special.{name}"
    # np.abs is np.absolute.
    return namesake.__name__ if name not in REGISTRY and isinstance(namesake, np.ufunc) else name


def _operand(x: Any) -> Any:
    if type(x) in PYTHON_SCALARS:
        return x
    if type(x) is not ArrayType:
        x = as_operand(x)
    x = ArrayType(_shape(x.shape), np.dtype(x.dtype))
    check_type(x)
    return x


def _shape(shape: Any) -> tuple[Any, ...]:
    lengths = shape if np.iterable(shape) else [shape]
    return tuple(None if length is None else operator.index(length) for length in lengths)


def _ask(op: Op, operands: Sequence[Any], attributes: dict[str, Any]) -> Types:
    assert isinstance(op.infer, Inference)
    wanted = list(op.infer.params)
    if not (wanted or attributes) or not operands:
        return infer(op, operands, ())
    given = {_SPELLINGS.get(name, name): value for name, value in attributes.items()}
    reduces = wanted[:1] == ["axes"] and "shape" not in wanted and op.name != "transpose"
    keepdims = (reduces or op.name.endswith(("argmax", "argmin"))) and given.pop("keepdims", False)
    if reduces and "axis" in given and "axes" not in given:
        given["axes"] = given.pop("axis")
    if "options" in wanted and "options" not in given:
        given["options"] = tuple((k, given.pop(k)) for k in list(given) if k not in wanted)
    defaults = _DEFAULTS | _OWN_DEFAULTS.get(op.name, {})
    params = {name: defaults[name] for name in wanted if name in defaults} | given
    if params.keys() != set(wanted):
        raise InvalidTypeError(
            f"{op.name} takes the attributes {wanted}, but got {list(attributes)}."
        )

    rank = len(getattr(operands[0], "shape", ()))
    over = axes_of(params.get("axes", params.get("axis")), rank) if keepdims else ()
    if wanted:
        types = [x if type(x) is ArrayType else _operand(np.asarray(x)) for x in operands]
        types = _normalise(op.name, types, params)
        # A number that is written into an array takes the array's dtype.
        operands = operands if op.name in ("setitem", "additem", "isclose") else types
    if op.name in _FOURIER and params["n"] is None:
        [(shape, dtype)] = infer(op, operands, (1, params["axis"], params["norm"]))
        return (ArrayType(with_length(shape, params["axis"], None), dtype),)
    results = infer(op, operands, tuple(params[name] for name in wanted))
    if not keepdims:
        return results
    rest = iter(results[0].shape)
    shape = tuple(1 if axis in over else next(rest) for axis in range(rank))
    return (ArrayType(shape, results[0].dtype),)


def _normalise(name: str, types: list[ArrayType], params: dict[str, Any]) -> list[ArrayType]:
    """Put `params` into the form that nodes have. Returns the inputs, flattened if NumPy would."""
    if "shape" in params:
        params["shape"] = _shape(params["shape"])
    if "dtype" in params:
        params["dtype"] = np.dtype(params["dtype"])
    if "index" in params:
        index = params["index"] if type(params["index"]) is tuple else (params["index"],)
        params["index"] = tuple(map(_index_part, index))
    if "axis" in params and params["axis"] is None:
        types, params["axis"] = [ArrayType((size_of(x.shape),), x.dtype) for x in types], 0
    rank = len(params["shape"] if name == "spread" else types[0].shape)
    if "axis" in params:
        params["axis"] = normalize_axis_index(params["axis"], rank + (name == "stack"))
    if "axes" in params:
        backwards = name == "transpose" and params["axes"] is None
        params["axes"] = axes_of(params["axes"], rank)[:: -1 if backwards else 1]
    if name == "concatenate" and params["bounds"] is None:
        lengths = [(*x.shape, *[0] * rank)[params["axis"]] for x in types]
        params["bounds"] = (0, *accumulate(lengths, plus))
    if name in _FOURIER and params["n"] is None:
        length = types[0].shape[params["axis"]]
        params["n"] = 2 * (length - 1) if name == "irfft" and length else length
    return types


def _index_part(part: Any) -> Any:
    return _operand(part) if type(part) is ArrayType else normalise_index((part,))[0][0]
