"""`Rotation`, as unit quaternions along a last axis, with the scalar part last."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from tapelib.core.op import Array
from tapelib.core.operands import holds_tensor
from tapelib.errors import InvalidValueError
from tapelib.following.calls import run_followed
from tapelib.numpy._dispatch.declare import unsupported
from tapelib.ops.arrays import shapes
from tapelib.scipy._declare import stock
from tapelib.scipy._values import StandIn, double, require

# Below this square of an angle a series takes over, which is smooth at zero. Its terms fall by that
# factor, so this many give all the digits of the first derivatives too.
_SMALL, _TERMS = 1e-2, 10
_FACTORIALS = np.cumprod(np.arange(1.0, 2 * _TERMS))


def _even(square: Array, function: Callable[[Array], Array], series: Array) -> Array:
    """`function(sqrt(square))`, given its series in `-square`."""
    is_small = square < _SMALL
    near = np.polyval(series[::-1], -np.where(is_small, square, 0))
    return np.where(is_small, near, function(np.sqrt(np.where(is_small, 1, square))))


def _squared(v: Array) -> Array:
    return np.sum(v * v, -1, keepdims=True)


def _vectors(value: Any, length: int) -> Array:
    if (array := double(value)).shape[-1:] != (length,):
        raise InvalidValueError(f"Expected a last axis of length {length}, got {array.shape}.")
    return array


def _product(p: Array, q: Array) -> Array:
    (u, a), (v, b) = ((x[..., :3], x[..., 3:]) for x in (p, q))
    scalar = a * b - np.sum(u * v, -1, keepdims=True)
    return np.concatenate([a * v + b * u + np.cross(u, v), scalar], -1)


def _quaternions(rotation: Any) -> Array:
    return rotation._quat if type(rotation) is _Rotation else run_followed(rotation.as_quat)


def _axes(seq: str) -> list[int]:
    # For SciPy's own errors.
    Rotation.from_euler(seq, np.zeros(len(seq)))
    return ["xyz".index(letter) for letter in seq.lower()]


def _nearest(matrix: Array) -> Array:
    """The quaternion of the rotation nearest to a matrix, by Davenport's eigenproblem."""
    trace = np.trace(matrix, axis1=-2, axis2=-1)[..., None, None]
    turn = (matrix - matrix.mT)[..., [2, 0, 1], [1, 2, 0]][..., None]
    rows = [[matrix + matrix.mT - trace * np.eye(3), turn], [turn.mT, trace]]
    return _leading(np.concatenate([np.concatenate(row, -1) for row in rows], -2))


def _leading(symmetric: Array) -> Array:
    """The eigenvector of the largest eigenvalue. The others may tie, so `eigh` only finds it."""
    fixed = shapes.stop_gradient(symmetric)
    values, vectors = np.linalg.eigh(fixed)
    # Each squaring doubles the orders of derivative that are right, as the others start at zero.
    others = [symmetric - values[..., n, None, None] * np.eye(4) for n in range(3)]
    projector = others[0] @ others[1] @ others[2]
    for _ in range(3):
        projector = projector / np.trace(projector, axis1=-2, axis2=-1)[..., None, None]
        projector = projector @ projector
    vector = (projector @ vectors[..., 3:])[..., 0]
    return vector / np.sqrt(_squared(vector))


