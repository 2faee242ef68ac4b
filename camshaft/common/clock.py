"""The time that a run has taken, as all its ranks see it."""

import time


class Clock:
    """Seconds since `engine.run` was called. The ranks' own readings are averaged, so that all act alike."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        #: When the latest window's last batch was trained on.
        self.now = 0.0
        #: From the update before the latest that was applied, to that one.
        self.last_step = 0.0, 0.0

    def own_reading(self) -> float:
        return time.monotonic() - self._started

    def note_step(self) -> None:
        self.last_step = self.last_step[1], self.now
