"""What a device is, the values that it holds, and the choice of one for each op."""
