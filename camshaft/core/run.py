"""The bookkeeping of a run, shared by our loop and ignite's."""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from ignite.engine import Engine as IgniteEngine
from torch import Tensor

from camshaft.core import ignite_internals as internals
from camshaft.core.agreement import Agreement
from camshaft.core.bookmark import Bookmark, saved_state_unchanged, total_steps
from camshaft.core.events import COUNTERS, Events, Phase, PrivateEvents, StepEvents
from camshaft.core.notices import warn
from camshaft.core.ranks import take_place
from camshaft.core.state import State
from camshaft.core.trainee import device_of
from camshaft.core.wiring import Wiring
from camshaft.data import randomness
from camshaft.data.batches import batch_size
from camshaft.data.feed import Feed
from camshaft.distributed.collectives import explain_lost_peer, gather_json

_MOST_FRUITLESS_BATCHES = 1000


class Run:
    """Decides whether the run goes on, and hands out its batches. An engine has one for life."""

    feed: Feed

    def __init__(self, engine: IgniteEngine) -> None:
        state: Any = engine.state  # the same object, since users may hold it
        vars(state).update({**vars(State()), **vars(state)})
        state.__class__ = State
        engine.register_events(*StepEvents, *PrivateEvents, event_to_attr=COUNTERS)
        engine._camshaft_run = self  # type: ignore[attr-defined]
        self.engine = engine
        self.state: State = state
        self.fire = partial(internals.fire, engine)
        self.wiring = Wiring()
        self.agreement = Agreement()
        self.bookmark = Bookmark(state, self.wiring)
        #: The TrainStep, or what stands in for another step function.
        self.step: Any = None
        self.id = ""
        self.rewound_from: str | None = None
        self.listening = self.active = self.interrupted = False
        #: What ignite's `should_terminate` and `should_terminate_single_epoch` will be once it is safe.
        self.terminated: bool | str = False
        self.epoch_terminated: bool | str = False
        #: Whether a user's listener could skip an update after the ranks have agreed on it.
        self.late_skips = False
        self._arguments: tuple[Any, int | None] = None, None
        self._ended = self._half_trained = False
        self._failure: BaseException | None = None
        self._reentry = ExitStack()

    def listen(self) -> None:
        self.listening = True
        for event, phase, method in (
            (Events.STARTED, Phase.PARTITION, self._join),
            (Events.STARTED, Phase.PLAN, self._plan),
            (Events.STARTED, Phase.FINISH, self._begin),
            (Events.EPOCH_STARTED, Phase.PLACE, self._open_epoch),
            (Events.EPOCH_STARTED, Phase.FINISH, self._measure_epoch),
            (Events.ITERATION_COMPLETED, Phase.AGREE, self._cut_epoch),
            (Events.ITERATION_COMPLETED, Phase.MEASURE, self._settle_iteration),
            (Events.TERMINATE_SINGLE_EPOCH, Phase.PLACE, self._close_unannounced),
            (Events.EPOCH_COMPLETED, Phase.PLACE, self._close_epoch),
            (Events.EPOCH_COMPLETED, Phase.MEASURE, self._settle_epoch),
            (Events.COMPLETED, Phase.PLACE, self._end),
        ):
            internals.listen(self.engine, event, method, phase)

    # What handlers may ask

    def request_stop(self, *, reason: str = "a stop was requested") -> None:
        self.agreement.asked.stop = self.agreement.asked.stop or reason

    def request_end(self, *, reason: str = "an end was requested") -> None:
        """Unlike a stop, an end is final: running again trains nothing."""
        self.agreement.asked.end = reason or "an end was requested"

    def terminate(self, skip_completed: bool = False) -> None:
        self.terminated = "skip_completed" if skip_completed else True
        self.request_stop(reason="terminate() was called")

    def terminate_epoch(self, skip_epoch_completed: bool = False) -> None:
        self.epoch_terminated = "skip_epoch_completed" if skip_epoch_completed else True
        self.agreement.asked.end_epoch = True

    def stop_and_raise(self, error: BaseException) -> None:
        """Raise only after the run has stopped in good order, so that its work is saved."""
        self._failure = self._failure or error
        self.request_stop(reason=str(error))

    def agree(self, *, totals: bool = False, point: int = 0) -> None:
        self.agreement.reach(self.state, self.bookmark.feed if self.active else None, totals=totals, point=point)

    def start_agreeing(self) -> None:
        """Before a window's last backward pass, unless its count would have to be waited for."""
        if self.state.layout.world_size > 1 and not isinstance(self.state.window._own_count, Tensor):
            self.agreement.start(self.state, self.feed, totals=True)

    def set_up(self) -> None:
        """Put the model in place without running, for an evaluation on demand."""
        internals.fire_up_to(self.engine, Events.STARTED, Phase.COMPILE)

    # What the loops ask

    @contextmanager
    def running(self, data: Any, epoch_length: int | None, *, afresh: bool) -> Iterator[None]:
        state = self.state
        if afresh or not self.id:
            self.id = uuid.uuid4().hex
        if afresh:
            self.bookmark.start_over()
        self._arguments, self.rewound_from = (data, epoch_length), None
        state.resumed, state.stop_reason, state.validation = not afresh, None, {}
        state.window.is_open = state.last_in_epoch = False
        self.agreement, self._failure = Agreement(), None
        self.active, self._ended = True, False
        self.engine.should_terminate = self.terminated = self.epoch_terminated = False
        try:
            with state.run_contexts:
                try:
                    yield
                    self._end(self.engine)
                    if self._failure is not None:
                        raise self._failure
                except BaseException as error:
                    for contexts in (state.update_contexts, state.batch_contexts, self._reentry):
                        contexts.close()
                    explain_lost_peer(error)
                    self.fire(Events.EXCEPTION_RAISED, error)
                    raise
        finally:
            self.active, self.interrupted = False, self._ended and not state.finished
            self._half_trained = not self._ended and state.step > 0 and bool(state.optimizers)
            state.prediction = state.target = state.loss = state.objective = None
            self.bookmark.pause(interrupted=self.interrupted)

    def goes_on(self) -> bool:
        """Whether there is another batch, in this epoch or the next."""
        if self.state.window.is_open:
            return True
        self._take_requests()
        return self.state.stop_reason is None and not self.state.finished

    def next_batch(self) -> Any:
        state, feed, window = self.state, self.feed, self.state.window
        state.batch = state.output = None
        batch = feed.next()
        state.filler, state.last_in_epoch = feed.filler, feed.done == feed.length
        if state.validation:
            state.validation = {}
        window._add_batch(last=state.last_in_epoch or state.iteration + 1 == state.max_iters)
        if (state.step == 0 or self.wiring.count_samples) and not feed.filler:
            window._own_samples += batch_size(batch) or 1
        # A stream's end matters now only if it cuts the window short; otherwise it rides with the update.
        if feed.length is None and (not window.closes or state.layout.world_size == 1):
            self.agree()
            window.closes = window.closes or state.last_in_epoch
        return batch

    def complete_epoch(self) -> None:
        if self.feed.done != self.feed.length:
            self.fire(Events.TERMINATE_SINGLE_EPOCH, iter_counter=self.feed.done)
        if self.state._in_epoch:
            self.fire(Events.EPOCH_COMPLETED)

    def complete(self) -> None:
        if self.terminated or not self.state.finished:
            self.engine.should_terminate = self.terminated or True
            self.fire(Events.TERMINATE)
        if self.terminated != "skip_completed":
            self.fire(Events.COMPLETED)

    # Listeners

    def _close_unannounced(self, engine: IgniteEngine, iter_counter: int = 0) -> None:
        if self.epoch_terminated == "skip_epoch_completed":
            self._close_epoch(engine)
        self.epoch_terminated = False

    def _close_epoch(self, engine: IgniteEngine) -> None:
        state = self.state
        cut_short = self.feed.done != self.feed.length
        if state.epoch_length is None and not cut_short:
            state.epoch_length = self.feed.done
        fruitless = (state.epoch - state._epoch_of_step) * self.feed.done
        if fruitless >= _MOST_FRUITLESS_BATCHES and state.max_epochs is None and state.max_iters is None:
            raise RuntimeError(
                f"No update was made in {fruitless} batches, so max_steps would never be reached. "
                f"The last was skipped because {state.window.skipped or 'the optimizer did not step'}."
            )
        self.feed.end_epoch(cut_short=cut_short)
        state._in_epoch = False

    def _join(self, engine: IgniteEngine) -> None:
        state = self.state
        state.device = self.wiring.device or device_of(state.model)
        self.step._check(self)
        state.layout = state.window._layout = take_place(state, self.wiring)
        listeners = internals.slots(engine, Events.BACKWARD_COMPLETED) + internals.slots(engine, Events.GRADIENTS_READY)
        self.late_skips = any(gather_json(state.layout, not all(slot.builtin for slot in listeners)))

    def _plan(self, engine: IgniteEngine) -> None:
        state = self.state
        if self._half_trained and not state.resumed:
            warn("The last run failed, so the counters and schedules start over on its weights.")
        self.feed = self.bookmark.open(*self._arguments)
        state.epoch_length = self.feed.expected_length()
        if state._in_epoch:
            self.feed.measure()
        state.total_steps = total_steps(state, self.feed)

    def _begin(self, engine: IgniteEngine) -> None:
        state = self.state
        if self.bookmark.moved_by_user:
            self._plan(engine)
        if self.bookmark.random is not None:
            randomness.restore(self.bookmark.random, state.device)
        self.agree()
        if self.goes_on() and state._in_epoch:
            state.epoch -= 1  # both loops count it again as they go back into it

    def _open_epoch(self, engine: IgniteEngine) -> None:
        if self.state._in_epoch:
            self._reentry.enter_context(saved_state_unchanged(engine, self.state, self.wiring))
        self.state._in_epoch, self.state.last_in_epoch = True, False

    def _measure_epoch(self, engine: IgniteEngine) -> None:
        state, feed = self.state, self.feed
        self._reentry.close()
        feed.measure()
        if feed.length is None:
            self.agree()
        if feed.length == 0:
            raise ValueError("The data is empty: it gives no batch. Check its source, and drop_last.")
        state.last_in_epoch = feed.done == feed.length

    def _cut_epoch(self, engine: IgniteEngine) -> None:
        agreed = self.agreement.agreed
        if agreed.end_epoch and not self.state.window.is_open:
            agreed.end_epoch, self.state.last_in_epoch = False, True

    def _settle_iteration(self, engine: IgniteEngine) -> None:
        if self.state.validation:  # what it led to must not wait for the next update
            self.agree()
        if not self.state.window.is_open:
            self._take_requests()

    def _settle_epoch(self, engine: IgniteEngine) -> None:
        self.agree()
        self._take_requests()

    def _take_requests(self) -> None:
        state, agreed = self.state, self.agreement.agreed
        if self.engine.should_terminate and not self.terminated:  # set directly, as ignite allows
            self.terminate()
        if agreed.end is not None:
            state.stopped_early, state.stop_reason = True, agreed.end
        elif agreed.stop is not None:
            state.stop_reason = agreed.stop

    def _end(self, engine: IgniteEngine) -> None:
        if not self._ended:
            self._ended = True
            self.fire(PrivateEvents.RUN_ENDING)


def run_of(engine: IgniteEngine) -> Run:
    run: Run = engine._camshaft_run  # type: ignore[attr-defined]
    return run
