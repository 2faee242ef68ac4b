"""Scoring a model and predicting with it, with no optimizer and no run."""
