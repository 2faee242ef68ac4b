"""The checkpoint format, and what is kept."""
