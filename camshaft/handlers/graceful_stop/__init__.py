"""Stopping in good order on a signal."""
