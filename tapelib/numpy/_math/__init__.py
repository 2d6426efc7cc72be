"""NumPy's calculus, polynomials, Fourier transforms, and elementwise functions but the ufuncs."""
