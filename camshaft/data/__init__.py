"""Batches, and the position in an epoch."""
