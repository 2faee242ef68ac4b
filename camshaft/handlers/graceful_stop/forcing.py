"""Ending a process whose run does not stop, on a second Ctrl-C or SIGTERM.

Python calls a signal's handler only when the main thread is between two instructions, which may be
never. The wake-up file is written at once, so the signals are counted from there.
"""

import faulthandler
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from . import relay

#: How long a run has to stop in good order after a second SIGTERM, which a launcher may send to a healthy rank.
_STOP_SECONDS = 3.0
#: How long the main thread has to raise, and then to clean up.
_RAISE_SECONDS, _CLEAN_UP_SECONDS = 2.0, 10.0
_WRITE_SECONDS = 60.0

_wake_up_files: list[int] = []


def _keep_signals_from_the_parent() -> None:
    """A forked child inherits the wake-up file, and its signals would count as its parent's."""
    if _wake_up_files:
        signal.set_wakeup_fd(-1)
        _wake_up_files.clear()


os.register_at_fork(after_in_child=_keep_signals_from_the_parent)


class ForcedStop:
    """`launched` says that a Ctrl-C may arrive twice. With `interactive`, Ctrl-C never ends the process."""

    def __init__(self, signals: Sequence[int], *, launched: bool, interactive: bool) -> None:
        self._signals = signals
        insistent = (signal.SIGTERM,) if interactive else (signal.SIGTERM, signal.SIGINT)
        self._insistent = bytes(number for number in insistent if number in signals)
        self._never_copied = bytes([] if launched else [signal.SIGINT])
        self._interactive = interactive
        self._must_raise = self._has_raised = self._ended = False
        self._write_deadline = 0.0

    def take_interruption(self, *, again: bool) -> bool:
        """Whether the signal's handler is to raise now. `again` says that it has seen a second Ctrl-C."""
        # Only once, since a second exception would cut short the wait for a checkpoint.
        if self._ended or not (again or self._must_raise) or (self._has_raised and not self._interactive):
            return False
        self._has_raised = True
        return True

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            source, self._file = os.pipe()
            stack.callback(os.close, source)
            stack.callback(os.close, self._file)
            os.set_blocking(self._file, False)
            process = stack.enter_context(self._start_relay(source))
            stack.callback(process.kill)
            assert process.stdout is not None
            earlier = signal.set_wakeup_fd(self._file, warn_on_full_buffer=False)
            _wake_up_files.append(self._file)
            reader = threading.Thread(
                target=self._read, args=(process.stdout.fileno(), earlier), name="camshaft-signals", daemon=True
            )
            reader.start()
            try:
                yield
            finally:
                self._finish_the_write()
                self._ended = True
                signal.set_wakeup_fd(earlier)
                if _wake_up_files:  # empty in a forked child, whose parent still needs the relay
                    _wake_up_files.pop()
                    self._tell_relay(relay.QUIT)
                    reader.join()

    def _finish_the_write(self) -> None:
        """The interruption may have hit a failed run's own wait for its checkpoint."""
        deadline = time.monotonic() + _WRITE_SECONDS
        while self._has_raised and not self._interactive and _is_writing() and time.monotonic() < deadline:
            time.sleep(0.05)

    def _start_relay(self, source: int) -> "subprocess.Popen[bytes]":
        arguments = [str(os.getpid()), self._insistent.hex(), self._never_copied.hex()]
        # The relay inherits the mask, and so outlives a signal that is sent to the whole job.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*self._signals, signal.SIGINT, signal.SIGTERM})
        try:
            return subprocess.Popen(
                [sys.executable, "-I", "-S", relay.__file__, *arguments],
                stdin=source,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _tell_relay(self, byte: int) -> None:
        with suppress(OSError):
            os.write(self._file, bytes([byte]))

    def _read(self, source: int, earlier: int) -> None:
        announced: set[int] = set()
        while message := os.read(source, 2):
            number, insists = message
            if number not in self._signals:
                with suppress(OSError):  # asyncio learns of its signals through the file that ours has replaced
                    os.write(earlier, message[:1])
            elif insists:
                self._force(signal.Signals(number))
            elif number not in announced:
                announced.add(number)
                again = "Press Ctrl-C again" if number == signal.SIGINT else "Send it again"
                advice = f" {again} to stop without saving." if number in self._insistent else ""
                _say(f"{signal.Signals(number).name} was received, so the run stops after this update.{advice}")
        if not self._ended:
            _say("The process that counts signals has ended, so a second signal may not end a run that is stuck.")

    def _force(self, number: signal.Signals) -> None:
        if self._ended:
            return
        self._write_deadline = time.monotonic() + _WRITE_SECONDS
        waiting = f" A checkpoint is being written, and has {_WRITE_SECONDS:.0f} s to finish." if _is_writing() else ""
        _say(f"{number.name} was received while the run was stopping, so the run is cut short.{waiting}")
        if number != signal.SIGINT:
            self._wait(_STOP_SECONDS)
        if not (self._ended or self._has_raised):
            self._must_raise = True
            signal.pthread_kill(threading.main_thread().ident or 0, number)
            self._wait(_RAISE_SECONDS, until=lambda: self._has_raised)
        if self._has_raised:
            self._wait(_CLEAN_UP_SECONDS)
        if not self._ended:
            _exit(number)

    def _wait(self, seconds: float, until: Callable[[], bool] = lambda: False) -> None:
        """The seconds count from the end of a checkpoint's write, if one is under way."""
        deadline = time.monotonic() + seconds
        while not (self._ended or until()) and (now := time.monotonic()) < deadline:
            if _is_writing() and now < self._write_deadline:
                deadline = now + seconds
            self._tell_relay(relay.ALIVE)
            time.sleep(0.05)


def _is_writing() -> bool:
    return any(thread.name == "camshaft-save" for thread in threading.enumerate())


def _say(text: str) -> None:
    # Not print, whose lock the main thread may hold.
    with suppress(OSError):
        os.write(2, f"\ncamshaft: {text}\n".encode())


def _exit(number: int) -> None:
    """Do the little of Python's own exit that needs no main thread."""

    def last_words() -> None:
        lost = " The checkpoint that was being written is given up; the earlier ones are whole."
        _say(f"The run does not answer, so the process ends here.{lost if _is_writing() else ''}")
        faulthandler.dump_traceback(2)
        with suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()

    try:
        # In a thread, since a full pipe may be what the run is stuck on.
        speaker = threading.Thread(target=last_words, daemon=True)
        speaker.start()
        speaker.join(1.0)
        for child in multiprocessing.active_children():
            if child.daemon:
                child.terminate()
    finally:
        os._exit(128 + number)
