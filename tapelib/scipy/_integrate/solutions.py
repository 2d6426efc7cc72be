"""What `solve_ivp` gives besides arrays: the dense output, and steps that are yet to be taken."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from scipy import integrate

from tapelib.core.op import Array
from tapelib.scipy._solving.callbacks import needs_values
from tapelib.scipy._solving.solver_op import UNKNOWN
from tapelib.scipy._values import StandIn, detached, double, is_concrete


class DenseOutput(StandIn):
    _original = integrate.OdeSolution

    def __init__(self, at: Callable[..., Array], span: Any, plain: Any = None) -> None:
        self._at, self._span, self._plain = at, span, plain

    t_min = property(lambda self: np.minimum(*self._span))
    t_max = property(lambda self: np.maximum(*self._span))

    def __call__(self, t: Any) -> Array:
        t = double(t)
        times, is_known = np.ravel(t), self._plain is not None and is_concrete(t)
        states = self._at(times, self._plain(detached(times)).T if is_known else UNKNOWN)
        return states.T if t.ndim else states[0]


class Steps:
    """`sol.t` or `sol.y` in a graph or a batch, where only the first and the last can be read."""

    def __init__(self, ends: Array, axis: int) -> None:
        self._ends, self._axis = ends, axis

    @property
    def T(self) -> "Steps":
        return Steps(self._ends.T, self._ends.ndim - 1 - self._axis)

    def __getitem__(self, index: Any) -> Any:
        parts = index if type(index) is tuple else (index,)
        if len(parts) == 2 and parts[0] is ...:
            parts = (slice(None),) * (self._ends.ndim - 1) + parts[1:]
        step = parts[self._axis] if len(parts) > self._axis else slice(None)
        if type(step) is int and step in (0, -1):
            return self._ends[parts]
        if type(step) is not slice or step != slice(None):
            self._refuse()
        found = self._ends[parts]
        return Steps(found, min(self._axis, found.ndim - 1))

    def __iter__(self) -> Iterator["Steps"]:
        return (self[n] for n in range(len(self)))

    def __len__(self) -> int:
        return len(self._ends) if self._axis else self._refuse()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise needs_values("Without t_eval, a step of solve_ivp other than its first and last")

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("_") else self._refuse()

    __array__ = __array_ufunc__ = __array_function__ = __neg__ = __lt__ = __gt__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __truediv__ = _refuse
