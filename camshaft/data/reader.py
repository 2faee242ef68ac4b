"""One pass over data, read ahead where that is needed."""

import itertools
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from camshaft.common.progress import note_progress
from camshaft.data import inspection, randomness
from camshaft.data.batches import host_checksum
from camshaft.data.loader import Loader
from camshaft.data.windows import Samples
from camshaft.distributed.layout import current_layout

#: What `next` gives when a pass has no more batches.
END: Any = object()
#: What `next` gives for a round in which only other ranks get a batch.
NO_SHARE: Any = object()

#: Works out the dataset's indices of a batch's samples. It is None where they are not known.
Indices = Callable[[], list[int]] | None

_SECONDS_BETWEEN_MESSAGES = 5.0

#: The end of a warning about a pass that goes on from the wrong place.
MAY_SKIP = (
    "Samples of this epoch may be skipped or repeated. To skip none, start the epoch again "
    "with Checkpoint(..., leave_out=['data'])."
)


class EndedEarlyError(ValueError):
    """The data ended before a replay had reached its place."""


class Nothing:
    """What a run without data iterates."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[None]:
        return itertools.repeat(None, self._length)


def warn_inexact(reason: str, *, condition: str = "") -> None:
    """`condition` is what cannot be told from outside the data, and must hold for the runs to differ."""
    when = f" if {condition}" if condition else ""
    warnings.warn(f"The resumed run will not equal an uninterrupted one{when}: {reason}", stacklevel=2)


class BatchReader:
    """Iterates the data pass by pass. `position` and `seek` bring a new process to the same batch.

    With `ahead`, it holds the next batch in `upcoming`. The data then draws from random
    generators of its own, so that it does not matter when a batch was read, and a shuffle buffer
    fills the same way in a replay. With `tracked`, it keeps what `position` needs.
    """

    kind: str
    #: Whether this pass went on from the data's own state, with no means to check the result.
    unchecked = False
    #: Whether `left` turns 0 on all ranks together, even where it could not count the batches before.
    knows_its_end = False
    #: The samples of a window, where the reader cuts the batches to fit.
    samples: Samples | None = None
    #: Those of the batch that `next` gave last.
    indices: Indices = None

    def __init__(self, data: Any, *, ahead: bool, tracked: bool) -> None:
        self.data = data
        self.ahead = ahead or not inspection.has_exact_length(data)
        self.tracked = tracked
        self.passes = 0
        self.taken = 0
        self.is_open = False
        self.upcoming: Any = END
        #: A batch that has been taken from the data already.
        self.first: Any = END
        #: A batch that was read on the way back to a place, for a rank that has none left to fill with.
        self._spare: Any = END
        self._iterator: Iterator[Any] | None = None
        self._told: int | None = None
        self._isolated = self.ahead and not isinstance(data, Loader | list | tuple)
        self._own_random: randomness.RandomState | None = None

    def left(self) -> int | None:
        """The batches still to come in this pass, if the data says so reliably."""
        return len(self.data) - self.taken if inspection.has_exact_length(self.data) else None

    def length(self) -> int | None:
        """This rank's batches in a whole pass, perhaps as an estimate."""
        return inspection.length_of(self.data)

    def lacks_last_batch(self, *, from_start: bool) -> bool:
        """Whether `left`, or `length` if `from_start`, counts a last round that gives this rank NO_SHARE."""
        return False

    def open_window(self, number: int, batches: int, most: int | None) -> int:
        """Return the batches of the window that begins now, with `number` others before it.

        `batches` is how many a window has unless the reader decides, and after `most` something ends it.
        """
        return batches

    def set_epoch(self) -> None:
        """Tell the data which pass comes next, once."""
        if self._told != self.passes:
            inspection.set_epoch(self.data, self.passes)
            self._told = self.passes

    def open(self) -> None:
        self.set_epoch()
        self.is_open = True
        if self._isolated:
            seed = int(torch.randint(2**62, (), device="cpu"))
            with randomness.preserved_randomness():
                randomness.seed_host(seed)
                self._own_random = randomness.random_state()
        self._note_start()
        self._start()

    def _start(self) -> None:
        with self._drawing():
            self._iterator = self._iterate()
        if self.ahead:
            self.upcoming, self.first = self._read() if self.first is END else self.first, END

    def reopen(self) -> None:
        """Go back to the place in a pass whose iterator has been released."""
        if self.is_open and self._iterator is None:
            self._told = None
            self._skip(self.taken)

    def next(self) -> Any:
        if self.ahead:
            batch = self.upcoming
            if batch is not END:
                self.upcoming = self._read()
        else:
            batch = self._read()
        self.taken += batch is not END
        return batch

    def finish(self) -> bool:
        """Ask for a batch after the last one, and return whether the data has indeed ended."""
        return self.next() is END

    def close(self) -> None:
        self.passes, self.taken, self.is_open, self.unchecked = self.passes + 1, 0, False, False
        self.release()

    def release(self) -> None:
        """Let go of the iterator, and so of its workers."""
        self._iterator, self.upcoming = None, END

    def _read(self) -> Any:
        assert self._iterator is not None
        note_progress()  # a replay fires no event, and must not look like a hang
        if not self._isolated:
            return next(self._iterator, END)
        with self._drawing():
            return next(self._iterator, END)

    @contextmanager
    def _drawing(self) -> Iterator[None]:
        if self._own_random is None:
            yield
            return
        with randomness.preserved_randomness():
            randomness.restore(self._own_random)
            yield
            self._own_random = randomness.random_state()

    def _iterate(self) -> Iterator[Any]:
        iterator: Iterator[Any] = iter(self.data)
        return iterator

    def _note_start(self) -> None:
        """Record what a later process needs in order to begin this pass again."""

    def any_batch(self) -> Any:
        """Return a batch that a rank with no data can run at zero weight, or END if there is none."""
        if self._spare is not END:
            return self._spare
        generators = inspection.generator_states(self.data)
        with randomness.preserved_randomness():
            batch = next(iter(self.data), END)
        inspection.set_generator_states(self.data, generators)
        return batch

    def _start_record(self) -> dict[str, Any]:
        """The random state that a pass begins from."""
        return {
            "random": self._own_random or randomness.random_state(),
            "isolated": self._isolated,
            "generators": inspection.generator_states(self.data),
        }

    def _rewind_randomness(self, start: dict[str, Any]) -> None:
        inspection.set_generator_states(self.data, start["generators"])
        self._own_random = start["random"] if start["isolated"] and self._isolated else None
        randomness.restore(start["random"])

    def _upcoming_checksum(self) -> int | None:
        """The checksum of the batch that a resume must find next: -1 at the pass's end, and None if unknown."""
        if not (self._isolated and self.is_open) or self._iterator is None:
            return None
        return -1 if self.upcoming is END else host_checksum(self.upcoming)

    def _finds_another_batch(self, position: dict[str, Any]) -> bool:
        return self._isolated and position.get("upcoming") not in (None, self._upcoming_checksum())

    def _warn_of_workers(self) -> None:
        if getattr(self.data, "persistent_workers", False) and self.passes:
            warn_inexact(
                "persistent workers keep their random state and their copy of the dataset from one epoch to the next, "
                "and a checkpoint holds neither. "
                "Turn persistent_workers off, or use camshaft.Loader.",
                condition="the dataset draws random numbers or changes as it is read",
            )
        if self.is_open and not getattr(self.data, "in_order", True) and getattr(self.data, "num_workers", 0) > 1:
            warn_inexact(f"with in_order=False, the batches come in another order each time. {MAY_SKIP}")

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
        with randomness.preserved_randomness():
            if self._understands(position):
                self._seek(position)
                return
            warn_inexact(f"the data is of another kind: {position['kind']!r} in the checkpoint, and {self.kind!r} now.")
            if self.is_open:
                self._skip(self.taken)

    def _understands(self, position: dict[str, Any]) -> bool:
        return bool(position["kind"] == self.kind)

    def _seek(self, position: dict[str, Any]) -> None:
        raise NotImplementedError

    def _skip(self, batches: int) -> None:
        self.taken = 0
        self.open()
        self._discard(batches)

    def _discard(self, until: int) -> None:
        spoke, may_fill = time.monotonic(), current_layout().world_size > 1
        while self.taken < until:
            if (batch := self.next()) is END:
                raise EndedEarlyError(
                    f"The run stopped after batch {until} of an epoch, but the data has only {self.taken}. "
                    "Resume with the same data, or with Checkpoint(..., leave_out=['data'])."
                )
            if may_fill:
                self._spare = batch
            if time.monotonic() - spoke > _SECONDS_BETWEEN_MESSAGES:
                spoke = time.monotonic()
                message = f"replaying the data, batch {self.taken} of {until} (a camshaft.Loader needs no replay)"
                print(f"camshaft: {message}", file=sys.stderr, flush=True)
