"""Rewriting Python's branches, loops and jumps, for code that may meet a traced or batched value.

`jumps` turns the jumps into a flag, with the help of `liveness`, and `rewriting` then puts each
statement under one of the `drivers`, to which it gives the `facts`.
"""
