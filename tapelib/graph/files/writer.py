"""Turning a graph into the description and the arrays of a file. See docs/graph_files.md."""

import dataclasses
import functools
import reprlib
import struct
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapelib.autodiff.user_state.body_scope import name_of
from tapelib.core.op import Op, Params
from tapelib.core.opaque import is_hidden, revealed
from tapelib.core.operands import PYTHON_SCALARS
from tapelib.core.storage import Window, memory_order
from tapelib.core.variable import Variable
from tapelib.errors import InvalidValueError
from tapelib.graph.composites.callbacks import CALLBACK, Placeholder
from tapelib.graph.composites.composite import DERIVED
from tapelib.graph.files import limits
from tapelib.graph.files.limits import checked_type, require, within
from tapelib.graph.files.names import CLASSES, DTYPES, pure_functions
from tapelib.graph.ir.body import CONSTANT, Body, type_of
from tapelib.graph.ir.constants import stored
from tapelib.graph.ir.interface import Interface
from tapelib.ops.results.inference import ArrayType
from tapelib.plumbing import nest

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_CLASS_NAMES = {kind: name for name, kind in CLASSES.items()}


class Writer:
    def __init__(self) -> None:
        # The arrays as the graph holds them, and the elements of each that go into the file.
        self.arrays: list[NDArray[Any]] = []
        self.elements: list[NDArray[Any]] = []
        self._layouts: list[Any] = []
        self._bodies: list[Any] = []
        self._variables: list[Any] = []
        self._types: dict[ArrayType, int] = {}
        # By id: the place of an array, a body or a variable in its table.
        self._places: dict[int, int] = {}

    def description(self, body: Body, interface: Interface) -> dict[str, Any]:
        body = _without_captured_tensors(body, interface)
        self._body(body, 0)
        # All variables as they were at one moment, though another thread may be training them.
        with Variable._updating:
            captured = [self._variable(x) for x in interface.captured if isinstance(x, Variable)]
        # A file holds no labels, so there a Series is its array.
        arguments = self._value(nest.unwrapped(interface.arguments), 0)
        results = self._value(nest.unwrapped(interface.results), 0)
        return {
            "types": [[_dtype_name(dtype), shape] for shape, dtype in self._types],
            "arrays": self._layouts,
            "bodies": self._bodies,
            "variables": self._variables,
            "captured": captured,
            "assigned": list(map(self._variable, interface.assigned)),
            "unread": sorted(map(self._variable, interface.unread)),
            "arguments": arguments,
            "results": results,
        }

    def _type(self, like: ArrayType) -> int:
        if like not in self._types:
            self._types[checked_type(like)] = len(self._types)
        return self._types[like]

    def _array(self, array: NDArray[Any]) -> int:
        if id(array) not in self._places:
            like, core = self._type(type_of(array)), stored(array)
            # The order in memory decides in which order sums are rounded.
            axes = list(memory_order(core))
            self._places[id(array)] = len(self.arrays)
            self._layouts.append([like, core.shape, axes])
            self.arrays.append(array)
            self.elements.append(core.transpose(axes))
        return self._places[id(array)]

    def _variable(self, variable: Variable) -> int:
        if id(variable) not in self._places:
            name = None if variable.name is None else str(variable.name)
            value = self._array(np.array(variable._value))
            self._places[id(variable)] = len(self._variables)
            self._variables.append([value, name, bool(variable.trainable)])
        return self._places[id(variable)]

    def _body(self, body: Body, depth: int) -> int:
        if id(body) not in self._places:
            numbers: dict[int, int] = {}
            nodes = []
            for node in body.nodes:
                _refuse_callback(node.op, node.params)
                inputs = [numbers[value] for value in node.inputs]
                params = [self._value(param, depth) for param in node.params]
                types = list(map(self._type, node.types))
                nodes.append([node.op.name, inputs, params, types, node.name, node.device])
                for value in node.outputs:
                    numbers[value] = len(numbers)
            self._places[id(body)] = len(self._bodies)
            self._bodies.append([nodes, [numbers[value] for value in body.outputs]])
        return self._places[id(body)]

    def _value(self, x: Any, depth: int) -> Any:
        kind = type(x)
        if x is None or kind in (bool, int, str):
            return x
        within(depth + 1, limits.DEPTH, "levels of nesting")
        if kind is Body:
            return ["body", self._body(x, depth + 1)]
        if kind is ArrayType:
            return ["type", self._type(x)]
        if kind is Window:
            return ["window", self._type(ArrayType(x.shape, x.dtype)), x.offset, x.strides]
        if kind is slice:
            return ["slice", *[self._value(part, depth + 1) for part in (x.start, x.stop, x.step)]]
        if nest.is_leaf(x):
            return self._leaf(x)

        head, parts = ["list" if isinstance(x, list) else "tuple"], x
        if isinstance(x, tuple) and hasattr(x, "_fields"):
            head, parts = ["namedtuple", kind.__name__], chain(*zip(x._fields, x, strict=True))
        elif isinstance(x, dict):
            head, parts = ["dict"], chain(*x.items())
        elif dataclasses.is_dataclass(x) and not isinstance(x, (tuple, list)):
            head, parts = ["dataclass", kind.__name__], chain(*nest.named_children(x).items())
        return [*head, *[self._value(part, depth + 1) for part in parts]]

    def _leaf(self, x: Any) -> list[Any]:
        kind = type(x)
        if x is ...:
            return ["ellipsis"]
        if kind is Placeholder:
            return ["hole"]
        if kind is float:
            return ["float", struct.pack("<d", x).hex()]
        if kind is complex:
            return ["complex", struct.pack("<dd", x.real, x.imag).hex()]
        if kind is bytes:
            return ["bytes", x.hex()]
        if kind is np.ndarray:
            return ["array", self._array(x)]
        if isinstance(x, np.generic):
            return ["scalar", _dtype_name(x.dtype), little_endian(np.asarray(x)).tobytes().hex()]
        if isinstance(x, np.dtype):
            return ["dtype", _dtype_name(x)]
        if isinstance(x, Op):
            return ["op", x.name]
        if isinstance(x, Variable):
            return ["variable", self._variable(x)]
        if isinstance(x, type) and x in _CLASS_NAMES:
            return ["class", _CLASS_NAMES[x]]
        if callable(x) and kind.__hash__ is not None and x in self._function_names:
            return ["function", self._function_names[x]]
        what = name_of(x) if callable(x) else f"the {kind.__name__} {reprlib.repr(x)}"
        if kind.__module__.startswith("tapelib.scipy."):
            raise InvalidValueError(
                "it calls a solver or sparse matrix of SciPy's, and a file holds no code"
            )
        raise InvalidValueError(
            f"it holds {what}, which a file cannot. If that is an argument of the traced function, "
            "close over it instead"
        )

    @functools.cached_property
    def _function_names(self) -> dict[Any, str]:
        return {function: name for name, function in pure_functions().items()}


