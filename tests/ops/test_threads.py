"""How many threads large work gets, and that each part of it is done once."""

import os

import pytest

from tapelib.ops.kernels import threads
from tests.support.scipy_checks import run_python


def test_each_part_is_done_once(monkeypatch):
    monkeypatch.setattr(threads, "thread_count", lambda: 4)
    done = []
    threads.for_each(done.append, range(200_000))
    assert sorted(done) == list(range(200_000))


def test_an_error_in_any_thread_is_raised(monkeypatch):
    monkeypatch.setattr(threads, "thread_count", lambda: 4)
    with pytest.raises(ZeroDivisionError, match="zero"):
        threads.for_each(lambda number: 1 / (number - 700), range(1000))


@pytest.mark.parametrize(
    ("at_start", "before_the_cluster", "expected"),
    [
        ({}, "pass", 4),
        ({}, "import tapelib", 4),
        ({}, "os.environ['OMP_NUM_THREADS'] = '1'; import tapelib", 1),
        ({"OMP_NUM_THREADS": "1"}, "pass", 1),
    ],
)
def test_the_limit_that_dask_sets_for_its_workers_is_not_the_users(
    at_start, before_the_cluster, expected, monkeypatch
):
    pytest.importorskip("distributed")
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if "OMP_" not in k})
    source = f"""
        import os
        os.sched_getaffinity = lambda pid: range(4)
        {before_the_cluster}
        # What a nanny does before it starts a worker.
        from distributed.nanny import _get_env_variables
        os.environ.update(_get_env_variables("distributed.nanny.pre-spawn-environ"))
        assert os.environ["OMP_NUM_THREADS"] == "1"
        from tapelib.ops.kernels.threads import thread_count
        assert thread_count() == {expected}
    """
    run_python(source, **at_start)
