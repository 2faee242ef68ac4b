"""Where the run is. The run's thread writes it, and the watching threads and the sentry read it."""

import mmap
import threading
from typing import Any

from camshaft import Events
from camshaft.kit import Listener, printable

from .sentry import PLACE_BYTES

#: What the engine does between an event's last listener and the next event.
_WORK_AFTER = {
    Events.GET_BATCH_STARTED: "reading a batch",
    Events.FORWARD_STARTED: "in the forward pass",
    Events.FORWARD_COMPLETED: "computing the loss",
    Events.BACKWARD_STARTED: "in the backward pass",
    Events.GRADIENTS_READY: "in the optimizer's step",
}


class Trail:
    """The place is kept in a mapped file, so that it can be read while this process is frozen."""

    def __init__(self, file: int) -> None:
        self.thread = threading.get_ident()
        #: The calls of any listener, and the events that all ranks fire alike.
        self.calls = self.position = 0
        #: The latest of those events.
        self.event: Any = Events.STARTED
        #: Whether the first iteration, which may be much slower than the others, is still to end.
        self.is_starting = True
        self.inside: list[_Visit] = []
        self.record: Any = mmap.mmap(file, PLACE_BYTES)
        self.record[:] = _padded("in a listener of STARTED")
        self._visits: dict[int, _Visit] = {}

    @property
    def place(self) -> str:
        return bytes(self.record).decode(errors="ignore").rstrip()

    def close(self) -> None:
        """A thread that is late may still read the place."""
        mapped, self.record = self.record, bytearray(self.record)
        mapped.close()

    def pass_event(self, event: Any) -> None:
        # After interrupt(), another thread may carry on with one of ignite's engines.
        self.event, self.position, self.thread = event, self.position + 1, threading.get_ident()

    def around(self, listener: Listener) -> "_Visit":
        return self._visits.get(id(listener)) or self._visits.setdefault(id(listener), _Visit(self, listener))


class _Visit:
    """A class, since a generator would cost several times as much for each listener of each step."""

    def __init__(self, trail: Trail, listener: Listener) -> None:
        self._trail, self._listener = trail, listener  # while the listener lives, no other gets its id
        self.event = listener.event
        event = getattr(listener.event, "name", listener.event)
        self.during = _padded(f"in {listener.label[-150:]}, a listener of {event}")
        work = _WORK_AFTER.get(listener.event, "in the engine or its step")
        self._after = _padded(f"{work}, after {event}")

    def __enter__(self) -> None:
        trail = self._trail
        trail.calls += 1
        trail.inside.append(self)
        trail.record[:] = self.during

    def __exit__(self, *error: object) -> None:
        inside = self._trail.inside
        inside.pop()
        self._trail.record[:] = inside[-1].during if inside else self._after


def _padded(text: str) -> bytes:
    return printable(text).encode()[:PLACE_BYTES].ljust(PLACE_BYTES)
