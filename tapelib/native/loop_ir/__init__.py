"""The loop IR: expressions of indices, the steps that store them, and their fusion into loops."""
