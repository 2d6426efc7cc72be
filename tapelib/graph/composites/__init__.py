"""Ops that stand for a whole function, and the bodies that give their derivatives."""
