"""Whether this rank makes progress, by a clock of its own."""

import time
from typing import Any

from camshaft import Events
from camshaft.kit import Run, noted_progress

from . import stacks
from .processes import workers_stacks
from .stacks import Stack, Waiting
from .trail import Trail
from .verdict import Report

#: How long one save, load or compilation counts as progress. The ranks wait as long for a slow disk.
LONG_WORK_SECONDS = 1800.0
#: How many times `seconds` a run has for each thing that it does before its first iteration has ended.
START_ALLOWANCE = 3
_LONGEST_TICK, _SHORTEST_GRACE = 5.0, 3.0


class Pulse:
    """One thread calls `take` at each tick. All times are on `clock`, and none is compared with another rank's."""

    def __init__(self, run: Run, trail: Trail, seconds: float) -> None:
        self._run, self._trail, self.seconds = run, trail, seconds
        self.tick = min(seconds / 10, _LONGEST_TICK)
        #: How long a rank or the store has to answer.
        self.grace = max(4 * self.tick, _SHORTEST_GRACE)
        #: The seconds for which this process has run. It stands still while the process is suspended.
        self.clock = 0.0
        #: When the run last advanced, and when it last did that or anything else that counts as progress.
        self._advanced_at = self.alive_at = 0.0
        self._signs: Any = None
        self._taken = time.monotonic()

    @property
    def allowance(self) -> int:
        return START_ALLOWANCE if self._trail.is_starting else 1

    @property
    def has_failed(self) -> bool:
        """A hang that ends in an error, such as a timeout, has not healed."""
        return self._trail.event is Events.EXCEPTION_RAISED

    def take(self) -> None:
        now, trail = time.monotonic(), self._trail
        self.clock, self._taken = self.clock + min(now - self._taken, 2 * self.tick), now
        stack = Stack(trail.thread)
        latest_event = self._run.engine.last_event_name
        listeners = [frame and frame.f_code for frame, _ in stack.listeners(latest_event)]
        signs = trail.position, listeners, noted_progress(), stack.iterations()
        if (signs != self._signs and not self.has_failed) or latest_event is Events.INTERRUPT:
            self._signs, self._advanced_at, self.alive_at = signs, self.clock, self.clock
            return
        stalled = self.clock - self._advanced_at
        if stalled < (self.allowance - 1) * self.seconds or (stalled < LONG_WORK_SECONDS and self._works_long(stack)):
            self.alive_at = self.clock

    def _works_long(self, stack: Stack) -> bool:
        is_ending = self.has_failed or self._trail.event in (Events.RUN_ENDING, Events.COMPLETED)
        is_delivering = is_ending and stack.is_within("camshaft.sinks.")
        return is_delivering or stacks.is_saving_or_loading(stack) or stacks.is_compiling()

    def report(self) -> Report:
        trail = self._trail
        stack = Stack(trail.thread)
        listeners = [stacks.described(*each) for each in reversed(stack.listeners(self._run.engine.last_event_name))]
        place = f"in {', within '.join(listeners)}" if listeners else trail.work
        texts = [f"stack, most recent call last:\n{stack.text()}"]
        if (writer := stacks.writing_thread()) is not None:
            texts.append(f"checkpoint writer, most recent call last:\n{writer.text()}")
        if stack.waiting is not Waiting.YES:
            texts += workers_stacks()
        state = self._run.state
        stalled = self.clock - self._advanced_at
        return Report(state.layout.rank, state.step, place, trail.position, stack.waiting, stalled, texts)
