"""Keeping NaN and infinity out of the weights, and finding where they came from."""
