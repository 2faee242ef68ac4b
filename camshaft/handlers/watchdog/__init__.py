"""Saying where a run hangs."""
