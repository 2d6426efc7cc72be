"""Ops and functions under the names by which users know them."""

from typing import Any

from tapelib.core.op import Op
from tapelib.numpy._dispatch.declare import qualified_name

_FAMILIAR = {
    "_squared": "power",
    "_clip_between": "clip",
    "_cosine_for_slopes": "cos",
    "_sine_for_slopes": "sin",
    "_fractional_part": "modf",
    "_whole_part": "modf",
    "additem": "add.at",
    "cast": "astype",
    "characteristic_polynomial": "poly",
    "convolution": "convolve",
    "cumsum_along": "cumsum",
    "euclidean_length": "norm",
    "inverse": "inv",
    "inverse_or_nan": "inv",
    "least_squares": "lstsq",
    "long_sum": "sum",
    "max_over": "max",
    "min_over": "min",
    "over": "divide",
    "prod_over": "prod",
    "pseudoinverse": "pinv",
    "roots_of": "roots",
    "round_to": "round",
    "scipy.linalg.exponential": "scipy.linalg.expm",
    "scipy.linalg.packed_lu": "scipy.linalg.lu_factor",
    "scipy.linalg.solve_bands": "scipy.linalg.solve_banded",
    "scipy.linalg.solve_triangle": "scipy.linalg.solve_triangular",
    "scipy.linalg.square_root": "scipy.linalg.sqrtm",
    "select": "where",
    "singular_values": "svdvals",
    "sliding_windows": "sliding_window_view",
    "spread": "broadcast_to",
    "sum_over": "sum",
    "times": "multiply",
    "times_filter": "convolve",
    "times_inverse": "solve",
    "times_matrix": "matmul",
    "times_ratio": "divide",
}


def real_op(op: Op) -> Op:
    """The op of a tape's entry, where `check_numerics` may have left a stand-in."""
    return getattr(op, "original", op)


def op_name(op: Op) -> str:
    op = real_op(op)
    return str(op.name) if op.custom else _FAMILIAR.get(op.name, op.name.lstrip("_"))


def function_name(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    if type(owner).__module__.startswith("scipy.stats"):
        family = type(owner).__name__.removesuffix("_gen")
        return f"scipy.stats.{family}.{function.__name__}"
    parts = (
        qualified_name(function)
        .removeprefix("numpy.")
        .replace("_scimath_impl", "scimath")
        .split(".")
    )
    return ".".join(part for part in parts if not part.startswith("_"))


def array_type(shape: tuple[int, ...], dtype: Any) -> str:
    return f"{dtype} {shape or 'scalar'}"


def tangent_of(what: str, order: int) -> str:
    return "the tangent of " * order + what
