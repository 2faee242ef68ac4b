"""Means, and the counts of targets that they are over."""
