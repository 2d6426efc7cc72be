"""NumPy's functions that make, rearrange, index, write to and ask about arrays.

Also ndarray's attributes, and stand-ins for `np.r_`, `np.ndarray` and others that have no hook.
"""
