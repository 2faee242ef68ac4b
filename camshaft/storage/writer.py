"""Writing snapshots in the background, one at a time."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from camshaft.common.paths import Location
from camshaft.common.remote_path import RemotePath
from camshaft.distributed.collectives import together
from camshaft.distributed.layout import Layout
from camshaft.storage.errors import CheckpointError
from camshaft.storage.folder import sync
from camshaft.storage.manifest import Manifest
from camshaft.storage.places import Folder
from camshaft.storage.retention import Retention
from camshaft.storage.snapshot import Snapshot, first_non_finite
from camshaft.storage.tensor_files import save_file

#: The writers talk through a group of their own, so that they never cross the training's messages.
GROUP = "save"


class Written(NamedTuple):
    manifest: Manifest
    #: The tensor that kept the checkpoint from being written, if any.
    non_finite: str | None
    best_step: int | None


def write_tensors(path: Location, tensors: dict[str, Tensor], metadata: dict[str, str]) -> dict[str, Any]:
    """Write one file to a disk or a store, and return its entry in the manifest."""
    entry = save_file(tensors, path, metadata)
    if not isinstance(path, RemotePath):
        sync(path)
    return entry


class Writer:
    def __init__(self, folder: Folder, retention: Retention, layout: Layout) -> None:
        self._folder, self._retention, self._layout = folder, retention, layout
        self._thread: threading.Thread | None = None
        self._ended = threading.Event()
        self._written: Written | None = None
        #: Never cleared, so that every rank raises the error at the same place.
        self.failure: CheckpointError | None = None
        if layout.world_size > 1:
            layout.host_group(GROUP)

    def prepare(self, snapshot: Snapshot, manifest: Manifest) -> None:
        self._ended.clear()
        # GracefulStop looks for a thread of this name before it ends the process.
        self._thread = threading.Thread(target=self._work, args=(snapshot, manifest), name="camshaft-save", daemon=True)

    def start(self) -> None:
        if self._thread is not None and self._thread.ident is None:
            self._thread.start()

    def collect(self, *, wait: bool) -> Written | None:
        """The outcome of the last write, once, when it has ended well."""
        if self._thread is None or not (wait or self._ended.is_set()):
            return None
        self.start()
        # Not join alone: once Ctrl-C has interrupted a join, Python takes the thread for ended.
        self._ended.wait()
        self._thread.join()
        written, self._thread, self._written = self._written, None, None
        return written

    def _work(self, snapshot: Snapshot, manifest: Manifest) -> None:
        try:
            self._written = self._write(snapshot, manifest)
        except BaseException as error:
            self.failure = CheckpointError(
                f"Step {manifest.step} could not be saved in {self._folder.path}: {str(error).rstrip('.')}. "
                "The earlier checkpoints are whole; remove the cause and run again."
            )
            self.failure.__cause__ = error
            if self._layout.rank == 0:
                self._folder.discard(manifest.step)
        finally:
            self._ended.set()

    def _write(self, snapshot: Snapshot, manifest: Manifest) -> Written:
        folder, first = self._folder, self._layout.rank == 0
        non_finite = next(filter(None, self._together(lambda: first_non_finite(snapshot))), None)
        if non_finite is not None:
            return Written(manifest, non_finite, None)

        draft = folder.path / self._together(lambda: folder.begin(manifest.step) if first else None)[0]

        def write_files() -> dict[str, Any]:
            draft.mkdir(exist_ok=True)
            return {name: write_tensors(draft / name, *contents) for name, contents in snapshot.files().items()}

        files = {name: entry for written in self._together(write_files) for name, entry in written.items()}
        manifest = dataclasses.replace(manifest, files=files)

        def commit() -> int | None:
            folder.commit(manifest)
            folder.prune(self._retention, manifest.ranked_by)
            return folder.best_step(manifest.ranked_by)

        return Written(manifest, None, self._together(lambda: commit() if first else None)[0])

    def _together(self, work: Callable[[], Any]) -> list[Any]:
        return together(self._layout, work, CheckpointError, GROUP)
