"""The spool's layout, and writing it. docs/reference/spool-format.md has the format, which must stay readable."""

import json
import os
import re
import struct
import time
from binascii import b2a_base64
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from camshaft.sinks.appender import Appender

VERSION = 1
DEFAULT_SPOOL = ".camshaft/spool"
RUN_ID = re.compile(r"[0-9A-Za-z_-]{1,64}")  # it names a folder and goes into a search filter
_SEGMENT = re.compile(r"[0-9]{20}\.spool")


def row_layout(count: int) -> struct.Struct:
    """The serial number of the row's names, its step, its time and its values."""
    return struct.Struct(f"<Iqd{count}d")


def segments(run_folder: Path) -> list[Path]:
    """One file for each time that the run was started, oldest first."""
    try:
        return [run_folder / name for name in sorted(os.listdir(run_folder)) if _SEGMENT.fullmatch(name)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def try_lock(descriptor: int) -> bool:
    import fcntl  # here, so that the other sinks import on Windows

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # Some cluster file systems have no locks. They only guard against a sync during the run.
    return True


def is_being_written(segment: Path) -> bool:
    with segment.open("r+b") as file:
        return not try_lock(file.fileno())


class SpoolWriter:
    """Appends to a new segment of a run's spool."""

    def __init__(self, spool_dir: Path, header: Mapping[str, Any]) -> None:
        if not RUN_ID.fullmatch(header["run_id"]):
            raise ValueError(f"run_id must be up to 64 letters and digits, not {header['run_id']!r}.")
        folder = spool_dir / header["run_id"]
        # Later than any segment that is there, even if this machine's clock is behind.
        number = max([time.time_ns(), *(int(segment.stem) + 1 for segment in segments(folder))])
        self.path = folder / f"{number:020}.spool"
        first_line = _line({"kind": "start", "version": VERSION, **header})
        try:
            self._file = self._create(first_line)
        except FileNotFoundError:  # the last attempt's sender has just removed the folder
            self._file = self._create(first_line)
        self._names: tuple[str, ...] = ()
        self._serial = 0
        self._pack = row_layout(0).pack

    def _create(self, first_line: bytes) -> Appender:
        # A segment gets its name only once it has a header and is locked.
        draft = self.path.with_suffix(".new")
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(first_line)
        file = Appender(draft)
        try_lock(file.descriptor)
        file.path = draft.rename(self.path)
        return file

    def add_numbers(self, step: int, when: float, values: Mapping[str, Any]) -> bool:
        """Add a row, or return False if a value is no number.

        This runs on every step. Packed doubles cost a fraction of printed ones, and lose no bits.
        """
        names = tuple(values)
        if names != self._names:
            self._names, self._pack = names, row_layout(len(names)).pack
            self._serial += 1
            self._file.write(_line({"kind": "names", "serial": self._serial, "names": [*map(str, names)]}))
        try:
            row = self._pack(self._serial, step, when, *values.values())
        except struct.error:
            return False
        self._file.write(b2a_base64(row))
        return True

    def add_settings(
        self, kind: str, step: int, values: Mapping[str, Any], defaults: Mapping[str, Any] | None = None
    ) -> None:
        record = {"kind": kind, "step": step, "values": _texts(values)}
        self._file.write(_line(record | ({"defaults": _texts(defaults)} if defaults else {})))

    def add_file(self, path: str, data: bytes) -> None:
        encoded = b2a_base64(data, newline=False).decode()
        self._file.write(_line({"kind": "file", "path": path, "data": encoded}))

    def add_model(self, validated: list[str], recipe: Mapping[str, Any] | None) -> None:
        self._file.write(_line({"kind": "model", "validated": validated, "recipe": recipe}))

    def add_end(self, step: int, when: float, status: str, reason: str, model: str | None) -> None:
        ending = {"step": step, "time": when, "status": status, "reason": reason, "model": model}
        self._file.write(_line({"kind": "end", **ending}))

    def flush(self) -> bool:
        return self._file.flush()

    def close(self) -> None:
        import fcntl

        with suppress(OSError):  # closing alone would leave the lock with forked loader workers
            fcntl.flock(self._file.descriptor, fcntl.LOCK_UN)
        self._file.close()


def _texts(values: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in values.items()}


def _line(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"
