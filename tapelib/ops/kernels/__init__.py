"""Running NumPy's kernels on large arrays: by blocks that fit the cache, and on several threads."""
