"""Turning a `model_factory` into what MLflow needs to load the model and predict with it.

All of it runs beside the training, so that a spool holds only text and sending one runs no code.
`serving` is copied into each logged model, and `trial` runs in a process of its own.
"""
