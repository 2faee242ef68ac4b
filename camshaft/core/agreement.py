"""One small collective in which the ranks settle everything that any of them asked for."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

from camshaft.core.state import State
from camshaft.data.feed import Feed
from camshaft.distributed.collectives import start_adding_up


@dataclass
class Requests:
    """What has been asked for and not yet done."""

    stop: str | None = None
    end: str | None = None
    end_epoch: bool = False
    save: bool = False


class Agreement:
    """Any rank writes to `asked`. Only `agreed`, which is the same on all, is acted on."""

    def __init__(self) -> None:
        self.asked = Requests()
        self.agreed = Requests()
        self._sent_plan = 0
        self._sums: Callable[[], list[float]] | None = None

    def start(self, state: State, feed: Feed | None, *, totals: bool, point: int = 0) -> None:
        """Send this rank's side early, so that the exchange overlaps with other work. `reach` must follow."""
        window, asked = state.window, self.asked
        wishes = [asked.stop, asked.end, asked.end_epoch, asked.save, window.is_open and window.skipped]
        asked.end_epoch, asked.save, self._sent_plan = False, False, _plan(state)
        numbers = [*_own_numbers(state, feed, totals), _place(state, point), self._sent_plan, *map(bool, wishes)]
        self._sums = start_adding_up(state.layout, numbers)

    def reach(self, state: State, feed: Feed | None, *, totals: bool = False, point: int = 0) -> None:
        """Collective. `totals` adds up the window's counts, and `point` names the place in the code."""
        if state.layout.world_size == 1:
            self.agreed = self.asked  # nobody to wait for, so even a late request counts at once
            count, samples, more = _own_numbers(state, feed, totals)
        else:
            if self._sums is None:
                self.start(state, feed, totals=totals, point=point)
            count, samples, more = self._finish(state, point)
        if totals:
            state.window._set_totals(count, samples)
        if feed is not None and _is_open_stream(state, feed):
            feed.settle(int(more))
            state.last_in_epoch = feed.done == feed.length

    def _finish(self, state: State, point: int) -> tuple[float, float, float]:
        assert self._sums is not None
        sums, self._sums = self._sums, None
        count, samples, more, places, plans, stop, end, end_epoch, save, skip = sums()
        if places != _place(state, point) * state.layout.world_size:
            raise RuntimeError(
                "The ranks are out of step: an optimizer stepped on some and not on others. A GradScaler "
                "in the step function does that; use TrainStep with MixedPrecision('fp16') instead."
            )
        if plans != self._sent_plan * state.layout.world_size:
            raise RuntimeError(
                "The ranks have different learning rates or limits, so their models would drift apart. "
                "Look for a schedule or a limit that is made from a length that differs between ranks."
            )
        asked, agreed = self.asked, self.agreed
        agreed.stop = agreed.stop or ((asked.stop or "another rank asked to stop") if stop else None)
        agreed.end = agreed.end or ((asked.end or "another rank ended the run") if end else None)
        agreed.end_epoch, agreed.save = agreed.end_epoch or end_epoch > 0, agreed.save or save > 0
        if skip:
            state.window.skip("another rank skipped it")
        return count, samples, more


def _is_open_stream(state: State, feed: Feed) -> bool:
    return feed.length is None and state._in_epoch


def _own_numbers(state: State, feed: Feed | None, totals: bool) -> tuple[float, float, float]:
    """The window's targets and samples, and whether a stream has another batch."""
    more = feed is not None and _is_open_stream(state, feed) and feed.has_next()
    return (float(state.window._own_count), state.window._own_samples, more) if totals else (0.0, 0.0, more)


def _place(state: State, point: int) -> float:
    return float(state.step * 64 + point)


def _plan(state: State) -> int:
    """A checksum of what must be the same on all ranks."""
    rates = [group.get("lr") for optimizer in state.optimizers for group in optimizer.param_groups]
    known = [rate for rate in rates if isinstance(rate, float)]  # a tensor would have to be waited for
    return zlib.crc32(repr([known, state.max_steps, state.max_epochs, state.max_iters]).encode())
