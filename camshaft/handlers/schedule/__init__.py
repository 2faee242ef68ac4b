"""Driving a learning-rate scheduler."""
