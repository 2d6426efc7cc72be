"""Traced graphs: their passes, back ends and files."""
