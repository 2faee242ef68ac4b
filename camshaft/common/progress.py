"""Signs of life from work that fires no event."""

_notes = 0


def note_progress() -> None:
    """Say that slow work has advanced, so that a `Watchdog` does not take the work for a hang.

    Call it in a long loop that fires no event, such as one that generates text. Any thread may call it.

    Examples:
        >>> from camshaft.kit import note_progress
        >>> for prompt in ["To be", "Once upon"]:
        ...     print(prompt)  # slow work
        ...     note_progress()
        To be
        Once upon
    """
    global _notes
    _notes += 1


def noted_progress() -> int:
    """Return how often `note_progress` has been called in this process.

    Returns:
        A count that only grows. Compare two readings to see whether any work advanced between them.

    Examples:
        >>> from camshaft.kit import note_progress, noted_progress
        >>> before = noted_progress()
        >>> note_progress()
        >>> noted_progress() > before
        True
    """
    return _notes
