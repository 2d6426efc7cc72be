"""Ops that treat each element by itself, and the points at which they have no derivative."""
