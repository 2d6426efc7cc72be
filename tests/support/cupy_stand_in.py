"""A stand-in for CuPy with two cards, made of NumPy, so that the GPU device is tested everywhere.

It has only the part of CuPy's interface that tapelib uses, as `test_cupy_stand_in.py` checks. It
imitates what CuPy's source does otherwise than NumPy, and where that leaves a result open it picks
one that is not NumPy's.
"""

import contextlib
import functools
import itertools
import threading
import types

import numpy as np
import scipy.special

CARDS = 2


class _Thread(threading.local):
    card, stream, linalg = 0, None, "ignore"


_THREAD = _Thread()


@contextlib.contextmanager
def _setting(name, value):
    before = getattr(_THREAD, name)
    setattr(_THREAD, name, value)
    try:
        yield
    finally:
        setattr(_THREAD, name, before)


class _NullStream:
    def __enter__(self):
        _THREAD.stream = (self, _THREAD.stream)

    def __exit__(self, *error):
        _THREAD.stream = _THREAD.stream[1]

    def synchronize(self):
        pass


class _Pointer:
    def __init__(self, array, offset=0):
        self.array, self.offset = array, offset

    def __add__(self, offset):
        return _Pointer(self.array, self.offset + offset)


def _new(values, card=None):
    """A result in C order, 0-d for a scalar. With a `card`, a view of memory that is on it."""
    array = object.__new__(ndarray)
    array._values = np.array(values, order="C") if card is None else values
    array._card = _THREAD.card if card is None else card
    assert array.dtype.char not in "gGO", f"CuPy has no {array.dtype}"
    return array


def _operand(x):
    """Assertions are for what would go wrong on a card without any error."""
    assert _THREAD.stream, "a kernel was launched on whichever stream the user had made current"
    if type(x) is ndarray:
        assert x._card == _THREAD.card, "an array is not on the current card"
        return x._values
    if isinstance(x, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return type(x)(map(_operand, x)) if type(x) in (list, tuple) else x


def _kernel(function, *keywords):
    def launch(*args, **options):
        if not set(options) <= set(keywords):
            raise TypeError(f"Wrong arguments {options}")
        with np.errstate(all="ignore"):
            found = function(*map(_operand, args), **options)
        return tuple(map(_new, found)) if isinstance(found, tuple) else _new(found)

    launch.keywords = keywords
    return launch


def _view(name):
    return lambda self, *args: _new(getattr(self._values, name)(*args), self._card)


def _argmax(x, axis, keepdims=False):
    return np.argmax(np.where(x != x, -np.inf, x), axis, keepdims=keepdims)


def _argsort(x, axis=-1, kind=None):
    if kind not in (None, "stable"):
        raise ValueError("kind can only be None or 'stable'")
    return np.argsort(np.where(x != x, 0, x), axis, kind="stable")


class ndarray:
    # Set here, NumPy's scalars leave operators to this class, and its arrays fail.
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, shape, dtype, memptr, strides):
        values = memptr.array._values
        start = values.__array_interface__["data"][0] + memptr.offset
        layout = {"shape": shape, "typestr": np.dtype(dtype).str, "strides": strides}
        interface = {**layout, "data": (start, False), "version": 3}
        self._values = np.asarray(types.SimpleNamespace(__array_interface__=interface, keep=values))
        self._card = memptr.array._card

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def get(self, order="C"):
        return np.array(self._values, order=order)

    def __bool__(self):
        return bool(_operand(self))

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[row] for row in range(len(self)))

    def _located(self, index):
        """The index for NumPy, with its integer arrays wrapped around, and whether it is basic."""
        parts = list(index) if isinstance(index, tuple) else [index]
        if not any(type(part) is ndarray for part in parts):
            # With an ellipsis even one element is a view.
            return (*parts, *[...] * (... not in parts)), True
        are_flags = [type(part) is ndarray and part.dtype == bool for part in parts]
        assert not any(part.ndim for part in itertools.compress(parts, are_flags))
        counts = [not (x is None or x is ... or f) for x, f in zip(parts, are_flags, strict=True)]
        axis = 0
        for place, (part, count) in enumerate(zip(parts, counts, strict=True)):
            if type(part) is ndarray:
                parts[place] = (
                    _operand(part) % max(1, self.shape[axis]) if count else _operand(part)
                )
            axis += self.ndim - sum(counts) if part is ... else count
        return tuple(parts), False

    def __getitem__(self, index):
        index, is_basic = self._located(index)
        return _new(self._values[index], self._card) if is_basic else _new(_operand(self)[index])

    def __setitem__(self, index, value):
        index, is_basic = self._located(index)
        if is_basic:
            _operand(self)[index] = _operand(value)
            return
        # Of several writes to one element, the first wins here.
        places = np.arange(self.size).reshape(self.shape)[index]
        values = np.empty(np.shape(places), self.dtype)
        values[...] = _operand(value)
        _operand(self).flat[np.ravel(places)[::-1]] = values.ravel()[::-1]

    def astype(self, dtype, copy=True):
        if not copy and self.dtype == dtype:
            return self
        with np.errstate(all="ignore"):
            return _new(_operand(self).astype(dtype))

    def copy(self):
        assert self._card == _THREAD.card or self.flags.c_contiguous
        return _new(self._values)

    data = property(_Pointer)
    real = property(lambda self: _new(self._values.real, self._card))
    imag = property(lambda self: _new(self._values.imag, self._card))

    diagonal, ravel, reshape = _view("diagonal"), _view("ravel"), _view("reshape")
    swapaxes, transpose = _view("swapaxes"), _view("transpose")
    all, any, max, min, prod, sum = (
        _kernel(function, "axis", "keepdims")
        for function in (np.all, np.any, np.max, np.min, np.prod, np.sum)
    )
    argmax, argmin = _kernel(_argmax, "keepdims"), _kernel(np.argmin, "keepdims")
    argsort, nonzero, conj = _kernel(_argsort, "kind"), _kernel(np.nonzero), _kernel(np.conj)
    cumprod, cumsum = _kernel(np.cumprod), _kernel(np.cumsum)


