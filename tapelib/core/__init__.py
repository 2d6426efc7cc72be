"""Tensors, ops, and the one path by which an op reaches NumPy and whoever is recording."""
