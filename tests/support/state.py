"""Comparing all that two runs of a program have left behind."""

import collections
import random

import numpy as np


def listed(value, path="", seen=None, plain=lambda x: x):
    """By its path, each part's type and value. An object met before is the path where it was."""
    seen = {} if seen is None else seen
    original, value = value, plain(value)
    if isinstance(value, (float, complex)):
        return {path: ("number", value)}
    if isinstance(value, (int, str, type(None), np.generic)):
        return {path: ("exactly", value)}
    if id(original) in seen and type(value) is not tuple:
        return {path: ("the same as", seen[id(original)][0])}
    seen[id(original)] = path, original
    if isinstance(value, np.ndarray) and value.dtype != object:
        return {path: (f"array of {value.dtype} {value.shape}", value.copy())}
    if isinstance(value, np.random.Generator):
        return {path: ("generator", str(value.bit_generator.state))}
    if isinstance(value, random.Random):
        return {path: ("generator", hash(value.getstate()[1]))}
    if isinstance(value, (list, tuple, collections.deque, np.ndarray)):
        parts = dict(enumerate(value))
    elif isinstance(value, set):
        parts = dict(enumerate(sorted(value)))
    else:
        parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    found = {path: (type(value).__name__, None)}
    for name, part in parts.items():
        found |= listed(part, f"{path}/{name!r}", seen, plain)
    return found


def assert_same(found, wanted):
    """Both come from `listed`."""
    kinds = [{(path, kind) for path, (kind, _) in side.items()} for side in (found, wanted)]
    assert kinds[0] == kinds[1], (kinds[0] - kinds[1], kinds[1] - kinds[0])
    for path, (_, value) in wanted.items():
        if isinstance(value, (float, complex, np.ndarray)):
            np.testing.assert_allclose(found[path][1], value, 1e-9, 1e-9, err_msg=path)
        else:
            assert found[path][1] == value, path
