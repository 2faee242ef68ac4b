"""A run's folder on a file system. A crash between any two operations here leaves it usable."""

import errno
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from camshaft.common.notices import warn
from camshaft.storage import notes
from camshaft.storage.folder import LOCK, STEP, RunFolder, sync
from camshaft.storage.manifest import FILE_NAME, NAME, UPLOAD, Manifest

_PARTIAL, _REPLACED = ".partial.", ".replaced."
_DELETING = ".deleting.json"

#: POSIX locks belong to the process, so they cannot tell two engines within it apart.
_locked_here: set[Path] = set()


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(_PARTIAL + path.name)
    if draft.is_symlink():
        draft.unlink()
    draft.write_text(text, encoding="utf-8")
    sync(draft)
    os.replace(draft, path)
    sync(path.parent)


def _is_ours(path: Path) -> bool:
    named = path.name in (NAME, _PARTIAL + NAME, _DELETING, notes.HOME, notes.CHANGING)
    return named or any(pattern.fullmatch(path.name) for pattern in (FILE_NAME, UPLOAD))


def _move(path: Path, target: Path) -> None:
    """Move one folder down. A relative link has to be made anew, or it would point elsewhere."""
    if path.is_symlink() and not path.readlink().is_absolute():
        target.symlink_to(".." / path.readlink())
        path.unlink()
    else:
        os.rename(path, target)


class LocalFolder(RunFolder[Path]):
    def steps(self) -> list[int]:
        folders = [(step, path) for step, path in self._named_as_steps().items() if path.is_dir()]
        folders = [(step, path) for step, path in folders if not (path / _DELETING).exists()]
        return sorted((step for step, path in folders if any(map(_is_ours, path.iterdir()))), reverse=True)

    def hollow_steps(self) -> dict[int, str]:
        hollow = {}
        for step, path in self._named_as_steps().items():
            if not path.is_dir():
                subject = f"It links to {path.readlink()}, which" if path.is_symlink() else "It"
                hollow[step] = f"{subject} is not a folder."
            elif not any(path.iterdir()):
                hollow[step] = "It is empty."
            elif path.is_symlink() and (path / _DELETING).exists():
                hollow[step] = f"It links to {path.readlink()}, which has been deleted."
        return hollow

    def _step_names(self) -> list[str]:
        return [path.name for path in self._named_as_steps().values()]

    def _named_as_steps(self) -> dict[int, Path]:
        return {int(match[1]): path for path in self.path.iterdir() if (match := STEP.fullmatch(path.name))}

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its process dies, and forked loader workers do not inherit it."""
        self._refuse_a_step()
        self.path.mkdir(parents=True, exist_ok=True)
        key = self.path.resolve()
        if key in _locked_here:
            raise self._taken()
        self._unshare_the_lock()
        with (self.path / LOCK).open("a") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise self._taken() from None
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

    def recover(self) -> None:
        for path in sorted(self.path.iterdir()):
            if path.name.startswith(_PARTIAL) and STEP.fullmatch(path.name.removeprefix(_PARTIAL)):
                (os.unlink if path.is_symlink() else shutil.rmtree)(path)
            elif path.name.startswith(_REPLACED) and STEP.fullmatch(path.name.removeprefix(_REPLACED)):
                self._settle_replaced(path)
            elif STEP.fullmatch(path.name) and not path.is_symlink() and (path / _DELETING).exists():
                self._empty(path)

    def begin(self, step: int) -> str:
        return _PARTIAL + self.step_path(step).name

    def discard(self, step: int) -> None:
        shutil.rmtree(self.path / self.begin(step), ignore_errors=True)

    def _publish(self, manifest: Manifest) -> Manifest:
        """By one rename."""
        partial, final = self.path / self.begin(manifest.step), self.step_path(manifest.step)
        (partial / notes.HOME).write_text(json.dumps({"home": str(self.path.resolve())}), encoding="utf-8")
        sync(partial / notes.HOME)
        write_atomically(partial / NAME, manifest.text())
        replaced = self.path / (_REPLACED + final.name)
        if os.path.lexists(final):
            os.rename(final, replaced)
        os.rename(partial, final)
        sync(self.path)
        return manifest

    def _clear_replaced(self, manifest: Manifest) -> None:
        if os.path.lexists(replaced := self.path / (_REPLACED + self.step_path(manifest.step).name)):
            self._settle_replaced(replaced)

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

    def _delete(self, step: Path) -> None:
        os.rename(step / NAME, step / _DELETING)
        self._empty(step)

    def _thin_out(self, step: Path, manifest: Manifest, dropped: set[str]) -> None:
        write_atomically(step / NAME, manifest.text())
        for name in dropped:
            (step / manifest.upload / name).unlink(missing_ok=True)

    def _empty(self, folder: Path) -> None:
        for path in sorted(filter(_is_ours, folder.iterdir()), key=lambda path: path.name == _DELETING):
            if UPLOAD.fullmatch(path.name) and path.is_dir() and not path.is_symlink():  # copied from a store
                shutil.rmtree(path)
            else:
                path.unlink()
        with suppress(OSError):  # the user's own files stay, and so does their folder
            folder.rmdir()

    def _move(self, steps: list[Path], target: Path) -> None:
        target.mkdir()
        for step in steps:
            _move(step, target / step.name)
        sync(self.path)

    def _write_note(self, name: str, text: str) -> None:
        write_atomically(self.path / name, text)
