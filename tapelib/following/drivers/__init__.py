"""What runs a rewritten branch or loop.

`deciding` serves known values, and passes the rest on to `tapelib.graph.statements`. `steps`
describes what a `for` goes through, and `scope` gets at the variables.
"""
