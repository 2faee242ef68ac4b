"""Telling the user something."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_gathered: ContextVar[list[str] | None] = ContextVar("gathered", default=None)


def printable(text: object) -> str:
    """Escape control characters, so that a user's text cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def notify(text: str) -> None:
    print(f"camshaft: {printable(text)}", file=sys.stderr, flush=True)


def warn(text: str) -> None:
    if (gathered := _gathered.get()) is None:
        warnings.warn(printable(text), stacklevel=2)
    else:
        gathered.append(text)


@contextmanager
def one_warning(heading: str) -> Iterator[None]:
    """Gather what is passed to `warn` meanwhile into one list under a heading."""
    token = _gathered.set(texts := list[str]())
    try:
        yield
    finally:
        _gathered.reset(token)
    if texts:
        warn("\n- ".join([heading, *texts]))
