"""Writing snapshots in the background, one at a time."""

import dataclasses
import os
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import save_file
from torch import Tensor

from camshaft.distributed.collectives import together
from camshaft.distributed.layout import Layout
from camshaft.storage.errors import CheckpointError
from camshaft.storage.folder import RunFolder, sync
from camshaft.storage.manifest import Manifest, describe_file
from camshaft.storage.retention import Retention, ranking
from camshaft.storage.snapshot import Snapshot, first_non_finite

#: The writers talk through a group of their own, so that they never cross the training's messages.
GROUP = "save"


class Written(NamedTuple):
    manifest: Manifest
    #: The tensor that kept the checkpoint from being written, if any.
    non_finite: str | None
    best_step: int | None


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    path.touch()
    mode = path.stat().st_mode  # safetensors ignores the umask
    save_file(tensors, path, metadata)
    os.chmod(path, mode)
    sync(path)


class Writer:
    def __init__(self, folder: RunFolder, retention: Retention, layout: Layout) -> None:
        self._folder, self._retention, self._layout = folder, retention, layout
        self._thread: threading.Thread | None = None
        self._ended = threading.Event()
        self._written: Written | None = None
        #: It stays, so that every rank raises it at the same place.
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
                f"Step {manifest.step} could not be saved in {self._folder.path}: {error}. "
                "The earlier checkpoints are whole; remove the cause and run again."
            )
            self.failure.__cause__ = error
            if self._layout.rank == 0:
                shutil.rmtree(self._folder.partial_path(manifest.step), ignore_errors=True)
        finally:
            self._ended.set()

    def _write(self, snapshot: Snapshot, manifest: Manifest) -> Written:
        folder, first = self._folder, self._layout.rank == 0
        partial = folder.partial_path(manifest.step)
        non_finite = next(filter(None, self._together(lambda: first_non_finite(snapshot))), None)
        if non_finite is not None:
            return Written(manifest, non_finite, None)

        def write_files() -> dict[str, Any]:
            partial.mkdir(exist_ok=True)
            files = snapshot.files()
            for name, (tensors, metadata) in files.items():
                write_tensors(partial / name, tensors, metadata)
            return {name: describe_file(partial, name) for name in files}

        files = {name: entry for written in self._together(write_files) for name, entry in written.items()}
        manifest = dataclasses.replace(manifest, files=files)

        def commit() -> int | None:
            folder.commit(manifest)
            folder.prune(self._retention, manifest.ranked_by)
            return next(iter(ranking(folder.manifests, manifest.ranked_by)), None)

        return Written(manifest, None, self._together(lambda: commit() if first else None)[0])

    def _together(self, work: Callable[[], Any]) -> list[Any]:
        return together(self._layout, work, CheckpointError, GROUP)
