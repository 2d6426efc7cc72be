"""The native back end's element functions give what the ops' own kernels give."""

import gc
import itertools
import weakref

import numpy as np
import pytest
import scipy.special

import tapelib.scipy.special  # noqa: F401
from tapelib.core.overrides import OPS
from tapelib.native.llvm import machine
from tapelib.native.llvm.code import Code
from tapelib.native.llvm.value import BOOL, F32, F64
from tapelib.native.math.elements import ELEMENTS, Element
from tapelib.ops.declaring.registry import op_named
from tests.support import native_elements as elements
from tests.support.depth import DEEP

UFUNCS = {op.name: ufunc for ufunc, op in OPS.items() if isinstance(ufunc, np.ufunc)}
COUNTS = {"select": 3, "_clip_between": 3, "times": 2, "over": 2, "_share_of_maximum": 2}
COUNTS |= {"times_ratio": 3}
# Of two zeros, NumPy gives one or the other, depending on the processor.
EITHER_ZERO = {"maximum", "minimum", "fmax", "fmin", "_clip_between"}
APPROXIMATE = {*elements.REFERENCES, "float_power", "cbrt", "logaddexp", "logaddexp2"}
APPROXIMATE |= {"_sine_for_slopes", "_cosine_for_slopes", "rad2deg", "degrees"}


def kernel(name):
    return getattr(scipy.special, name[14:]) if "." in name else op_named(name).kernel


def is_scipys_own(name):
    return ELEMENTS[name].cost >= 500


def loop(name, dtype):
    """The dtypes of the operands that the element function gets for arrays of `dtype`."""
    if name in UFUNCS:
        ufunc = UFUNCS[name]
        return ufunc.resolve_dtypes((dtype,) * ufunc.nin + (None,))[:-1]
    count = kernel(name).nin if "." in name else COUNTS.get(name, 1)
    return (BOOL, dtype, dtype) if name == "select" else (dtype,) * count


def special_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        info = np.finfo(dtype)
        sizes = [0, info.smallest_subnormal, info.tiny, 0.1, 0.5, 1, 2, 2.5, 3, 1e6, info.max]
        return np.array([*sizes, *np.negative(sizes, dtype=dtype), np.inf, -np.inf, np.nan], dtype)
    info = np.iinfo(dtype)
    numbers = [0, 1, 2, 7, -1, -2, -7, info.bits - 1, info.bits, info.min, info.max]
    return np.array([n for n in numbers if n >= info.min], dtype)


def operands(name, dtypes):
    rng = np.random.default_rng(0)
    ordinary = [np.rint(rng.normal(0, 50, 200)).astype(int) for _ in dtypes]
    ordinary = [
        (x / 17 if d.kind == "f" else x).astype(d) for x, d in zip(ordinary, dtypes, strict=True)
    ]
    if is_scipys_own(name):
        # Some of them take very long at the extremes.
        return ordinary
    grids = np.meshgrid(*map(special_values, dtypes))
    return [np.concatenate([g.ravel(), x]) for g, x in zip(grids, ordinary, strict=True)]


def assert_like_kernel(name, dtypes, run):
    arrays = operands(name, dtypes)
    with np.errstate(all="ignore"):
        found, expected = run(*arrays), kernel(name)(*arrays)
    message = f"{name} of {dtypes}"
    assert found.dtype == expected.dtype, message
    if name in APPROXIMATE or "." in name:
        info = np.finfo(found.dtype)
        # Logarithms of sums cancel, and SciPy's erfc loses digits far out.
        floor = info.eps if name.startswith("logadd") else 2 * info.smallest_subnormal
        ulps = 40 if name.endswith(("erfc", "ndtr")) else 5
        np.testing.assert_allclose(found, expected, ulps * info.eps, floor, err_msg=message)
    else:
        np.testing.assert_array_equal(found, expected, message)
    if found.dtype.kind == "f" and name not in EITHER_ZERO and "." not in name:
        zero = expected == 0
        np.testing.assert_array_equal(np.signbit(found[zero]), np.signbit(expected[zero]), message)


