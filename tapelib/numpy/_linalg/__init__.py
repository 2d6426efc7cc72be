"""NumPy's products, norms, linear systems and decompositions."""
