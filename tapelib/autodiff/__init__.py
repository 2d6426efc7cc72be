"""Derivatives of eager code.

The engine is here: `tape` writes ops down, `walk` goes back through them, and `accumulator` is
forward mode. Built on it, in this order: `limits`, `reverse`, `forward` and `custom`. `batching`
and `user_state` serve them all.
"""
