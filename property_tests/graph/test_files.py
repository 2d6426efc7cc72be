"""A mutated graph file is refused with a ValueError, or is a graph like any other.

The files are loaded in a process of their own, with caps on memory and time, by running this one.
"""

import collections
import contextlib
import json
import os
import pathlib
import random
import signal
import subprocess
import sys
import warnings

import numpy as np
import pytest

import tapelib as tl
from tapelib.errors import InvalidValueError
from tapelib.graph.composites.callbacks import Placeholder, filled
from tapelib.plumbing import nest
from tests.support.graph_fixture import VERSION_1, put_together, taken_apart

ODD = [None, True, -1, 0, 1, 2, 2**31, 2**63, -(10**30), 1.5, "", "os.getcwd", [], {}, [[]]]


def with_bytes_changed(content, draw):
    start = draw.randrange(draw.choice([28, len(content)]))
    stop = draw.choice([start, start + 1, start + 8, len(content)])
    return content[:start] + draw.randbytes(draw.choice([0, 1, 8])) + content[stop:]


def places_in(part):
    for key, child in part.items() if type(part) is dict else enumerate(part):
        yield part, key
        if type(child) in (list, dict):
            yield from places_in(child)


def mutations(content, count, draw):
    """Pairs of a file, and whether its checksum is right."""
    description, data = taken_apart(content)
    places = list(places_in(description))
    of_kind = collections.defaultdict(list)
    for owner, key in places:
        of_kind[type(owner[key]), key].append(json.dumps(owner[key]))
    text = json.dumps(description).encode()
    for _ in range(count):
        for changed in [with_bytes_changed(content, draw) for _ in range(6)]:
            yield changed, changed == content
        if draw.random() < 0.2:
            yield put_together(with_bytes_changed(text, draw), data), True
            yield put_together(text, with_bytes_changed(data, draw)), True
        owner, key = draw.choice(places)
        before, old = owner.copy(), owner[key]
        match draw.randrange(6):
            case 0:
                del owner[key]
            case 1 if type(owner) is list:
                owner.insert(key, old)
            case 2:
                owner[key] = draw.choice(ODD)
            case 3 if type(old) is int:
                owner[key] += draw.choice([-1, 1])
            case _:
                # What stands in a similar place is the likeliest to get past the first checks.
                owner[key] = json.loads(draw.choice(of_kind[type(old), key]))
        yield put_together(description, data), True
        owner.clear()
        owner.extend(before) if type(owner) is list else owner.update(before)


class OutOfTime(BaseException):
    pass


@contextlib.contextmanager
def at_most(seconds):
    """Of this process's own time, so that a busy machine changes nothing."""
    # It repeats, because Python drops an exception that happens to be raised inside a __del__.
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, 0.1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def run_out(*args):
    raise OutOfTime


def outcome(path, is_intact):
    try:
        with at_most(5):
            graph = tl.graph.load(path)
    except InvalidValueError as error:
        assert not isinstance(error.__cause__, (MemoryError, RecursionError)), error
        return "refused"
    assert is_intact
    with at_most(5):
        str(graph)
    arrays = [np.ones(*like) for like in graph.input_types]
    args, kwargs = filled(graph._interface.arguments, arrays)
    try:
        # A valid graph may hold a loop that never ends.
        with at_most(0.2):
            results = graph(*args, **kwargs)
    except (MemoryError, RecursionError):
        raise
    except (Exception, OutOfTime):
        return "raised"
    assert all(np.all(x == 1) for x in arrays)
    pairs = zip(nest.leaves(results), nest.leaves(graph._interface.results), strict=True)
    shapes = [np.shape(y) for y, place in pairs if type(place) is Placeholder]
    assert shapes == [like.shape for like in graph.output_types]
    return "ran"


def main(path, count, seed):
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
    signal.signal(signal.SIGVTALRM, run_out)
    warnings.simplefilter("ignore")
    outcomes = collections.Counter()
    for content, is_intact in mutations(VERSION_1.read_bytes(), count, random.Random(seed)):
        path.write_bytes(content)
        outcomes[outcome(path, is_intact)] += 1
    print(json.dumps(outcomes))


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are those of Linux")
def test_mutated_files_are_refused_or_valid(tmp_path):
    from hypothesis import settings

    count = 2 * settings().max_examples
    seed = 0 if settings().derandomize else random.randrange(2**32)
    root, path = pathlib.Path(__file__).parents[2], tmp_path / "mutant.tlg"
    process = subprocess.run(
        [sys.executable, __file__, str(path), str(count), str(seed)],
        env=os.environ | {"PYTHONPATH": str(root), "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=count,
    )
    assert process.returncode == 0, f"{path} has the file, from seed {seed}.\n{process.stderr}"
    outcomes = json.loads(process.stdout)
    assert outcomes["refused"] > 6 * count and outcomes["ran"] > count / 20


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
