"""Complex values as pairs of real ones, so that all later stages need to know only real numbers."""
