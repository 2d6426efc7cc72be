"""Graph files, whose format is in docs/graph_files.md. Nothing that is read is trusted."""
