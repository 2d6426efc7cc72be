"""Plants faults in tapelib's own rules, one at a time, and sees whether the tests catch each.

    python audits/planted_faults.py [part of a fault's description]

It works on a temporary copy of the project, with the quick profile of `property_tests/`. To save
time it starts with the tests of the op concerned, and runs them all only if those pass.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from faults import FAULTS

ROOT = Path(__file__).parent.parent
SOME_TESTS_FAILED = 1


class Fault(NamedTuple):
    kind: str
    op: str
    file: str
    right: str
    wrong: str


def first_failure(copy, *selection):
    """The first test that fails, or None."""
    run = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-x",
            "-q",
            "--tb=no",
            "-p",
            "no:cacheprovider",
            *selection,
        ],
        cwd=copy,
        env={**os.environ, "HYPOTHESIS_PROFILE": "quick", "PYTHONPATH": str(copy)},
        capture_output=True,
        text=True,
    )
    if run.returncode not in (0, SOME_TESTS_FAILED):
        raise RuntimeError(f"The tests did not run:\n{run.stdout}{run.stderr}")
    failures = [line for line in run.stdout.splitlines() if line.startswith("FAILED")]
    return failures[0].split("::")[1].split(" - ")[0] if failures else None


def tests_of(*ops):
    return "property_tests/ops/test_op_table.py", "-k", " or ".join(f"[{op}-" for op in ops)


def main(wanted=""):
    faults = [fault for fault in map(Fault._make, FAULTS) if wanted in f"{fault.kind} {fault.op}"]
    missed = 0
    with tempfile.TemporaryDirectory() as directory:
        copy = Path(directory)
        for name in ("tapelib", "tests", "property_tests"):
            shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("pyproject.toml", "conftest.py"):
            shutil.copy(ROOT / name, copy)
        if failure := first_failure(copy, *tests_of(*{fault.op for fault in faults})):
            sys.exit(f"{failure} fails without any fault")
        for fault in faults:
            path = copy / "tapelib" / fault.file
            source = path.read_text(encoding="utf-8")
            if source.count(fault.right) != 1:
                sys.exit(f"{fault.file} does not hold {fault.right!r} exactly once")
            path.write_text(source.replace(fault.right, fault.wrong), encoding="utf-8")
            caught = first_failure(copy, *tests_of(fault.op)) or first_failure(
                copy, "property_tests"
            )
            path.write_text(source, encoding="utf-8")
            # Bytecode is matched to its source by the second and the size, which may not differ.
            shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)
            missed += not caught
            print(f"{fault.kind:14} {fault.op:24} {caught or 'MISSED'}", flush=True)
    print(f"{len(faults) - missed} of {len(faults)} caught")
    return missed


if __name__ == "__main__":
    sys.exit(bool(main(*sys.argv[1:])))
