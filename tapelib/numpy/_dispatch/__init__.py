"""How a NumPy call finds tapelib's version, and what all those versions have in common.

Start with `declare`. `namespace` makes the drop-in modules, `names` has the names that users know
ops by, and `tracked_numbers` and `unhooked` follow the floats that `.item()` gives.
"""
