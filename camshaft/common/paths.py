"""Checking that a path from the user is a path."""

import os
import re
from pathlib import Path

# One slash is enough, since Path has made "s3:/bucket" of "s3://bucket". One letter would be a drive.
_URL = re.compile(r"\s*([A-Za-z][\w+.:-]+):/")


def local_path(option: str, value: str | os.PathLike[str]) -> Path:
    """Refuse a URL, which would otherwise become a local folder with a name such as `s3:`."""
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{option} must be a path, not {value!r}.")
    if url := _URL.match(str(value)) or _URL.match(os.fsdecode(value)):
        raise ValueError(  # the rest of the URL may hold a password
            f"{option} must be a path on a mounted file system, not a URL ({url[1]}://...). "
            "Give a local path, or mount the storage and give the path of the mount."
        )
    return Path(value)
