"""Moving the model and each batch."""
