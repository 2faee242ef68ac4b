"""From a path or a URL to the right kind of folder."""

from pathlib import Path

from camshaft.common.paths import Location, location
from camshaft.storage.local_folder import LocalFolder
from camshaft.storage.remote_folder import RemoteFolder

__all__ = ["Folder", "Location", "as_given", "folder_at", "location"]

Folder = LocalFolder | RemoteFolder


def folder_at(path: Location) -> Folder:
    return LocalFolder(path) if isinstance(path, Path) else RemoteFolder(path)


def as_given(path: Location) -> Path | str:
    """The location as users know it: a `Path`, or a URL as text."""
    return path if isinstance(path, Path) else str(path)
