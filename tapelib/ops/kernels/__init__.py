"""Running NumPy's kernels on large arrays: by blocks, on several threads, into reused memory."""
