"""The loop IR: `expressions` of indices, `views` that give them, and `statements` that store them.

`unrolling` picks the loop for a shape, `fusion` joins loops, and `loop_order` vectorises them.
"""
