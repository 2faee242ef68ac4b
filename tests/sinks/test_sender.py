"""The sender as a process: kills, signals, outages and locks."""

import os
import shlex
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from camshaft.sinks import MLflowSink
from camshaft.sinks.delivery import process
from camshaft.sinks.mlflow_sync import sync
from tests.sinks.messages import ended, feed, started, steps
from tests.sinks.server import find_run, find_runs, recorded_steps, wait_until

TRAINING = """
import signal, sys
from camshaft.sinks import MLflowSink
from tests.sinks.messages import *

for stop in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
    signal.signal(stop, lambda *_: None)
sink = MLflowSink("e", sys.argv[1])
feed(sink, started("a"), *steps(1, 50))
print(sorted({"mlflow", "rich", "wandb", "tensorboard"} & sys.modules.keys()), flush=True)
input()
feed(sink, *steps(51, 60), ended(60, "KILLED", "SIGTERM"))
"""


def sender_of(pid):
    [sender] = [c for c in psutil.Process(pid).children() if alive(c) and "launch.py" in str(c.cmdline())]
    return sender


def alive(child):
    try:
        return child.is_running() and child.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def training(uri):
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", TRAINING, uri], env=environment, text=True, **pipes) as run:
        try:
            assert run.stdout.readline() == "[]\n"
            yield run
        finally:
            run.kill()


@pytest.fixture
def dead_server():
    with socket.socket() as reserved:  # bound, so that nothing else can answer there
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


def test_after_kill_9_the_sender_sends_the_rest_and_leaves(training, client):
    sender = sender_of(training.pid)
    wait_until(lambda: find_runs(client, "a"))
    training.kill()
    training.wait()
    wait_until(lambda: not alive(sender))
    assert not os.listdir(".camshaft/spool")
    assert recorded_steps(client, "a") == list(range(1, 51))
    assert find_run(client, "a").info.status == "KILLED"


def test_the_sender_is_light_and_outlasts_a_graceful_stop(training, client, capsys):
    sender = sender_of(training.pid)
    for stop in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        sender.send_signal(stop)
        training.send_signal(stop)
    wait_until(lambda: len(recorded_steps(client, "a")) == 50)
    assert alive(sender)
    assert sender.nice() == os.nice(0)  # a lower priority could not be raised again for the wait at the end
    if sys.platform == "linux":
        assert not any("libtorch" in mapping.path for mapping in sender.memory_maps())
    assert find_run(client, "a").info.status == "RUNNING"
    assert sync(Path(".camshaft/spool")) == 0
    assert "its training is running" in capsys.readouterr().err
    training.communicate("\n")
    assert not alive(sender)
    assert recorded_steps(client, "a") == list(range(1, 61))
    assert find_run(client, "a").data.tags["camshaft.stop_reason"] == "SIGTERM"


def test_a_stuck_sender_does_not_outlive_its_run():
    stuck = (
        "import threading; from camshaft.sinks.delivery import lifeline; lifeline._GRACE = 0.1; "
        "lifeline.Lifeline(parent=-1); threading.Event().wait()"
    )
    sender = subprocess.run([sys.executable, "-c", stuck], input=b"", process_group=0, timeout=200)
    assert sender.returncode == -signal.SIGKILL


def test_a_killed_sender_is_replaced(uri, client, capsys):
    sink = MLflowSink("e", uri)
    feed(sink, started("a"), *steps(1, 1500))
    sender = sender_of(os.getpid())
    wait_until(lambda: recorded_steps(client, "a"))
    sender.kill()
    feed(sink, *steps(1501, 1510), ended(1510))
    assert recorded_steps(client, "a") == list(range(1, 1511))
    assert "Starting another" in capsys.readouterr().err


def test_with_no_network_it_gives_up_and_sync_sends_the_rest(dead_server, uri, client, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "sesame42")
    sink = MLflowSink("e", f"http://me:hunter2@{dead_server}", params={"x": "sesame42"}, spool_dir="it's a $X")
    feed(sink, started("a"), *steps(1, 5))
    sender = sender_of(os.getpid())
    assert "hunter2" not in str(sender.cmdline())
    said = []

    def complained():
        feed(sink, *steps(5, 5))
        said.append(capsys.readouterr().err)
        return "Cannot send to MLflow" in said[-1]

    wait_until(complained)
    with monkeypatch.context() as patch:
        patch.setattr(process, "PATIENCE", 0.5)
        feed(sink, ended(5, "FAILED", "cannot read s3://me:hunter2@bucket"))
    said.append(capsys.readouterr().err)
    assert not alive(sender)
    written = "".join(said) + "".join(path.read_text() for path in Path("it's a $X/a").iterdir())
    assert "hunter2" not in written
    assert "sesame42" not in written
    *command, spool = shlex.split(said[-1].splitlines()[-1])
    assert command == ["camshaft", "sync"]
    assert sync(Path(spool), uri) == 0
    assert recorded_steps(client, "a") == [1, 2, 3, 4, 5]
    assert find_run(client, "a").info.status == "FAILED"
    assert not Path(spool).exists()


def test_an_urgent_end_does_not_wait_for_a_locked_database(uri, client, capsys):
    sink = MLflowSink("e", uri)
    with closing(sqlite3.connect("store.db")) as blocker:
        blocker.execute("BEGIN EXCLUSIVE")
        feed(sink, started("a"), *steps(1, 5))
        sender = sender_of(os.getpid())
        feed(sink, ended(5, "KILLED", urgent=True))
    assert not alive(sender)
    assert not find_runs(client, "a")
    assert "camshaft sync" in capsys.readouterr().err


def test_two_runs_can_create_the_default_database_at_once(monkeypatch, tmp_path):
    from mlflow import MlflowClient

    (folder := tmp_path / "50% off? é").mkdir()
    monkeypatch.chdir(folder)
    sinks = {"a": MLflowSink("e"), "b": MLflowSink("e")}
    for run_id, sink in sinks.items():
        feed(sink, started(run_id), *steps(1, 3))
    for sink in sinks.values():
        feed(sink, ended(3))
    assert sorted(os.listdir()) == [".camshaft", "mlflow.db"]
    client = MlflowClient(f"sqlite:///{Path('mlflow.db').rename(tmp_path / 'moved.db')}")
    assert recorded_steps(client, "a") == recorded_steps(client, "b") == [1, 2, 3]


def test_a_sender_stays_for_more_of_its_run_and_is_replaced_once_it_cannot_serve(uri, client, empty_database):
    def more(first, last):
        feed(MLflowSink("e", uri), started("a", first - 1, resumed=first > 1), *steps(first, last), ended(last))
        return sender_of(os.getpid())

    sender = more(1, 2)
    assert more(3, 4) == sender
    assert recorded_steps(client, "a") == [1, 2, 3, 4]
    assert not os.listdir(".camshaft/spool")
    sender.kill()
    wait_until(lambda: not alive(sender))
    sender = more(5, 6)
    assert recorded_steps(client, "a") == [1, 2, 3, 4, 5, 6]
    os.replace(shutil.copy(empty_database, "new.db"), "store.db")
    assert more(7, 8) != sender
    with closing(sqlite3.connect("store.db")) as store:
        assert store.execute("SELECT DISTINCT step FROM metrics ORDER BY step").fetchall() == [(7,), (8,)]
