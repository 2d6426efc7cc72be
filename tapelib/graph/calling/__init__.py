"""`function` and `Graph`: from a call's signature to a graph, and from that to its results."""
