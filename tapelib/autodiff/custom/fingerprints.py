"""Telling whether two runs of a function were the same computation.

Equal results do not show that: `1 + scale * noise` is 1 for any noise while the scale is zero, and
its derivative is the noise. So each tracked value gets a fingerprint, a hash of its op, the op's
params, its constant operands and the fingerprints of the others. That of a result then stands for
all that led to it, and for nothing else that the function did.
"""

import types
import zlib
from collections.abc import Iterable, Mapping
from itertools import compress
from typing import Any
from weakref import ref

import numpy as np

from tapelib.autodiff.batching.batcher import Batched
from tapelib.autodiff.reverse.fast_tape import FastTape
from tapelib.autodiff.reverse.latecomers import MARKING
from tapelib.core.chain import Chain, Recorder, Tracing
from tapelib.core.dispatch import pack, unpack
from tapelib.core.keys import Key, Keys, lasting
from tapelib.core.op import Op, Params, Values
from tapelib.core.opaque import Opaque, contents
from tapelib.core.operands import is_inexact
from tapelib.core.tensor import Tensor
from tapelib.plumbing.weak import remover

_SMALL_BYTES = 512
_READY = frozenset({Tensor, float, int, np.ndarray})


class Fingerprinting(Recorder):
    """Mixed into a recorder. It follows the values that have been given `prints`."""

    # Numbers for the large constants that are the same objects in each run, by their `id`.
    lasting: Mapping[int, int] = types.MappingProxyType({})
    # True for an accumulator that must meet the ops which a tape has met.
    mirrors_tape = False
    # Every run must meet the same ops.
    keeps_factors = False

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.prints: dict[ref[Key], int] = {}
        self._drop_print = remover(self.prints)
        # A sum, since the backward pass of a loop takes the steps in another order.
        self.total = 0
        # False if a graph went op by op to take a limit, which another run may not have needed.
        self.is_comparable = True

    def record(
        self, outer: Chain, op: Op, keys: Keys, values: Values, params: Params, out: Any
    ) -> None:
        super().record(outer, op, keys, values, params, out)
        prints = self.prints
        for key in keys:
            if key is not None and ref(key) in prints:
                break
        else:
            return
        if not op.several_outputs:
            key = out._key if self._watches(out) else self.adopt(out)
            self.set_print(key, self.print_of_op(op, keys, values, params, key))
            return
        if not any(map(self._watches, out)):
            self.adopt_all(out)
        found = self.print_of_op(op, keys, values, params, out[0]._key)
        details = [self.print_of(detail, None) for detail in op.details]
        for position, y in enumerate(out):
            if is_inexact(y):
                origin = prints.get(op.origins[position]) if op.origins else None
                self.set_print(y._key, hash((found, position, origin, *details)))

    def _watches(self, out: Tensor) -> bool:
        return out._key is not None and self.alone[0] in out._key.watchers

    def set_print(self, key: Key, fingerprint: int) -> None:
        self.prints[ref(lasting(key), self._drop_print)] = fingerprint

    def print_of_op(self, op: Op, keys: Keys, values: Values, params: Params, out: Key) -> int:
        # One run may need to rename or move a value where another does not.
        if "restates" in op.traits or MARKING.get():
            return self.print_of(values[0], keys[0])
        if op.is_indexing:
            # The last param says only whether memory is reused.
            window, index = params = params[:-1]
            # Whether `x += y` is such a write depends on the device and on the views of x.
            is_whole = op.reach == "write" and window is None and index is ...
            if is_whole and getattr(values[0], "shape", ()) == out.shape:
                return self.print_of(values[0], keys[0])
        operands: Iterable[int] = map(self.print_of, values, keys)
        if "holds steps" in op.traits:
            # Among its integers are the tags that tell arrays apart, which are new in each run.
            operands = compress(operands, [getattr(x, "dtype", None) != np.int64 for x in values])
        return hash((op.name, *operands, hashed(params)) if params else (op.name, *operands))

    def print_of(self, value: Any, key: Key | None) -> int:
        if key is not None and (found := self.prints.get(ref(key))) is not None:
            return found
        return self.lasting.get(id(value)) or hashed(value)

    def add_results(self, results: Iterable[Any], step: int = 0) -> None:
        """Add the results of a function, or of one step of a loop, to the `total`."""
        keys = [y._read()._key if type(y) is Tensor else None for y in results]
        self.total += hash((step, *[key and self.prints.get(ref(key)) for key in keys]))

    def differs_from(self, total: int | None) -> bool:
        return self.is_comparable and total is not None and total != self.total


class FingerprintingTape(Fingerprinting, FastTape):
    """An op that takes the tape's short cuts gets the same fingerprint as by `record`."""

    def unary(self, op: Op, x: Any, params: Params) -> Tensor:
        x = x if type(x) is Tensor else _read_once(x)
        out = FastTape.unary(self, op, x, params)
        if (key := out._key) and key.watchers is self.alone and ref(key) not in self.prints:
            self.set_print(key, self.print_of_op(op, (x._key,), (x._value,), params, key))
        return out

    def binary(self, op: Op, x: Any, y: Any) -> Tensor:
        if not (type(x) in _READY and type(y) in _READY):
            x, y = _read_once(x), _read_once(y)
        out = FastTape.binary(self, op, x, y)
        if (key := out._key) and key.watchers is self.alone and ref(key) not in self.prints:
            self.set_print(key, hash((op.name, self._of_operand(x), self._of_operand(y))))
        return out

    def _of_operand(self, x: Any) -> int:
        if type(x) is Tensor:
            return self.print_of(x._value, x._key)
        return hash(x.hex()) if type(x) is float else self.print_of(x, None)


def _read_once(operand: Any) -> Any:
    """Reads of a variable are counted, so the tape and the fingerprint must share one."""
    return pack(*unpack(operand))


def large_ones(values: Iterable[Any]) -> list[Any]:
    return [x for x in values if None in x.shape or x.size * x.dtype.itemsize > _SMALL_BYTES]


def numbered(values: Iterable[Any]) -> dict[int, int]:
    return {id(value): hash(("lasting", number)) for number, value in enumerate(values)}


def hashed(item: Any) -> int:
    """A hash of a constant or a param. By Python's own, -1 equals -2, and NaN differs from NaN."""
    if type(item) is float:
        return hash(item.hex())
    if item is None or type(item) in (int, bool, str, complex, slice):
        return hash(repr(item))
    if isinstance(item, (tuple, list)):
        return hash(tuple(map(hashed, item)))
    if isinstance(item, (np.ndarray, np.generic)):
        array = np.asarray(item, order="C")
        if array.dtype.char in "gG":
            # Extended precision leaves some of its bytes undefined.
            array = array.astype(complex)
        data = array.tobytes() if array.nbytes <= _SMALL_BYTES else zlib.crc32(array.data)
        return hash((data, array.shape))
    if isinstance(item, Opaque):
        if isinstance(item.owner, Tracing):
            return item.owner.fingerprint(item)
        return hashed(item.data if type(item) is Batched else contents(item))
    return hash(item if isinstance(item, np.dtype) else type(item))
