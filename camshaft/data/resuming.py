"""Choosing the way back to a place in a pass, and the way of a `Loader`."""

from collections.abc import Iterator
from typing import Any

from camshaft.data import inspection
from camshaft.data.loader import Dealer, Loader
from camshaft.data.reader import END, BatchReader, warn_inexact
from camshaft.data.replay import ReplayReader
from camshaft.data.stateful import StatefulReader


def reader_for(data: Any, *, ahead: bool, tracked: bool) -> BatchReader:
    if isinstance(data, Loader):
        return LoaderReader(data, ahead=ahead, tracked=tracked)
    if hasattr(data, "state_dict") and hasattr(data, "load_state_dict"):
        return StatefulReader(data, ahead=ahead, tracked=tracked)
    return ReplayReader(data, ahead=ahead, tracked=tracked)


class LoaderReader(BatchReader):
    """The position is a number of samples, which means the same for any number of ranks."""

    kind = "loader"

    def __init__(self, data: Loader, *, ahead: bool, tracked: bool) -> None:
        self._dealer = Dealer(data)
        self._dealer.check_told_length()
        super().__init__(data, ahead=ahead, tracked=tracked)
        self._samples_before = self._taken_before = 0

    def _samples_done(self) -> int:
        done = self._samples_before + self._dealer.samples_in(self.taken - self._taken_before)
        return min(done, len(self.data.dataset))

    def left(self) -> int:
        return self._dealer.batches_left(self._samples_done())

    def length(self) -> int:
        return self._dealer.batches_left(0)

    def sits_out(self) -> bool:
        return not self.left() and self._dealer.rounds_left(self._samples_done()) > 0

    def set_epoch(self) -> None:
        """Its length is the same in every pass, so `open` tells it, after the user has had their say."""

    def open(self) -> None:
        self.passes = self._dealer.chosen_epoch(otherwise=self.passes)
        self.data.set_epoch(self.passes)
        super().open()

    def close(self) -> None:
        super().close()
        self._samples_before = self._taken_before = 0

    def _iterate(self) -> Iterator[Any]:
        return self._dealer.iterate(self._samples_before)

    def any_batch(self) -> Any:
        return self._dealer.any_batch() if len(self.data.dataset) else END

    def _order(self) -> list[Any]:
        return [len(self.data.dataset), self.data.shuffle, self.data.seed]

    def position(self) -> dict[str, Any]:
        return {**super().position(), "samples": self._samples_done(), "order": self._order()}

    def _seek(self, position: dict[str, Any]) -> None:
        if inspection.reachable_generators(self.data):
            warn_inexact(
                "a Loader seeds only the global generators. Draw from those of torch, random or numpy instead.",
                condition="the dataset draws from a random generator of its own",
            )
        if position["order"] != self._order():
            warn_inexact(f"the Loader's length, shuffle and seed were {position['order']}, now {self._order()}.")
        if self.is_open:
            self._samples_before = position["samples"]
            self.taken = self._taken_before = self._dealer.rounds_in(position["samples"])
            self._start()

    def _skip(self, batches: int) -> None:
        self.data.set_epoch(self.passes)
        self._seek({"order": self._order(), "samples": self._dealer.samples_in(batches)})
