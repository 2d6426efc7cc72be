"""A `Body`, which is a list of nodes, and the means to analyse, rewrite and print one."""
