"""Stopping in good order on a signal."""

import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

from camshaft import Engine, Events, Handler, Phase, on
from camshaft.kit import gather_json, launch, run_of

from .forcing import ForcedStop
from .options import checked_signals
from .workers import workers_ignoring


class GracefulStop(Handler):
    """Turn a signal, on any rank, into `request_stop()`.

    After saving and flushing, `run` raises SystemExit(128 + the signal), or KeyboardInterrupt, so
    that no scheduler sees a success. A second Ctrl-C or SIGTERM ends a run that is stuck, once a
    checkpoint that is being written is whole.

    Args:
        signals: The signals to stop on, as members of `signal.Signals`, numbers or names. They
            replace the default ones.
        name: The handler's label in messages.
    """

    claims = ("handle the signals",)
    reported_metrics = ()
    _received = 0

    def __init__(
        self, *, name: str | None = None, signals: Iterable[int | str] | int | str = ("SIGTERM", "SIGUSR1", "SIGINT")
    ) -> None:
        super().__init__(name=name)
        self.signals = checked_signals(signals)

    def settings(self) -> dict[str, Any]:
        """How a job is stopped is the cluster's choice, and may differ between the starts of one run."""
        return {option: value for option, value in super().settings().items() if option != "signals"}

    @on(Events.STARTED, phase=Phase.PLACE)
    def _listen(self, engine: Engine) -> None:
        if run_of(engine).is_active:
            run_of(engine).state.run_contexts.enter_context(self._listening(engine))

    @on(Events.RUN_ENDING, phase=Phase.AGREE)
    def _share(self, engine: Engine) -> None:
        shared = max(gather_json(run_of(engine).state.layout, self._received))
        self._received = self._received or shared

    @contextmanager
    def _listening(self, engine: Engine) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError(
                "GracefulStop needs the main thread, since Python handles signals only there. Call run() in the main "
                "thread. Or leave GracefulStop out, and call engine.request_stop() from any thread or from a signal "
                "handler of your own: the run then saves and returns."
            )
        self._received, process = 0, os.getpid()
        # A launcher passes on a Ctrl-C that the rank may have received already.
        launched = launch().world_size > 1 or "TORCHELASTIC_RUN_ID" in os.environ or "SLURM_STEP_ID" in os.environ
        forced = ForcedStop(self.signals, launched=launched, interactive=hasattr(sys, "ps1") and not launched)

        def receive(number: int, frame: FrameType | None) -> None:
            if os.getpid() != process:  # a forked child of the user's has inherited this function
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
                return
            again, self._received = number == self._received == signal.SIGINT and not launched, number
            engine.request_stop(reason=f"{signal.Signals(number).name} was received")
            if forced.take_interruption(again=again):
                raise _exit_for(number)

        with ExitStack() as stack:
            for number in self.signals:
                stack.callback(signal.signal, number, signal.signal(number, receive) or signal.SIG_DFL)
            stack.enter_context(workers_ignoring(self.signals))
            stack.enter_context(forced.watching())
            yield
        if self._received:
            raise _exit_for(self._received)


def _exit_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
