"""Finding a call for each function of a library, without asking tapelib anything.

A function that the library's docstrings call gets the first such call that has a float in it. Any
other public function gets the first of a fixed series of generic arguments that gives floats.
"""

import contextlib
import copy
import doctest
import importlib
import inspect
import itertools
import pkgutil
import random
import re
import signal
import sys
import types
from dataclasses import dataclass

import numpy as np

# Parts that draw, read files, fetch data, or repeat the library for another package.
LEFT_OUT = re.compile(
    r"plot|visuali|editor|example|tests?\b|\bio\b|iotools|dataset|numba|vectorized|units$"
    r"|__main__|conftest|urdf|mesh_loader|design_climate|\butilities\b"
)
EXAMPLE = "<example>"


class TooSlow(BaseException):
    """No `Exception`, which the libraries would catch."""


@contextlib.contextmanager
def time_limit(seconds):
    def stop(*_):
        raise TooSlow

    signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


@dataclass
class Call:
    """An argument can be a call too: that of the class which made it."""

    function: object
    args: list
    kwargs: dict


def is_input(x):
    if type(x) is np.ndarray:
        return x.dtype.kind in "fc" and x.size > 0 and np.isfinite(x).all()
    return isinstance(x, (float, complex)) and np.isfinite(x)


def rebuilt(x, replace, run=False):
    """`x` with `replace(input)` for each float or array of them, and with its calls made."""
    if type(x) is Call:
        args, kwargs = rebuilt(x.args, replace, run), rebuilt(x.kwargs, replace, run)
        return x.function(*args, **kwargs) if run else Call(x.function, args, kwargs)
    if type(x) in (list, tuple):
        return type(x)([rebuilt(item, replace, run) for item in x])
    if type(x) is dict:
        return {name: rebuilt(item, replace, run) for name, item in x.items()}
    return replace(x) if is_input(x) else x


def inputs_of(call):
    found = []
    rebuilt(call, found.append)
    return found


def prepared(call):
    """A function of the call's inputs, for one use: the library may change the other arguments."""
    call = copy.deepcopy(call)

    def run(inputs):
        remaining = iter(inputs)
        return outputs_of(rebuilt(call, lambda _: next(remaining), run=True))

    return run


def outputs_of(result, depth=0):
    """The numbers in a result, and in the attributes of an object."""
    if isinstance(result, (int, float, complex)):
        return [result]
    if hasattr(result, "to_numpy"):
        result = result.to_numpy()
    if hasattr(result, "dtype") and hasattr(result, "shape"):
        if result.dtype != object:
            return [result] if result.dtype.kind in "biufc" else []
        result = list(result.flat)
    if depth > 3 or isinstance(result, (type, types.FunctionType, types.MethodType)):
        return []
    if not isinstance(result, (list, tuple)):
        result = (result if isinstance(result, dict) else getattr(result, "__dict__", {})).values()
    return [y for part in result for y in outputs_of(part, depth + 1)]


def is_numerical(call):
    """Whether the plain call takes floats, and gives some that are finite, within a second."""
    inputs = inputs_of(call)
    if not inputs or sum(map(np.size, inputs)) > 100_000:
        return False
    try:
        with time_limit(1):
            outputs = prepared(call)(copy.deepcopy(inputs))
    except (Exception, SystemExit, TooSlow):
        return False
    floats = [y for y in map(np.asarray, outputs) if y.dtype.kind in "fc" and y.size]
    return any(np.isfinite(y).all() for y in floats)


def modules_of(library):
    package = importlib.import_module(library)
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", ()), f"{library}."):
        if not LEFT_OUT.search(found.name):
            with contextlib.suppress(Exception):
                yield from modules_of(found.name)


def functions_of(module):
    """By full name, the public functions, classes and methods that it defines."""
    for name, value in list(vars(module).items()):
        is_left_out = name.startswith("_") or "MonteCarlo" in name
        if is_left_out or getattr(value, "__module__", None) != module.__name__:
            continue
        if inspect.isfunction(value) or inspect.isclass(value):
            yield f"{module.__name__}.{value.__qualname__.replace('<lambda>', name)}", value
        for method in vars(value).values() if inspect.isclass(value) else ():
            method = method.__func__ if isinstance(method, staticmethod) else method
            if inspect.isfunction(method) and not re.match("_[^_]|__init__", method.__name__):
                yield f"{module.__name__}.{method.__qualname__}", method


