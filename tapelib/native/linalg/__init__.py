"""Routines: matrix products and factorisations, which are functions and not fused loops."""
