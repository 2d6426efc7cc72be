"""Reverse mode, built on `autodiff.tape` and `autodiff.walk`.

`backward` chooses how to walk, and `gradient_tape` is what users hold. The rest is Jacobians, and
quicker ways to the same results.
"""
