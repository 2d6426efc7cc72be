"""What followed code calls in place of a function that a tensor cannot hook into."""
