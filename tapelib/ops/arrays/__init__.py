"""Ops that move, index, cast or sum elements, and the fitting of a derivative to its array."""
