"""Derivatives through solvers.

- `rules` has `implicit_root` and its derivative rules;
- `equations` turns the residual into a function of one real vector;
- `root_check` decides whether a result is a root, and whether it has a derivative;
- `solver` solves with the Jacobian, by a method from `direct` or `krylov`;
- `products` has what those share;
- `solutions` is for equations whose Jacobian has a known inverse, and needs none of the others.
"""
