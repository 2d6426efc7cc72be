"""`cond`, `while_loop` and `scan`, which begin in `control_flow`.

Outside a trace they are Python (`eager_control`, `stepping`, `checkpoints`). Inside one, each is a
node with bodies (`control_ops`, `scan_op`, `reversal`).
"""
