"""The threads that watch one run, and what they do about a hang."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any

import torch.distributed as dist

from camshaft.kit import Run

from . import processes, verdict
from .board import Alarm, Board, first_rank_hosts
from .lateness import Arrivals, Comparison
from .pulse import Pulse
from .sentry import ABORTED, say
from .trail import Trail
from .verdict import Incident

#: How long standard error and the bus have to take a message, and the store's thread to end.
_PATIENCE_SECONDS = 10.0


class Watch:
    """One thread tells the sentry that Python runs, one raises the alarm, and on several ranks one talks to the store.

    They are separate threads since the store may block for ever, and a sink for a long time.
    """

    _sentry: processes.Sentry

    def __init__(self, run: Run, trail: Trail, arrivals: Arrivals, seconds: float, *, abort: bool) -> None:
        self._run, self._arrivals, self._abort = run, arrivals, abort
        self._rank, self._world_size = run.state.layout.rank, run.state.layout.world_size
        self._pulse = Pulse(run, trail, seconds)
        group: Any = dist.group.WORLD if self._world_size > 1 else None
        self._store = None if group is None else group.get_group_store()
        self._board: Board | None = None
        self._answered_at, self._store_is_gone, self._is_aborting = 0.0, False, False
        self._verdicts = SimpleQueue[Alarm]()
        self._connected, self._ended = threading.Event(), threading.Event()
        self._published, self._may_exit = threading.Event(), threading.Event()
        #: The hang that is under way.
        self._alarm: Alarm | None = None
        self._telling = threading.Lock()
        #: On the first rank, the results of `Comparison` that the run has not taken yet.
        self.slowest: list[tuple[int, float]] = []

    @contextmanager
    def running(self, events: int) -> Iterator[None]:
        pulse, process = self._pulse, os.getpid()
        subject = f"Rank {self._rank}" if self._store else "The run"
        # The other ranks get the time to reach their verdict, and to publish it.
        kill_after = (3 * pulse.grace if self._store else 0.0) if self._abort else float("inf")
        self._sentry = processes.Sentry(events, subject, pulse.seconds, pulse.tick, kill_after)
        self.beat()
        talker = _started(self._talk) if self._store else None
        threads = [_started(lambda: self._keep_time(talker)), _started(self._keep_beating)]
        try:
            if talker is not None:
                self._connected.wait(_PATIENCE_SECONDS)
            yield
        finally:
            if os.getpid() == process:  # not in a forked child that is unwinding
                self._ended.set()
                try:
                    for thread in threads:
                        thread.join(_PATIENCE_SECONDS)
                finally:
                    self._sentry.end()

    def beat(self) -> None:
        self._sentry.beat(self._pulse.allowance)

    def _keep_beating(self) -> None:
        while not self._ended.wait(self._pulse.tick):
            self.beat()

    def _keep_time(self, talker: threading.Thread | None) -> None:
        while not self._ended.wait(self._pulse.tick):
            self._look()
        if talker is not None:
            talker.join(_PATIENCE_SECONDS / 2)
        self._look()  # a hang may have ended just before the run did

    def _look(self) -> None:
        pulse = self._pulse
        if (words := self._sentry.take_words()) and not self._store:  # other ranks have their own verdict on this one
            incident = {"kind": "hang", "text": words, "rank": 0, "seconds": pulse.seconds}
            self._alarm = Alarm(incident, True, pulse.alive_at)
            self._tell(incident, prints=False)
        pulse.take()
        moved_at = max(pulse.alive_at, self._board.moved_at if self._board else 0.0)
        if not self._verdicts.empty():
            self._raise(self._verdicts.get())
        elif self._alarm is None and (own := self._own_verdict(pulse.clock - moved_at)):
            self._raise(Alarm(own, True, moved_at))
        if (alarm := self._alarm) is not None and moved_at > alarm.moved_at:
            self.end_the_hang()

    def end_the_hang(self) -> None:
        """The run's thread calls it too, before the sinks close, which may be sooner than the next tick."""
        if self._pulse.has_failed:
            return
        with self._telling:
            if self._alarm is not None and not self._is_aborting:
                prints, self._alarm = self._alarm.prints, None
                text = "The hang has ended by itself, and the run goes on."
                self._tell({"kind": "hang_ended", "text": text}, prints=prints)

    def _own_verdict(self, stalled: float) -> Incident | None:
        pulse = self._pulse
        if stalled < pulse.seconds or self._ended.is_set():
            return None
        if not self._store:
            return verdict.of_one_process(pulse.report())
        if not self._store_is_gone and pulse.clock - self._answered_at < 2 * pulse.grace:
            return None
        self._may_exit.set()
        frozen = self._rank > 0 and not self._store_is_gone and first_rank_hosts(self._store)
        return verdict.without_the_store(pulse.report(), first_rank_is_frozen=frozen)

    def _raise(self, alarm: Alarm) -> None:
        aborts = self._is_aborting = self._abort and not self._ended.is_set()
        ending = f"\nThe job now exits with status {ABORTED}, since abort=True." * aborts
        with self._telling:
            self._alarm = alarm
            self._tell({**alarm.incident, "text": alarm.incident["text"] + ending}, prints=alarm.prints)
        if aborts:
            # A sink that is not closed may lose what it holds, as W&B loses the whole run.
            outcome = {"status": "KILLED", "reason": "the run hung, and Watchdog ended it", "urgent": False}
            _started(lambda: self._run.publish("run_ended", outcome)).join(_PATIENCE_SECONDS)
            self._published.set()
            if self._store:
                self._may_exit.wait(_PATIENCE_SECONDS + self._pulse.grace)
            _exit()

    def _tell(self, incident: Incident, *, prints: bool) -> None:
        """Deliver the message from other threads, since the run may be stuck on a full pipe or a sink."""
        jobs = [lambda: say(incident["text"])] if prints else []
        values = {**incident, "printed": True}  # if not here, then by the sentry or by another rank
        for thread in [_started(job) for job in (*jobs, lambda: self._run.publish("incident", values))]:
            thread.join(_PATIENCE_SECONDS)

    def _talk(self) -> None:
        assert self._store is not None
        pulse, place, is_last = self._pulse, (self._rank, self._world_size), False
        try:
            # A client serves one call at a time, and the run's thread may be blocked in the group's.
            store = dist.PrefixStore("camshaft/watchdog", self._store.clone())  # type: ignore[attr-defined]
            board = self._board = Board(store, *place, pulse)
            comparison = Comparison(store, *place, self._arrivals)
            while True:
                if (alarm := board.exchange(self._run.state.step)) is not None:
                    self._verdicts.put(alarm)
                if is_last:
                    break
                if (slowest := comparison.exchange()) is not None:
                    self.slowest.append(slowest)
                if self._published.is_set():
                    self._agree_to_exit(board)
                self._answered_at = pulse.clock
                self._connected.set()
                is_last = self._ended.wait(pulse.tick)
            board.leave()
        except RuntimeError:  # torch has printed the cause. From here on, this rank judges by its own progress.
            self._store_is_gone = True
            self._connected.set()
            self._may_exit.set()

    def _agree_to_exit(self, board: Board) -> None:
        """The first rank to exit takes the job down, so the bus must have the message by then."""
        if self._rank == 0:
            board.say_published()
            time.sleep(2 * self._pulse.tick)  # the store may end with this rank, and the others have yet to read it
        if board.is_published():
            self._may_exit.set()


def _started(job: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=job, name="camshaft-watchdog", daemon=True)
    thread.start()
    return thread


def _exit() -> None:
    """Python's own exit would wait for the thread that is stuck."""

    def tidy_up() -> None:
        processes.remove_the_dump_file(os.getpid())
        with suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()

    try:
        _started(tidy_up).join(1.0)
        processes.kill_the_workers()
    finally:
        os._exit(ABORTED)
