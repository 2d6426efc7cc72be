import gc

import pytest

from tapelib.core.chain import current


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