def calls_in_examples(text, names, by_code):
    """The calls that a docstring's examples make themselves, each after its function's name."""
    calls, made = [], {}

    def described(x):
        if type(x) in (list, tuple):
            return type(x)(map(described, x))
        return made[id(x)][1] if id(x) in made else copy.deepcopy(x)

    def watch(frame, event, _):
        if event != "call" or frame.f_code not in by_code:
            return
        if frame.f_back.f_code.co_filename != EXAMPLE:
            return
        name, function = by_code[frame.f_code]
        spec, values = inspect.getargvalues(frame), frame.f_locals
        count = frame.f_code.co_argcount
        args = [*map(values.get, spec.args[:count]), *values.get(spec.varargs, ())]
        kwargs = {key: values[key] for key in spec.args[count:]} | values.get(spec.keywords, {})
        instance = args.pop(0) if inspect.isclass(function) else None
        if instance is None or type(instance) is function:
            with contextlib.suppress(Exception):
                call = Call(function, described(args), {k: described(x) for k, x in kwargs.items()})
                calls.append((name, call))
                if instance is not None and inputs_of(call):
                    made[id(instance)] = instance, call

    for example in doctest.DocTestParser().get_examples(text):
        with contextlib.suppress(Exception, SystemExit, TooSlow), time_limit(3):
            code = compile(example.source, EXAMPLE, "exec")
            sys.setprofile(watch)
            try:
                exec(code, names)
            finally:
                sys.setprofile(None)
    return calls


def _rotation(draw):
    q = np.linalg.qr(draw.normal(size=(3, 3)))[0]
    return q * np.linalg.det(q)


def _rigid_motion(draw):
    return np.block([[_rotation(draw), draw.normal(size=(3, 1))], [np.eye(4)[3]]])


def _unit(draw, size):
    vector = draw.uniform(0.2, 1, size)
    return vector / np.linalg.norm(vector)


KINDS = [
    lambda draw: draw.uniform(0.2, 0.8),
    lambda draw: _unit(draw, 3),
    lambda draw: _unit(draw, 4),
    _rotation,
    _rigid_motion,
    lambda draw: np.sort(draw.uniform(1, 2, 6)),
    lambda draw: draw.uniform(20, 40),
    lambda draw: draw.uniform(1, 2, (5, 3)),
    lambda draw: _unit(draw, 7),
    lambda draw: _unit(draw, 8),
    lambda draw: 2,
]


def _responds(call):
    """Whether the results depend on the inputs, as the direction of a scalar would not."""
    inputs = inputs_of(call)
    with contextlib.suppress(Exception, TooSlow), time_limit(3):
        before, after = (prepared(call)([x * f for x in inputs]) for f in (1, 1 + 1e-7))
        return not all(map(np.array_equal, before, after))
    return False


def generic_call(function):
    """First with all arguments of one kind, and then with random mixtures of two."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    needed = [p for p in parameters if p.default is p.empty and "VAR" not in p.kind.name]
    # A setter would leave its argument behind in the library.
    if not needed or needed[0].name == "self" or re.search("^set_|_enable$", function.__name__):
        return None
    choose, draw = random.Random(0), np.random.default_rng(0)
    alike = ([kind] * len(needed) for kind in KINDS)
    mixed = (choose.choices(choose.sample(KINDS, 2), k=len(needed)) for _ in range(40))
    for kinds in itertools.chain(alike, mixed if len(needed) > 1 else ()):
        values = list(zip(needed, [kind(draw) for kind in kinds], strict=True))
        args = [x for p, x in values if p.kind is not p.KEYWORD_ONLY]
        call = Call(function, args, {p.name: x for p, x in values if p.kind is p.KEYWORD_ONLY})
        if is_numerical(call) and _responds(call):
            return call
    return None


def calls_of(library, wanted=""):
    """By a function's name: its call, and whether that is from an example."""
    modules = list(modules_of(library))
    functions = {name: f for module in modules for name, f in functions_of(module)}
    by_code = {}
    for name, function in functions.items():
        start = vars(function).get("__init__") if inspect.isclass(function) else function
        if inspect.isfunction(start) and not hasattr(start, "__wrapped__"):
            by_code[start.__code__] = name, function
    found = {}
    for function in functions.values():
        names = {"np": np, **vars(sys.modules[library]), **vars(sys.modules[function.__module__])}
        with contextlib.suppress(ValueError):  # The docstring is malformed.
            for name, call in calls_in_examples(function.__doc__ or "", names, by_code):
                if name not in found and re.search(wanted, name) and is_numerical(call):
                    found[name] = call, True
    for name, function in functions.items():
        if name not in found and re.search(wanted, name) and (call := generic_call(function)):
            found[name] = call, False
    return found
