"""Adding up, ranking and describing what a run measures. Several handlers share these."""
