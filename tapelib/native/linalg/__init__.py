"""Routines: matrix `products`, `factorisations` and LAPACK's `decompositions`.

Each is a function of its own and no fused loop, and may leave a hard case to the op's NumPy kernel.
"""
