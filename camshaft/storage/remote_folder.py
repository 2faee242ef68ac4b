"""A run's folder in an object store, which has no rename. A crash between any two requests leaves it usable.

Each save writes to a subfolder with a new name, so it never touches a file that a manifest names. One write of
the manifest then commits it. The marker `CHANGING` tells an unfinished change from a checkpoint that has lost files.
A save's marker holds the name of its subfolder.
"""

import json
import secrets
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from camshaft.common.buckets import Changed, impatiently, in_parallel
from camshaft.common.remote_path import RemotePath
from camshaft.storage.errors import CheckpointError, Damaged
from camshaft.storage.folder import LOCK, STEP, RunFolder
from camshaft.storage.lease import Lease
from camshaft.storage.manifest import FILE_NAME, NAME, UPLOAD, Manifest, read_manifest
from camshaft.storage.notes import CHANGING, HOME

#: It has an empty object for each upload that a later run has cleared. The ranks of its own run may yet add to it.
_ABANDONED = ".abandoned"


def _is_ours(name: str) -> bool:
    """`name` is relative to a step's folder. One that was copied from a disk has its files in no subfolder."""
    upload, _, file = name.rpartition("/")
    return name in (NAME, HOME) or bool(FILE_NAME.fullmatch(file) and (not upload or UPLOAD.fullmatch(upload)))


def _has_checkpoint(sizes: dict[str, int]) -> bool:
    """Whether a step's folder has a checkpoint. `HOME` alone does not count: a run that lost its lease may leave it."""
    return bool(sizes.get(NAME)) or (CHANGING not in sizes and any(_is_ours(name) and name != HOME for name in sizes))


class RemoteFolder(RunFolder[RemotePath]):
    _lease: Lease
    #: The subfolder of the save under way, for as long as no manifest can name it.
    _upload = ""

    def _contents(self) -> dict[int, dict[str, int]]:
        """By step, the sizes of the files within its folder."""
        contents: dict[int, dict[str, int]] = defaultdict(dict)
        files = self.path.files()
        for name, size in files.items():
            first, _, rest = name.partition("/")
            if rest and (match := STEP.fullmatch(first)):
                contents[int(match[1])][rest] = size
        for sizes in contents.values():
            uploads = {name.rpartition("/")[0] for name in sizes if _is_ours(name) and name != HOME}
            if uploads and all(f"{_ABANDONED}/{upload}" in files for upload in uploads):
                sizes[CHANGING] = 0  # these files came after their marker was cleared
        return contents

    def steps(self) -> list[int]:
        return sorted((step for step, sizes in self._contents().items() if _has_checkpoint(sizes)), reverse=True)

    def _step_names(self) -> list[str]:
        return [self.step_path(step).name for step in self._contents()]

    @contextmanager
    def locked(self) -> Iterator[None]:
        self._lease = Lease(self.path / LOCK)
        self.path.is_dir()  # a listing's error says what is wrong with the keys or the bucket, unlike a look at a file
        self._refuse_a_step()
        self.path.delete([f"{LOCK}.absent"])  # keys that cannot delete would otherwise fail only at the first save
        if not self._lease.take():
            raise self._taken()
        with self._lease.kept():
            yield

    def recover(self) -> None:
        for step in [self.step_path(step) for step, sizes in self._contents().items() if CHANGING in sizes]:
            manifest = None
            if step.files().get(NAME):
                # A new version, so that a run that froze just before replacing this manifest no longer can.
                self._write_manifest(step, (step / NAME).read_bytes() + b"\n")
                try:
                    manifest = read_manifest(step)
                except Damaged:  # without a manifest, nothing tells which files are leftovers
                    continue
            self._abandon_the_upload(step, manifest)
            self._sweep(step, manifest)

    def _abandon_the_upload(self, step: RemotePath, manifest: Manifest | None) -> None:
        upload = ""
        with suppress(FileNotFoundError):
            upload = (step / CHANGING).read_bytes().decode(errors="replace")
        if UPLOAD.fullmatch(upload) and (manifest is None or manifest.upload != upload):
            self._write_note(f"{_ABANDONED}/{upload}", "")

    def _mark(self, step: RemotePath, upload: str = "") -> None:
        self._lease.confirm()
        (step / CHANGING).write_bytes(upload.encode())

    def _sweep(self, step: RemotePath, manifest: Manifest | None) -> None:
        """End a change: delete those of our files that the step's manifest does not name, and then the marker."""
        kept = [] if manifest is None else [NAME, HOME, *(f"{manifest.upload}/{n}".lstrip("/") for n in manifest.files)]
        left_over = set(filter(_is_ours, step.files())).difference(kept)
        self._lease.confirm()  # after the listing, which therefore has no file of a run that takes over
        step.delete(left_over)
        step.delete([CHANGING])

    def _write_manifest(self, step: RemotePath, text: bytes) -> None:
        """Write conditionally, so that a process that was frozen cannot replace its successor's manifest."""
        earlier = None
        with suppress(FileNotFoundError):
            earlier = (step / NAME).version()
        self._lease.confirm()
        try:
            (step / NAME).swap(earlier, text)
        except Changed:
            self._lease.confirm()
            if (step / NAME).read_bytes() != text:  # otherwise a first try had arrived, although its answer did not
                raise

    def begin(self, step: int) -> str:
        self._upload = f"upload_{secrets.token_hex(8)}"
        self._mark(self.step_path(step), self._upload)
        return f"{self.step_path(step).name}/{self._upload}"

    def discard(self, step: int) -> None:
        upload, self._upload = self._upload, ""
        if upload:
            with impatiently(), suppress(OSError):  # the marker stays, so the next run clears the rest
                (self.step_path(step) / upload).delete((self.step_path(step) / upload).files())

    def _publish(self, manifest: Manifest) -> Manifest:
        step, manifest = self.step_path(manifest.step), replace(manifest, upload=self._upload)
        self._write_note(f"{step.name}/{HOME}", json.dumps({"home": str(self.path)}))
        self._upload = ""
        self._write_manifest(step, manifest.text().encode())
        try:
            self._lease.confirm()
        except CheckpointError:
            # The process froze with the manifest about to be sent, and its successor may have cleared the files.
            if read_manifest(step).upload == manifest.upload and not (step / manifest.upload).is_dir():
                step.delete([NAME])
            raise
        return manifest

    def _clear_replaced(self, manifest: Manifest) -> None:
        self._sweep(self.step_path(manifest.step), manifest)

    def _delete(self, step: RemotePath) -> None:
        self._mark(step)
        self._write_manifest(step, b"")  # empty it, since a write can be conditional and a deletion cannot
        self._sweep(step, None)

    def _thin_out(self, step: RemotePath, manifest: Manifest, dropped: set[str]) -> None:
        self._mark(step)
        self._write_manifest(step, manifest.text().encode())
        self._sweep(step, manifest)

    def _move(self, steps: list[RemotePath], target: RemotePath) -> None:
        for step in steps:
            self._copy(step, target / step.name)
            self._delete(step)

    def _copy(self, step: RemotePath, copy: RemotePath) -> None:
        """A user's own files are not ours to delete, so they stay where they are."""
        names = list(filter(_is_ours, step.files()))
        self._mark(copy)
        in_parallel(lambda name: (step / name).copy_to(copy / name), set(names) - {NAME})
        if NAME in names:
            (step / NAME).copy_to(copy / NAME)
        copy.delete([CHANGING])

    def _write_note(self, name: str, text: str) -> None:
        self._lease.confirm()
        (self.path / name).write_bytes(text.encode())
