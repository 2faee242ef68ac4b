"""From a path or a URL to the right kind of folder."""

from pathlib import Path

from camshaft.common.paths import Location, location
from camshaft.storage.errors import CheckpointError
from camshaft.storage.local_folder import LocalFolder
from camshaft.storage.manifest import NAME, read_manifest
from camshaft.storage.remote_folder import RemoteFolder

__all__ = ["Folder", "Location", "as_given", "folder_at", "is_a_step", "location"]

Folder = LocalFolder | RemoteFolder


def folder_at(path: Location) -> Folder:
    return LocalFolder(path) if isinstance(path, Path) else RemoteFolder(path)


def is_a_step(path: Location) -> bool:
    """Whether it is one step's folder, whole or damaged. A run's folder may hold a manifest.json of the user's."""
    try:
        read_manifest(path)
    except CheckpointError:
        return (path / NAME).exists() and not folder_at(path).steps()
    return True


def as_given(path: Location) -> Path | str:
    """The location as users know it: a `Path`, or a URL as text."""
    return path if isinstance(path, Path) else str(path)
