"""The sender's link to the process that started it."""

import math
import os
import queue
import select
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import unquote, urlsplit

from camshaft.common.credentials import scrub

_GRACE = 15.0  # seconds that the sender may go on after its run was killed
_IDLE = 600.0  # seconds that it waits for more, once all is sent


class Lifeline:
    """Reports to the parent, and ends this process soon after the parent, whatever it is stuck in."""

    def __init__(self, parent: int) -> None:
        self.run_is_over = threading.Event()
        self._parent = parent
        self._busy_until = 0.0
        self._tasks: set[str] = set()
        self._next_segments: queue.Queue[str | None] = queue.Queue()
        # Keep the pipe from whatever libraries print, and never wait for the parent to read it.
        self._pipe = os.dup(1)
        os.dup2(2, 1)
        os.set_blocking(self._pipe, False)
        threading.Thread(target=self._watch, daemon=True).start()

    def progress(self) -> None:
        self._write("")

    def tell(self, name: str, value: str) -> None:
        """Give the parent one of MLflow's ids."""
        self._write(f"\t{name}\t{value}")

    def next_segment(self) -> str | None:
        """Wait for the name of a further segment of this run. None means that none will come."""
        self._tasks.clear()
        with suppress(queue.Empty):
            return self._next_segments.get(timeout=_IDLE)
        return None

    def say(self, text: str) -> None:
        with suppress(ValueError):  # a driver's error may quote the password outside its URI
            if password := urlsplit(os.environ.get("MLFLOW_TRACKING_URI", "")).password:
                text = text.replace(password, "***").replace(unquote(password), "***")
        self._write(" ".join(scrub(text).split())[:700])

    @contextmanager
    def working_on(self, task: str, *, seconds: float) -> Iterator[None]:
        """Count one long call as progress for so many seconds. Trying it again does not count."""
        if task not in self._tasks:
            self._tasks.add(task)
            self._busy_until = time.monotonic() + seconds
        try:
            yield
        finally:
            self._busy_until = 0.0

    def _write(self, line: str) -> None:
        with suppress(OSError):
            os.write(self._pipe, line.encode(errors="backslashreplace") + b"\n")

    def _hear(self, segment: str) -> None:
        if segment:
            self.run_is_over.clear()
            self._next_segments.put(segment)
        else:
            self.run_is_over.set()

    def _watch(self) -> None:
        deadline, unfinished_line, is_open = math.inf, b"", True
        while time.monotonic() < deadline:
            if select.select([0] * is_open, [], [], 0.25)[0]:
                is_open = bool(data := os.read(0, 4096))
                *lines, unfinished_line = (unfinished_line + data).split(b"\n")
                for line in lines if is_open else [b""]:
                    self._hear(line.decode())
            # The pipe alone would not tell, since forked loader workers hold it open.
            if deadline == math.inf and os.getppid() != self._parent:
                deadline = time.monotonic() + _GRACE
                self.run_is_over.set()
                self._next_segments.put(None)
            if time.monotonic() < self._busy_until:
                self.progress()
        if os.getpgrp() == os.getpid():
            os.killpg(os.getpid(), signal.SIGKILL)  # the group includes a model's export
        os._exit(1)
