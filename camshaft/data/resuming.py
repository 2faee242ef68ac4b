"""The three ways to come back to a place in a pass."""

import copy
from collections.abc import Iterator
from typing import Any

import torch

from camshaft.data import inspection, randomness
from camshaft.data.batches import fingerprint, tensors_in
from camshaft.data.loader import Dealer, Loader
from camshaft.data.reader import END, BatchReader, warn_inexact
from camshaft.distributed.layout import current_layout

_FINGERPRINT_ELEMENTS = 64


def reader_for(data: Any, *, ahead: bool, tracked: bool) -> BatchReader:
    if isinstance(data, Loader):
        return LoaderReader(data, ahead=ahead, tracked=tracked)
    if hasattr(data, "state_dict") and hasattr(data, "load_state_dict"):
        return StatefulReader(data, ahead=ahead, tracked=tracked)
    return ReplayReader(data, ahead=ahead, tracked=tracked)


def _on_host(batch: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tensors_in(batch) if tensor.is_cpu]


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
        if inspection.own_generators(self.data):
            warn_inexact("the dataset has a random generator of its own. A Loader seeds only the global ones.")
        if position["order"] != self._order():
            warn_inexact(f"the Loader's length, shuffle and seed were {position['order']}, now {self._order()}.")
        if self.is_open:
            self._samples_before = position["samples"]
            self.taken = self._taken_before = self._dealer.rounds_in(position["samples"])
            self._start()

    def _skip(self, batches: int) -> None:
        self.data.set_epoch(self.passes)
        self._seek({"order": self._order(), "samples": self._dealer.samples_in(batches)})


class StatefulReader(BatchReader):
    """Data with `state_dict` and `load_state_dict` keeps its own place."""

    kind = "stateful"
    _before_upcoming: dict[str, Any]

    def _mark(self) -> dict[str, Any]:
        return {"state": copy.deepcopy(self.data.state_dict()), "own_random": self._own_random}

    def _read(self) -> Any:
        if self.ahead and self.tracked:
            self._before_upcoming = self._mark()
        return super()._read()

    def position(self) -> dict[str, Any]:
        return {
            **super().position(),
            **(self._before_upcoming if self.ahead and self.is_open else self._mark()),
        }

    def _seek(self, position: dict[str, Any]) -> None:
        if position["ranks"] != current_layout().data_size:
            warn_inexact("the number of ranks has changed, and each takes the first rank's loader state.")
        if self.is_open and getattr(self.data, "num_workers", None):
            warn_inexact("a loader's state_dict lacks its workers' random generators. camshaft.Loader has them.")
        self.data.load_state_dict(position["state"])
        if self.is_open:
            self._iterator = self._iterate()
            self._own_random = position["own_random"]
            if self.ahead:
                self.upcoming = self._read()


class ReplayReader(BatchReader):
    """Any other data is started again from the same random state, and read up to the place."""

    kind = "replayed"
    _at_start: dict[str, Any] | None = None
    _latest: dict[str, Any] | None = None

    def _generator_states(self) -> list[Any]:
        return [randomness.state_of(generator) for generator in inspection.own_generators(self.data)]

    def _note_start(self) -> None:
        self._latest = None
        if self.tracked:
            random = self._own_random or randomness.capture()
            self._at_start = {
                "random": random,
                "isolated": self._isolated,
                "generators": self._generator_states(),
            }

    def next(self) -> Any:
        if not self.tracked:
            return super().next()
        # Kept so that a replay can read its last batch just as this run did, and compare.
        random = None if self.ahead or isinstance(self.data, list | tuple) else randomness.capture()
        batch = super().next()
        if batch is not END:
            self._latest = {"random": random, "fingerprint": fingerprint(_on_host(batch), sample=_FINGERPRINT_ELEMENTS)}
        return batch

    def position(self) -> dict[str, Any]:
        start = self._at_start if self.is_open else {"generators": self._generator_states()}
        return {**super().position(), "start": start, "latest": self._latest}

    def _seek(self, position: dict[str, Any]) -> None:
        start, ranks = position["start"], current_layout().data_size
        if getattr(self.data, "persistent_workers", False) and self.passes:
            warn_inexact("persistent workers carry random state between epochs. camshaft.Loader does not.")
        if position["ranks"] != ranks and self.is_open:
            warn_inexact("the number of ranks has changed, so samples may repeat. camshaft.Loader sees each once.")
            done = self.taken * position["ranks"] // ranks
            self._skip(min(done, inspection.length_of(self.data) or done))
            return
        for generator, state in zip(inspection.own_generators(self.data), start["generators"], strict=False):
            randomness.set_state(generator, state)
        if self.is_open:
            self._replay(start, position["taken"], position["latest"])

    def _replay(self, start: dict[str, Any], until: int, latest: dict[str, Any] | None) -> None:
        self._at_start, self.taken = start, 0
        self._own_random = start["random"] if start["isolated"] and self._isolated else None
        randomness.restore(start["random"])
        self._start()
        if not until or latest is None:
            return
        self._discard(until - 1)
        if latest["random"] is not None:
            randomness.restore(latest["random"])
        self._discard(until)
        if self._latest is not None and self._latest["fingerprint"] != latest["fingerprint"]:
            warn_inexact(
                f"batch {until} of the epoch came out differently in the replay. The data has changed, or its "
                "order depends on state that nothing saves. Give it a state_dict, or use camshaft.Loader."
            )
