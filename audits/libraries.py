"""Differentiates the functions of other people's libraries, untouched, and checks the results.

    python -m venv /tmp/libraries
    /tmp/libraries/bin/pip install -e ".[scipy]" $(python audits/libraries.py --packages)
    /tmp/libraries/bin/python audits/libraries.py [library or a pattern of full names ...]

`library_calls.py` finds the calls and `library_checks.py` judges them. Each function that is not
right is printed with the reason, and for a pattern with its traceback too. The verdicts:

    right          the value is the plain call's, and both modes agree with finite differences
    wrong          one of them does not
    differs        the same, for a known reason: one in `EXAMINED`, or a complex power of a float
    special case   the same, but all is right at a point nearby: the call sits on an `if x == 0`
    refused        an error of tapelib's, such as for a cache that hashes its argument
    no rule        an error that names a compiled routine or a solver, which has no rule
    not checkable  the value is right, but the function is flat there, or has a kink or noise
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
# All of these count in the share that is right.
JUDGED = ("right", "wrong", "differs", "special case", "refused", "other error", "too slow")
VERDICTS = (*JUDGED, "no rule", "not checkable")

# Disagreements that no derivative rule can mend, with model-labelled reasons.
OUT_OF_RANGE = "an intermediate derivative is out of range at the generic arguments"
EXAMINED = {
    "bruges.filters.wavelets.ormsby_fft": "np.interp gets unsorted points, and means nothing",
    "chemicals.iapws.iapws97_region3_l": OUT_OF_RANGE,
    "chemicals.iapws.iapws97_region3_s": OUT_OF_RANGE,
    "chemicals.rachford_rice.Rachford_Rice_solution_binary_dd": "it needs twice the precision",
    "colour.temperature.planck1900.CCT_to_uv_Planck1900": OUT_OF_RANGE,
    "fluids.drag.time_v_terminal_Stokes": "it subtracts numbers that agree to 14 digits",
    "pvlib.irradiance.ghi_from_poa_driesse_2024": "it bisects to a tolerance of 0.01",
    "pymeeus.Minor.Minor.geocentric_position": "it bisects, and so is flat between tiny steps",
    "pymeeus.Minor.Minor.heliocentric_ecliptical_position": "it bisects too",
    "rockphypy.QI.QI.screening": "NaN, from a root of zero at the end of its grid",
}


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
        if verdict in ("wrong", "special case") and name in EXAMINED:
            verdict, reason = "differs", f"{EXAMINED[name]}: {reason}"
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
    judged = sum(total[verdict] for verdict in JUDGED)
    for count, kind in [(judged, "without"), (judged + total["no rule"], "with")]:
        print(f"{total['right'] / max(count, 1):.1%} of {count} are right, {kind} 'no rule'.")
    return total["wrong"] > 0


if __name__ == "__main__":
    if sys.argv[1:] == ["--packages"]:
        print(*(package for package, _ in LIBRARIES.values()))
    else:
        sys.exit(main(sys.argv[1:] or LIBRARIES))
