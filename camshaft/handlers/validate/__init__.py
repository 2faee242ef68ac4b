"""Measuring the model with metrics, on held-out data and on the training batches."""
