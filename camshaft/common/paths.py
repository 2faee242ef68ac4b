"""Checking that a path from the user is a path, or where that is allowed, a place in an object store."""

import os
import re
from pathlib import Path

from camshaft.common.buckets import library
from camshaft.common.remote_path import RemotePath

Location = Path | RemotePath

# One slash is enough, since Path has made "s3:/bucket" of "s3://bucket". One letter would be a drive.
_URL = re.compile(r"\s*([A-Za-z][\w+.:-]+):/")
_SCHEMES = ("s3", "gs", "az")
_REMOTE = re.compile(r"(s3|gs|az)://([A-Za-z0-9][A-Za-z0-9_.-]*)((?:/(?!\.\.?(?:/|$))[^/?#]+)*)/?")


def local_path(option: str, value: str | os.PathLike[str]) -> Path:
    """Return an option as a `Path`, and refuse a URL.

    Without this check, "s3://bucket" would become a local folder called "s3:".

    Args:
        option: The option's name, for the message.
        value: What the user gave. The path need not exist.

    Returns:
        The path.

    Raises:
        TypeError: The value is neither text nor a path.
        ValueError: The value is a URL. The message shows only its scheme, since the rest may hold a password.

    Examples:
        >>> from camshaft.kit import local_path
        >>> local_path("folder", "runs/first").name
        'first'
        >>> local_path("folder", "s3://bucket/runs")
        Traceback (most recent call last):
        ValueError: folder must be a path on a mounted file system, not a URL (s3://...). ...
    """
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{option} must be a path, not {value!r}.")
    if url := _URL.match(str(value)) or _URL.match(os.fsdecode(value)):
        raise ValueError(  # the rest of the URL may hold a password
            f"{option} must be a path on a mounted file system, not a URL ({url[1]}://...). "
            "Give a local path, or mount the storage and give the path of the mount."
        )
    return Path(value)


def location(option: str, value: str | os.PathLike[str]) -> Location:
    """A local path, or a place in an object store. It makes no request."""
    url = _URL.match(str(value)) if isinstance(value, str | os.PathLike) else None
    if url is None:
        return local_path(option, value)
    # No message repeats the URL, which may hold a password.
    if url[1] not in _SCHEMES:
        raise ValueError(
            f"{option} must be a path or begin with s3://, gs:// or az://, and is another URL ({url[1]}://...). "
            "Give a local path, or mount the storage and give the path of the mount."
        )
    if isinstance(value, Path):
        raise ValueError(f"{option} is a Path, which drops a slash of {url[1]}://. Pass the URL as a str.")
    if (remote := remote_path(str(value))) is None:
        raise ValueError(
            f"{option} must have the form {url[1]}://bucket/folder, with no password, port, query, '#', '//', control "
            "character, or folder named '.' or '..'. "
            "Keys and endpoints go in the store's environment variables, such as AWS_ACCESS_KEY_ID and AWS_ENDPOINT."
        )
    library()
    return remote


def remote_path(text: str) -> RemotePath | None:
    match = _REMOTE.fullmatch(text)
    return RemotePath(match[1], match[2], match[3].lstrip("/")) if match and text.isprintable() else None


def absolute(text: str) -> str:
    """A path that holds in any working directory. A store's URL is one already."""
    return text if remote_path(text) else os.path.abspath(text)
