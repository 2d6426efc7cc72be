"""What the solvers share: SciPy calls the user's function on numbers, and their rules on tensors.

That function may close over tracked tensors, so it becomes a `pure` one that takes them as further
arguments. `tracing` makes that from a graph, and `watching` from the Python itself. `callbacks`
chooses between them. `switches` finds the jumps that an integral's derivative would miss, and
`solver_op` is the base of the ops.
"""