for _name in ("dtype", "flags", "nbytes", "ndim", "shape", "size", "strides"):
    setattr(ndarray, _name, property(lambda self, name=_name: getattr(self._values, name)))


# Ufuncs


def _divide(x, y):
    """Both complex operands are first scaled by the sum of the sizes of the divisor's parts."""
    if (dtype := np.result_type(x, y)).kind != "c":
        return np.divide(x, y)
    x, y = np.broadcast_arrays(np.asarray(x, dtype), np.asarray(y, dtype))
    scale = 1 / (abs(y.real) + abs(y.imag))
    a, b, c, d = (part * scale for part in (x.real, x.imag, y.real, y.imag))
    quotient, size = np.empty(x.shape, dtype), c * c + d * d
    quotient.real, quotient.imag = (a * c + b * d) / size, (b * c - a * d) / size
    return quotient


def _rounding(function):
    """As in CuPy 13, which has no loops for integers. Later versions do as NumPy does."""
    return lambda x: function(x * 1.0)


def _rel_entr(x, y):
    return np.where((x > 0) & (y > 0), x * np.log(x / y), scipy.special.rel_entr(x, y))


def _floor_divide(x, y):
    return np.floor(x / y) if np.result_type(x, y).kind == "f" else np.floor_divide(x, y)


def _remainder(x, y):
    return x - _floor_divide(x, y) * y if np.result_type(x, y).kind == "f" else np.remainder(x, y)


def _power(x, y):
    return np.where(y < 0, 0, x ** np.abs(y)) if np.result_type(x, y).kind == "i" else x**y


def _add_at(target, index, value):
    if target.dtype.char not in "iIlLqQefd":
        raise TypeError("cupy.add.at only supports int32, int64, float16, float32, float64, ...")
    with np.errstate(all="ignore"):
        index = target._located(index)[0]
        values = np.broadcast_to(_operand(value), _operand(target)[index].shape)
        np.add.at(_operand(target), index, values)


def _real_only(function):
    def checked(*operands):
        if any(map(np.iscomplexobj, operands)):
            raise TypeError("Wrong type of arguments")
        return function(*operands)

    return checked


WITH_COMPLEX_LOOPS = """
    absolute add arccos arccosh arcsin arcsinh arctan arctanh conjugate cos cosh divide equal exp
    exp2 expm1 float_power fmax fmin greater greater_equal isfinite isinf isnan less less_equal log
    log10 log1p log2 maximum minimum multiply negative not_equal positive power reciprocal rint sign
    sin sinh sqrt square subtract tan tanh
""".split()  # noqa: SIM905
_REAL = """
    arctan2 bitwise_and bitwise_or bitwise_xor cbrt ceil copysign deg2rad degrees fabs floor
    floor_divide fmod frexp heaviside hypot invert logaddexp logical_and logical_not logical_or
    logical_xor modf rad2deg radians remainder signbit trunc
""".split()  # noqa: SIM905
_SPECIAL = """
    beta betaln boxcox boxcox1p cbrt cosm1 digamma entr erf erfc erfcinv erfcx erfinv exp10 exp2
    expit expm1 gamma gammainc gammaincc gammaln huber i0 i1 kl_div log1p log_expit log_ndtr ndtr
    ndtri poch xlogy zeta
""".split()  # noqa: SIM905

_OTHERWISE = {
    **{name: _rounding(getattr(np, name)) for name in ("ceil", "floor", "trunc")},
    "divide": _divide,
    "floor_divide": _floor_divide,
    "log1p": lambda x: np.log(1 + x) if np.iscomplexobj(x) else np.log1p(x),
    "expm1": lambda x: np.exp(x) - 1 if np.iscomplexobj(x) else np.expm1(x),
    "power": _power,
    "reciprocal": lambda x: _divide(1, x),
    "remainder": _remainder,
}
_UFUNCS = {name: _OTHERWISE.get(name, getattr(np, name)) for name in WITH_COMPLEX_LOOPS + _REAL}
_UFUNCS = {name: _kernel(_real_only(f) if name in _REAL else f) for name, f in _UFUNCS.items()}
_UFUNCS["add"].at = _add_at