class _Rotation(StandIn):
    _original = Rotation

    def __init__(self, quat: Array) -> None:
        self._quat, self.single, self.shape = quat, quat.ndim == 1, quat.shape[:-1]

    @staticmethod
    def from_quat(quat: Any, *, scalar_first: bool = False) -> "_Rotation":
        quat = np.roll(_vectors(quat, 4), -scalar_first, -1)
        require(_squared(quat) > 0, "Found zero norm quaternions in `quat`.")
        return _Rotation(quat / np.sqrt(_squared(quat)))

    @staticmethod
    def from_rotvec(rotvec: Any, degrees: bool = False) -> "_Rotation":
        half = _vectors(rotvec, 3) * (np.pi / 360 if degrees else 0.5)
        sinc = _even(_squared(half), lambda x: np.sin(x) / x, 1 / _FACTORIALS[::2])
        cos = _even(_squared(half), np.cos, np.append(1, 1 / _FACTORIALS[1::2]))
        return _Rotation(np.concatenate([half * sinc, cos], -1))

    @staticmethod
    def from_mrp(mrp: Any) -> "_Rotation":
        mrp = _vectors(mrp, 3)
        return _Rotation(np.concatenate([2 * mrp, 1 - _squared(mrp)], -1) / (1 + _squared(mrp)))

    @staticmethod
    def from_euler(seq: str, angles: Any, degrees: bool = False) -> "_Rotation":
        angles = double(angles)
        if len(seq) == 1 and angles.shape[-1:] != (1,):
            angles = angles[..., None]
        halves, turns = _vectors(angles, len(seq)) * (np.pi / 360 if degrees else 0.5), []
        for number, axis in enumerate(_axes(seq)):
            half = halves[..., number, None]
            turns.append(np.sin(half) * np.eye(4)[axis] + np.cos(half) * np.eye(4)[3])
        return _Rotation(functools.reduce(_product, turns[:: -1 if seq.islower() else 1]))

    @staticmethod
    def from_matrix(matrix: Any, *, assume_valid: bool = False) -> "_Rotation":
        matrix = double(matrix)
        require(np.linalg.det(_vectors(matrix, 3)) > 0, "Non-positive determinant in the matrix.")
        quat = _nearest(matrix)
        largest = np.take_along_axis(quat, np.argmax(abs(quat), -1, keepdims=True), -1)
        return _Rotation(quat * np.sign(largest))

    @staticmethod
    def concatenate(rotations: Any) -> "_Rotation":
        return _Rotation(np.concatenate([np.atleast_2d(_quaternions(r)) for r in rotations]))

    @staticmethod
    def align_vectors(a: Any, b: Any, weights: Any = None, **options: Any) -> Any:
        a, b = np.atleast_2d(_vectors(a, 3), _vectors(b, 3))
        if len(a) == 1 or any(options.values()):
            unsupported("a single pair, or the sensitivity")
        w = np.ones((len(a), 1)) if weights is None else double(weights)[:, None]
        require(np.isfinite(w), "A tracked alignment takes only finite weights.")
        quat = _nearest((w * a).T @ b)
        rotation = _Rotation(quat * np.sign(quat[np.argmax(abs(quat))]))
        return rotation, np.sqrt(np.sum(w * (a - rotation.apply(b)) ** 2))

    def as_quat(self, canonical: bool = False, *, scalar_first: bool = False) -> Array:
        quat = self._quat
        if canonical:
            signs = np.sign(quat)[..., [3, 0, 1, 2]]
            quat = quat * np.sign(signs @ [8.0, 4, 2, 1])[..., None]
        return np.roll(quat, int(scalar_first), -1)

    def as_matrix(self) -> Array:
        v, w = self._quat[..., :3], self._quat[..., 3, None, None]
        crossing = np.cross(np.eye(3), v[..., None, :])
        outer = v[..., :, None] * v[..., None, :]
        return (w * w - _squared(v)[..., None]) * np.eye(3) + 2 * (outer + w * crossing)

    def as_rotvec(self, degrees: bool = False) -> Array:
        quat = self.as_quat(canonical=True)
        v, w = quat[..., :3], quat[..., 3:]
        # The series of arcsin(s) / s.
        n = np.arange(1, _TERMS)
        series = np.append(1, np.cumprod((0.5 - n) / n) / (2 * n + 1))
        ratio = _even(_squared(v), lambda sine: np.arctan2(sine, w) / sine, series)
        return v * ratio * (360 / np.pi if degrees else 2)

    def as_mrp(self) -> Array:
        quat = self.as_quat(canonical=True)
        return quat[..., :3] / (1 + quat[..., 3:])

    def as_euler(self, seq: str, degrees: bool = False, **_: Any) -> Array:
        """From the entries of the matrix. In gimbal lock the angles have no derivative."""
        if len(seq) != 3:
            raise InvalidValueError(f"Expected 3 axes, got {seq}.")
        order = -1 if seq.islower() else 1
        (i, j, last), m = _axes(seq)[::order], self.as_matrix()
        k, sign = 3 - i - j, 1 if (j - i) % 3 == 1 else -1
        if last == i:
            lean = np.hypot(m[..., i, j], m[..., i, k])
            sines = m[..., j, i], lean, m[..., i, j]
            cosines = -sign * m[..., k, i], m[..., i, i], sign * m[..., i, k]
        else:
            lean = np.hypot(m[..., i, i], m[..., i, j])
            sines = -sign * m[..., j, k], sign * m[..., i, k], -sign * m[..., i, j]
            cosines = m[..., k, k], lean, m[..., i, i]
        require(lean > 1e-7, "In gimbal lock, Euler angles have no derivative. Use as_rotvec.")
        angles = np.arctan2(np.stack(sines, -1), np.stack(cosines, -1))[..., ::order]
        return np.rad2deg(angles) if degrees else angles

    def apply(self, vectors: Any, inverse: bool = False) -> Array:
        matrix = self.as_matrix()
        return ((matrix.mT if inverse else matrix) @ _vectors(vectors, 3)[..., None])[..., 0]

    def inv(self) -> "_Rotation":
        return _Rotation(self._quat * [-1, -1, -1, 1])

    def magnitude(self) -> Array:
        return np.linalg.norm(self.as_rotvec(), axis=-1)

    def mean(self, weights: Any = None) -> "_Rotation":
        quat = self._quat.reshape(-1, 4)
        weighted = quat if weights is None else quat * double(weights).reshape(-1, 1)
        return _Rotation(_leading(weighted.T @ quat))

    def __mul__(self, other: Any) -> "_Rotation":
        if not isinstance(other, Rotation):
            return NotImplemented
        return _Rotation.from_quat(_product(self._quat, _quaternions(other)))

    def __rmul__(self, other: Any) -> "_Rotation":
        return (
            _Rotation(_quaternions(other)) * self if isinstance(other, Rotation) else NotImplemented
        )

    def __pow__(self, n: Any) -> "_Rotation":
        if not holds_tensor(n) and n in (1, -1):
            return self if n == 1 else self.inv()
        return _Rotation.from_rotvec(self.as_rotvec() * n)

    def __len__(self) -> int:
        if self.single:
            raise TypeError("Single rotation has no len().")
        return len(self._quat)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> "_Rotation":
        len(self)
        return _Rotation(self._quat[index])


def _of_class(version: Any, kind: type, *args: Any, **kwargs: Any) -> Any:
    return version(*args, **kwargs)


def _of_instance(version: Any, rotation: Any, *args: Any, **kwargs: Any) -> Any:
    return version(_Rotation(_quaternions(rotation)), *args, **kwargs)


@stock(Rotation)
def _construct(
    quat: Any, normalize: bool = True, copy: bool = True, scalar_first: bool = False
) -> _Rotation:
    if not normalize:
        unsupported("normalize=False")
    return _Rotation.from_quat(quat, scalar_first=scalar_first)


for _name, _version in vars(_Rotation).items():
    if isinstance(_version, staticmethod):
        # They are methods of the class in some versions of SciPy.
        _bound = getattr(getattr(Rotation, _name), "__func__", None)
        stock(_bound or getattr(Rotation, _name))(
            functools.partial(_of_class, _version) if _bound else _version
        )
    elif _name in ("apply", "mean", "__mul__", "__pow__"):
        stock(getattr(Rotation, _name))(functools.partial(_of_instance, _version))
