"""From a call's `signature`, by `function`, to a `graph`, and from that to its results.

`preparation` takes a body to a back end. To the recorders around it, a call is one `graph_op`.
"""
