"""The loop, the step, the window, the events and the state."""
