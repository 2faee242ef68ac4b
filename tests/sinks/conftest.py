import contextlib
import io
import runpy
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from camshaft.cli import main
from camshaft.sinks.delivery import process
from tests.sinks.server import Server


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    from mlflow import MlflowClient

    folder = tmp_path_factory.mktemp("template")
    with contextlib.chdir(folder):  # where the default experiment keeps its artifacts
        MlflowClient(f"sqlite:///{folder}/mlflow.db").search_experiments()
    return folder / "mlflow.db"


@pytest.fixture
def uri(empty_database, tmp_path):
    return f"sqlite:///{shutil.copy(empty_database, tmp_path / 'store.db')}"


@pytest.fixture
def client(uri):
    from mlflow import MlflowClient

    return MlflowClient(uri)


@pytest.fixture(scope="module")
def server(empty_database, tmp_path_factory):
    running = Server(Path(shutil.copy(empty_database, tmp_path_factory.mktemp("server"))))
    running.start()
    yield running
    running.kill()


class InlineSender:
    """Runs the real sender inside the test at the run's end, which saves importing mlflow each time."""

    def __init__(self, segment, uri, folder=None):
        self.segment, self.uri, self.ids = segment, uri, {}
        self.run_is_over = threading.Event()
        self.run_is_over.set()

    def finish(self, *, urgent):
        from camshaft.sinks.delivery.sender import Sender

        if not urgent:  # an urgent end stands for a node that could send nothing
            Sender(self.segment, self.uri, self).run()
        return not urgent

    def tell(self, name, value):
        self.ids[name] = value

    def say(self, text):
        assert "Cannot send" not in text, text
        print(text)

    def working_on(self, task, *, seconds):
        return contextlib.nullcontext()

    def attend(self):
        pass

    def progress(self):
        pass


@pytest.fixture
def inline_sender(monkeypatch):
    monkeypatch.setattr(process, "SenderProcess", InlineSender)
    monkeypatch.setattr("camshaft.sinks.mlflow_sync.SenderProcess", InlineSender)


@pytest.fixture
def full_disk(monkeypatch):
    """`with full_disk(n):` lets the sinks write n more bytes."""
    import errno
    import os

    @contextlib.contextmanager
    def filling(room):
        def write(descriptor, data):
            nonlocal room
            if room == 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            written = os.write(descriptor, data[:room])
            room -= written
            return written

        with monkeypatch.context() as patch:
            patch.setattr("camshaft.sinks.appender.os", SimpleNamespace(**{**vars(os), "write": write}))
            yield

    return filling


@pytest.fixture
def quick(inline_sender, monkeypatch, uri):
    """The export and the trial run within the test, which saves importing torch for each."""
    import mlflow

    def run(command, **options):
        with monkeypatch.context() as patch, contextlib.redirect_stdout(io.StringIO()):
            if "export" in command:
                return SimpleNamespace(returncode=main([*map(str, command[4:])]), stderr=b"")
            patch.setattr(sys, "argv", command[2:])
            patch.setattr(sys, "path", [*sys.path])
            try:
                runpy.run_path(command[2], run_name="__main__")
            except AssertionError as error:
                return SimpleNamespace(returncode=1, stderr=str(error).encode())
            return SimpleNamespace(returncode=0)

    for module in ("delivery.outbox", "model.recipe"):
        monkeypatch.setattr(f"camshaft.sinks.{module}.subprocess", SimpleNamespace(**{**vars(subprocess), "run": run}))
    monkeypatch.setattr(sys, "path", [*sys.path])  # loading a model adds its code
    monkeypatch.setattr("mlflow.pyfunc.warn_dependency_requirement_mismatches", lambda requirements: None)  # it is slow
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    return mlflow
