"""Rewrites of a body that keep its values and derivatives. `optimizer` runs them in order."""
