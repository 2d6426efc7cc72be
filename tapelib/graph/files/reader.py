"""Turning the description and the arrays of a file into a graph. See docs/graph_files.md.

Nothing here is trusted. Every table refers only to what has been read before it, so there can be
no cycle, and a value is defined once because it is numbered by its place.
"""

import json
import math
import reprlib
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tapelib.core.operands import PYTHON_SCALARS
from tapelib.core.storage import Window
from tapelib.core.variable import Variable
from tapelib.errors import InvalidValueError
from tapelib.graph.composites.callbacks import Placeholder
from tapelib.graph.files import limits
from tapelib.graph.files.checks import check_interface, check_node
from tapelib.graph.files.limits import checked_type, require, within
from tapelib.graph.files.names import CLASSES, DTYPES, Functions, look_up, stored_op
from tapelib.graph.files.records import data_class, named_tuple
from tapelib.graph.ir.body import CONSTANT, PARAMETER, Body, Node, new_value
from tapelib.graph.ir.interface import Interface
from tapelib.ops.results.inference import ArrayType
from tapelib.plumbing import nest

_LISTS = ("types", "arrays", "bodies", "variables", "captured", "assigned", "unread")
# What costs more to check or to build than its text suggests counts as more bytes of description.
_ELEMENTS_OF_AN_INDEX_PER_BYTE = 16
_BYTES_PER_CLASS = 1024


class _Cost(NamedTuple):
    """Of a body, with all the bodies in it written out."""

    nodes: int
    size: int
    depth: int


def parsed(text: bytes) -> dict[str, Any]:
    # The parser recurses, so the depth is measured first, from the brackets outside of strings.
    others = bytes(set(range(256)) - set(b'"[]{}'))
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(bytes.maketrans(b"{}", b"[]"), others), np.uint8)
    steps = (marks == ord("[")).view(np.int8) - (marks == ord("]")).view(np.int8)
    steps[np.logical_xor.accumulate(marks == ord('"'))] = 0
    # Seven levels are the description's own.
    within(int(steps.cumsum(dtype=np.int32).max(initial=0)) - 7, limits.DEPTH, "levels of nesting")
    description = json.loads(text.decode("ascii"))
    require(
        type(description) is dict
        and description.keys() == {*_LISTS, "arguments", "results"}
        and all(type(description[name]) is list for name in _LISTS),
        "its description does not have the fields of a graph",
    )
    return dict(description)


def _malformed(what: str, x: Any) -> InvalidValueError:
    return InvalidValueError(f"{reprlib.repr(x)} is not {what}")


def _entry(table: Sequence[Any], place: Any) -> Any:
    if type(place) is not int or not 0 <= place < len(table):
        raise _malformed("the number of anything that is defined before it", place)
    return table[place]


def _fields(row: Any, *kinds: Any) -> list[Any]:
    if type(row) is not list or len(row) != len(kinds) or not all(map(isinstance, row, kinds)):
        raise _malformed("a well-formed entry", row)
    return row


