"""The bridge from a run to whatever watches it."""
