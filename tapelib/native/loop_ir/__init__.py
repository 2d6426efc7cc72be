"""The loop IR: expressions of indices, statements that store them, and their fusion into loops."""
