"""Python's `if`, `for` and `while` on traced or batched values, as `cond`, `scan` and `while_loop`.

A block runs as a trial (`passes`), whose changes are noted and then undone. The node's results are
put in their places afterwards: `values` says how. `identities` keeps track of which arrays are
the same, and `twins` of which lists and dicts. `branches` and `loops` are the drivers that followed
code calls.
"""
