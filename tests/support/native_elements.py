"""Running the native back end's element functions on arrays, and measuring their errors."""

import ctypes

import numpy as np

from tapelib.native.llvm import machine
from tapelib.native.llvm.code import Code
from tapelib.native.llvm.value import I64, POINTER
from tapelib.native.math.elements import ELEMENTS


def processor_without(*prefixes):
    name, features = machine.processor()
    return machine.Processor(name, frozenset(f for f in features if not f.startswith(prefixes)))


# Each takes other paths through the functions, if this processor has what they lack.
PROCESSORS = {
    "this one": machine.processor(),
    "no AVX-512": processor_without("avx512", "avx10"),
    "no FMA": processor_without("avx512", "avx10", "avx2", "avxvnni", "fma"),
}


def compiled(cases):
    """A function of arrays for each `(name, dtypes, lanes)`, all from one module."""
    module, results = machine.new_module(), []
    for number, (name, dtypes, lanes) in enumerate(cases):
        code = Code(module)
        size, out = code.parameter(I64), code.parameter(POINTER)
        places = [(code.parameter(POINTER), dtype) for dtype in dtypes]
        with code.loop(0, size, lanes) as i:
            operands = [code.load(place.at(i, dtype), dtype, lanes) for place, dtype in places]
            result = ELEMENTS[name].function(*operands)
            code.store(out.at(i, result.dtype), result)
        code.finish(exported=f"case{number}")
        results.append(result.dtype)
    machine_code = machine.MachineCode(module)

    def function(number, dtypes, lanes):
        def run(*arrays):
            size = len(arrays[0])
            padded = [
                np.concatenate([x, x[:1].repeat(lanes)]).astype(dtype)
                for x, dtype in zip(arrays, dtypes, strict=True)
            ]
            out = np.empty(size + lanes, results[number])
            prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * (2 + len(arrays)))
            address = machine_code.address(f"case{number}")
            prototype(address)(size, *[x.ctypes.data for x in (out, *padded)])
            return out[:size]

        return run

    return {case: function(number, *case[1:]) for number, case in enumerate(cases)}


def ulps(found, exact):
    """The errors in units of the last place. A wrong NaN, infinity or sign counts as inf."""
    with np.errstate(all="ignore"):
        rounded, info = exact.astype(found.dtype), np.finfo(found.dtype)
        unit = np.spacing(np.minimum(abs(rounded), np.nextafter(info.max, 0)))
        errors = np.nan_to_num(abs(found - exact) / unit, nan=np.inf, posinf=np.inf)
    errors[np.signbit(found) != np.signbit(exact)] = np.inf
    return np.where(
        (found == rounded) & np.isinf(found) | np.isnan(found) & np.isnan(exact), 0, errors
    )


def arguments(rng, dtype, size):
    """Floats of every size, and many where an algorithm changes its course or may cancel."""
    info = np.finfo(dtype)
    signs = rng.choice([-1, 1], size)
    edges = np.log(np.array([info.max, info.tiny, info.smallest_subnormal], np.longdouble))
    groups = [
        np.frombuffer(rng.bytes(size * dtype.itemsize), dtype),
        rng.uniform(-1.2, 1.2, size),
        rng.uniform(-6, 6, size),
        rng.uniform(-30, 30, size),
        rng.uniform(-1.5, 1.5, size) * info.maxexp,
        signs * 2 ** rng.uniform(-60, 60, size),
        signs * (1 + rng.normal(size=size) * 2 ** rng.uniform(-info.nmant, 0, size)),
        signs * (rng.choice(edges, size) + rng.uniform(-1, 1, size)),
        np.rint(2 ** rng.uniform(0, 44, size)) * np.arccos(np.longdouble(0)),
        signs * rng.random(size) * 4 * info.tiny,
        signs * rng.choice([0, info.smallest_subnormal, 1, 2, info.max, np.inf, np.nan], size),
    ]
    with np.errstate(invalid="ignore"):
        # Multiplying makes a signalling NaN quiet.
        return np.concatenate([group.astype(dtype) for group in groups]) * 1


def _logistic(x):
    return 1 / (1 + np.exp(-x))


def _logit(x):
    return np.where(x < 0.25, np.log(x / (1 - x)), 2 * np.arctanh(2 * x - 1))


# For each function, in a wider dtype: what it should give, and the most ulps it may be off by.
REFERENCES = {
    **{
        name: (getattr(np, name), bound)
        for bound, names in [
            (1, "power"),
            (1.5, "exp exp2 log hypot"),
            (2, "expm1 cosh log1p log2 log10"),
            (2.5, "sin cos sinh arcsinh arccosh arctanh"),
            (4, "tanh tan arctan arctan2 arcsin arccos"),
        ]
        for name in names.split()
    },
    "_logistic": (_logistic, 3),
    "scipy.special.logit": (_logit, 3),
    "scipy.special.log_expit": (lambda x: -np.logaddexp(0, -x), 3),
}


def operands_for(name, rng, dtype, size):
    x = arguments(rng, dtype, size)
    if name == "_logistic":
        # Like the eager op, it gives 0 where exp(-x) overflows.
        return [x[~(x < 1 - np.log(np.finfo(dtype).max))]]
    if name not in ("power", "hypot", "arctan2"):
        return [x]
    with np.errstate(all="ignore"):
        if name == "power":
            related = rng.uniform(-1.1, 1.1, x.size) * np.finfo(dtype).maxexp / np.log2(abs(x))
        else:
            related = x * rng.normal(size=x.size)
        others = np.concatenate([related, np.rint(related), rng.permutation(x)]).astype(dtype)
    return [np.tile(x, 3), others]


def exact(name, operands):
    wider = np.float64 if operands[0].dtype == np.float32 else np.longdouble
    with np.errstate(all="ignore"):
        return REFERENCES[name][0](*[x.astype(wider) for x in operands])
