import gc

import pytest


@pytest.fixture
def only_new_garbage():
    """A full collection would otherwise search all that the tests before have left."""
    gc.freeze()
    yield
    gc.unfreeze()
