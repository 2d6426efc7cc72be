"""NumPy's products, `einsum`, diagonals, norms, linear systems and decompositions."""
