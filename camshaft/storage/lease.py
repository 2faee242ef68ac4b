"""A lock in an object store. Its holder keeps rewriting it, so one that stays the same belongs to a dead run.

Every write names the version that it replaces, so of two runs only one succeeds. No two nodes' clocks are compared.
"""

import json
import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from camshaft.common.buckets import Changed, impatiently
from camshaft.common.notices import notify, warn
from camshaft.common.remote_path import RemotePath, Version
from camshaft.storage.errors import CheckpointError

#: How long after its last renewal a lease expires.
SECONDS = 60.0
_RENEWALS = 6  # within that time
_CLOCK = ".camshaft.clock"


class Lease:
    def __init__(self, path: RemotePath) -> None:
        self._path, self._holder, self._writes = path, uuid.uuid4().hex, 0
        # A copy of the folder has this lease too, and must not wait for it.
        self._home = f"{path.bucket}/{path.key}"
        self._version: Version | None = None
        self._turn = threading.Lock()

    def take(self) -> bool:
        """Wait for a dead run's lease to expire. Returns False once its holder shows a sign of life."""
        now = self._store_time()
        fields, self._version = self._read()
        if self._version is not None and fields.get("home") == self._home:
            age = (now - self._version["last_modified"]).total_seconds() - 1  # both times may be rounded
            if (left := SECONDS - max(age, 0)) > 0 and not self._is_left_alone_for(left):
                return False
        return self._write()

    def _store_time(self) -> Any:
        """The time by the store's own clock. It also finds out whether the store can refuse a write."""
        clock = self._path.parent / _CLOCK
        clock.write_bytes(b"")
        with suppress(Changed):
            clock.swap(None, b"")
            warn(f"The store of {self._path.parent} ignores conditional writes, so a second run may go unnoticed.")
        return clock.version()["last_modified"]

    def _is_left_alone_for(self, seconds: float) -> bool:
        notify(
            f"{self._path.parent} was in use a moment ago. Waiting up to {seconds:.0f} s to see if that run is "
            "still alive."
        )
        first, deadline = self._read()[0], time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(SECONDS / 60)
            fields, version = self._read()
            if not fields:  # its holder has ended
                self._version = version
                return True
            if fields != first:
                return False
        return True

    def _read(self) -> tuple[dict[str, Any], Version | None]:
        """A lease that is free has no fields."""
        try:
            text, version = self._path.read_with_version()
        except FileNotFoundError:
            return {}, None
        with suppress(ValueError, TypeError, RecursionError):
            return dict(json.loads(text)), version
        return {}, version

    def _write(self, *, free: bool = False) -> bool:
        """Returns False if another run has written it since this one did."""
        with self._turn:
            self._writes += 1  # so that each version differs
            text = json.dumps({} if free else {"holder": self._holder, "home": self._home, "writes": self._writes})
            with suppress(Changed):
                self._version = self._path.swap(self._version, text.encode())
                return True
            # This write of ours, or an earlier one, may have arrived although its answer did not.
            fields, version = self._read()
            if fields.get("holder") != self._holder:
                return False
            arrived = fields.get("writes") == self._writes
            self._version = version if arrived else self._path.swap(version, text.encode())
            return True

    def confirm(self) -> None:
        """Call it before each change of the folder. It asks the store: a frozen process cannot trust its clock."""
        if not self._write():
            raise CheckpointError(
                f"Another run has taken over {self._path.parent} while this one was silent for over {SECONDS:g} "
                "seconds, so this one may no longer save or delete checkpoints there"
            )

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Keep renewing the lease within the block, and free it afterwards."""
        done, process = threading.Event(), os.getpid()

        def renew() -> None:
            while not done.wait(SECONDS / _RENEWALS):
                with impatiently(), suppress(OSError):  # an outage matters only to a save
                    if not self._write():
                        warn(f"Another run has taken over {self._path.parent}, so this one will fail at its next save.")
                        return

        thread = threading.Thread(target=renew, name="camshaft-lease", daemon=True)
        thread.start()
        try:
            yield
        finally:
            if os.getpid() == process:
                done.set()
                thread.join()
                with impatiently(), suppress(OSError):  # then it expires
                    self._write(free=True)