def little_endian(array: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(array, array.dtype.newbyteorder("<"), order="C")


def _dtype_name(dtype: np.dtype[Any]) -> str:
    require(dtype in _DTYPE_NAMES, f"it uses the dtype {dtype}, which a file cannot")
    return _DTYPE_NAMES[dtype]


def _refuse_callback(op: Op, params: Params) -> None:
    while op is DERIVED:
        op, params = params[1:3]
    if op is CALLBACK:
        raise InvalidValueError(
            f"it calls back into the Python function {name_of(params[0])}, and a file holds no "
            "code. Write that step with NumPy functions, or keep it outside the graph"
        )


def _without_captured_tensors(body: Body, interface: Interface) -> Body:
    """The body with constants for the parameters that are neither arguments nor variables."""
    parameters = body.parameters
    first = len(parameters) - len(interface.captured)
    kept, constants = list(parameters[:first]), []
    for node, tensor in zip(parameters[first:], interface.captured, strict=True):
        value = tensor._value
        require(not is_hidden(value), "it uses a value of a trace, a vmap or a parallel device")
        value = revealed(value)
        if isinstance(tensor, Variable):
            kept.append(node)
        else:
            value = np.asarray(value)[()] if type(value) in PYTHON_SCALARS else value
            constants.append(node._replace(op=CONSTANT, params=(value,)))
    return Body((*kept, *constants, *body.nodes[len(parameters) :]), body.outputs)
