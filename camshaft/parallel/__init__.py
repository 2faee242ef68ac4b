"""What the handlers for many ranks share."""
