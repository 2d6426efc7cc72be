"""The Hypothesis profiles: "quick" is seeded, and HYPOTHESIS_PROFILE=deep searches anew."""

import os

import pytest
from hypothesis import HealthCheck, settings

# Test processes that run side by side inherit this, and then do not fight over the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

common = settings(
    deadline=None,
    database=None,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("quick", common, max_examples=150, derandomize=True)
settings.register_profile("deep", common, max_examples=5000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(autouse=True)
def runtime_unused():
    """Once used, the runtime takes part in every op. Most programs run without it, and so do most
    tests, unless TAPELIB_TEST_RUNTIME is set.
    """
    # Not at the top, where it would load NumPy before the number of threads is set.
    from tapelib.core.placement import RUNTIME, runtime

    RUNTIME.clear()
    if os.environ.get("TAPELIB_TEST_RUNTIME"):
        runtime()
