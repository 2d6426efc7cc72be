"""The Hypothesis profiles: "quick" is seeded, and HYPOTHESIS_PROFILE=deep searches anew."""

import os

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
