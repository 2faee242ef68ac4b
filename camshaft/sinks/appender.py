"""Appending lines to a file on a disk that may fill up."""

import os
from contextlib import suppress
from pathlib import Path

from camshaft.common.notices import notify


class Appender:
    """Hands each line to the system at once, so that it survives a kill.

    What the disk refuses waits in memory, and goes out in order with the next write.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._waiting = bytearray()
        self._torn = 0  # how many bytes of an unfinished line are in the file
        self._warned = False

    def write(self, lines: bytes) -> None:
        written = 0
        if not self._waiting:
            try:  # noqa: SIM105 (suppress() would cost as much as the write)
                written = os.write(self.descriptor, lines)
            except OSError:
                pass
            if written == len(lines):
                return
        self._waiting += lines
        self._forget(written)
        self.flush()

    def flush(self) -> bool:
        """Write what is waiting, and say whether all of it went."""
        try:
            while self._waiting:
                self._forget(os.write(self.descriptor, self._waiting))
        except OSError as error:
            if not self._warned:
                self._warned = True
                self._say(
                    f"Cannot write {self.path}: {error.strerror}. Reports wait in memory until it can be written."
                )
        return not self._waiting

    def close(self) -> None:
        try:
            if not self.flush():
                lost = self._waiting.count(b"\n")
                self._say(f"{lost} lines never reached {self.path} and are lost. Free space on its disk.")
                with suppress(OSError):
                    os.ftruncate(self.descriptor, os.fstat(self.descriptor).st_size - self._torn)
        finally:
            os.close(self.descriptor)

    def _forget(self, written: int) -> None:
        last_break = self._waiting.rfind(b"\n", 0, written)
        self._torn = self._torn + written if last_break < 0 else written - last_break - 1
        del self._waiting[:written]

    @staticmethod
    def _say(text: str) -> None:
        with suppress(OSError):  # the log may be on the same disk
            notify(text)
