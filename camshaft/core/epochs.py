"""A run's epochs and batches, and how a later run gets back to its place in them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from ignite.engine import Engine as IgniteEngine

from camshaft.compat.reentry import entering_again, tolerating_empty_metrics
from camshaft.core.events import Events, Phase
from camshaft.core.state import State
from camshaft.data import randomness
from camshaft.data.batches import batch_size
from camshaft.data.feed import Feed
from camshaft.data.run_length import follow_counters, plan_settings, total_steps

if TYPE_CHECKING:
    from camshaft.core.controller import Controller

END_EPOCH = "camshaft: end the epoch"
_COUNTERS = ("step", "skipped_steps", "iteration", "epoch", "in_epoch", "epoch_of_step", "stopped_early")
_MOST_FRUITLESS_BATCHES = 1000


class Epochs:
    """There are three ways back to a place: from saved progress, from memory, or from counters that the user set."""

    feed: Feed

    def __init__(self, controller: Controller) -> None:
        self._controller, self._state, self._keeper = controller, controller.state, controller.keeper
        #: The data and the epoch length of the run that starts, or None where ignite's loop reads the data itself.
        self.source: tuple[Any, int | None] | None = None
        #: What to put back before the first batch.
        self.earlier_feed: Feed | None = None
        self.position: dict[str, Any] | None = None
        self.random: randomness.RandomState | None = None
        self.reentry = ExitStack()
        self._known = 0, 0
        self._reading = False

    def listeners(self) -> list[tuple[Any, Phase, Callable[..., None]]]:
        return [
            (Events.STARTED, Phase.PLAN, self._plan),
            (Events.STARTED, Phase.FINISH, self._begin),
            (Events.EPOCH_STARTED, Phase.PLACE, self._open_epoch),
            (Events.EPOCH_STARTED, Phase.FINISH, self._measure_epoch),
            (Events.ITERATION_COMPLETED, Phase.AGREE, self._cut_epoch),
            (Events.TERMINATE_SINGLE_EPOCH, Phase.PLACE, self._close_unannounced),
            (Events.EPOCH_COMPLETED, Phase.PLACE, self._close_epoch),
        ]

    def counters(self) -> dict[str, Any]:
        return {**{name: getattr(self._state, name) for name in _COUNTERS}, **self._controller.turns.counters()}

    def load_counters(self, counters: dict[str, Any]) -> None:
        for name in _COUNTERS:
            setattr(self._state, name, counters[name])
        self._controller.turns.load_counters(counters)
        self._known = counters["epoch"], counters["iteration"]

    def start_over(self) -> None:
        fresh = State()
        self.load_counters({name: getattr(fresh, name) for name in _COUNTERS})
        self.earlier_feed = self.position = self.random = None

    @property
    def moved_by_user(self) -> bool:
        """As by ignite's `load_state_dict`, which gives the iteration and nothing else."""
        return (self._state.epoch, self._state.iteration) != self._known

    def pause(self, *, interrupted: bool) -> None:
        state, self._reading = self._state, False
        self.reentry.close()
        self._known, self.random = (state.epoch, state.iteration), randomness.random_state(state.device)
        self.position = None if self.earlier_feed is None else self.earlier_feed.pause(interrupted=interrupted)

    def _plan(self, engine: IgniteEngine) -> None:
        state, moved = self._state, self.moved_by_user
        if not self._controller.active:  # the user has fired STARTED by hand
            return
        if self.source is not None:
            wanted = {key: value for key, value in self._controller.needs.data.items() if key in Feed.OPTIONS}
            last_runs, windows = getattr(self, "feed", None), state.step + state.skipped_steps
            self.feed = Feed(
                self.source[0], state.layout, epoch_length=self.source[1], windows_before=windows, **wanted
            )
            self.feed.take_over(last_runs or self.feed)
        settings = plan_settings(state, self.feed)
        if moved:
            self.feed.skip_to(*follow_counters(state, self.feed))
            self._known, self.random = (state.epoch, state.iteration), None
        elif self.earlier_feed is None and self.position is None:
            self.feed.skip_to(state.epoch, 0)  # so that the data is in this epoch's order, not in the first epoch's
        else:
            self.feed = self.feed.carry_on(self.earlier_feed, self.position)
        self.earlier_feed, self.position, self._reading = self.feed, None, True
        state.epoch_length = self.feed.expected_length()
        if state.in_epoch:
            self.feed.measure()
        state.total_steps = self.feed.planned(total_steps(state, self.feed), settings)

    def _begin(self, engine: IgniteEngine) -> None:
        state = self._state
        if not self._reading:
            return
        if self.moved_by_user:
            self._plan(engine)
        if self.random is not None and self.source is not None:
            randomness.restore(self.random, state.device)
        self._controller.agree()
        if self._controller.goes_on() and state.in_epoch:
            state.epoch -= 1  # either loop adds 1 as it enters the epoch again

    def _open_epoch(self, engine: IgniteEngine) -> None:
        self.reentry.close()
        if self._state.in_epoch:
            self.reentry.enter_context(entering_again(self._controller))
        self._state.in_epoch, self._state.last_in_epoch = self._reading, False
        self._controller.agreement.agreed.pop(END_EPOCH, None)
        engine.should_terminate_single_epoch = False

    def _measure_epoch(self, engine: IgniteEngine) -> None:
        if not self._reading:
            return
        self.reentry.close()
        self.feed.measure()
        if self.feed.is_open_stream:
            self._controller.agree()
        if self.feed.length == 0:
            raise ValueError("The data is empty: it gives no batch. With drop_last, it needs at least one full batch.")
        if self.feed.length not in (None, self._state.epoch_length) and not self.feed.done:
            self._state.epoch_length = self.feed.length  # the sampler makes another number of batches this epoch
            self._state.total_steps = total_steps(self._state, self.feed)
        self._state.last_in_epoch = self.feed.at_end
        if self._state.last_in_epoch:
            self.reentry.enter_context(tolerating_empty_metrics(self._controller))

    def next_batch(self) -> Any:
        ignites = self._controller.engine.state  # ignite's attributes are quicker to reach on its own state
        ignites.batch = ignites.output = None
        if not (window := self._keeper.window).is_open:
            left = ignites.max_iters and ignites.max_iters - ignites.iteration
            window.size = self.feed.open_window(self._state.step + self._state.skipped_steps, window.size, left)
            if self._controller.step.counts is not None:
                self._keeper.count_first(self.feed.read_window(min(window.size, left or window.size)))
        batch = self.feed.next()
        self.count_batch(batch, ignites.iteration + 1)
        return batch

    def count_batch(self, batch: Any, iteration: int) -> None:
        """Put a batch that the feed has just given in the window."""
        state, feed, window = self._state, self.feed, self._keeper.window
        state.filler, state.last_in_epoch = feed.filler, feed.at_end
        if state.validation:
            state.validation = {}
        self._keeper.add_batch(last=state.last_in_epoch or iteration == state.max_iters)
        if (state.step == 0 or "samples" in self._controller.needs.data) and not feed.filler:
            self._keeper.own_samples += batch_size(batch) or 1
        # A stream's end could cut this window short. If the window closes anyway, the update's agreement tells of it.
        if feed.is_open_stream and (not window.closes or state.layout.world_size == 1):
            self._controller.agree()
            window.closes = window.closes or state.last_in_epoch

    def stream_has_more(self) -> bool:
        return self._reading and self._state.in_epoch and self.feed.is_open_stream and self.feed.has_next()

    def settle_stream(self, ranks_with_more: int) -> None:
        if self._reading and self._state.in_epoch and self.feed.is_open_stream:
            self.feed.settle(ranks_with_more)
            self._state.last_in_epoch = self.feed.at_end

    def _cut_epoch(self, engine: IgniteEngine) -> None:
        if engine.should_terminate_single_epoch:
            self._controller.notice_ignites_flags()
        how = self._controller.agreement.agreed.get(END_EPOCH)
        if how is not None and not self._keeper.window.is_open:
            self._state.last_in_epoch, engine.should_terminate_single_epoch = True, how == "True" or how

    @property
    def is_cut(self) -> bool:
        """Whether `terminate_epoch` has ended the epoch."""
        return END_EPOCH in self._controller.agreement.agreed

    def complete_epoch(self) -> None:
        if self.is_cut:
            self._controller.fire(Events.TERMINATE_SINGLE_EPOCH, iter_counter=self.feed.done)
        if self._state.in_epoch:
            self._controller.fire(Events.EPOCH_COMPLETED)

    def _close_unannounced(self, engine: IgniteEngine, iter_counter: int = 0) -> None:
        if engine.should_terminate_single_epoch == "skip_epoch_completed":
            self._close_epoch(engine)

    def _close_epoch(self, engine: IgniteEngine) -> None:
        if not self._reading:
            return
        state, feed = self._state, self.feed
        cut_short = not feed.at_end
        if (state.epoch_length is None or feed.is_estimated) and not cut_short:
            state.epoch_length = feed.done
        fruitless = (state.epoch - state.epoch_of_step) * feed.done
        if fruitless >= _MOST_FRUITLESS_BATCHES and state.max_epochs is None and state.max_iters is None:
            raise RuntimeError(
                f"No update was made in {fruitless} batches, so max_steps would never be reached. "
                f"The last was skipped because {state.window.skipped or 'the optimizer did not step'}."
            )
        feed.end_epoch(cut_short=cut_short)
        state.in_epoch = False
        if feed.is_estimated and not cut_short:
            state.total_steps = total_steps(state, feed)