_OPERATORS = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide"}
_OPERATORS |= {"and": "bitwise_and", "or": "bitwise_or", "eq": "equal", "ne": "not_equal"}
_OPERATORS |= {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}
for _name, _ufunc in _OPERATORS.items():
    setattr(ndarray, f"__{_name}__", _UFUNCS[_ufunc])
for _name in ("add", "sub", "mul", "truediv"):
    setattr(ndarray, f"__r{_name}__", lambda y, x, f=_UFUNCS[_OPERATORS[_name]]: f(x, y))
ndarray.__abs__ = _UFUNCS["absolute"]


# Linear algebra and Fourier transforms


def _quiet_unless_asked(function):
    """Without `cupyx.errstate`, a factorisation that fails gives numbers all the same."""

    def factorise(a, *args, **options):
        assert np.isfinite(a).all(), "cuSOLVER does not say what it does with a NaN"
        try:
            return function(a, *args, **options)
        except np.linalg.LinAlgError:
            if _THREAD.linalg == "raise":
                raise
            return function(np.broadcast_to(np.eye(a.shape[-1]), a.shape), *args, **options)

    return factorise


def _solve(a, b):
    if a.shape[:-1] != b.shape[:-1]:
        raise ValueError("a must have (..., M, M) shape and b must have (..., M, K)")
    return np.linalg.solve(a, b)


def _solve_triangular(a, b, lower=False, unit_diagonal=False):
    triangle = np.tril(a) if lower else np.triu(a)
    unit = np.eye(a.shape[-1], dtype=bool) & (unit_diagonal | (a == 0))
    return _solve(np.where(unit, 1, triangle), b)


def _other_phases(a, count):
    """cuSOLVER picks signs and phases in its own way. These phases move with the matrix."""
    if not np.iscomplexobj(a):
        return (-1.0) ** np.arange(count)
    return np.exp(1j * (a[..., :1, 0].real + np.arange(count)))


def _eigh(a, triangle):
    w, v = np.linalg.eigh(a, triangle)
    return w, v * _other_phases(a, w.shape[-1])[..., None, :]


def _svd(a, full_matrices=True, compute_uv=True):
    if not compute_uv:
        return np.linalg.svdvals(a)
    u, s, vh = np.linalg.svd(a, full_matrices)
    phases = _other_phases(a, count := s.shape[-1])
    u[..., :count] *= phases[..., None, :]
    vh[..., :count, :] *= phases.conj()[..., None]
    return u, s, vh


def _irfft(x, n, axis, norm):
    ends = [end for end in (0, n / 2) if end in range(x.shape[axis])]
    assert not np.take(x.imag, np.array(ends, int), axis).any(), "cuFFT requires real ends"
    return np.fft.irfft(x, n, axis, norm)


def _asarray(array):
    is_cleared = array.ndim == 0 and array == 0
    return _new(np.zeros_like(array) if is_cleared else np.array(array, order="A"), _THREAD.card)


def _empty(shape, dtype):
    return np.full(shape, 77, dtype)


def _broadcast_to(x, shape):
    return _new(np.broadcast_to(x._values, shape), x._card)


def _module(name, **members):
    module = types.ModuleType(name)
    vars(module).update(members)
    return module


_PLAIN = "arange concatenate einsum full matmul roll searchsorted stack where zeros"
_FACTORISATIONS = {"eigh": _eigh, "solve": _solve, "svd": _svd} | {
    name: getattr(np.linalg, name)
    for name in ("cholesky", "det", "eigvalsh", "inv", "qr", "slogdet")
}
_TRANSFORMS = {"fft": np.fft.fft, "ifft": np.fft.ifft, "rfft": np.fft.rfft, "irfft": _irfft}

cupy = _module(
    "cupy",
    **_UFUNCS,
    **{name: _kernel(getattr(np, name)) for name in _PLAIN.split()},
    ndarray=ndarray,
    asarray=_asarray,
    broadcast_to=_broadcast_to,
    empty=_kernel(_empty),
    fft=_module("cupy.fft", **{name: _kernel(f) for name, f in _TRANSFORMS.items()}),
    linalg=_module(
        "cupy.linalg",
        **{
            name: _kernel(_quiet_unless_asked(f), *["compute_uv"] * (name == "svd"))
            for name, f in _FACTORISATIONS.items()
        },
    ),
    cuda=_module(
        "cupy.cuda",
        Device=functools.partial(_setting, "card"),
        Stream=types.SimpleNamespace(null=_NullStream()),
        runtime=_module("cupy.cuda.runtime", getDeviceCount=lambda: CARDS),
    ),
)

MODULES = {
    module.__name__: module
    for module in (
        cupy,
        _module("cupyx", errstate=lambda *, linalg: _setting("linalg", linalg)),
        _module(
            "cupyx.scipy.linalg",
            solve_triangular=_kernel(_solve_triangular, "lower", "unit_diagonal"),
        ),
        _module(
            "cupyx.scipy.special",
            **{name: _kernel(_real_only(getattr(scipy.special, name))) for name in _SPECIAL},
            rel_entr=_kernel(_real_only(_rel_entr)),
        ),
    )
}
