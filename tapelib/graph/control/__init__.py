"""`cond`, `while_loop` and `scan`: eager, as nodes with bodies, and in reverse with checkpoints."""
