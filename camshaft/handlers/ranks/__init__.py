"""The three ways to spread a model over ranks, and what they share."""
