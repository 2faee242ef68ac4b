"""Gathering a few bytes from every rank, with a number of hops and sockets that grows as log N.

gloo's own gather passes the rows round a ring, in N - 1 hops, and its groups connect every pair of ranks.
"""

import itertools
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from camshaft.distributed.failures import blaming_the_first_failure
from camshaft.distributed.network import connecting_on_demand, explaining_the_interface

_UNUSED_TAG = 2**31 - 1


class HostGroup:
    """All ranks over gloo. They must make it together, and start their gathers in the same order."""

    def __init__(self, timeout: timedelta) -> None:
        self._timeout, self._tags = timeout, itertools.count()
        #: gloo stalls if a buffer is freed in mid-transfer, as it would be when a run fails before it waits.
        self._unfinished: set[_Gather] = set()
        with explaining_the_interface():
            with connecting_on_demand():
                self.group: dist.ProcessGroup = dist.new_group(backend="gloo", timeout=timeout)
            self.gather(b"\0")  # connect now, since only an open socket shows at once that a peer has died

    def gather(self, row: bytes | memoryview, timeout: timedelta | None = None) -> bytearray:
        """Return the rows of all ranks, which must have one length, joined in rank order."""
        return self._start(row, timeout or self._timeout, in_background=False)()

    def start_gather(self, row: bytes) -> Callable[[], bytearray]:
        """Gather while the caller does other work. Returns a function that waits for the rows."""
        return self._start(row, self._timeout, in_background=True)

    def _start(self, row: bytes | memoryview, timeout: timedelta, *, in_background: bool) -> Callable[[], bytearray]:
        gather = _Gather(self.group, next(self._tags) % _UNUSED_TAG, row, timeout)
        self._unfinished.add(gather)
        gather.start(in_background=in_background)

        def wait() -> bytearray:
            with blaming_the_first_failure():
                rows = gather.finish()
            self._unfinished.discard(gather)
            return rows

        return wait


class _Gather:
    """Bruck's algorithm. A rank holds its own row and those of the next ranks, and each hop doubles their number."""

    def __init__(self, group: dist.ProcessGroup, tag: int, row: bytes | memoryview, timeout: timedelta) -> None:
        self._group, self._tag, self._rank, self._size = group, tag, group.rank(), group.size()
        self._timeout, self._width, self._held = timeout, len(row), 1
        self._rows = bytearray(self._width * self._size)
        self._rows[: self._width] = row
        self._transfers: list[Any] = []
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def start(self, *, in_background: bool) -> None:
        self._attempt(self._start_hop)
        # gloo completes a hop by itself, but does not start the next.
        if in_background and self._held < self._size and self._error is None:
            self._thread = threading.Thread(
                target=self._attempt, args=(self._complete,), name="camshaft-gather", daemon=True
            )
            self._thread.start()

    def finish(self) -> bytearray:
        if self._thread is not None:
            self._thread.join()
        elif self._error is None:
            self._attempt(self._complete)
        if self._error is not None:
            raise self._error
        first = (self._size - self._rank) * self._width
        return self._rows[first:] + self._rows[:first]

    def _attempt(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._error = error
            self._hang_up()

    def _hang_up(self) -> None:
        """Pass a failure on to the ranks that wait for this one. gloo closes a group's sockets only at a timeout."""
        nothing = torch.frombuffer(bytearray(1), dtype=torch.uint8)
        for hop in range((self._size - 1).bit_length()):
            for peer in (self._rank + 2**hop, self._rank - 2**hop):  # any one that is still there will do
                with suppress(RuntimeError):
                    self._group.recv([nothing], peer % self._size, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def _start_hop(self) -> None:
        held = self._held
        if length := min(held, self._size - held) * self._width:
            arriving = torch.frombuffer(self._rows, dtype=torch.uint8, count=length, offset=held * self._width)
            leaving = torch.frombuffer(self._rows, dtype=torch.uint8, count=length)
            self._transfers.append(self._group.recv([arriving], (self._rank + held) % self._size, self._tag))
            self._transfers.append(self._group.send([leaving], (self._rank - held) % self._size, self._tag))
            self._held = min(2 * held, self._size)

    def _complete(self) -> None:
        while self._transfers:
            for transfer in self._transfers:
                transfer.wait(self._timeout)
            self._transfers.clear()
            self._start_hop()
