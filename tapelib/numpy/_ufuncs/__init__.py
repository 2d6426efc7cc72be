"""All that a ufunc does beyond a plain call: keywords, methods and core axes."""
