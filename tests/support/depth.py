"""Cases that take too long for every run. HYPOTHESIS_PROFILE=deep runs them all."""

import os

DEEP = os.environ.get("HYPOTHESIS_PROFILE") == "deep"


def some_of(cases, step):
    return cases if DEEP else cases[::step]
