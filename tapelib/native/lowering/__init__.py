"""From a graph's body to the loop IR, by one rule for each op."""
