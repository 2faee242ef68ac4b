"""The loop, the step and the events. Nothing here knows a feature."""
