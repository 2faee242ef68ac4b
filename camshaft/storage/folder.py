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
from camshaft.storage import notes
from camshaft.storage.errors import CheckpointError, Damaged
from camshaft.storage.manifest import FILE_NAME, NAME, Manifest, read_manifest
from camshaft.storage.retention import Retention, ranking

LOCK = ".camshaft.lock"
_STEP = re.compile(r"step_(\d{8,})", re.ASCII)
_PARTIAL, _REPLACED = ".partial.", ".replaced."
_DELETING = ".deleting.json"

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
    if draft.is_symlink():
        draft.unlink()
    draft.write_text(text, encoding="utf-8")
    sync(draft)
    os.replace(draft, path)
    sync(path.parent)


def _is_ours(path: Path) -> bool:
    return bool(FILE_NAME.fullmatch(path.name)) or path.name in (NAME, _PARTIAL + NAME, _DELETING, notes.HOME)


def _move(path: Path, target: Path) -> None:
    """Move one folder down. A relative link has to be made anew, or it would point elsewhere."""
    if path.is_symlink() and not path.readlink().is_absolute():
        target.symlink_to(".." / path.readlink())
        path.unlink()
    else:
        os.rename(path, target)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        #: The checkpoints that retention looks after, so that a save need not read them all again.
        self.manifests: dict[int, Manifest] = {}
        self.protected = notes.Protected()
        self.note: notes.RunNote | None = None

    def step_path(self, step: int) -> Path:
        return self.path / f"step_{step:08d}"

    def partial_path(self, step: int) -> Path:
        return self.path / (_PARTIAL + self.step_path(step).name)

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, or the remains of one, newest first."""
        folders = [(step, path) for step, path in self._named_as_steps().items() if path.is_dir()]
        folders = [(step, path) for step, path in folders if not (path / _DELETING).exists()]
        return sorted((step for step, path in folders if any(map(_is_ours, path.iterdir()))), reverse=True)

    def hollow_steps(self) -> dict[int, str]:
        """What has a step's name and nothing of a checkpoint, as after a cut-off copy or a purge, and why."""
        hollow = {}
        for step, path in self._named_as_steps().items():
            if not path.is_dir():
                linked = path.is_symlink()
                hollow[step] = f"It links to {path.readlink()}, where no folder is." if linked else "It is no folder."
            elif not any(path.iterdir()):
                hollow[step] = "It is empty."
            elif path.is_symlink() and (path / _DELETING).exists():
                hollow[step] = f"It links to {path.readlink()}, which has been pruned."
        return hollow

    def remains(self) -> list[str]:
        """In a folder with no checkpoint, the names of what is left of lost ones."""
        note = notes.read_run_note(self.path)
        if note is not None and not note.run_id:  # the run has saved nothing yet, so these are the user's or older
            return []
        names = [path.name for path in self._named_as_steps().values()]
        if not any(self.path.glob("earlier_*")):  # otherwise the user may have started over since
            names += [path.name for path in self.path.glob("damaged_*") if any(path.glob("step_*"))]
        return sorted(names)

    def traces(self) -> list[str]:
        """Weaker signs, which `rm -r run/*` or a start with resume=False leaves as well."""
        if (note := notes.read_run_note(self.path)) is not None:
            return [notes.RUN] if note.run_id else []
        return sorted(path.name for pattern in (notes.REWIND, "earlier_*") for path in self.path.glob(pattern))

    def _named_as_steps(self) -> dict[int, Path]:
        return {int(match[1]): path for path in self.path.iterdir() if (match := _STEP.fullmatch(path.name))}

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its process dies, and forked loader workers do not inherit it."""
        taken = CheckpointError(f"Another run is using {self.path}. Stop that one, or choose another directory.")
        self._refuse_a_step()
        self.path.mkdir(parents=True, exist_ok=True)
        key = self.path.resolve()
        if key in _locked_here:
            raise taken
        self._unshare_the_lock()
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

    def _unshare_the_lock(self) -> None:
        """A copy made of links, as by `cp -al`, has the original's lock, and could not train beside it."""
        lock = self.path / LOCK
        if lock.is_symlink():
            lock.unlink()
        elif lock.exists() and lock.stat().st_nlink > 1:
            note = notes.read_run_note(self.path)
            if note is not None and not notes.is_same_folder(note.home, self.path):
                lock.unlink()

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
                (os.unlink if path.is_symlink() else shutil.rmtree)(path)
            elif path.name.startswith(_REPLACED) and _STEP.fullmatch(path.name.removeprefix(_REPLACED)):
                self._settle_replaced(path)
            elif _STEP.fullmatch(path.name) and not path.is_symlink() and (path / _DELETING).exists():
                self._empty(path)

    def commit(self, manifest: Manifest) -> None:
        """Make the written files a checkpoint, by one rename."""
        partial, final = self.partial_path(manifest.step), self.step_path(manifest.step)
        (partial / notes.HOME).write_text(json.dumps({"home": str(self.path.resolve())}), encoding="utf-8")
        sync(partial / notes.HOME)
        write_atomically(partial / NAME, manifest.text())
        replaced = self.path / (_REPLACED + final.name)
        if os.path.lexists(final):
            os.rename(final, replaced)
        os.rename(partial, final)
        sync(self.path)
        if manifest.step not in self.protected.unranked:
            self.manifests[manifest.step] = manifest
        if os.path.lexists(replaced):
            self._settle_replaced(replaced)
        if self.note is not None and not (self.note.saved and self.note.run_id == manifest.run_id):
            self.keep_note(dataclasses.replace(self.note, run_id=manifest.run_id, saved=True))

    def _settle_replaced(self, old: Path) -> None:
        final = self.path / old.name.removeprefix(_REPLACED)
        if not os.path.lexists(final):
            os.rename(old, final)
            return
        if old.is_symlink() or not old.is_dir():
            old.unlink()
            return
        for path in [path for path in old.iterdir() if not _is_ours(path)]:
            os.rename(path, final / path.name)
        self._empty(old)

    def prune(self, retention: Retention, ranked_by: list[str] | None) -> None:
        whole, weights = retention.choose(self.manifests, ranked_by)
        for step in [step for step in self.manifests if step not in whole and step not in self.protected.steps]:
            path, manifest = self.step_path(step), self.manifests[step]
            if path.is_symlink():  # the files behind it may be another run's
                continue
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
        target = next(path for number in count(1) if not os.path.lexists(path := self.path / f"{why}_{number}"))
        target.mkdir()
        for step in sorted(steps):  # oldest first: after a crash here, the newest is still the one found
            _move(self.step_path(step), target / self.step_path(step).name)
            self.manifests.pop(step, None)
        sync(self.path)
        return target

    def keep_note(self, note: notes.RunNote) -> None:
        if note != notes.read_run_note(self.path):
            write_atomically(self.path / notes.RUN, note.text())
        self.note = note

    def protect(self, protected: notes.Protected) -> None:
        """Make these the protected steps, for this start and all later ones."""
        if protected != notes.read_protected(self.path):
            write_atomically(self.path / notes.PROTECTED, protected.text())
        self.protected = protected
        self.manifests = {step: each for step, each in self.manifests.items() if step not in protected.unranked}

    def protect_all(self, *, unranked: bool) -> None:
        steps = frozenset(self.steps())
        self.protect(notes.Protected(steps, steps if unranked else self.protected.unranked))

    def best_step(self, ranked_by: list[str] | None) -> int | None:
        return next(iter(ranking(self.manifests, ranked_by)), None)
