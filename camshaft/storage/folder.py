"""A run's folder of checkpoints. A crash between any two operations here leaves it usable."""

import dataclasses
import errno
import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from camshaft.common.notices import warn
from camshaft.storage.errors import CheckpointError, Damaged
from camshaft.storage.manifest import FILE_NAME, NAME, Manifest, read_manifest
from camshaft.storage.retention import Retention

LOCK = ".camshaft.lock"
_STEP = re.compile(r"step_(\d{8,})", re.ASCII)
_PARTIAL, _REPLACED = ".partial.", ".replaced."
_DELETING = ".deleting.json"
_REWIND = ".rewind.json"

#: POSIX locks belong to the process, so they cannot tell two engines within it apart.
_locked_here: set[Path] = set()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)):  # some network file systems
            raise
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(_PARTIAL + path.name)
    draft.write_text(text, encoding="utf-8")
    sync(draft)
    os.replace(draft, path)
    sync(path.parent)


def _is_ours(path: Path) -> bool:
    return bool(FILE_NAME.fullmatch(path.name)) or path.name in (NAME, _PARTIAL + NAME, _DELETING)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        #: The checkpoints that retention looks after, so that a save need not read them all again.
        self.manifests: dict[int, Manifest] = {}

    def step_path(self, step: int) -> Path:
        return self.path / f"step_{step:08d}"

    def partial_path(self, step: int) -> Path:
        return self.path / (_PARTIAL + self.step_path(step).name)

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, or the remains of one, newest first."""
        found = [(match, path) for path in self.path.iterdir() if (match := _STEP.fullmatch(path.name))]
        folders = [(int(match[1]), path) for match, path in found if path.is_dir() and not (path / _DELETING).exists()]
        return sorted((step for step, path in folders if any(map(_is_ours, path.iterdir()))), reverse=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its process dies, and forked loader workers do not inherit it."""
        taken = CheckpointError(f"Another run is using {self.path}. Stop that one, or choose another directory.")
        self._refuse_a_step()
        self.path.mkdir(parents=True, exist_ok=True)
        key = self.path.resolve()
        if key in _locked_here:
            raise taken
        with (self.path / LOCK).open("a") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise taken from None
                warn(f"{self.path} is on a file system with no locks, so a second run on it would go unnoticed.")
            _locked_here.add(key)
            try:
                yield
            finally:
                _locked_here.discard(key)

    def _refuse_a_step(self) -> None:
        with suppress(Damaged):  # a run's folder has no manifest of ours
            step = read_manifest(self.path).step
            raise CheckpointError(
                f"{self.path} is one step's folder, and a run needs the folder that holds its steps. To resume from "
                f"this step, pass Checkpoint({str(self.path.parent)!r}, resume={step}). "
                "To start a new run from its weights, call load_model."
            )

    def recover(self) -> None:
        """Finish or undo whatever a dead run was in the middle of."""
        for path in sorted(self.path.iterdir()):
            if path.name.startswith(_PARTIAL) and _STEP.fullmatch(path.name.removeprefix(_PARTIAL)):
                shutil.rmtree(path)
            elif path.name.startswith(_REPLACED) and _STEP.fullmatch(path.name.removeprefix(_REPLACED)):
                self._settle_replaced(path)
            elif _STEP.fullmatch(path.name) and (path / _DELETING).exists():
                self._empty(path)

    def commit(self, manifest: Manifest) -> None:
        """Make the written files a checkpoint, by one rename."""
        partial, final = self.partial_path(manifest.step), self.step_path(manifest.step)
        write_atomically(partial / NAME, manifest.text())
        replaced = self.path / (_REPLACED + final.name)
        if final.exists():
            os.rename(final, replaced)
        os.rename(partial, final)
        sync(self.path)
        self.manifests[manifest.step] = manifest
        if replaced.exists():
            self._settle_replaced(replaced)

    def _settle_replaced(self, old: Path) -> None:
        final = self.path / old.name.removeprefix(_REPLACED)
        if not final.exists():
            os.rename(old, final)
            return
        for path in [path for path in old.iterdir() if not _is_ours(path)]:
            os.rename(path, final / path.name)
        self._empty(old)

    def prune(self, retention: Retention, ranked_by: list[str] | None) -> None:
        whole, weights = retention.choose(self.manifests, ranked_by)
        for step in [step for step in self.manifests if step not in whole]:
            path, manifest = self.step_path(step), self.manifests[step]
            if not (path / NAME).exists():  # the user has taken it away
                del self.manifests[step]
            elif step not in weights:
                os.rename(path / NAME, path / _DELETING)
                del self.manifests[step]
                self._empty(path)
            elif not manifest.weights_only:
                files = {name: manifest.files[name] for name in manifest.weight_files()}
                self.manifests[step] = dataclasses.replace(manifest, files=files, weights_only=True)
                write_atomically(path / NAME, self.manifests[step].text())
                for name in manifest.files.keys() - files.keys():
                    (path / name).unlink(missing_ok=True)

    def _empty(self, folder: Path) -> None:
        for path in sorted(filter(_is_ours, folder.iterdir()), key=lambda path: path.name == _DELETING):
            path.unlink()
        with suppress(OSError):  # the user's own files stay, and so does their folder
            folder.rmdir()

    def set_aside(self, steps: list[int], why: str) -> Path:
        """Move checkpoints to a new subfolder, which is itself a run's folder."""
        target = next(path for number in count(1) if not (path := self.path / f"{why}_{number}").exists())
        target.mkdir()
        for step in sorted(steps):  # oldest first: after a crash here, the newest is still the one found
            os.rename(self.step_path(step), target / self.step_path(step).name)
            self.manifests.pop(step, None)
        sync(self.path)
        return target

    def note_rewind(self, manifest: Manifest, new_id: str) -> None:
        """Until the next save, only this says that the checkpoint now starts a new run."""
        write_atomically(self.path / _REWIND, json.dumps({"from": [manifest.run_id, manifest.step], "to": new_id}))

    def run_id_of(self, manifest: Manifest) -> str:
        with suppress(OSError, ValueError, KeyError, TypeError):
            note = json.loads((self.path / _REWIND).read_bytes())
            if note["from"] == [manifest.run_id, manifest.step]:
                return str(note["to"])
        return manifest.run_id
