"""The means to declare an op.

`declare` has the three kinds, `rules` gets both modes from their formulas, and `batching` has the
rules for `vmap`. `registry` knows each op by name, and `table` by the inputs to test it on.
"""
