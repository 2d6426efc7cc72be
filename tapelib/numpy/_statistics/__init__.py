"""NumPy's sums, averages, quantiles and histograms, and the sorting behind them."""
