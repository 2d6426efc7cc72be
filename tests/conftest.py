import functools
import gc

import pytest

from tapelib.core.chain import current


@functools.lru_cache(maxsize=1)
def enter_file(path):
    """Keep the cycle collector off the modules, test items and caches, which last the whole run.

    With them, each full collection takes a third of a second.
    """
    gc.collect()
    gc.freeze()


# As fixtures of every test, these two would add seconds to the run.


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    enter_file(item.path)


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown():
    assert not current().observed(), "the test has left a recorder active"


@pytest.fixture
def no_cycle_collector():
    """With this, whatever is freed was freed by its reference count."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def short_searches():
    """For code that shows how to search. The searches for tapelib's own faults are elsewhere."""
    settings = pytest.importorskip("hypothesis").settings
    settings.register_profile("before", settings())
    settings.register_profile("short", settings(), max_examples=25, derandomize=True)
    settings.load_profile("short")
    yield
    settings.load_profile("before")
