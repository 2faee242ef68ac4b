"""Files on their way to the run's artifacts. A file's path in the outbox is its path there."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from camshaft.sinks.delivery.lifeline import Lifeline
from camshaft.sinks.delivery.remote import RemoteRun

_EXPORT_SECONDS = 1800
_SLOWEST_UPLOAD = 500_000  # bytes a second


class Outbox:
    def __init__(self, folder: Path, lifeline: Lifeline) -> None:
        self._folder, self._lifeline = folder, lifeline
        self._drafts = folder.with_name("drafts")  # so that half a file is never uploaded

    def put(self, files: Mapping[str, bytes]) -> None:
        for path, data in files.items():
            self._drafts.mkdir(exist_ok=True)
            (self._drafts / "file").write_bytes(data)
            self._admit(self._drafts / "file", path)

    def export_model(self, checkpoint: str) -> None:
        """Export rather than copy: a checkpoint may be sharded, or have averaged weights."""
        self._drafts.mkdir(exist_ok=True)
        draft = self._drafts / "model.safetensors"
        draft.unlink(missing_ok=True)
        paths = filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[3])])
        with self._lifeline.working_on(f"export {checkpoint}", seconds=_EXPORT_SECONDS):
            export = subprocess.run(
                [sys.executable, "-P", "-m", "camshaft.cli", "export", os.path.abspath(checkpoint), draft],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
            )
        if export.returncode == 0 and draft.exists():
            self._admit(draft, "model/model.safetensors")
        else:  # trying again would not bring back a deleted checkpoint
            why = export.stderr.decode(errors="replace")[-400:]
            self._lifeline.say(f"MLflow gets no model: `camshaft export` failed on {checkpoint}. {why}")

    def waiting(self) -> list[Path]:
        if self._folder.is_symlink():  # what is uploaded gets deleted, so it must be ours
            return []
        paths = (Path(folder, name) for folder, _, names in os.walk(self._folder) for name in names)
        return sorted(path for path in paths if not path.is_symlink())

    def upload(self, remote: RemoteRun) -> None:
        for path in self.waiting():
            with self._lifeline.working_on(str(path), seconds=path.stat().st_size / _SLOWEST_UPLOAD):
                remote.upload(path, path.parent.relative_to(self._folder).as_posix())
            path.unlink()
            self._lifeline.progress()

    def remove(self) -> None:
        for folder in (self._folder, self._drafts):
            shutil.rmtree(folder, ignore_errors=True)

    def _admit(self, draft: Path, path: str) -> None:
        (self._folder / path).parent.mkdir(parents=True, exist_ok=True)
        draft.replace(self._folder / path)
