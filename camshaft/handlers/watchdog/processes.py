"""The other processes of a rank: its loader workers, and its sentry."""

import atexit
import faulthandler
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from . import sentry

_WORKERS_SECONDS = 2.0
_SETTING = "camshaft_stack_dumps"


class _CallInChild:
    """A call that is made when multiprocessing hands this object to a process that it spawns."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


@functools.cache
def _dump_file(process: int) -> tuple[int, str]:
    """A process has one of these for its whole life, since persistent workers outlive a run."""
    file, path = tempfile.mkstemp(prefix="camshaft-stacks-")
    os.close(file)
    atexit.register(remove_the_dump_file, process)
    return os.open(path, os.O_WRONLY | os.O_APPEND), path


def remove_the_dump_file(process: int) -> None:
    if process == os.getpid():  # not in a forked child
        with suppress(OSError):
            os.unlink(_dump_file(process)[1])


_watches: list[None] = []


@contextmanager
def dumping_stacks() -> Iterator[None]:
    """Meanwhile, this process and the children that it starts answer `sentry.DUMP`, even without Python's lock."""
    file, path = _dump_file(os.getpid())
    # A forked child inherits the signal's handler. One that is spawned gets only these settings.
    settings = vars(multiprocessing.current_process())["_config"]
    reopened = _CallInChild(os.open, path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    settings[_SETTING] = _CallInChild(faulthandler.register, int(sentry.DUMP), reopened)
    faulthandler.register(sentry.DUMP, file)
    _watches.append(None)
    try:
        yield
    finally:
        _watches.pop()
        if not _watches:
            faulthandler.unregister(sentry.DUMP)
            del settings[_SETTING]


def _workers() -> list[Any]:
    return sorted((child for child in multiprocessing.active_children() if child.daemon), key=lambda child: child.pid)


def workers_stacks() -> list[str]:
    """One text for each stack, with the workers that have it."""
    by_stack: dict[str, list[str]] = {}
    workers, deadline = _workers(), time.monotonic() + _WORKERS_SECONDS
    for worker in workers:
        seconds = max((deadline - time.monotonic()) / 2, 0.1)
        threads = sentry.threads_of(worker.pid, _dump_file(os.getpid())[1], seconds)
        # A forked worker has its parent's frames beneath its own.
        loops = [frames[at:] for frames in threads for at, line in enumerate(frames) if line.endswith(" _worker_loop")]
        frames = loops[-1] if loops else next(reversed(threads), [])
        stack = "\n".join(frames) or "  No answer: it is frozen, or was started before the Watchdog's first run."
        by_stack.setdefault(stack, []).append(str(worker.pid))
    return [f"worker (process {', '.join(ids)}), most recent call last:\n{stack}" for stack, ids in by_stack.items()]


def kill_the_workers() -> None:
    """A stuck worker would outlive its rank, and under `GracefulStop` it ignores SIGTERM."""
    for worker in _workers():
        with suppress(OSError):
            os.kill(worker.pid, signal.SIGKILL)


@contextmanager
def file_in_memory(size: int) -> Iterator[int]:
    """Return a file in memory, or a temporary file where the system has none."""
    with open(os.memfd_create("camshaft"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile() as file:
        file.truncate(size)
        yield file.fileno()


class Sentry:
    """This rank's end of the pipes to the process of `sentry.guard`, which is given the arguments."""

    def __init__(self, events: int, subject: str, seconds: float, tick: float, kill_after: float) -> None:
        arguments = os.getpid(), events, _dump_file(os.getpid())[1], subject, seconds, tick, kill_after
        # The sentry inherits the mask, and so outlives a signal to the whole job. Ctrl-Z still suspends it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGTSTP})
        try:
            self._process: Any = subprocess.Popen(
                [sys.executable, "-I", "-S", sentry.__file__, *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[events],
                bufsize=0,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        pipes: list[Any] = [self._process.stdin, self._process.stdout]
        for pipe in pipes:
            os.set_blocking(pipe.fileno(), False)

    def beat(self, allowance: int) -> None:
        with suppress(OSError, ValueError):
            self._process.stdin.write(bytes([allowance]))

    def take_words(self) -> str:
        """What the sentry has said while a C call held Python's lock."""
        words = None if self._process.stdout.closed else self._process.stdout.read()
        return str((words or b"").decode(errors="replace"))

    def end(self) -> None:
        with self._process:
            self._process.kill()
