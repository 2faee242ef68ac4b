"""Our bookkeeping around ignite's own loop."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from ignite.engine import Engine as IgniteEngine

from camshaft.core import ignite_internals as internals
from camshaft.core.events import Events, Phase
from camshaft.core.run import Run
from camshaft.data.inspection import length_of
from camshaft.data.reader import Nothing


class StockLoop:
    """Ignite's loop still runs, but takes its batches from the run, and stops only between windows."""

    def __init__(self, run: Run) -> None:
        self.run = run
        engine: Any = run.engine
        self._measured_length: int | None = None
        internals.surround_stock_loop(engine, self._running, self._finished)
        for event in (Events.STARTED, Events.EPOCH_COMPLETED):
            internals.listen(engine, event, self._stop_if_asked, Phase.FINISH)
        internals.listen(engine, Events.EPOCH_STARTED, self._feed, Phase.FINISH)
        internals.listen(engine, Events.ITERATION_COMPLETED, self._steer, Phase.FINISH)

    def _finished(self) -> bool:
        state, run = self.run.state, self.run
        if not run.active and run.bookmark.moved_by_user:
            state._in_epoch = state.stopped_early = False
        return state.finished

    def _running(self) -> AbstractContextManager[None]:
        state = self.run.state
        data: Iterable[Any] = Nothing(state.epoch_length or 0) if state.dataloader is None else state.dataloader
        # Ignite keeps a length that it measured in the same place as one that it was given.
        given = state.epoch_length not in (length_of(data), self._measured_length)
        afresh = state.iteration == 0 and state.epoch == 0
        return self.run.running(data, state.epoch_length if given else None, afresh=afresh)

    def _stop_if_asked(self, engine: IgniteEngine) -> None:
        run = self.run
        if run.feed.epoch_length is None:
            self._measured_length = run.state.epoch_length
        if not run.goes_on() and not run.state.finished:
            engine.should_terminate = run.terminated or True

    def _feed(self, engine: IgniteEngine) -> None:
        internals.feed_stock_loop(engine, self._batches(), self.run.feed.done)
        if self.run.state.last_in_epoch:  # resumed just before an epoch's end
            self.run.state.epoch_length = None

    def _batches(self) -> Iterator[Any]:
        while not self.run.state.last_in_epoch:
            yield self.run.next_batch()

    def _steer(self, engine: IgniteEngine) -> None:
        run, state = self.run, self.run.state
        if state.last_in_epoch and run.feed.done == run.feed.length:
            state.epoch_length = run.feed.done  # ignite ends the epoch when it has counted this many
        elif state.last_in_epoch:
            engine.should_terminate_single_epoch = run.epoch_terminated or True
        elif not run.goes_on():
            engine.should_terminate = run.terminated or True
        elif state.epoch_length == run.feed.done:
            state.epoch_length = None  # a stream that is longer than last time
