"""Stopping in good order on a signal."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

from camshaft import Engine, Events, Handler, Phase, on
from camshaft.kit import gather_json, run_of

from .workers import workers_ignoring

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class GracefulStop(Handler):
    """Turn SIGTERM, SIGUSR1 and Ctrl-C, on any rank, into `request_stop()`.

    After saving and flushing, `run` raises SystemExit(128 + the signal), or KeyboardInterrupt, so
    that no scheduler sees a success. A second Ctrl-C stops at once.
    """

    claims = ("handle the signals",)
    reported_metrics = ()
    _received = 0

    @on(Events.STARTED, phase=Phase.PLACE)
    def listen(self, engine: Engine) -> None:
        if run_of(engine).is_active:
            run_of(engine).state.run_contexts.enter_context(self._listening(engine))

    @on(Events.RUN_ENDING, phase=Phase.AGREE)
    def share(self, engine: Engine) -> None:
        shared = max(gather_json(run_of(engine).state.layout, self._received))
        self._received = self._received or shared

    @contextmanager
    def _listening(self, engine: Engine) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError("Only the main thread gets signals. Run the engine there, or leave GracefulStop out.")
        self._received, process = 0, os.getpid()

        def receive(number: int, frame: FrameType | None) -> None:
            if os.getpid() != process:  # a forked child of the user's has inherited this function
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            if number == self._received == signal.SIGINT:
                raise KeyboardInterrupt
            self._received, name = number, signal.Signals(number).name
            engine.request_stop(reason=f"{name} was received")
            again = " Press Ctrl-C again to stop at once." if number == signal.SIGINT else ""
            # Not print, which may be what the signal has interrupted.
            with suppress(OSError):
                os.write(
                    2,
                    f"\ncamshaft: {name} was received, so the run stops after this update.{again}\n".encode(),
                )

        with ExitStack() as stack:
            for number in _SIGNALS:
                stack.callback(signal.signal, number, signal.signal(number, receive) or signal.SIG_DFL)
            stack.enter_context(workers_ignoring(_SIGNALS))
            yield
        if self._received == signal.SIGINT:
            raise KeyboardInterrupt
        if self._received:
            raise SystemExit(128 + self._received)
