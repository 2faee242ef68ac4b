"""All that exists for ignite's sake: its private names, its loop, its state, and step functions that are not ours."""
