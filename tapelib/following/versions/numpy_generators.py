"""Entering NumPy's generators in the tables, which has to wait until the program imports them."""

import numpy as np

from tapelib.following.calls import prepare
from tapelib.following.tables import METHOD_PREPARERS, PREPARERS
from tapelib.following.versions import draws

_GLOBAL = np.random.random.__self__  # type: ignore[attr-defined]

for _kind in (np.random.Generator, np.random.RandomState):
    METHOD_PREPARERS[_kind] = draws.of_a_generator
    PREPARERS[_kind] = draws.creating
for _source in (np.random.BitGenerator, np.random.SeedSequence):
    METHOD_PREPARERS[_source] = draws.of_a_source
_MAKERS = (np.random.default_rng, np.random.SeedSequence, *np.random.BitGenerator.__subclasses__())
PREPARERS.update(dict.fromkeys(_MAKERS, draws.creating))
# Unlike the other functions of its module, this is no method.
PREPARERS[np.random.seed] = lambda function, args, kwargs: prepare(_GLOBAL.seed, args, kwargs)
