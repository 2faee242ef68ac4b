"""How far the run has come. The run's thread writes it, and the watching threads and the sentry read it."""

import mmap
import threading
from typing import Any

from camshaft import Events

from .sentry import EVENT_BYTES

#: What the engine does between an event's last listener and the next event.
_WORK_AFTER = {
    Events.GET_BATCH_STARTED: "reading a batch",
    Events.FORWARD_STARTED: "in the forward pass",
    Events.FORWARD_COMPLETED: "computing the loss",
    Events.BACKWARD_STARTED: "in the backward pass",
    Events.GRADIENTS_READY: "in the optimizer's step",
}
# By id, since hashing an event is slow.
_RECORDS = {id(event): event.name.encode().ljust(EVENT_BYTES) for event in Events}


class Trail:
    """The latest event is also kept in a mapped file, so that it can be read while this process is frozen."""

    def __init__(self, file: int) -> None:
        self._record = mmap.mmap(file, EVENT_BYTES)
        #: How many events have begun, of those that all ranks fire alike.
        self.position = 0
        #: Whether the first iteration, which may be much slower than the others, is still to end.
        self.is_starting = True
        self.begin(Events.STARTED)

    def begin(self, event: Any) -> None:
        self.position += 1
        if (record := _RECORDS.get(id(event))) is not None:  # an earlier listener may have fired an event of its own
            self._record[:] = record
            # After interrupt(), another thread may carry on with one of ignite's engines.
            self.event, self.thread = event, threading.get_ident()

    @property
    def work(self) -> str:
        """Where the run is, if it is in no listener."""
        return f"{_WORK_AFTER.get(self.event, 'in the engine or its step')}, after {self.event.name}"

    def close(self) -> None:
        self._record.close()
