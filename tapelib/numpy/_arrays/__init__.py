"""NumPy's functions that make, rearrange, index and write to arrays."""
