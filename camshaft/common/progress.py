"""Signs of life from work that fires no event."""

_notes = 0


def note_progress() -> None:
    """Say that slow work has advanced, so that a `Watchdog` does not take it for a hang. Any thread may call it.

    >>> for prompt in ["To be", "Once upon"]:
    ...     note_progress()
    """
    global _notes
    _notes += 1


def noted_progress() -> int:
    """Return how often `note_progress` has been called in this process.

    >>> before = noted_progress()
    >>> note_progress()
    >>> noted_progress() > before
    True
    """
    return _notes
