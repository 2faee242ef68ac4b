"""Telling the user something."""

import sys
import warnings


def printable(text: object) -> str:
    """Escape control characters, so that a user's text cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def notify(text: str) -> None:
    print(f"camshaft: {printable(text)}", file=sys.stderr, flush=True)


def warn(text: str) -> None:
    warnings.warn(printable(text), stacklevel=2)
