"""Skipping the files that need an absent package, and the Hypothesis profiles.

"quick" is seeded, and HYPOTHESIS_PROFILE=deep searches anew.
"""

import importlib.util
import os
import signal

import pytest

# Test processes that run side by side inherit this, and then do not fight over the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# Or each of the fresh interpreters that tests start would compile the whole library again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# A shell starts a background job with Ctrl-C ignored, and the tests that send one would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)

OPTIONAL = """
    dask distributed hypothesis joblib llvmlite matplotlib mpmath pandas pint scipy sklearn xarray
""".split()  # noqa: SIM905
ABSENT = {name for name in OPTIONAL if importlib.util.find_spec(name) is None}


class Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            missing = (getattr(error.__cause__, "name", None) or "").partition(".")[0]
            if missing not in ABSENT:
                raise
        pytest.skip(f"it needs {missing}", allow_module_level=True)


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


if "hypothesis" not in ABSENT:
    from hypothesis import HealthCheck, settings

    common = settings(
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    settings.register_profile("quick", common, max_examples=150, derandomize=True)
    settings.register_profile("deep", common, max_examples=5000)
    settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_sessionstart(session):
    """With TAPELIB_TEST_RUNTIME, as if another thread were in the block of a device."""
    # Not at the top, where it would load NumPy before the number of threads is set.
    from tapelib.core.devices import Lease

    session.lease = Lease() if os.environ.get("TAPELIB_TEST_RUNTIME") else None
