"""The rules to choose from for an op's `result`. `tapelib.ops.results.inference` applies them."""
