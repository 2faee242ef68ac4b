"""One small collective in which the ranks settle everything that any of them asked for."""

from dataclasses import dataclass

from camshaft.core.state import State
from camshaft.data.feed import Feed
from camshaft.distributed.collectives import add_up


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

    def reach(self, state: State, feed: Feed | None, *, totals: bool = False, point: int = 0) -> None:
        """Collective. `totals` adds up the window's counts, and `point` names the place in the code."""
        window, asked, ranks = state.window, self.asked, state.layout.world_size
        stream = feed if feed is not None and feed.length is None and state._in_epoch else None
        count, samples = (float(window._own_count), window._own_samples) if totals else (0.0, 0.0)
        more: float = stream is not None and stream.has_next()
        if ranks == 1:
            self.agreed = asked  # nobody to wait for, so even a late request counts at once
        else:
            place = float(state.step * 64 + point)
            wishes = [asked.stop, asked.end, asked.end_epoch, asked.save, window.is_open and window.skipped]
            sums = add_up(state.layout, [count, samples, more, place, *map(bool, wishes)])
            count, samples, more, places, stop, end, end_epoch, save, skip = sums
            if places != place * ranks:
                raise RuntimeError(
                    "The ranks are out of step: an optimizer stepped on some and not on others. A GradScaler "
                    "in the step function does that; use TrainStep with MixedPrecision('fp16') instead."
                )
            agreed = self.agreed
            agreed.stop = agreed.stop or ((asked.stop or "another rank asked to stop") if stop else None)
            agreed.end = agreed.end or ((asked.end or "another rank ended the run") if end else None)
            agreed.end_epoch, agreed.save = agreed.end_epoch or end_epoch > 0, agreed.save or save > 0
            asked.end_epoch = asked.save = False
            if skip:
                window.skip("another rank skipped it")
        if totals:
            window._set_totals(count, samples)
        if stream is not None:
            stream.settle(int(more))
            state.last_in_epoch = stream.done == stream.length
