"""Derivatives of smooth functions through a step that has none, such as `sqrt(x) ** 2` at 0.

`tapelib.ops.elementwise.singularities` has the mathematics. Nothing here runs until an op meets
such a point.

- `structure` tells a zero that is there whatever the inputs are from one that merely happens;
- `doubts` puts NaN where the ordinary backward pass could be wrong, and decides what follows;
- `reverse` and `forward` take the limit in either mode;
- `entries` runs a tape's entries forward, and `enclosure` is for a pass over part of a function.
"""
