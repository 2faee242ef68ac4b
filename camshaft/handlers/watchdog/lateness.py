"""Which rank the others wait for in a healthy run, and for how long.

The ranks leave each window's gradient exchange together. From there, each times its own way to a few points of the
next window. A slow rank is late at the point before the next collective, and the others lose that time within it.
"""

import json
import time
import uuid
from collections import deque
from typing import Any

import numpy as np

#: The points of a window that are timed.
BATCH, FORWARD, BACKWARD, GRADIENTS = range(4)
#: A comparison covers at most this many windows, which the other ranks must still have when they hear of it.
_COMPARED, _KEPT = 200, 10_000


class Arrivals:
    """Written by the run's thread."""

    def __init__(self) -> None:
        self._left, self._times = time.perf_counter(), [0.0] * 4
        self._windows = deque[tuple[int, list[float]]](maxlen=_KEPT)
        self.count = 0

    def reach(self, point: int) -> None:
        self._times[point] = time.perf_counter() - self._left

    def end_window(self) -> None:
        self._windows.append((self.count, self._times))
        self._left, self._times, self.count = time.perf_counter(), [0.0] * 4, self.count + 1

    def means(self, first: int, stop: int) -> list[float] | None:
        rows = [times for number, times in self._windows.copy() if first <= number < stop]
        return np.mean(rows, axis=0).tolist() if len(rows) == stop - first else None


class Comparison:
    """The first rank names some windows, and all ranks post their times for just those."""

    def __init__(self, store: Any, rank: int, world_size: int, arrivals: Arrivals) -> None:
        self._store, self._rank, self._arrivals = store, rank, arrivals
        self._keys = [f"times/{each}" for each in range(world_size)]
        self._answered = b"none"
        if rank == 0:
            store.set("windows", self._answered)
        else:
            store.compare_set("windows", "", self._answered)
        self._asked: str | None = None
        self._compared = 1  # the first window is timed from each rank's own start

    def exchange(self) -> tuple[int, float] | None:
        """Do one tick's work. The first rank may return the slowest rank, and the seconds a step that it costs."""
        store, count = self._store, self._arrivals.count
        if self._rank == 0 and self._asked is None and count > self._compared:
            self._asked = uuid.uuid4().hex  # so that no answer from before a restart is taken for a new one
            store.set("windows", json.dumps([self._asked, max(self._compared, count - _COMPARED), count]))
            self._compared = count
        if (request := store.get("windows")) not in (self._answered, b"none"):
            name, first, stop = json.loads(request)
            if count >= stop:
                store.set(self._keys[self._rank], json.dumps(self._arrivals.means(first, stop)))
                store.add(f"answers/{name}", 1)
                self._answered = request
        if self._asked is None or store.add(f"answers/{self._asked}", 0) < len(self._keys):
            return None
        store.delete_key(f"answers/{self._asked}")
        self._asked, times = None, [json.loads(each) for each in store.multi_get(self._keys)]
        return None if None in times else slowest(times)


def slowest(times: list[list[float]]) -> tuple[int, float]:
    """`times` has a row for each rank. A rank's lateness at a point is measured from the others' mean."""
    table = np.array(times)
    late = (table - (table.sum(axis=0) - table) / (len(table) - 1)).max(axis=1)
    return int(late.argmax()), float(late.max())
