"""A run's folder of checkpoints: the rules that hold on a disk and in an object store, and what each must supply."""

import dataclasses
import errno
import os
import re
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, suppress
from itertools import count
from pathlib import Path
from typing import Generic, TypeVar

from camshaft.common.remote_path import RemotePath
from camshaft.storage import notes
from camshaft.storage.errors import CheckpointError, Damaged
from camshaft.storage.manifest import NAME, Manifest, read_manifest
from camshaft.storage.retention import Retention, ranking

P = TypeVar("P", Path, RemotePath)

LOCK = ".camshaft.lock"
STEP = re.compile(r"step_(\d{8,})", re.ASCII)
_SAME_STORE = "Give every rank the same URL, the same endpoint, and keys for it"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)):  # some network file systems
            raise
    finally:
        os.close(descriptor)


class RunFolder(ABC, Generic[P]):
    """Only the first rank changes it, while it holds `locked()`. A crash at any point must leave it usable."""

    def __init__(self, path: P) -> None:
        self.path: P = path
        #: The checkpoints that retention looks after, so that a save need not read them all again.
        self.manifests: dict[int, Manifest] = {}
        self.protected = notes.Protected()
        self.note: notes.RunNote | None = None

    def step_path(self, step: int) -> P:
        return self.path / f"step_{step:08d}"

    @abstractmethod
    def steps(self) -> list[int]:
        """The steps that have a checkpoint, or the remains of one, newest first."""

    def hollow_steps(self) -> dict[int, str]:
        """What has a step's name and nothing of a checkpoint, as after a cut-off copy or a purge, and why."""
        return {}

    def hollow_newest(self) -> dict[int, str]:
        """The hollow steps after the newest checkpoint, oldest first. A resume takes these for damaged."""
        hollow = self.hollow_steps()
        newest = max(self.steps(), default=-1) if hollow else -1
        return {step: hollow[step] for step in sorted(hollow) if step > newest}

    @abstractmethod
    def _step_names(self) -> list[str]:
        """Of all that is named like a step, whatever it holds."""

    @abstractmethod
    def locked(self) -> AbstractContextManager[None]:
        """Keep other runs out. A run that dies must not keep them out for ever."""

    @abstractmethod
    def recover(self) -> None:
        """Finish or undo whatever a dead run was in the middle of."""

    @abstractmethod
    def begin(self, step: int) -> str:
        """The folder in which all ranks write the step's files, relative to the run's."""

    @abstractmethod
    def discard(self, step: int) -> None:
        """After a failed save, remove what can safely be removed. It raises nothing."""

    @abstractmethod
    def _publish(self, manifest: Manifest) -> Manifest:
        """Make the written files a checkpoint, all at once. Returns the manifest as it was written."""

    @abstractmethod
    def _clear_replaced(self, manifest: Manifest) -> None:
        """Remove the files of an earlier save of the same step."""

    @abstractmethod
    def _delete(self, step: P) -> None: ...

    @abstractmethod
    def _thin_out(self, step: P, manifest: Manifest, dropped: set[str]) -> None: ...

    @abstractmethod
    def _move(self, steps: list[P], target: P) -> None: ...

    @abstractmethod
    def _write_note(self, name: str, text: str) -> None: ...

    def remains(self) -> list[str]:
        """In a folder with no checkpoint, the names of what is left of lost ones."""
        note = notes.read_run_note(self.path)
        if note is not None and not note.run_id:  # no save yet, so no checkpoint of this run can be lost
            return []
        names = self._step_names()
        if not any(self.path.glob("earlier_*")):  # otherwise the user may have started over since
            names += [path.name for path in self.path.glob("damaged_*") if any(path.glob("step_*"))]
        return sorted(names)

    def traces(self) -> list[str]:
        """Weaker signs, which `rm -r run/*` or a start with resume=False leaves as well."""
        if (note := notes.read_run_note(self.path)) is not None:
            return [notes.RUN] if note.run_id else []
        return sorted(path.name for pattern in (notes.REWIND, "earlier_*") for path in self.path.glob(pattern))

    def check_access(self) -> None:
        """Any rank may call it, once the first holds the lock."""
        try:
            if (self.path / LOCK).is_file():
                return
            problem = ""
        except OSError as error:
            problem = f" ({error})"
        remedy = "Choose a directory that all nodes share" if isinstance(self.path, Path) else _SAME_STORE
        raise CheckpointError(f"Not every rank sees {self.path}{problem}. {remedy}.")

    def _taken(self) -> CheckpointError:
        return CheckpointError(f"Another run is using {self.path}. Stop that one, or choose another directory.")

    def _refuse_a_step(self) -> None:
        with suppress(Damaged):  # a run's folder has no manifest of ours
            step = read_manifest(self.path).step
            raise CheckpointError(
                f"{self.path} is one step's folder, and a run needs the folder that holds its steps. To resume from "
                f"this step, pass Checkpoint({str(self.path.parent)!r}, resume={step}). "
                "To start a new run from its weights, call load_model."
            )

    def commit(self, manifest: Manifest) -> None:
        manifest = self._publish(manifest)
        if manifest.step not in self.protected.unranked:
            self.manifests[manifest.step] = manifest
        self._clear_replaced(manifest)
        if self.note is not None and not (self.note.saved and self.note.run_id == manifest.run_id):
            self.keep_note(dataclasses.replace(self.note, run_id=manifest.run_id, saved=True))

    def prune(self, retention: Retention, ranked_by: list[str] | None) -> None:
        whole, weights = retention.choose(self.manifests, ranked_by)
        for step in [step for step in self.manifests if step not in whole and step not in self.protected.steps]:
            path, manifest = self.step_path(step), self.manifests[step]
            if path.is_symlink():  # the files behind it may be another run's
                continue
            if not (path / NAME).is_file():  # the user has taken it away
                del self.manifests[step]
            elif step not in weights:
                del self.manifests[step]
                self._delete(path)
            elif not manifest.weights_only:
                files = {name: manifest.files[name] for name in manifest.weight_files()}
                self.manifests[step] = dataclasses.replace(manifest, files=files, weights_only=True)
                self._thin_out(path, self.manifests[step], manifest.files.keys() - files.keys())

    def set_aside(self, steps: list[int], why: str) -> P:
        """Move checkpoints to a new subfolder, which is itself a run's folder."""
        taken = {path.name for path in self.path.iterdir()}
        target = self.path / next(name for number in count(1) if (name := f"{why}_{number}") not in taken)
        # Oldest first: after a crash here, the newest is still the one found.
        self._move([self.step_path(step) for step in sorted(steps)], target)
        self.manifests = {step: each for step, each in self.manifests.items() if step not in steps}
        return target

    def keep_note(self, note: notes.RunNote) -> None:
        if note != notes.read_run_note(self.path):
            self._write_note(notes.RUN, note.text())
        self.note = note

    def protect(self, protected: notes.Protected) -> None:
        """Make these the protected steps, for this start and all later ones."""
        if protected != notes.read_protected(self.path):
            self._write_note(notes.PROTECTED, protected.text())
        self.protected = protected
        self.manifests = {step: each for step, each in self.manifests.items() if step not in protected.unranked}

    def protect_all(self, *, unranked: bool) -> None:
        steps = frozenset(self.steps())
        self.protect(notes.Protected(steps, steps if unranked else self.protected.unranked))

    def best_step(self, ranked_by: list[str] | None) -> int | None:
        return next(iter(ranking(self.manifests, ranked_by)), None)
