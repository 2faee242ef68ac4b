"""Going back to the last good state after a spike."""
