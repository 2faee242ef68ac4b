"""The sender's loop: everything in a run's spool goes to MLflow, in order, however often that fails."""

import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from mlflow import MlflowClient

from camshaft.common.credentials import without_credentials
from camshaft.sinks.delivery.lifeline import Lifeline
from camshaft.sinks.delivery.outbox import Outbox
from camshaft.sinks.delivery.reader import Cursor, SegmentReader
from camshaft.sinks.delivery.remote import RemoteRun
from camshaft.sinks.delivery.spool import segments, try_lock
from camshaft.sinks.delivery.store import connect

_PAUSE = 1.0  # between rounds: a request costs as much as a hundred points
_LONG_BACKLOG = 50_000  # bytes; about a second of sending


class Sender:
    def __init__(self, last_segment: Path, uri: str, lifeline: Lifeline) -> None:
        self._last, self._folder = last_segment, last_segment.parent
        self._uri, self._lifeline = uri, lifeline
        self._outbox = Outbox(self._folder / "outbox", lifeline)
        self._client: MlflowClient | None = None
        self._remote: tuple[SegmentReader, RemoteRun] | None = None

    def run(self) -> None:
        lock = self._lock()
        if lock is None:
            return
        with lock:
            readers = self._readers()
            if readers and not self._deliver(readers):
                return
            self._outbox.remove()
            for reader in readers:
                reader.remove()
            (self._folder / "lock").unlink(missing_ok=True)
            with suppress(OSError):
                self._folder.rmdir()

    def _readers(self) -> list[SegmentReader]:
        readers = []
        for path in segments(self._folder):
            try:
                if path <= self._last:
                    readers.append(SegmentReader(path, without_credentials(self._uri)))
            except ValueError as error:  # a power cut can empty a file, which must not hold up the rest
                if path == self._last:
                    raise
                self._lifeline.say(str(error))
        return readers

    def _lock(self) -> BinaryIO | None:
        """Wait for an earlier sender, which leaves when it sees our segment. None if it sent everything."""
        path = self._folder / "lock"
        while self._folder.exists():
            with suppress(FileNotFoundError):
                file = path.open("ab")
                with self._lifeline.working_on("waiting", seconds=20):
                    while not try_lock(file.fileno()):
                        time.sleep(0.1)
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # its holder may have removed it
                    return file
        return None

    def _deliver(self, readers: list[SegmentReader]) -> bool:
        """Send until all has arrived (True) or a resumed run's sender takes over (False)."""
        failures = 0
        while not self._replaced():
            over = self._lifeline.run_is_over.is_set()
            try:
                if self._round(readers):
                    return True
                if failures > 1:
                    self._lifeline.say("MLflow is taking this run's reports again.")
                failures = 0
            except Exception as error:
                self._remote = None  # a request may have half happened, so ask the store afresh
                failures += 1
                if failures == 2:  # a single failure is often a race with another run's sender
                    self._lifeline.say(
                        f"Cannot send to MLflow at {without_credentials(self._uri)}. Reports wait in "
                        f"the spool, and sending is tried again. {type(error).__name__}: {error}"
                    )
            if over:
                time.sleep(min(0.25 * failures, _PAUSE))
            else:
                self._lifeline.run_is_over.wait(min(_PAUSE * max(failures, 1), 5))
        return False

    def _round(self, readers: list[SegmentReader]) -> bool:
        for reader in readers:
            if not reader.cursor.done:
                self._send_segment(reader)
                if not reader.cursor.done:
                    break
        # Files go last, so that a broken artifact store holds up no metric.
        if not self._outbox.is_empty():
            self._outbox.upload(self._open(reader))
        return readers[-1].cursor.done

    def _send_segment(self, reader: SegmentReader) -> None:
        remote = self._open(reader)
        if remote.is_blank:  # the run that had the first lines may have been deleted for good
            reader.cursor = Cursor(reader.cursor.store)
        remote.begin()
        ending = None
        pause_at = time.monotonic() + 30  # for the files, if training outpaces the sending
        while not self._replaced() and time.monotonic() < pause_at:
            # Asked before reading, or the last lines could arrive between the two.
            if ending is None and (reader.path != self._last or self._lifeline.run_is_over.is_set()):
                ending = reader.ending()
                if ending["status"] != "FINISHED" and reader.unsent_bytes() > _LONG_BACKLOG:
                    remote.end(ending)  # there may be no time for the backlog
            batch = reader.read()
            if batch is not None:
                self._outbox.put(batch.files)
                for kind, step, values, defaults in batch.settings:
                    self._outbox.put(remote.add_settings(kind, step, values, defaults))
                remote.send(batch.points)
                if batch.damaged:
                    self._lifeline.say(f"Skipped {batch.damaged} damaged lines of {reader.path}. The rest is sent.")
                reader.advance(batch.cursor)
                self._lifeline.progress()
            elif ending is not None:
                remote.end(ending)
                if ending.get("model") and not remote.superseded:
                    self._outbox.export_model(ending["model"], reader.model_record())
                reader.advance(replace(reader.cursor, done=True))
                self._lifeline.progress()
                return
            if ending is None and (batch is None or reader.unsent_bytes() < _LONG_BACKLOG // 10):
                return  # let a batch gather

    def _open(self, reader: SegmentReader) -> RemoteRun:
        if self._client is None:
            self._client = connect(self._uri, self._folder, self._lifeline)
        if self._remote is None or self._remote[0] is not reader:
            self._remote = reader, RemoteRun(self._client, reader.header, self._lifeline)
            self._lifeline.tell("run_id", self._remote[1].id)
        return self._remote[1]

    def _replaced(self) -> bool:
        return any(path > self._last for path in segments(self._folder))
