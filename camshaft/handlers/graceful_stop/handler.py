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
    """Stop the run in good order when any rank receives Ctrl-C, SIGTERM or SIGUSR1.

    All ranks finish the current update, save if a `Checkpoint` is attached, and flush their sinks. Then `run` raises
    `SystemExit(128 + the signal's number)`, or `KeyboardInterrupt` after Ctrl-C, so that no scheduler takes the job
    for finished. Python handles signals only in the main thread, so `run` raises `RuntimeError` in any other thread.

    **Ending a run that is stuck.** A second Ctrl-C or SIGTERM ends the rank that receives it, even while that rank
    waits for a peer or is inside another C call. There may be no new checkpoint, but the earlier ones stay whole.

    1. After a second SIGTERM, the run has 3 more seconds to stop in good order. After a second Ctrl-C it has none.
    2. `KeyboardInterrupt` or `SystemExit` is raised in the main thread, and the run has 10 seconds to clean up.
    3. If the main thread does not answer within 2 seconds, or does not finish cleaning up, the process prints where
       its threads are and exits with 128 + the signal's number. Your `finally` blocks and `atexit` functions do not
       run, and the sinks are not told that the run has ended.

    A checkpoint that is being written has up to 60 seconds to finish, and the times above count from its end. The
    exception is a C call that holds Python's global lock, since no thread can write meanwhile. Such a process is
    killed with SIGKILL about 8 seconds after the second signal, by a small helper process that each rank has during
    a run. In a notebook or another interactive Python, a second Ctrl-C only raises `KeyboardInterrupt` when the C
    call returns, and never ends the process.

    Only Ctrl-C and SIGTERM count towards a second signal, and only if they are in `signals`. So a repeated SIGUSR1,
    or one SIGTERM after it, lets the run go on stopping in good order. A signal within 0.75 seconds of the first is
    taken for a copy, since SLURM and torchrun may both deliver the same signal. In a single process with no launcher,
    every Ctrl-C counts.

    **Loader workers** that start during the run ignore the signals until the run ends, so that the last update gets
    its batches when a signal goes to the whole job. For that, torch's `DataLoader` and its subclasses are patched
    during the run. A worker that is stuck is killed when its loader shuts down or the program exits. On Linux, a
    worker that the main thread started also dies when its rank is killed.

    Args:
        name: The handler's label in messages and params.
        signals: The signals to stop on, in place of the default ones. Each is a name, a number or a member of
            `signal.Signals`.

    Raises:
        ValueError: `signals` is empty, or has an unknown signal, SIGKILL, SIGSTOP, SIGCHLD or the signal of a crash.

    Examples:
        >>> import signal
        >>> import torch
        >>> from camshaft import Engine, Events, TrainStep
        >>> from camshaft.handlers import GracefulStop
        >>> model = torch.nn.Linear(4, 1)
        >>> engine = Engine(TrainStep(model, torch.optim.SGD(model.parameters()), torch.nn.MSELoss()))
        >>> @engine.on(Events.ITERATION_STARTED(once=3))
        ... def preempt():
        ...     signal.raise_signal(signal.SIGTERM)
        >>> try:
        ...     engine.attach(GracefulStop()).run([(torch.ones(2, 4), torch.ones(2, 1))], max_steps=100)
        ... except SystemExit as stop:
        ...     print(stop.code, engine.state.step)
        143 3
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
