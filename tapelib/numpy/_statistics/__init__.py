"""NumPy's reductions, averages, quantiles and histograms, and sorting and set operations."""
