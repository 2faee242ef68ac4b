"""Saving a run, and resuming it. `camshaft.storage` has the files and their format."""
