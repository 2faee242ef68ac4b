"""A run's place in its data, and how a later run gets back there."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ignite.engine import Engine as IgniteEngine

from camshaft.core.events import Events
from camshaft.core.ignite_internals import slots
from camshaft.core.notices import warn
from camshaft.core.state import State
from camshaft.core.wiring import Wiring
from camshaft.data import inspection, randomness
from camshaft.data.feed import Feed

_COUNTERS = {
    "step": "step",
    "skipped_steps": "skipped_steps",
    "iteration": "iteration",
    "epoch": "epoch",
    "in_epoch": "_in_epoch",
    "epoch_of_step": "_epoch_of_step",
    "stopped_early": "stopped_early",
}


class Bookmark:
    """There are three ways back: from a checkpoint, from memory, or from counters that the user set."""

    def __init__(self, state: State, wiring: Wiring) -> None:
        self.state, self.wiring = state, wiring
        self.feed: Feed | None = None
        #: What to put back before the first batch.
        self.position: dict[str, Any] | None = None
        self.random: randomness.RandomState | None = None
        self._known = 0, 0

    def counters(self) -> dict[str, Any]:
        counters = {key: getattr(self.state, name) for key, name in _COUNTERS.items()}
        return {**counters, "reference": self.state.window._reference}

    def load_counters(self, counters: dict[str, Any]) -> None:
        for key, name in _COUNTERS.items():
            setattr(self.state, name, counters[key])
        self.state.window._reference = counters["reference"]
        self._known = self.state.epoch, self.state.iteration

    def start_over(self) -> None:
        self.load_counters(Bookmark(State(), self.wiring).counters())
        self.position = self.random = None

    @property
    def moved_by_user(self) -> bool:
        """As by ignite's `load_state_dict`, which gives the iteration and nothing else."""
        return (self.state.epoch, self.state.iteration) != self._known

    def pause(self, *, interrupted: bool) -> None:
        state = self.state
        self._known = state.epoch, state.iteration
        self.position, self.random = None, randomness.capture(state.device)
        if self.feed is None or inspection.is_one_shot(self.feed.reader.data):
            return
        # The iterator and its workers stay only where nothing else could lead back to the place.
        if self.wiring.track_position and interrupted:
            self.position = self.feed.position()
        if self.wiring.track_position or not interrupted:
            self.feed.reader.release()

    def open(self, data: Any, epoch_length: int | None) -> Feed:
        state, wiring, old, position = self.state, self.wiring, self.feed, self.position
        options = {"uneven": wiring.uneven, "ahead": wiring.read_ahead, "tracked": wiring.track_position}
        feed = Feed(data, state.layout, epoch_length=epoch_length, **options)  # type: ignore[arg-type]
        old = old if state.resumed else None
        if self.moved_by_user:
            self._follow_counters(feed)
        elif old is not None and old.reader.data is data and (position is None or inspection.is_one_shot(data)):
            if position is not None and position["reader"]["taken"] != old.reader.taken:
                raise ValueError("The data is a one-shot iterator that is past the checkpoint. Make a new one.")
            feed = old
        elif position is not None:
            feed.seek(position)
        elif old is not None:
            if old.done:
                warn(f"The run goes on with another data object, of which it skips {old.done} batches.")
            feed.skip_to(old.reader.passes, old.done)
        self.feed, self.position = feed, None
        return feed

    def _follow_counters(self, feed: Feed) -> None:
        state = self.state
        length = feed.expected_length() or state.epoch_length
        epochs, done = divmod(state.iteration, length) if length else (state.epoch, 0)
        size = state.window.size
        state.step = epochs * math.ceil((length or 0) / size) + done // size
        state.skipped_steps, state.stopped_early, state.resumed = 0, False, state.iteration > 0
        state.epoch, state._in_epoch = epochs + (done > 0), done > 0
        state._epoch_of_step = max(state.epoch, 1)
        self._known, self.random = (state.epoch, state.iteration), None
        feed.skip_to(epochs, done)


@contextmanager
def saved_state_unchanged(engine: IgniteEngine, state: State, wiring: Wiring) -> Iterator[None]:
    """EPOCH_STARTED fires again for a resumed epoch, so that listeners can set up what no checkpoint
    holds. What they do to saved state, such as decaying a rate, they did the first time."""
    listeners = {s.owner for s in slots(engine, Events.EPOCH_STARTED) if not s.is_bookkeeping}
    holders = [h for h in wiring.handlers if h.name in listeners and hasattr(h, "state_dict")]
    holders += wiring.extra.values() if listeners else []
    states = [copy.deepcopy(holder.state_dict()) for holder in holders]
    groups = [group for optimizer in state.optimizers for group in optimizer.param_groups]
    options = [copy.deepcopy({key: group[key] for key in group if key != "params"}) for group in groups]
    with randomness.preserved(state.device):
        yield
    for holder, saved in zip(holders, states, strict=True):
        holder.load_state_dict(saved)
    for group, saved in zip(groups, options, strict=True):
        group.update(saved)


def total_steps(state: State, feed: Feed) -> int | None:
    """The step at which the run will end if no update is skipped. A resume gives the same answer."""
    limits = [] if state.max_steps is None else [state.max_steps]
    length, size, done = state.epoch_length, state.window.size, state.step + state.skipped_steps
    if length:
        left = max((feed.length or length) - feed.done, 0) if state._in_epoch else 0
        per_epoch = math.ceil(length / size)
        if state.max_epochs is not None:
            limits.append(done + math.ceil(left / size) + (state.max_epochs - state.epoch) * per_epoch)
        if state.max_iters is not None:
            left = min(left, state.max_iters - state.iteration)
            epochs, rest = divmod(state.max_iters - state.iteration - left, length)
            limits.append(done + math.ceil(left / size) + epochs * per_epoch + math.ceil(rest / size))
    elif state.max_iters is not None and size == 1:
        limits.append(state.max_iters)
    return min(limits, default=None)
