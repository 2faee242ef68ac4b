"""Reading a segment of the spool in batches, and remembering how far it has been sent."""

import json
import math
import os
import re
import struct
from base64 import b64decode
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from camshaft.sinks.delivery.spool import RUN_ID, VERSION, row_layout

Point = tuple[str, float, int, int]  # name, value, milliseconds, step

_BATCH_POINTS = 1000  # the most that MLflow takes in one request
_BATCH_BYTES = 1 << 20
_LONGEST_LINE = 1 << 16  # of a header or an ending
_ARTIFACT = re.compile(r"([\w-]+/)+[\w-]+\.\w+", re.ASCII)
_DAMAGE = (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError, struct.error)


@dataclass
class Cursor:
    store: str  # progress towards one store says nothing about another
    offset: int = 0
    serial: int = 0
    names: list[str] = field(default_factory=list)
    done: bool = False


@dataclass
class Batch:
    cursor: Cursor  # where the next one begins
    points: list[Point] = field(default_factory=list)
    #: Each has a kind, a step, values and their defaults.
    settings: list[tuple[str, int, dict[str, str], dict[str, str]]] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)
    damaged: int = 0


def read_header(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        line = file.readline(_LONGEST_LINE)
    try:
        header: dict[str, Any] = json.loads(line)
        newer = header["version"] > VERSION
        whole = newer or (
            all(RUN_ID.fullmatch(run) for run in (header["run_id"], header.get("rewound_from") or "0"))
            and isinstance(header["tracking_uri"], str)
            and math.isfinite(header["time"] + header["step"])
        )
    except _DAMAGE:
        whole = False
    if not whole:
        raise ValueError(f"The first line of {path} is damaged, so it cannot be sent. Remove that file.")
    if newer:
        raise ValueError(f"{path} is a spool of version {header['version']}. Upgrade camshaft to send it.")
    return header


class SegmentReader:
    def __init__(self, path: Path, store: str) -> None:
        self.path = path
        self.header = read_header(path)
        self._cursor_file = path.with_suffix(".sent")
        self.cursor = Cursor(store)
        # Without a cursor all is sent again, and the points that MLflow has are left out.
        with suppress(OSError, *_DAMAGE):
            saved = Cursor(**json.loads(self._cursor_file.read_bytes()))
            if saved.store == store and 0 <= saved.offset <= path.stat().st_size:
                self.cursor = saved

    def read(self) -> Batch | None:
        """The next whole lines, or None if there are none."""
        batch = Batch(replace(self.cursor))
        cursor = batch.cursor
        with self.path.open("rb") as file:
            file.seek(cursor.offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                cursor.offset += len(line)
                try:
                    (_add_record if line.startswith(b"{") else _add_row)(batch, line)
                except _DAMAGE:
                    batch.damaged += 1
                full = len(batch.points) + len(cursor.names) > _BATCH_POINTS
                if full or cursor.offset - self.cursor.offset > _BATCH_BYTES:
                    break
        return batch if cursor.offset > self.cursor.offset else None

    def advance(self, cursor: Cursor) -> None:
        self.cursor = cursor
        draft = self.path.with_suffix(".sending")
        with suppress(OSError):  # a full disk must not stop the sending
            draft.write_text(json.dumps(asdict(cursor)))
            draft.replace(self._cursor_file)

    def unsent_bytes(self) -> int:
        return self.path.stat().st_size - self.cursor.offset

    def ending(self) -> dict[str, Any]:
        """How a segment that nobody writes any more has ended."""
        with self.path.open("rb") as file:
            stat = os.fstat(file.fileno())
            file.seek(max(0, stat.st_size - _LONGEST_LINE))
            last = file.read().splitlines()[-1]
        with suppress(*_DAMAGE):
            record: dict[str, Any] = json.loads(last)
            if record["kind"] == "end" and record["status"] in ("FINISHED", "FAILED", "KILLED"):
                return record
        return {"status": "KILLED", "reason": "the process ended without notice", "time": stat.st_mtime}

    def model_record(self) -> dict[str, Any]:
        """What the segment says of its model, beyond the checkpoint. The first release wrote no such line."""
        with self.path.open("rb") as file, suppress(*_DAMAGE):
            for line in file:
                if line.startswith(b'{"kind": "model"'):
                    return dict(json.loads(line))
        return {}

    def remove(self) -> None:
        for path in (self.path, self._cursor_file, self.path.with_suffix(".sending")):
            path.unlink(missing_ok=True)


def _add_row(batch: Batch, line: bytes) -> None:
    names = batch.cursor.names
    serial, step, when, *values = row_layout(len(names)).unpack(b64decode(line[:-1], validate=True))
    if serial != batch.cursor.serial or not 0 <= when < 1e12:
        raise ValueError("The row is damaged, or the line with its names was.")
    milliseconds = int(when * 1000)
    batch.points += [(name, value, milliseconds, step) for name, value in zip(names, values, strict=True)]


def _add_record(batch: Batch, line: bytes) -> None:
    record = json.loads(line)
    if record["kind"] == "names":
        batch.cursor.names, batch.cursor.serial = [*map(str, record["names"])], int(record["serial"])
    elif record["kind"] in ("params", "tags"):
        values = {name: str(value) for name, value in record["values"].items()}
        defaults = {name: str(value) for name, value in record.get("defaults", {}).items()}
        batch.settings.append((record["kind"], int(record["step"]), values, defaults))
    elif record["kind"] == "file":
        if not _ARTIFACT.fullmatch(record["path"]):
            raise ValueError("The path could leave the run's folder.")
        batch.files[record["path"]] = b64decode(record["data"], validate=True)
