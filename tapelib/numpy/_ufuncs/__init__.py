"""All that a ufunc does beyond a plain call: keywords, methods, core axes and two results."""
