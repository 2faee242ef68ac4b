"""Which run a folder holds: the one that it was written by, or a branch of that one."""

import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from camshaft.common.notices import notify
from camshaft.common.paths import Location
from camshaft.common.remote_path import RemotePath
from camshaft.storage.errors import CheckpointError
from camshaft.storage.folder import LOCK
from camshaft.storage.manifest import Manifest, read_manifest
from camshaft.storage.notes import (
    RunNote,
    has_inode,
    is_same_folder,
    new_note,
    place_of,
    read_home,
    read_run_note,
    rewound_id,
)
from camshaft.storage.places import Folder, folder_at


def applied_choice(folder: Folder) -> str:
    """The value of `resume` that was applied once in this very folder, if any. A copy makes its own choices."""
    note = read_run_note(folder.path)
    return note.applied if note is not None and note.applied and _original(folder.path, note) is None else ""


def identify(folder: Folder, manifest: Manifest, *, rewinds: bool, lost_newer: bool) -> tuple[RunNote, str | None]:
    """The folder's note once a checkpoint is resumed, and the id of the run that it branches off, if it does.

    `lost_newer` says that newer checkpoints are damaged, as opposed to taken away.
    """
    here, note, applied = folder.path, read_run_note(folder.path), applied_choice(folder)
    if note is not None and note.covers(manifest):
        original = _original(here, note)
        # The branch's own checkpoints are gone, so whatever is trained now is another attempt.
        rewinds |= note.saved and manifest.run_id != note.run_id and not lost_newer
        if original is None and not is_same_folder(note.home, here):
            notify(f"the run in {note.home} has moved to {here}, and goes on there.")
    else:
        run_id = rewound_id(here, manifest)
        original = _source_of_step(folder, manifest.step, run_id)
        note = new_note(here, run_id=run_id, first_step=manifest.step, inherited=_run_ids(folder))
    place = new_note(here, applied=applied)
    if original is None and not rewinds:
        kept = replace(place, run_id=note.run_id, first_step=note.first_step, inherited=note.inherited)
        return replace(kept, saved=manifest.run_id == note.run_id), None
    if original is not None:
        notify(f"step {manifest.step} in {here} comes from {original}, so a new run branches off there.")
    branch = replace(place, run_id=uuid.uuid4().hex, first_step=manifest.step, inherited=_run_ids(folder))
    return branch, note.run_id


def _original(here: Location, note: RunNote) -> Location | None:
    """The folder that `here` is a copy of, or None if it is the original, perhaps after a move."""
    home = place_of(note.home)
    if is_same_folder(home, here):
        return None
    if _is_out_of_sight(home, here):
        return home
    renamed = has_inode(here, note)
    if not note.run_id:
        return None if renamed or not home.exists() else home
    if _holds(home, note.run_id) or (not renamed and _has_had(home, note.run_id)):
        return home
    return _holder_nearby(here, home, note.run_id)


def _source_of_step(folder: Folder, step: int, run_id: str) -> Location | None:
    """As for a whole folder, find the original of a step that was copied without its folder's note."""
    here, path = folder.path, folder.step_path(step)
    home = read_home(path)
    if home is None:  # an older release wrote it
        linked = path.resolve().parent
        return linked if path.is_symlink() and (linked / LOCK).exists() else _holder_nearby(here, here, run_id)
    if is_same_folder(home, here):
        return None
    if _is_out_of_sight(home, here):
        return home
    set_aside = is_same_folder(home, here.parent) and here.name.startswith("earlier_") and not _holds(home, run_id)
    emptied = False  # as by `mv run/* elsewhere`, which leaves the note behind
    with suppress(OSError, CheckpointError):
        left = read_run_note(home)
        emptied = left is not None and left.run_id == run_id and not folder_at(home).steps()
    return _holder_nearby(here, home, run_id) if set_aside or emptied else home


def _is_out_of_sight(home: Location, here: Location) -> bool:
    """A note is no reason to contact a kind of store that the user has not named, and may have no keys for."""
    return isinstance(home, RemotePath) and not (isinstance(here, RemotePath) and here.scheme == home.scheme)


def _holds(folder: Location, run_id: str) -> bool:
    """Whether the run would go on in that folder."""
    with suppress(OSError, CheckpointError):
        note = read_run_note(folder)
        if note is not None and note.run_id == run_id and folder_at(folder).steps():
            return is_same_folder(note.home, folder) or has_inode(folder, note)
    return False


def _has_had(folder: Location, run_id: str) -> bool:
    """Whether the run's checkpoints are still in a folder that has since been rewound or started over."""
    with suppress(OSError):
        return any(run_id in _run_ids(folder_at(each)) for each in (folder, *folder.glob("earlier_*")))
    return False


def _holder_nearby(here: Location, home: Location, run_id: str) -> Location | None:
    """Of two copies whose original is gone, only the first may pass for the moved folder."""
    others = (each for each in _neighbours(here.resolve(), home) if not is_same_folder(each, here))
    return next((each for each in others if _holds(each, run_id)), None)


def _neighbours(*folders: Location) -> Iterator[Location]:
    for parent in dict.fromkeys(folder.parent for folder in folders):
        with suppress(OSError):
            yield from (parent / name for name in sorted(path.name for path in parent.iterdir()))


def _run_ids(folder: Folder) -> list[str]:
    ids = set()
    for step in folder.steps():
        with suppress(CheckpointError):
            ids.add(read_manifest(folder.step_path(step)).run_id)
    return sorted(ids)
