"""Keeping loader workers alive through a signal that is sent to the whole job."""

import functools
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch.utils.data import DataLoader


@functools.cache
def _runs_under_way() -> Any:
    """In shared memory, since a persistent worker outlives the run, and must then obey again."""
    return multiprocessing.RawValue("i", 0)


class _StartWorker:
    def __init__(self, signals: Sequence[int], users_own: Callable[[int], None] | None) -> None:
        self.signals, self.users_own, self.runs = signals, users_own, _runs_under_way()

    def __call__(self, worker: int) -> None:
        for number in self.signals:
            signal.signal(number, self._receive)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self.signals)
        if self.users_own is not None:
            self.users_own(worker)

    def _receive(self, number: int, frame: Any) -> None:
        if not self.runs.value and number == signal.SIGTERM:
            os._exit(0)


@contextmanager
def workers_ignoring(signals: Sequence[int]) -> Iterator[None]:
    """Workers that start meanwhile ignore the signals, so that the last window still gets its batches.

    torch sets a worker's own signal handlers, and only `worker_init_fn` comes later. A loader may be
    hidden in any iterable, so the one place to reach them all is `DataLoader.__iter__`.
    """
    original = DataLoader.__iter__

    def start_workers(loader: DataLoader[Any]) -> Any:
        if not loader.num_workers:
            return original(loader)
        if loader._iterator is not None and not hasattr(loader._iterator, "ignores_signals"):
            loader._iterator = None  # persistent workers from before the run
        users_own = loader.worker_init_fn
        loader.worker_init_fn = _StartWorker(signals, users_own)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)  # inherited, until the worker is ready
        try:
            iterator: Any = original(loader)
            iterator.ignores_signals = True
            return iterator
        finally:
            loader.worker_init_fn = users_own
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    DataLoader.__iter__ = start_workers  # type: ignore[method-assign]
    _runs_under_way().value += 1
    try:
        yield
    finally:
        _runs_under_way().value -= 1
        DataLoader.__iter__ = original  # type: ignore[method-assign]
