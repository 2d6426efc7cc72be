"""Elementwise functions of numbers and vectors. `elements` says which op is which."""
