"""Telling the user something."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_gathered: ContextVar[list[str] | None] = ContextVar("gathered", default=None)


def printable(text: object) -> str:
    """Escape the control characters in a text, so that printing it cannot drive the terminal.

    Args:
        text: Any value. Its `str` is used.

    Returns:
        The text with each unprintable character written as a Python escape. Line breaks are kept.

    Examples:
        >>> from camshaft.kit import printable
        >>> print(printable("ring" + chr(7)).isprintable())
        True
    """
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def notify(text: str) -> None:
    """Print a line for the user on standard error, after "camshaft: ".

    Every rank that calls it prints. Control characters are escaped.

    Args:
        text: What to say.

    Examples:
        >>> import contextlib, sys
        >>> from camshaft.kit import notify
        >>> with contextlib.redirect_stderr(sys.stdout):
        ...     notify("The samples are written.")
        camshaft: The samples are written.
    """
    print(f"camshaft: {printable(text)}", file=sys.stderr, flush=True)


def warn(text: str) -> None:
    """Issue a `UserWarning`, with any control characters escaped.

    Within `one_warning`, the text becomes an item of that warning's list instead.

    Args:
        text: The cause and the remedy.

    Examples:
        >>> import warnings
        >>> from camshaft.kit import warn
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     warn("The gallery is full. Raise its limit.")
        >>> print(caught[0].message)
        The gallery is full. Raise its limit.
    """
    if (gathered := _gathered.get()) is None:
        warnings.warn(printable(text), stacklevel=2)
    else:
        gathered.append(text)


@contextmanager
def one_warning(heading: str) -> Iterator[None]:
    """Collect all that is passed to `warn` during a block, and issue it as one warning when the block ends.

    There is no warning if nothing was collected, or if the block raises.

    Args:
        heading: The line above the list.

    Yields:
        Nothing. Use it in a `with` statement.

    Examples:
        >>> import warnings
        >>> from camshaft.kit import one_warning, warn
        >>> with warnings.catch_warnings(record=True, action="always") as caught, one_warning("Two options changed:"):
        ...     warn("size")
        ...     warn("limit")
        >>> print(caught[0].message)
        Two options changed:
        - size
        - limit
    """
    token = _gathered.set(texts := list[str]())
    try:
        yield
    finally:
        _gathered.reset(token)
    if texts:
        warn("\n- ".join([heading, *texts]))
