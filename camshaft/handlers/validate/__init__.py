"""Measuring the model on held-out data."""
