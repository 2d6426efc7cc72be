"""Sparse Jacobians and Hessians. In the order of the work:

- `structure` reduces a tape to what the pattern depends on;
- `labels` follows that op by op, to make a graph of which element reads which;
- `graph` contracts the graph to the pattern;
- `colouring` groups the rows and columns that can share a pass;
- `passes` runs those passes, and `derivatives` has the public functions and their cache.
"""