@pytest.mark.parametrize(
    ("dtype", "vectors"),
    [*itertools.product(["f8", "f4", "i8", "i1", "u4", "?"], [False, True])]
    if DEEP
    else [("f8", False), ("f4", True), ("i8", False), ("u1", True), ("?", True)],
)
def test_every_element_is_like_its_kernel(dtype, vectors):
    dtype = np.dtype(dtype)
    lanes = machine.processor().vector_bytes // max(dtype.itemsize, 4) if vectors else 1
    names = [name for name, element in ELEMENTS.items() if dtype.kind in element.kinds]
    # The parts of complex functions have tests of their own.
    names = [name for name in names if not name.endswith((".real", ".imag"))]
    if not DEEP:
        # The many functions that are SciPy's own are all called in one way.
        names = [name for name in names if not is_scipys_own(name) or name.endswith("beta")]
    cases = [(name, loop(name, dtype), lanes) for name in names]
    for (name, dtypes, _), run in elements.compiled(cases).items():
        assert_like_kernel(name, dtypes, run)


@pytest.mark.skipif(np.finfo(np.longdouble).nmant < 60, reason="there is no wider float")
@pytest.mark.parametrize(
    ("processor", "lanes"), [*zip(elements.PROCESSORS, [4, 4, 2], strict=True)]
)
def test_vector_functions_are_within_a_few_ulps(processor, lanes, monkeypatch):
    cpu, rng = elements.PROCESSORS[processor], np.random.default_rng(0)
    monkeypatch.setattr(machine, "processor", lambda: cpu)
    names = elements.REFERENCES if DEEP or processor == "this one" else ["exp", "log", "sin"]
    cases = [(name, loop(name, d), lanes) for name in names for d in (F32, F64)]
    for (name, dtypes, _), run in elements.compiled(cases).items():
        assert_like_kernel(name, dtypes, run)
        arrays = elements.operands_for(name, rng, dtypes[0], 300)
        errors = elements.ulps(run(*arrays), elements.exact(name, arrays))
        worst = [x[errors.argmax()] for x in arrays]
        assert errors.max() <= elements.REFERENCES[name][1], (name, worst)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_powers_and_logarithms_that_are_floats_come_out_exactly(dtype):
    cases = [(name, loop(name, dtype), 4) for name in ("power", "log10", "log2", "exp2")]
    power, log10, log2, exp2 = elements.compiled(cases).values()
    info = np.finfo(dtype)
    pairs = itertools.product(range(-300, 300), range(35))
    x, y, z = np.array([(a, b, a**b) for a, b in pairs if abs(a**b) < 2**info.nmant]).T
    np.testing.assert_array_equal(power(x, y), z)
    np.testing.assert_array_equal(log10(10 ** np.arange(19)), np.arange(19))
    n = np.arange(info.minexp - info.nmant, info.maxexp)
    np.testing.assert_array_equal(exp2(n), np.ldexp(1.0, n))
    np.testing.assert_array_equal(log2(np.ldexp(1.0, n)), n)


@pytest.mark.parametrize("name", ["times", "over"])
def test_zero_wins_with_a_constant_operand(name, monkeypatch):
    function, x = ELEMENTS[name].function, special_values(F64)
    for number, lanes in [(0.0, 1), (-2.5, 4), (np.inf, 4), (np.nan, 1)]:
        fixed = Element(lambda x, y=number: function(*x.code.alike(x, y)))
        monkeypatch.setitem(ELEMENTS, name, fixed)
        (run,) = elements.compiled([(name, (F64,), lanes)]).values()
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(run(x), kernel(name)(x, np.full_like(x, number)))


def test_a_huge_angle_leaves_its_neighbours_alone():
    x = np.linspace(-9, 9, 400)
    for run in elements.compiled([(name, (F64,), 4) for name in ("sin", "cos", "tan")]).values():
        beside_huge = run(np.where(np.arange(400) % 2, 1e300, x))
        np.testing.assert_array_equal(beside_huge[::2], run(x)[::2])


@pytest.mark.parametrize(("value", "slope"), [("sin", "_cosine_for_slopes"), ("tanh", "cosh")])
def test_a_function_shares_its_work_with_its_slope_but_not_out_of_a_loop(value, slope):
    code = Code(machine.new_module())
    x = code.parameter(F64, 4)

    def lines_for(name):
        before = len(code._lines)
        return ELEMENTS[name].function(x), len(code._lines) - before

    with code.loop(0, 3):
        (_, first), (_, second) = lines_for(value), lines_for(slope)
    result, alone = lines_for(slope)
    assert second < first / 2 < alone
    code.finish(result, "both")
    # LLVM refuses a register that is used where it may not have been set.
    machine.MachineCode(code.module)


@pytest.mark.usefixtures("only_new_garbage")
def test_machine_code_can_be_collected_as_part_of_a_cycle():
    cycle = [elements.compiled([("exp", (F64,), 4)])]
    cycle.append(cycle)
    reference = weakref.ref(cycle[0]["exp", (F64,), 4])
    del cycle
    gc.collect()
    assert reference() is None
