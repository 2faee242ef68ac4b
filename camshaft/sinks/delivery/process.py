"""Starting the sender, listening to it, and ending it."""

import atexit
import os
import select
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from camshaft.common.credentials import without_credentials
from camshaft.common.notices import notify
from camshaft.sinks.delivery.destination import sqlite_file

PATIENCE = 10.0  # seconds without progress
URGENT_PATIENCE = 2.0  # seconds in all
_RESTARTS = 3

#: The latest sender that has sent everything, and what it is good for. A new one would need seconds to start.
_idle: list[tuple[Any, "SenderProcess"]] = []


def sender_for(segment: Path, uri: str) -> "SenderProcess":
    """Return the idle sender if the segment carries on its run, as after a late `publish`, and otherwise a new one."""
    if _idle and _idle[0][0] == _setting(segment, uri, os.getcwd()):
        _, sender = _idle.pop()
        sender.carry_on(segment)
        return sender
    _end_the_idle_one()
    return SenderProcess(segment, uri)


def _setting(segment: Path, uri: str, folder: str) -> tuple[Any, ...]:
    database = sqlite_file(uri)  # a sender would go on writing to one that has been deleted
    inode = database.stat().st_ino if database is not None and database.exists() else None
    return os.getpid(), segment.parent, uri, folder, inode, dict(os.environ)


@atexit.register
def _end_the_idle_one() -> None:
    while _idle:
        (owner, *_), sender = _idle.pop()
        if owner == os.getpid():  # and not a process that was forked from it
            sender.stop()


class SenderProcess:
    """The child that sends a run's spool, up to and including `segment`.

    It writes an empty line for progress, a line that begins with a tab for one of MLflow's ids, and
    any other line for the user. On its standard input, an empty line tells it that the segment is complete,
    and any other line names the next one.
    """

    def __init__(self, segment: Path, uri: str, folder: str | None = None) -> None:
        self._segment, self._uri, self._folder = segment, uri, folder or os.getcwd()
        self._restarts = 0
        #: "run_id", "model_uri" and the latest segment that is "sent", once the sender has told them.
        self.ids: dict[str, str] = {}
        self._start()

    def _start(self) -> None:
        environment = {
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
            **os.environ,
            "MLFLOW_TRACKING_URI": self._uri,  # not an argument, which other users could read
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # the sender retries by itself
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
        }
        launch = Path(__file__).with_name("launch.py")
        # Schedulers signal every process of a job, and the sender must outlast a graceful stop. It
        # inherits this mask, so it is safe from its first instruction.
        stops = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, stops)
        try:
            self._child = subprocess.Popen(
                [sys.executable, "-P", launch, self._segment, str(os.getpid())],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd=self._folder,
                env=environment,
                process_group=0,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        assert self._child.stdin and self._child.stdout
        self._to_child, self._from_child = self._child.stdin, self._child.stdout
        self._unfinished_line = b""

    def carry_on(self, segment: Path) -> None:
        self._segment, self._restarts = segment, 0
        self._write(segment.name)

    def attend(self) -> None:
        """Pass on what the sender has to say, and replace it if it was killed. Never waits."""
        self._listen(0)
        self._revive()

    def finish(self, *, urgent: bool) -> bool:
        """Wait while the sender makes progress, then end it or leave it idle. Returns whether all was sent."""
        try:
            self._write("")
            deadline = time.monotonic() + (URGENT_PATIENCE if urgent else PATIENCE)
            explain_at = time.monotonic() + 15
            while time.monotonic() < deadline:
                if self._listen(0.1) and not urgent:
                    deadline = time.monotonic() + PATIENCE
                if self._revive():
                    self._write("")
                elif self._has_sent_all() or self._child.returncode is not None:
                    break
                if time.monotonic() > explain_at:
                    explain_at = float("inf")
                    notify("Still sending to MLflow. Ctrl-C leaves the rest for `camshaft sync`.")
        finally:
            _end_the_idle_one()
            if self._has_sent_all() and not urgent:
                _idle.append((_setting(self._segment, self._uri, self._folder), self))
            else:
                self.stop()
            if not self._has_sent_all():
                command = shlex.join(["camshaft", "sync", str(self._segment.parent)])
                store = without_credentials(self._uri)
                how = "run" if store == self._uri else "put the full URI in MLFLOW_TRACKING_URI and run"
                notify(f"Part of this run has not reached {store}. To send it later, {how}:\n  {command}")
        return self._has_sent_all()

    def _has_sent_all(self) -> bool:
        return self.ids.get("sent") == self._segment.name

    def _write(self, line: str) -> None:
        with suppress(OSError):
            self._to_child.write(line.encode() + b"\n")

    def _listen(self, seconds: float) -> bool:
        """Show the sender's notices, and return whether it reported progress."""
        poller = select.poll()
        poller.register(self._from_child, select.POLLIN)
        if not poller.poll(seconds * 1000):
            return False
        data = self._from_child.read(1 << 16)
        if not data:
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(seconds)
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        for line in filter(None, lines):
            text = line.decode(errors="replace")
            if text.startswith("\t"):
                name, _, self.ids[name] = text[1:].partition("\t")
            else:
                notify(text)
        return b"" in lines

    def _revive(self) -> bool:
        status = self._child.poll()
        if status is None or status > 0 or self._restarts >= _RESTARTS or self._has_sent_all():
            return False
        self._restarts += 1
        if status:  # otherwise it had waited long enough for this segment, and left
            notify(f"The process that sends to MLflow was killed by signal {-status}. Starting another.")
        self.stop()
        self._start()
        return True

    def stop(self) -> None:
        if self._child.poll() is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)  # the group includes a model's export
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(1)
        try:
            self._listen(0)
        finally:
            self._to_child.close()
            self._from_child.close()
