"""Files and models on their way to MLflow. A file's path in the outbox is its path among the run's artifacts."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from camshaft.common.paths import absolute, remote_path
from camshaft.sinks.delivery import logged_model
from camshaft.sinks.delivery.lifeline import Lifeline
from camshaft.sinks.delivery.remote import RemoteRun

_EXPORT_SECONDS = 1800
_MODEL_SECONDS = 120  # for the requests around a logged model's upload
_SLOWEST_UPLOAD = 500_000  # bytes a second
_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"


class Outbox:
    def __init__(self, folder: Path, lifeline: Lifeline) -> None:
        self._folder, self._lifeline = folder, lifeline
        self._drafts = folder.with_name("drafts")  # so that half a file is never uploaded
        self._models = folder.with_name("models")

    def put(self, files: Mapping[str, bytes]) -> None:
        for path, data in files.items():
            self._drafts.mkdir(exist_ok=True)
            (self._drafts / "file").write_bytes(data)
            self._admit(self._drafts / "file", path)

    def export_model(self, checkpoint: str, record: Mapping[str, Any]) -> None:
        """Export rather than copy: a checkpoint may be sharded, or have averaged weights."""
        self._drafts.mkdir(exist_ok=True)
        draft = self._drafts / "model.safetensors"
        draft.unlink(missing_ok=True)
        paths = filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[3])])
        with self._lifeline.working_on(f"export {checkpoint}", seconds=_EXPORT_SECONDS):
            export = subprocess.run(
                [sys.executable, "-P", "-m", "camshaft.cli", "export", absolute(checkpoint), draft],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
            )
        if export.returncode == 0 and draft.exists():
            self._stage_model(draft, checkpoint, record)
            self._admit(draft, "model/model.safetensors")
        else:  # trying again would not bring back a deleted checkpoint
            why = export.stderr.decode(errors="replace")[-400:]
            self._lifeline.say(f"MLflow gets no model: `camshaft export` failed on {checkpoint}. {why}")

    def _stage_model(self, weights: Path, checkpoint: str, record: Mapping[str, Any]) -> None:
        draft = self._drafts / "model"
        shutil.rmtree(draft, ignore_errors=True)
        try:
            with self._lifeline.working_on(f"stage {checkpoint}", seconds=_EXPORT_SECONDS):
                identity = logged_model.stage(draft, weights, remote_path(checkpoint) or Path(checkpoint), record)
        except (ValueError, TypeError, KeyError) as error:
            self._lifeline.say(f"MLflow gets only the weights: the spool's record of the model is damaged. {error}")
            return
        self._models.mkdir(exist_ok=True)
        if not any(folder.name.endswith(identity) for folder in self._waiting_models()):
            draft.rename(self._models / f"{time.time_ns():020}-{identity}")  # so that the newest is sent last

    def is_empty(self) -> bool:
        return not self._waiting_files() and not self._waiting_models()

    def _waiting_files(self) -> list[Path]:
        if self._folder.is_symlink():  # what is uploaded gets deleted, so it must be ours
            return []
        paths = (Path(folder, name) for folder, _, names in os.walk(self._folder) for name in names)
        return sorted(path for path in paths if not path.is_symlink())

    def _waiting_models(self) -> list[Path]:
        folders = [] if self._models.is_symlink() else sorted(self._models.glob("*"))
        return [each for each in folders if not any(path.is_symlink() for path in (each, *each.rglob("*")))]

    def upload(self, remote: RemoteRun) -> None:
        for path in self._waiting_files():
            with self._uploading(path, seconds=path.stat().st_size / _SLOWEST_UPLOAD):
                remote.upload(path, path.parent.relative_to(self._folder).as_posix())
            path.unlink()
            self._lifeline.progress()
        for folder in self._waiting_models():
            size = sum(path.stat().st_size for path in folder.rglob("*"))
            with self._uploading(folder, seconds=_MODEL_SECONDS + size / _SLOWEST_UPLOAD):
                model_id = logged_model.send(folder, remote.client, remote.id, self._lifeline)
            if model_id is not None:
                self._lifeline.tell("model_uri", f"models:/{model_id}")
            self._drafts.mkdir(exist_ok=True)
            shutil.rmtree(folder.replace(self._drafts / folder.name))  # so that half a model never waits

    @contextmanager
    def _uploading(self, path: Path, *, seconds: float) -> Iterator[None]:
        """A server that passes a file on to its own store answers only when that is done, so wait for longer."""
        usual = os.environ.get(_TIMEOUT, "120")  # MLflow's default
        os.environ[_TIMEOUT] = str(int(usual) + int(seconds))
        try:
            with self._lifeline.working_on(str(path), seconds=seconds):
                yield
        finally:
            os.environ[_TIMEOUT] = usual

    def remove(self) -> None:
        for folder in (self._folder, self._drafts, self._models):
            shutil.rmtree(folder, ignore_errors=True)

    def _admit(self, draft: Path, path: str) -> None:
        (self._folder / path).parent.mkdir(parents=True, exist_ok=True)
        draft.replace(self._folder / path)
