"""Arrays whose length depends on a traced value, such as `a[i, :j]` and `x[mask]`.

No graph holds one. A `spans` array is a formula for one element, and what consumes it becomes a
loop with traced bounds, which `runs` works out. A `masked` one is the whole array beside its mask.
`base` has what both do with NumPy's functions, and `indexing` is where followed code makes them.
"""
