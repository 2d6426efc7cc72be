"""How a NumPy call finds tapelib's version, and what all those versions have in common."""
