"""NumPy's calculus, polynomials and Fourier transforms, and elementwise functions."""
