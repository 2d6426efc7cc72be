"""Differentiates the functions of other people's libraries, untouched, and checks the results.

    python -m venv /tmp/libraries
    /tmp/libraries/bin/pip install -e ".[scipy]" $(python audits/libraries.py --packages)
    /tmp/libraries/bin/python audits/libraries.py [library or a pattern of full names ...]

`library_calls.py` finds the calls and `library_checks.py` judges them. Each function that is not
right is printed with the reason, and for a pattern with its traceback too.
"""

import collections
import contextlib
import io
import os
import re
import sys
import tempfile
import warnings

# By the name to import: the package, and its field.
LIBRARIES = {
    "ahrs": ("AHRS==0.4.0", "attitude estimation"),
    "bruges": ("bruges==0.5.4 setuptools==79.0.1", "seismology"),
    "chemicals": ("chemicals==1.5.2", "thermodynamics"),
    "colour": ("colour-science==0.4.7", "colour science"),
    "fluids": ("fluids==1.3.1", "fluid dynamics"),
    "ht": ("ht==1.2.0", "heat transfer"),
    "modern_robotics": ("modern-robotics==1.1.1", "robotics"),
    "numpy_financial": ("numpy-financial==1.1.0", "finance"),
    "pvlib": ("pvlib==0.16.1", "solar energy"),
    "pymap3d": ("pymap3d==3.2.0", "geodesy"),
    "pymeeus": ("PyMeeus==0.5.12", "astronomy"),
    "pytransform3d": ("pytransform3d==3.18.0", "rigid motions"),
    "rockphypy": ("rockphypy==0.0.2", "rock physics"),
    "transforms3d": ("transforms3d==0.4.2", "geometry"),
}
VERDICTS = (
    "right",
    "wrong",
    "differs",
    "refused",
    "other error",
    "too slow",
    "no rule",
    "special case",
    "not checkable",
)


def stay_on_this_machine(event, _):
    if event.startswith(("socket.", "subprocess.", "os.system", "webbrowser.")):
        raise PermissionError("The audit lets no library use the network or start a program.")


def audit(pattern):
    from library_calls import calls_of
    from library_checks import judge

    library, counts = re.match(r"\w+", pattern)[0], collections.Counter()
    with contextlib.redirect_stdout(io.StringIO()):
        calls = calls_of(library, pattern)
    for name, (call, is_example) in sorted(calls.items()):
        with contextlib.redirect_stdout(io.StringIO()):
            verdict, reason = judge(call, show=pattern != library)
        counts.update([verdict, "tried", *["from examples"] * is_example])
        if verdict != "right":
            print(f"{verdict}: {name}: {reason[:400]}", flush=True)
    return counts


def main(patterns):
    os.environ["MPLBACKEND"] = "Agg"
    warnings.simplefilter("ignore")
    sys.addaudithook(stay_on_this_machine)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        rows = {pattern: audit(pattern) for pattern in patterns}
    rows["all"] = total = sum(rows.values(), collections.Counter())
    columns = ("tried", "from examples", *VERDICTS)
    print(f"\n{'':16}", *columns, sep="  ")
    for name, counts in rows.items():
        print(f"{name:16}", *(f"{counts[column]:{len(column)}}" for column in columns), sep="  ")
    judged = sum(total[verdict] for verdict in VERDICTS[:6])
    for count, kind in [(judged, "without"), (judged + total["no rule"], "with")]:
        print(f"{total['right'] / max(count, 1):.1%} of {count} are right, {kind} 'no rule'.")
    return total["wrong"] > 0


if __name__ == "__main__":
    if sys.argv[1:] == ["--packages"]:
        print(*(package for package, _ in LIBRARIES.values()))
    else:
        sys.exit(main(sys.argv[1:] or LIBRARIES))
