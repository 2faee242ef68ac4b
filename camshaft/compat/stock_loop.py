"""Our bookkeeping around ignite's own loop."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from ignite.engine import Engine as IgniteEngine

from camshaft.common.notices import warn
from camshaft.compat.adopted_step import AdoptedStep
from camshaft.compat.ignite_feed import IgniteFeed, rest_of_the_pass
from camshaft.compat.ignite_internals import LoopHooks
from camshaft.core.controller import Controller
from camshaft.core.events import Events, Phase
from camshaft.data.inspection import length_of
from camshaft.data.reader import Nothing
from camshaft.data.run_length import total_steps
from camshaft.distributed.launch import launch


class StockLoop:
    """ignite's loop still runs, and is changed only as far as the attached handlers need.

    An engine that trains no model that we know of reads its own data and stops where it likes.
    One that does takes its batches from our feed, and stops only between windows. If the program
    then steers the data in one of ignite's ways, ignite takes the reading back.
    """

    def __init__(self, controller: Controller) -> None:
        self._controller, self._state, self._epochs = controller, controller.state, controller.epochs
        self._engine: Any = controller.engine
        self._hooks = LoopHooks(self._engine)
        self._hooks.around_runs(self._running)
        self._hooks.decide_the_end(self._is_over)
        self._hooks.filter_the_flags(self._flags)
        self._hooks.open_the_data_if(lambda: not self._fed)
        self._set_data, vars(self._engine)["set_data"] = self._engine.set_data, self.set_data
        #: Whether the batches come from our feed, and whether our feed gave the current one.
        self._fed = self._gave_batch = False
        self._data: Any = None
        self._measured_length: int | None = None
        self._noted_length: int | None = None
        #: What we have decided that the loop does next: stop, or end the epoch.
        self._stop = self._cut = False
        #: A terminate() that other ranks do not know of yet.
        self._hidden: Any = False
        for event, phase, method in (
            (Events.STARTED, Phase.FINISH, self._stop_if_asked),
            (Events.EPOCH_STARTED, Phase.PLACE, self._show_hidden_flag),
            (
                Events.STARTED | Events.TERMINATE_SINGLE_EPOCH | Events.EPOCH_COMPLETED,
                Phase.SYNC,
                self._note_the_length,
            ),
            (Events.EPOCH_STARTED, Phase.REPORT, self._follow_a_new_length),
            (Events.EPOCH_STARTED, Phase.REPORT, self._follow_new_data),
            (Events.EPOCH_STARTED, Phase.FINISH, self._start_reading),
            (Events.ITERATION_STARTED, Phase.PLACE, self._count_ignites_batch),
            (Events.ITERATION_COMPLETED, Phase.FINISH, self._steer),
            (Events.TERMINATE_SINGLE_EPOCH | Events.EPOCH_COMPLETED, Phase.PLACE, self._finish_the_window),
            (Events.EPOCH_COMPLETED, Phase.FINISH, self._stop_if_asked),
            (Events.TERMINATE, Phase.PLACE, self._keep_the_iterator),
        ):
            controller.listeners.add(event, method, phase)

    @property
    def _ignites_feed(self) -> IgniteFeed | None:
        feed = self._epochs.earlier_feed
        return feed if isinstance(feed, IgniteFeed) else None

    def _readers(self) -> str:
        """The handlers that cannot work unless the batches come from our feed."""
        options = {"position", "uneven"} if launch().world_size > 1 else {"position"}
        names = [each.name for each, needs in self._controller.attached if needs.data.keys() & options]
        counts_first = self._controller.step.counts is not None and self._state.window.size > 1
        return " and ".join([*names, *["A step with counts="] * counts_first])

    def _is_restarted_by_listeners(self) -> bool:
        return bool(self._controller.listeners.of(Events.DATALOADER_STOP_ITERATION))

    @contextmanager
    def _running(self) -> Iterator[None]:
        state, epochs = self._state, self._epochs
        afresh = state.iteration == 0 and state.epoch == 0
        readers, restarted = self._readers(), self._is_restarted_by_listeners()
        if readers and restarted:
            warn(f"{readers} must know each batch's place in the data, so DATALOADER_STOP_ITERATION will not fire.")
        steered = restarted or self._hooks.iterator is not None or (not afresh and self._ignites_feed is not None)
        self._fed = bool(readers or (state.optimizers and not steered))
        self._data, self._stop, self._cut, self._hidden = state.dataloader, False, False, False
        self._controller.keeper.fills_metrics = bool(state.optimizers)  # an evaluator's metrics are its own
        if self._fed:
            data: Iterable[Any] = Nothing(state.epoch_length or 0) if self._data is None else self._data
            # ignite keeps a length that it measured in the same place as one that it was given.
            given = state.epoch_length not in (length_of(data), self._measured_length)
            epochs.source = data, state.epoch_length if given else None
        else:
            epochs.source, epochs.feed = None, IgniteFeed(state)
        try:
            with self._controller.running(afresh=afresh):
                yield
        finally:
            if (feed := self._ignites_feed) is not None and feed.kept is None:
                state.in_epoch = False  # the next run begins a new epoch, as it does in ignite

    def _is_over(self, ignites_verdict: bool) -> bool:
        state, controller = self._state, self._controller
        if not controller.active and self._epochs.moved_by_user:
            state.in_epoch = state.stopped_early = False
        done = state.finished if self._fed or state.in_epoch else ignites_verdict or state.stopped_early
        if controller.active and state.layout.world_size > 1 and not controller.terminated:
            self._hidden, self._engine.should_terminate = self._engine.should_terminate, False
        return done

    def _show_hidden_flag(self, engine: IgniteEngine) -> None:
        engine.should_terminate, self._hidden = engine.should_terminate or self._hidden, False

    def _flags(self) -> tuple[Any, Any]:
        engine, controller = self._engine, self._controller
        asked = engine.should_terminate or controller.terminated  # perhaps by another rank
        stop = self._stop or (asked and not controller.goes_on() and controller.terminated)
        cut, self._cut = self._cut or (engine.should_terminate_single_epoch and not self._state.optimizers), False
        return stop and (engine.should_terminate or True), cut and engine.should_terminate_single_epoch

    def _stop_if_asked(self, engine: IgniteEngine) -> None:
        if self._controller.active:
            if self._fed and self._epochs.feed.epoch_length is None:
                self._measured_length = self._state.epoch_length
            self._stop = not self._controller.goes_on() and not self._state.finished

    def _steer(self, engine: IgniteEngine) -> None:
        if not self._controller.active:
            return
        state, feed = self._state, self._epochs.feed
        if not state.last_in_epoch:
            self._stop = not self._controller.goes_on()
            if self._fed and state.epoch_length == feed.done:
                state.epoch_length = None  # a stream that is longer than last time
        elif self._epochs.is_cut:
            self._cut = True
        else:
            engine.should_terminate_single_epoch = False
            state.epoch_length = feed.done  # ignite ends the epoch when it has counted this many

    # Where the batches come from

    def set_data(self, data: Iterable[Any]) -> None:
        """Replace the data, as ignite does."""
        self._refuse_if_needed("set_data")
        if self._fed and self._controller.active:
            self._hand_over()
        self._set_data(data)

    def _refuse_if_needed(self, what: str) -> None:
        if readers := self._readers():
            raise NotImplementedError(
                f"{readers} must know each batch's place in the data, so {what} cannot be used. "
                "Call request_stop(), and then run() again with the other data."
            )

    def _hand_over(self) -> None:
        feed = IgniteFeed(self._state)
        feed.done, self._fed = getattr(self._epochs.earlier_feed, "done", 0), False
        self._epochs.source, self._epochs.feed, self._epochs.earlier_feed = None, feed, feed

    def _start_reading(self, engine: IgniteEngine) -> None:
        if not self._controller.active:
            return
        state, feed = self._state, self._epochs.feed
        if isinstance(feed, IgniteFeed):
            if feed.kept is not None:
                self._hooks.iterator, feed.kept = feed.kept, None
            feed.done = self._hooks.batches_done = feed.done or self._hooks.batches_done
            state.total_steps = total_steps(state, feed)  # the program may have changed the epoch's length
        else:
            self._hooks.iterator, self._hooks.batches_done = self._batches(), feed.done
        if state.last_in_epoch:
            # Resumed after the epoch's last batch. With no length and no batch, ignite ends the epoch at once.
            state.epoch_length, self._hooks.iterator = None, iter(())

    def _note_the_length(self, engine: IgniteEngine, iter_counter: int = 0) -> None:
        self._noted_length = self._state.epoch_length

    def _follow_a_new_length(self, engine: IgniteEngine) -> None:
        if self._fed and self._controller.active and self._state.epoch_length != self._noted_length:
            if readers := self._readers():
                warn(f"{readers} must know each batch's place in the data, so state.epoch_length cannot be changed.")
            else:
                self._hooks.iterator = rest_of_the_pass(self._epochs.feed)
                self._hand_over()

    def _follow_new_data(self, engine: IgniteEngine) -> None:
        if not self._fed or not self._controller.active:
            return
        if self._state.dataloader is not self._data or (self._is_restarted_by_listeners() and not self._readers()):
            self._refuse_if_needed("a new state.dataloader")
            self._hooks.iterator = rest_of_the_pass(self._epochs.feed)
            self._hand_over()

    def _batches(self) -> Iterator[Any]:
        while not self._state.last_in_epoch:
            self._follow_new_data(self._engine)
            if not self._fed:  # ignite has asked this iterator for a batch already
                yield from islice(self._hooks.iterator or (), 1)
                return
            self._gave_batch = True
            yield self._epochs.next_batch()

    def _count_ignites_batch(self, engine: IgniteEngine) -> None:
        feed = self._ignites_feed
        if feed is not None and self._controller.active and not self._gave_batch:
            feed.done += 1
            if self._state.optimizers and self._state.epoch_length is None:
                self._hooks.iterator = feed.look_ahead(self._hooks.iterator)  # a window must close on the last batch
            self._epochs.count_batch(self._state.batch, self._state.iteration)
        self._gave_batch = False

    def _finish_the_window(self, engine: IgniteEngine, iter_counter: int = 0) -> None:
        """Where ignite reads the data, an epoch can end with no warning."""
        if self._controller.active and not self._fed:
            window, self._state.last_in_epoch = self._state.window, True
            if window.is_open and not isinstance(self._controller.step, AdoptedStep):
                self._controller.keeper.update()
            window.is_open = False

    def _keep_the_iterator(self, engine: IgniteEngine) -> None:
        """The next run carries on within the epoch, unless terminate() stopped an engine that trains nothing."""
        state, feed = self._state, self._ignites_feed
        if feed is not None and state.in_epoch and not state.finished:
            feed.kept = self._hooks.iterator if state.optimizers or not self._controller.terminated else None