def _elements(data: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.kind == "b":
        return np.asarray(np.frombuffer(data, np.uint8) != 0)
    return np.frombuffer(data, dtype.newbyteorder("<")).astype(dtype)


class Reader:
    def __init__(self, description: dict[str, Any]) -> None:
        self._description = description
        self._types = [
            checked_type(ArrayType(tuple(shape), look_up(DTYPES, name, "dtype")))
            for name, shape in (_fields(row, str, list) for row in description["types"])
        ]
        self._arrays: Sequence[NDArray[Any]] = ()
        self._bodies: list[tuple[Body, _Cost]] = []
        self._variables: list[Variable] = []
        self._functions = Functions()
        # The cost of the file so far, and of the body that is being read.
        self._total = self._cost = _Cost(0, 0, 0)
        self._used: set[Body] = set()

    def arrays(self, data: memoryview) -> list[NDArray[Any]]:
        found, start = [], 0
        for row in self._description["arrays"]:
            place, lengths, axes = _fields(row, int, list, list)
            shape, dtype = _entry(self._types, place)
            require(
                all(type(n) is int for n in (*lengths, *axes))
                and len(lengths) == len(shape)
                and all(n in (1, whole) for n, whole in zip(lengths, shape, strict=True))
                and sorted(axes) == list(range(len(shape))),
                "the layout of an array does not fit its shape",
            )
            stop = start + math.prod(lengths) * dtype.itemsize
            require(stop <= len(data), "its arrays need more data than it has")
            array = _elements(data[start:stop], dtype).reshape([lengths[axis] for axis in axes])
            array = array.transpose(sorted(range(len(axes)), key=axes.__getitem__))
            found.append(array if array.shape == shape else np.broadcast_to(array, shape))
            start = stop
        require(start == len(data), "it has more data than its arrays need")
        return found

    def graph(self, arrays: Sequence[NDArray[Any]]) -> tuple[Body, Interface]:
        description, self._arrays = self._description, arrays
        require(description["bodies"], "it has no body")
        for row in description["bodies"]:
            self._bodies.append((self._body(row), self._cost))
        self._read_variables()
        captured, assigned, unread = (
            tuple([_entry(self._variables, place) for place in description[name]])
            for name in ("captured", "assigned", "unread")
        )
        arguments, results = (self._value(description[x], 0) for x in ("arguments", "results"))
        interface = Interface(arguments, results, captured, assigned, frozenset(unread))
        body, _ = self._bodies[-1]
        check_interface(interface, body)
        return body, interface

    def _read_variables(self) -> None:
        taken = set()
        for row in self._description["variables"]:
            place, name, trainable = _fields(row, int, str | None, bool)
            array = _entry(self._arrays, place)
            # A variable copies its value, and must not need more memory than the file has bytes.
            is_whole = tuple(self._description["arrays"][place][1]) == array.shape
            require(place not in taken and (is_whole or not array.size), "variables share elements")
            taken.add(place)
            self._variables.append(Variable(array, trainable, name))

    def _charge(self, nodes: int, size: int, is_counted: bool = False) -> None:
        cost, total = self._cost, self._total
        self._cost = _Cost(cost.nodes + nodes, cost.size + size, cost.depth)
        if not is_counted:
            self._total = total = _Cost(total.nodes + nodes, total.size + size, 0)
            within(total.nodes, limits.NODES, "nodes")
            within(total.size, limits.DESCRIPTION_BYTES, "bytes of description")

    def _reach(self, depth: int) -> None:
        if depth > self._cost.depth:
            within(depth, limits.DEPTH, "levels of nesting")
            self._cost = self._cost._replace(depth=depth)

    def _body(self, row: Any) -> Body:
        rows, outputs = _fields(row, list, list)
        self._cost = _Cost(0, 0, 0)
        self._charge(len(rows), len(json.dumps(row, separators=(",", ":"))))
        nodes: list[Node] = []
        # For each value: its new id, and what `infer` is told about it.
        values: list[tuple[int, Any]] = []
        for entry in rows:
            fields = _fields(entry, str, list, list, list, str, str | None)
            try:
                node = self._node(fields, values)
                is_late = node.op is PARAMETER and nodes and nodes[-1].op is not PARAMETER
                require(not is_late, "parameters must come first")
            except Exception as error:
                name = reprlib.repr(fields[4])
                raise InvalidValueError(f"at the node {name}, {error}") from error
            is_number = node.op is CONSTANT and type(node.params[0]) in PYTHON_SCALARS
            values += zip(node.outputs, node.params if is_number else node.types, strict=True)
            nodes.append(node)
        require(len({node.name for node in nodes}) == len(nodes), "two nodes have the same name")
        return Body(tuple(nodes), tuple([_entry(values, place)[0] for place in outputs]))

    def _node(self, fields: list[Any], values: list[tuple[int, Any]]) -> Node:
        op_name, places, encoded, type_places, name, device = fields
        op = stored_op(op_name)
        inputs = [_entry(values, place) for place in places]
        params = tuple([self._value(x, 0, op is CONSTANT) for x in encoded])
        types = tuple([_entry(self._types, place) for place in type_places])
        outputs = tuple([new_value() for _ in types])
        node = Node(op, tuple([value for value, _ in inputs]), params, outputs, types, name, device)
        check_node(node, [like for _, like in inputs], self._functions)
        return node

    def _value(self, x: Any, depth: int, is_constant: bool = False) -> Any:
        if x is None or type(x) in (bool, int, str):
            return x
        self._reach(depth := depth + 1)
        match x:
            case ["tuple", *parts]:
                return tuple([self._value(part, depth) for part in parts])
            case ["list", *parts]:
                return [self._value(part, depth) for part in parts]
            case ["dict", *parts]:
                return self._items(parts, depth)
            case ["namedtuple" | "dataclass" as tag, str(name), *parts]:
                self._charge(0, _BYTES_PER_CLASS)
                make = named_tuple if tag == "namedtuple" else data_class
                return make(name, self._items(parts, depth))
            case ["slice", _, _, _]:
                bounds = [self._value(part, depth) for part in x[1:]]
                require(all(b is None or np.isscalar(b) for b in bounds), "a slice is malformed")
                return slice(*bounds)
            case ["array", place]:
                array = _entry(self._arrays, place)
                self._charge(0, 0 if is_constant else array.size // _ELEMENTS_OF_AN_INDEX_PER_BYTE)
                return array
            case ["body", place]:
                body, cost = _entry(self._bodies, place)
                self._reach(depth + cost.depth)
                self._charge(cost.nodes, cost.size, is_counted=body not in self._used)
                self._used.add(body)
                return body
        return self._leaf(x)

    def _items(self, parts: list[Any], depth: int) -> dict[Any, Any]:
        decoded = [self._value(part, depth) for part in parts]
        keys = decoded[::2]
        require(all(map(_is_simple, nest.leaves(keys))), "a dict has a key that is not simple")
        items = dict(zip(keys, decoded[1::2], strict=True))
        require(len(items) == len(keys), "a key occurs twice")
        return items

    def _leaf(self, x: Any) -> Any:
        match x:
            case ["float", str(bits)]:
                return struct.unpack("<d", bytes.fromhex(bits))[0]
            case ["complex", str(bits)]:
                return complex(*struct.unpack("<dd", bytes.fromhex(bits)))
            case ["scalar", name, str(bits)]:
                [scalar] = _elements(bytes.fromhex(bits), look_up(DTYPES, name, "dtype"))
                return scalar
            case ["bytes", str(bits)]:
                return bytes.fromhex(bits)
            case ["ellipsis"]:
                return ...
            case ["hole"]:
                return Placeholder()
            case ["type", place]:
                return _entry(self._types, place)
            case ["window", place, int(offset), list(strides)]:
                like = _entry(self._types, place)
                return Window(like.shape, like.dtype, offset, tuple(strides))
            case ["variable", place]:
                return _entry(self._variables, place)
            case ["dtype", name]:
                return look_up(DTYPES, name, "dtype")
            case ["class", name]:
                return look_up(CLASSES, name, "class")
            case ["op", str(name)]:
                return stored_op(name)
            case ["function", str(name)]:
                return self._functions.named(name)
        raise _malformed("a value", x)


def _is_simple(key: Any) -> bool:
    # Longer ints can be chosen to have one hash, which makes building the dict quadratic.
    return key.bit_length() <= 64 if type(key) is int else bool(np.isscalar(key))
