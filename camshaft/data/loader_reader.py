"""Reading a `Loader` window by window, and coming back to a place in it."""

import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from camshaft.data import inspection
from camshaft.data.loader import Dealer, Loader, Pass
from camshaft.data.reader import END, NO_SHARE, BatchReader, warn_inexact
from camshaft.data.windows import Cutter, Samples, Span
from camshaft.distributed.layout import current_layout


class LoaderReader(BatchReader):
    """The position is a number of samples, which means the same for any number of ranks.

    Workers read ahead, so they are given a plan: full windows, to the pass's end. Each span is compared
    with that plan as it begins. If something has cut a window short, the reading starts anew from there.
    """

    kind = "loader"
    knows_its_end = True
    data: Loader
    _pass: Pass

    def __init__(
        self, data: Loader, *, ahead: bool, tracked: bool, samples: Samples | None, windows_before: int
    ) -> None:
        self._dealer = Dealer(data)
        self._dealer.check_told_length()
        super().__init__(data, ahead=ahead, tracked=tracked)
        self.samples, self._rank = samples, current_layout().data_rank
        self._cutter = self._dealer.cutter(samples)
        #: The pass's samples before the span that is under way or comes next, and the run's windows before it.
        self.samples_done, self._number = 0, windows_before
        self._span: Span | None = None
        self._round = 0
        self._planned: Iterator[Span] = iter(())
        #: The most rounds of any span, and the rounds that are left in the window. None is no limit.
        self._longest = 1 if samples is None else None
        self._room: int | None = None
        self._weights = [] if data.weights is None else [f"weights {zlib.crc32(data.weights.data):08x}"]

    @property
    def cutter(self) -> Cutter:
        """A dataset may change its length between passes."""
        return self._cutter if self.is_open else self._dealer.cutter(self.samples)

    def left(self) -> int | None:
        span = self._span
        if span is None:
            return self.cutter.rounds_from(self.samples_done, self._number)
        later = self.cutter.rounds_from(span.stop, self._number + 1)
        return None if later is None else span.rounds - self._round + later

    def length(self) -> int | None:
        return self.cutter.rounds_from(0, self._number)

    def lacks_last_batch(self, *, from_start: bool) -> bool:
        cutter = self.cutter
        rest = cutter.span(0 if from_start else self.samples_done) if self.samples is None else None
        return rest is not None and not self._has_share(rest, rest.rounds - 1)

    def _has_share(self, span: Span, round_number: int) -> bool:
        return round_number * self.cutter.ranks + self._rank < self.cutter.batches_in(span)

    def open_window(self, number: int, batches: int, most: int | None) -> int:
        self._number = number
        if self.samples is None:
            if self.data.lengths is not None:  # otherwise the batches are the same whatever the windows
                self._longest, self._room = batches, min(batches, most or batches)
            return batches
        cutter, self._room = self.cutter, most
        if self._span is not None:
            return self._span.rounds - self._round
        if cutter.wanted(number) != cutter.wanted(number):
            raise ValueError(
                f"samples({number}) gave two different answers. The function that is given to Accumulate(samples=...) "
                "must depend on the step alone."
            )
        span = cutter.span(self.samples_done, number, most) or cutter.span(0, number, most)
        return 1 if span is None else span.rounds

    def set_epoch(self) -> None:
        """Leave the epoch to `open`, which runs after the user's listeners. The length is the same in every pass."""
        self.cutter.check_fits(self._number)  # skipped updates can take a ramp beyond the plan

    def open(self) -> None:
        self.passes = self._dealer.chosen_epoch(otherwise=self.passes)
        self._begin_pass(by_table=False)

    def _begin_pass(self, *, by_table: bool) -> None:
        self.data.set_epoch(self.passes)
        self._cutter, self._pass = self._dealer.cutter(self.samples), self._dealer.begin(by_table=by_table)
        self.is_open = True
        self.release()

    def reopen(self) -> None:
        """Do nothing: the next span finds that no iterator is open, and starts one at its own position."""

    def release(self) -> None:
        super().release()
        self._span, self._round, self._planned = None, 0, iter(())

    def close(self) -> None:
        super().close()
        self.samples_done = 0

    def next(self) -> Any:
        span = self._span or self._begin_span()
        self.indices = None
        if span is None:
            return super().next() if self._iterator is not None else END
        if self._has_share(span, self._round):
            batch = super().next()
            self.indices = partial(self._pass.indices, self._cutter, span, self._rank, self._round)
        else:
            batch, self.taken = NO_SHARE, self.taken + 1
        self._round += 1
        if self._round == span.rounds:
            self.samples_done, self._number, self._span, self._round = span.stop, self._number + 1, None, 0
            self._room = self._room and self._room - span.rounds
        return batch

    def _begin_span(self) -> Span | None:
        cutter = self._cutter
        span = self._span = cutter.span(self.samples_done, self._number, self._room or self._longest)
        if span != next(self._planned, None):
            spans = partial(cutter.spans, span, self._number, self._longest)
            self._planned, self._iterator = spans(), None  # the old workers end before the new ones start
            next(self._planned, None)
            self._iterator = self._dealer.iterate(self._pass, cutter, spans)
            if self.ahead:
                self.upcoming = self._read()
        return span

    def any_batch(self) -> Any:
        return self._dealer.any_batch() if len(self.data.dataset) else END

    def _order(self) -> list[Any]:
        return [len(self.data.dataset), self.data.shuffle, self.data.seed, *self._weights]

    def position(self) -> dict[str, Any]:
        by_table = self.is_open and self._pass.by_table
        return {**super().position(), "samples": self.samples_done, "order": self._order(), "by_table": by_table}

    def _seek(self, position: dict[str, Any]) -> None:
        if inspection.reachable_generators(self.data):
            warn_inexact(
                "a Loader seeds only the global generators. Draw from those of torch, random or numpy instead.",
                condition="the dataset draws from a random generator of its own",
            )
        if position["order"] != self._order():
            warn_inexact(
                f"the Loader's length, shuffle and seed were {position['order']}, and are now {self._order()}."
            )
        if self.is_open:
            same_size = position["order"][0] == len(self.data.dataset)
            self._begin_pass(by_table=same_size and position.get("by_table", True))  # old checkpoints used a table
            self.samples_done = min(position["samples"], self._cutter.total)
            self.taken = self._cutter.rounds_in(self.samples_done)

    def _skip(self, batches: int) -> None:
        self._seek({"order": self._order(), "samples": batches * self._cutter.round_size, "by_table": False})
