"""Functions that turn a function into its derivative, on top of the two recorders."""
