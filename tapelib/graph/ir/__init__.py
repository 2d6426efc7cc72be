"""A `Body`, which is a list of nodes, and the means to print, compare and rewrite one."""
