"""Giving values to a model that was built on the meta device."""
