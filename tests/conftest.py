import gc

import pytest

from tapelib.core.chain import current


def pytest_collection_finish():
    """Keep the cycle collector off the modules and the test items, which last as long as the run.

    With them, each full collection takes a third of a second.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_recorder_is_left_active():
    yield
    assert not current().observed()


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
