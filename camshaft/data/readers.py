"""One pass over data, and the ways to come back to a place in it."""

import copy
import itertools
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from camshaft.data import inspection, randomness
from camshaft.data.batches import fingerprint
from camshaft.data.loader import Dealer, Loader
from camshaft.distributed.layout import current_layout

#: What `next` gives when a pass has no more batches.
END: Any = object()

_FINGERPRINT_ELEMENTS = 64
_SECONDS_BETWEEN_MESSAGES = 5.0


class Nothing:
    """What a run without data iterates."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[None]:
        return itertools.repeat(None, self._length)


def reader_for(data: Any, *, ahead: bool, tracked: bool) -> "Reader":
    if isinstance(data, Loader):
        return LoaderReader(data, ahead=ahead, tracked=tracked)
    if hasattr(data, "state_dict") and hasattr(data, "load_state_dict"):
        return StatefulReader(data, ahead=ahead, tracked=tracked)
    return ReplayReader(data, ahead=ahead, tracked=tracked)


def warn_inexact(reason: str) -> None:
    warnings.warn(f"The resumed run will not equal an uninterrupted one: {reason}", stacklevel=2)


class Reader:
    """Iterates the data pass by pass. `position` and `seek` bring a new process to the same batch.

    With `ahead`, it holds the next batch in `upcoming`. The data then draws from random
    generators of its own, so that it does not matter when a batch was read, and a shuffle buffer
    fills the same way in a replay. With `tracked`, it keeps what `position` needs.
    """

    kind: str

    def __init__(self, data: Any, *, ahead: bool, tracked: bool) -> None:
        self.data = data
        self.ahead = ahead or not inspection.has_exact_length(data)
        self.tracked = tracked
        self.passes = 0
        self.taken = 0
        self.is_open = False
        self.upcoming: Any = END
        self._iterator: Iterator[Any] | None = None
        self._isolated = self.ahead and not isinstance(data, Loader | list | tuple)
        self._own_random: randomness.RandomState | None = None

    def left(self) -> int | None:
        """The batches still to come in this pass, if the data says so reliably."""
        return len(self.data) - self.taken if inspection.has_exact_length(self.data) else None

    def open(self) -> None:
        inspection.set_epoch(self.data, self.passes)
        self.is_open = True
        if self._isolated:
            seed = int(torch.randint(2**62, (), device="cpu"))
            with randomness.preserved():
                randomness.seed_host(seed)
                self._own_random = randomness.capture()
        self._note_start()
        self._start()

    def _start(self) -> None:
        with self._drawing():
            self._iterator = self._iterate()
        if self.ahead:
            self.upcoming = self._read()

    def next(self) -> Any:
        if self.ahead:
            batch = self.upcoming
            if batch is not END:
                self.upcoming = self._read()
        else:
            batch = self._read()
        self.taken += batch is not END
        return batch

    def close(self) -> None:
        self.passes, self.taken, self.is_open = self.passes + 1, 0, False
        self.release()

    def release(self) -> None:
        """Let go of the iterator, and so of its workers."""
        self._iterator, self.upcoming = None, END

    def _read(self) -> Any:
        assert self._iterator is not None
        if not self._isolated:
            return next(self._iterator, END)
        with self._drawing():
            return next(self._iterator, END)

    @contextmanager
    def _drawing(self) -> Iterator[None]:
        if self._own_random is None:
            yield
            return
        with randomness.preserved():
            randomness.restore(self._own_random)
            yield
            self._own_random = randomness.capture()

    def _iterate(self) -> Iterator[Any]:
        iterator: Iterator[Any] = iter(self.data)
        return iterator

    def _note_start(self) -> None:
        """Record what a later process needs in order to begin this pass again."""

    def any_batch(self) -> Any:
        """A batch to go through the motions with, or END."""
        with randomness.preserved():
            return next(iter(self.data), END)

    def position(self) -> dict[str, Any]:
        ranks = current_layout().data_size
        return {
            "kind": self.kind,
            "passes": self.passes,
            "taken": self.taken,
            "open": self.is_open,
            "ranks": ranks,
        }

    def seek(self, position: dict[str, Any]) -> None:
        self.passes, self.taken, self.is_open = position["passes"], position["taken"], position["open"]
        inspection.set_epoch(self.data, self.passes)
        with randomness.preserved():
            if position["kind"] == self.kind:
                self._seek(position)
                return
            warn_inexact(f"the data was a {position['kind']} and is now a {self.kind}.")
            if self.is_open:
                self._skip(self.taken)

    def _seek(self, position: dict[str, Any]) -> None:
        raise NotImplementedError

    def _skip(self, batches: int) -> None:
        self.taken = 0
        self.open()
        self._discard(batches)

    def _discard(self, until: int) -> None:
        spoke = time.monotonic()
        while self.taken < until:
            if self.next() is END:
                raise ValueError(
                    f"The run stopped after batch {until} of an epoch, but the data has only {self.taken}. "
                    "Resume with the same data, or with Checkpoint(..., leave_out=['data'])."
                )
            if time.monotonic() - spoke > _SECONDS_BETWEEN_MESSAGES:
                spoke = time.monotonic()
                message = f"replaying the data, batch {self.taken} of {until} (a camshaft.Loader needs no replay)"
                print(f"camshaft: {message}", file=sys.stderr, flush=True)


class LoaderReader(Reader):
    """The position is a number of samples, which means the same for any number of ranks."""

    kind = "Loader"

    def __init__(self, data: Loader, *, ahead: bool, tracked: bool) -> None:
        super().__init__(data, ahead=ahead, tracked=tracked)
        self._dealer = Dealer(data)
        self._samples_before = self._taken_before = 0

    def _samples_done(self) -> int:
        done = self._samples_before + self._dealer.samples_in(self.taken - self._taken_before)
        return min(done, len(self.data.dataset))

    def left(self) -> int:
        return self._dealer.batches_left(self._samples_done())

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
        if position["order"] != self._order():
            warn_inexact(f"the Loader's length, shuffle and seed were {position['order']}, now {self._order()}.")
        if self.is_open:
            self._samples_before = position["samples"]
            self.taken = self._taken_before = self._dealer.rounds_in(position["samples"])
            self._start()

    def _skip(self, batches: int) -> None:
        self._seek({"order": self._order(), "samples": self._dealer.samples_in(batches)})


class StatefulReader(Reader):
    """Data with `state_dict` and `load_state_dict` keeps its own place."""

    kind = "stateful loader"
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


class ReplayReader(Reader):
    """Any other data is started again from the same random state, and read up to the place."""

    kind = "plain iterable"
    _at_start: dict[str, Any] | None = None
    _latest: dict[str, Any] | None = None

    def _generator_states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in inspection.own_generators(self.data)]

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
            self._latest = {"random": random, "fingerprint": fingerprint(batch, sample=_FINGERPRINT_ELEMENTS)}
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
            generator.set_state(state)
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
