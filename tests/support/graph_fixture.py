"""The programs of the graph files in tests/data, and a way to take such files apart.

`python -m tests.support.graph_fixture NAME PATH` saves the graph that the function NAME gives.
A file in tests/data is never rewritten.
"""

import collections
import dataclasses
import hashlib
import json
import pathlib
import struct
import sys

import numpy as np

import tapelib as tl

VERSION_1 = pathlib.Path(__file__).parents[1] / "data" / "version1.tlg"
VERSION_1_LOOPS = VERSION_1.with_name("version1_loops.tlg")

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Report:
    values: object
    label: str


@tl.custom_gradient
def steep(x):
    """The sine, with three times its slope."""
    return np.sin(x), lambda g: 3 * g * np.cos(x)


def grown(x):
    return tl.while_loop(lambda s: np.sum(s * s) < 50, lambda s: 2 * s, x)


def assorted(x, ramp):
    """Ops with every kind of param. It runs on plain arrays too."""
    y = x * np.ones((2, 3))
    y.T[1:, 0] = x[::-2]
    return [
        y[..., None, np.array([1, 0])][:, 0],
        x[np.argmax(x)],
        np.maximum.accumulate(x).astype(np.float32) * np.float32(0.1),
        np.nanmean(x) * np.broadcast_to(ramp, (1000, 3)),
        x @ np.asfortranarray(np.arange(6.0).reshape(3, 2)),
        np.fft.rfft(x, norm="ortho") * (1 - 2j),
        np.where(x > 1, -np.inf, np.where(x > 0, np.nan, -0.0)),
        np.digitize(x, [0.0, 1.0], right=True),
    ]


def traced():
    weight = tl.Variable([1.0, 2.0, 3.0], name="weight")
    calls = tl.Variable(np.int32(7), trainable=False)

    def program(x, bounds, *, options):
        calls.assign_add(np.int32(1))
        branch = tl.cond(np.sum(x) > bounds.low, lambda: x * weight, lambda: x - bounds.high)
        last, _ = tl.scan(lambda s, row: (s * row + 1, s), x[0], x)
        loss = np.sum(branch) + last + np.sum(steep(x)) + np.sum(grown(x))
        slope = tl.grad(lambda z: np.sum(grown(z)))(x)
        fixed = (None, True, b"\x00", np.float32, np.dtype("int8"))
        report = Report(assorted(x, tl.constant([0.0, 1.0, 2.0])), options["mode"])
        return {"loss": loss, (1, "a"): Pair(slope, fixed), 2: report}

    return tl.function(program).trace(np.ones(3), Pair(0.0, 1.0), options={"mode": "é"})


def looping(x):
    """Python's own control flow, with a slice and a mask of traced length."""
    y = 1 * x
    for i in range(1, len(y)):
        y[i] += y[:i] @ x[:i] if x[i] > 0 else -y[i - 1]
    while y @ y > 1:
        y /= 2
    assert x[0] < 100, "too large"
    return np.sum(y[x > 0] ** 3)


def traced_loops():
    return tl.function(tl.value_and_grad(looping)).trace(np.ones(7))


def taken_apart(content):
    """The description and the data, by docs/graph_files.md."""
    [length] = struct.unpack_from("<Q", content, 12)
    return json.loads(content[28 : 28 + length]), content[28 + length : -32]


def put_together(description, data=b"", version=1):
    text = description if type(description) is bytes else json.dumps(description).encode()
    content = b"\x89TLG\r\n\x1a\n" + struct.pack("<IQQ", version, len(text), len(data))
    return content + text + data + hashlib.sha256(content + text + data).digest()


if __name__ == "__main__":
    globals()[sys.argv[1]]().save(sys.argv[2])
