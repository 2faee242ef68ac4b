"""Keeping loader workers alive through a signal that is sent to the whole job, and no longer than their parent."""

# torch and multiprocessing have no public way to start or end a worker.
# ruff: noqa: SLF001

import ctypes
import functools
import multiprocessing
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader

_PR_SET_PDEATHSIG = 1


@functools.cache
def _runs_under_way() -> Any:
    """In shared memory, since a persistent worker outlives the run, and must then obey again."""
    return multiprocessing.RawValue("i", 0)


class _StartWorker:
    def __init__(self, signals: Sequence[int], users_own: Callable[[int], None] | None) -> None:
        self.signals, self.users_own, self.runs = signals, users_own, _runs_under_way()
        # Linux takes the end of the thread that started a process for the death of its parent.
        self.dies_with_parent = sys.platform == "linux" and threading.current_thread() is threading.main_thread()

    def __call__(self, worker: int) -> None:
        for number in self.signals:
            signal.signal(number, self._receive)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self.signals)
        if self.dies_with_parent:  # a worker that is stuck would never notice, and would keep the job alive
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if self.users_own is not None:
            self.users_own(worker)

    def _receive(self, number: int, frame: Any) -> None:
        if not self.runs.value and number == signal.SIGTERM:
            os._exit(0)


def _kill(iterator_ref: "weakref.ref[Any]", process: Any) -> None:
    """Stands in for `terminate`, after which torch and Python's exit wait for a worker that may ignore it."""
    iterator: Any = iterator_ref()
    if getattr(iterator, "_worker_pids_set", False):  # or torch would report the death as an error
        torch._C._remove_worker_pids(id(iterator))
        iterator._worker_pids_set = False
    process.kill()


def _loader_classes(base: type[Any]) -> set[type[Any]]:
    return {base}.union(*map(_loader_classes, base.__subclasses__()))


@contextmanager
def workers_ignoring(signals: Sequence[int]) -> Iterator[None]:
    """Workers that start meanwhile ignore the signals, so that the last window still gets its batches.

    torch sets a worker's own signal handlers, and only `worker_init_fn` comes later. A loader may be
    hidden in any iterable, so the one place to reach them all is the class.
    """

    def iterate(original: Callable[[Any], Any], loader: Any) -> Any:
        if loader.num_workers and not hasattr(loader._iterator, "ignores_signals"):
            loader._iterator = None  # persistent workers from before the run
        return original(loader)

    def start_workers(original: Callable[[Any], Any], loader: Any) -> Any:
        if not loader.num_workers:
            return original(loader)
        users_own = loader.worker_init_fn
        loader.worker_init_fn = _StartWorker(signals, users_own)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)  # inherited, until the worker is ready
        try:
            iterator = original(loader)
            if hasattr(iterator, "_workers"):
                iterator.ignores_signals = True
                for process in [worker._popen for worker in iterator._workers]:
                    process.terminate = functools.partial(_kill, weakref.ref(iterator), weakref.proxy(process))
            return iterator
        finally:
            loader.worker_init_fn = users_own
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    with ExitStack() as stack:

        def wrap(owner: type[Any], method: str, wrapper: Callable[[Any, Any], Any]) -> None:
            original = vars(owner)[method]
            stack.callback(setattr, owner, method, original)
            setattr(owner, method, lambda loader: wrapper(original, loader))

        wrap(DataLoader, "__iter__", iterate)
        for owner in _loader_classes(DataLoader):  # torchdata's StatefulDataLoader starts its workers itself
            if "_get_iterator" in vars(owner):
                wrap(owner, "_get_iterator", start_workers)
        _runs_under_way().value += 1
        process = os.getpid()
        try:
            yield
        finally:
            if os.getpid() == process:  # a forked child shares the count, and its parent's run goes on
                _runs_under_way().value -= 1
