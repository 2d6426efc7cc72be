"""The front end: running the user's Python, and all that it calls, from a rewritten copy.

NumPy has no hook for `np.asarray(t)`, `math.sin(t)` or a write into `np.zeros(n)`, and a tracer
cannot see a global. `source` finds a function's syntax tree, and `rewriting` makes each call in it
ask `calls` what to run: the callee's own copy, or one of tapelib's `versions`. `operands`,
`access`, `iteration` and `blocks` do the same for the rest of the language. While a trace runs,
`state` notes all that the code reads and changes.
"""
