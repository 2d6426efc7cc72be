"""The two recorders, a tape for reverse mode and an accumulator for forward mode, and own rules."""
