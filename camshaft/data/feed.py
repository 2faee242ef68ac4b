"""Epochs of batches: where the epoch stands, and which batch is its last on every rank."""

import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any

from camshaft.common.notices import warn
from camshaft.data import inspection
from camshaft.data.comparing import check_alike
from camshaft.data.loader import drawing_for
from camshaft.data.reader import END, NO_SHARE, Indices, warn_inexact
from camshaft.data.resuming import reader_for
from camshaft.data.windows import Samples
from camshaft.distributed.collectives import add_up, gather_json
from camshaft.distributed.layout import Layout


class Feed:
    """Hands out an epoch's batches.

    An epoch is one pass over the data. With `epoch_length` it is that many batches, and the pass
    goes on across epochs, as in ignite. Every rank makes the same number of iterations: with
    `uneven="fill"` one that has run out repeats a batch as `filler`; with "stop" all end together.
    """

    #: The options that handlers may set.
    OPTIONS = ("uneven", "read_ahead", "position", "window_samples")
    #: Whether the feed can go to a place within an epoch.
    seeks = True
    indices: Indices = None  # the dataset's indices of the batch that was handed out last
    #: The run's settings and its total of steps, as they were when the run began with these settings.
    _plan: dict[str, Any] | None = None

    def __init__(
        self,
        data: Any,
        layout: Layout,
        *,
        epoch_length: int | None = None,
        uneven: str = "fill",
        read_ahead: bool = False,
        position: bool = False,
        window_samples: Samples | None = None,
        windows_before: int = 0,
    ) -> None:
        check_alike(data, window_samples, layout)
        self.reader = reader_for(
            data, ahead=read_ahead, tracked=position, samples=window_samples, windows_before=windows_before
        )
        self.layout = layout
        self.epoch_length = epoch_length
        self.uneven = uneven
        #: The iterations made in this epoch, and the number that it will have, if that is known.
        self.done = 0
        self.length: int | None = None
        self.filler = False
        #: Whether a rank that has no batch at all gets END as its filler, and no error.
        self.may_idle = False
        self._any_batch: Any = END
        self._waiting: deque[tuple[Any, bool, Indices]] = deque()

    def expected_length(self) -> int | None:
        """The iterations in a whole epoch. Collective."""
        return self.epoch_length or self._common(self._of_each_rank(self.reader.length(), from_start=True))

    def _of_each_rank(self, rounds: int | None, *, from_start: bool) -> list[Any]:
        lacks_one = self.uneven == "stop" and self.reader.lacks_last_batch(from_start=from_start)
        return gather_json(self.layout, rounds and rounds - lacks_one)

    def planned(self, total: int | None, settings: list[Any]) -> int | None:
        """Return the total of steps that was first planned with these settings, or else `total`.

        Epochs may have turned out shorter or longer since, and a schedule must not move at a resume.
        """
        if self.seeks and (self._plan is None or self._plan["settings"] != settings):
            self._plan = {"settings": settings, "total": total}
        return total if self._plan is None else self._plan["total"]

    @property
    def is_estimated(self) -> bool:
        """Whether the data has a length that its passes need not keep to."""
        if not self.seeks or self.epoch_length is not None:
            return False
        return not inspection.has_exact_length(self.reader.data) and self.reader.length() is not None

    def _common(self, lengths: list[int | None]) -> int | None:
        known = [length for length in lengths if length is not None]
        if len(known) < len(lengths):
            return None
        return max(known) if self.uneven == "fill" else min(known)

    def measure(self) -> None:
        """Learn the length of the epoch that begins, or goes on, now. Collective."""
        if self.epoch_length is not None:
            self.length = self.epoch_length
            return
        if not self.reader.is_open:
            self.reader.set_epoch()  # a sampler that packs its batches anew may have another length then
        lengths = self._of_each_rank(self.reader.left(), from_start=False)
        left = self._common(lengths)
        self.length = None if left is None else self.done + left
        if left is not None and self.uneven == "stop" and max(lengths) > left:
            self._say_dropped(f"{sum(lengths) - left * len(lengths)} batches. The ranks had {lengths} batches")

    @property
    def is_open_stream(self) -> bool:
        """Whether the epoch's end must be found by asking `has_next`."""
        return self.length is None and not self.reader.knows_its_end

    @property
    def at_end(self) -> bool:
        """Whether the batch that was handed out last is the epoch's last."""
        return self.done == self.length

    @property
    def upcoming(self) -> Any:
        return None if self.reader.upcoming is END else self.reader.upcoming

    def has_next(self) -> bool:
        """Whether this rank has another batch of a stream."""
        if self._waiting:
            return True
        if not self.reader.is_open:
            self._open()
        return self.reader.upcoming is not END if self.reader.ahead else bool(self.reader.left())

    def settle(self, ranks_with_more: int) -> None:
        """End a stream's epoch here, if that is what the ranks' `has_next` add up to."""
        if ranks_with_more and (self.uneven == "fill" or ranks_with_more == self.layout.world_size):
            return
        self.length = self.done
        if ranks_with_more:
            self._say_dropped(f"the rest of {ranks_with_more} ranks' streams, after {self.done} batches")

    def _say_dropped(self, what: str) -> None:
        if self.layout.rank == 0:
            warnings.warn(f"uneven='stop' ends the epoch with the shortest rank and drops {what}.", stacklevel=2)

    def open_window(self, number: int, batches: int, most: int | None) -> int:
        """Return the batches of the window that begins now: `batches`, unless it is measured in samples.

        `number` counts the windows before it, and `most` the iterations that the run has left.
        """
        if self.epoch_length is not None and self.done < self.epoch_length:
            most = min(most or self.epoch_length, self.epoch_length - self.done)
        return self.reader.open_window(number, batches, most)

    def read_window(self, batches: int) -> list[tuple[Any, bool]]:
        """Read up to this many of the epoch's batches, each with whether it is a filler. Collective.

        `next` then hands them out in turn.
        """
        done, read = self.done, list[tuple[Any, bool, Indices]]()
        while len(read) < batches and not self.at_end:
            read.append((self.next(), self.filler, self.indices))
            self.settle_now()
        self.done, self._waiting = done, deque(read)
        return [(batch, filler) for batch, filler, _ in read]

    def settle_now(self) -> None:
        """Find out with a collective of its own whether a stream's epoch ends here."""
        if self.is_open_stream:
            more = float(self.has_next())
            self.settle(int(more if self.layout.world_size == 1 else add_up(self.layout, [more])[0]))

    def next(self) -> Any:
        if self._waiting:
            (batch, self.filler, self.indices), self.done = self._waiting.popleft(), self.done + 1
            return batch
        reader = self.reader
        if not reader.is_open:
            self._open()
        alone = self.layout.world_size == 1
        batch = END if not alone and reader.left() == 0 else reader.next()
        if batch is END and self.epoch_length is not None:
            reader.close()
            self._open()
            batch = reader.next()
            if batch is END:
                raise ValueError(
                    "The data is empty, or was used up and cannot start again. "
                    "Pass something that can be iterated again, such as a list or a DataLoader."
                )
        self.done, self.indices = self.done + 1, None if batch is END else reader.indices
        if self.length is None and reader.knows_its_end and reader.left() == 0:
            self.length = self.done
        self.filler = batch is END or batch is NO_SHARE
        if batch is END and (alone or reader.left()):
            raise self._wrong_length(f"ended after {reader.taken}")
        if self.filler:
            return self._filler_batch()
        if not alone:
            self._any_batch = batch
        return batch

    def _open(self) -> None:
        if self.reader.passes and inspection.is_one_shot(self.reader.data):
            raise ValueError(
                "The data is a one-shot iterator, which cannot give a second epoch. Pass something that "
                "can be iterated again: a list, a DataLoader, or an object whose __iter__ starts over."
            )
        self.reader.open()

    def _filler_batch(self) -> Any:
        if self._any_batch is END:
            self._any_batch = self.reader.any_batch()
        if self._any_batch is END and not self.may_idle:
            raise ValueError(
                f"Rank {self.layout.rank} has no batch at all, so it cannot take part. Give every rank "
                "some data, use fewer ranks, or use camshaft.Loader, which lends such a rank a batch."
            )
        return self._any_batch

    def _wrong_length(self, what: str) -> ValueError:
        remedy = "Correct its __len__, remove it, or pass epoch_length."
        if self.reader.unchecked:
            remedy += (
                " This epoch was resumed, so the data's state_dict may lack something, such as a shuffle buffer. "
                "In that case, start the epoch again with Checkpoint(..., leave_out=['data'])."
            )
        return ValueError(f"len(data) is {len(self.reader.data)}, but the data {what} batches. {remedy}")

    def end_epoch(self, *, cut_short: bool = False) -> None:
        reader = self.reader
        self.done, self.length, self.filler = 0, None, False
        if not reader.is_open:
            reader.close()
            return
        # Run the iterator to its end, as a for loop does: a sampler may draw once more there.
        if reader.left() == 0 and not reader.finish():
            raise self._wrong_length("has more")
        if self.epoch_length is None or cut_short or reader.left() == 0:
            reader.close()

    def position(self) -> dict[str, Any]:
        return {"done": self.done, "reader": self.reader.position(), "plan": self._plan}

    def pause(self, *, interrupted: bool) -> dict[str, Any] | None:
        """At a run's end. Returns the position to go back to, unless the iterator itself stays."""
        if inspection.is_one_shot(self.reader.data):
            return None
        position = self.position() if self.reader.tracked and interrupted else None
        # Keep the iterator and its workers only if an interrupted run has no position to go back to.
        if self.reader.tracked or not interrupted:
            self.reader.release()
        return position

    def carry_on(self, earlier: "Feed | None", position: dict[str, Any] | None) -> "Feed":
        """Return the feed that goes on from a saved position, or else from where an earlier feed stopped."""
        data = self.reader.data
        if earlier is not None and earlier.seeks and earlier.reader.data is data:
            if position is None and earlier.reader.samples != self.reader.samples:
                position = earlier.position()
            if position is None:
                earlier.reader.reopen()
                return earlier
            if inspection.is_one_shot(data):
                if position["reader"]["taken"] != earlier.reader.taken:
                    raise ValueError(
                        "The data is a one-shot iterator that has already been read past the checkpoint's position. "
                        "Pass a new iterator that starts from the beginning."
                    )
                return earlier
        if position is not None:
            self._seek(position)
        elif earlier is not None:
            if earlier.done:
                warn(
                    f"The run goes on with another data object, and skips its first {earlier.done} batches, "
                    "since that many batches of this epoch are done."
                )
            self.skip_to(earlier.reader.passes if earlier.seeks else 0, earlier.done)
        return self

    def take_over(self, earlier: "Feed") -> None:
        """A new run on an iterator that an earlier run has read ahead begins with that batch."""
        if earlier.seeks and earlier.reader.data is self.reader.data and inspection.is_one_shot(self.reader.data):
            self.reader.first = earlier.reader.upcoming

    def _seek(self, position: dict[str, Any]) -> None:
        saved = position["reader"]
        if inspection.is_one_shot(self.reader.data) and saved["passes"]:
            warn_inexact("the data is now a one-shot iterator, but the saved run's data could be iterated again.")
        self.reader.seek(saved)
        self.done, self._plan = position["done"], position.get("plan")

    def skip_to(self, passes: int, done: int) -> None:
        """Go where bare counters say, when no position was saved."""
        self.reader.passes = 0 if inspection.is_one_shot(self.reader.data) else passes
        for _ in range(done):
            self.next()


def whole_pass(data: Any, layout: Layout, *, may_idle: bool, rounds: int | None = None) -> Iterator[tuple[Any, bool]]:
    """Each batch of one pass, or of its first `rounds`, and whether it is a filler. The ranks go in step."""
    feed = Feed(data, layout)
    feed.may_idle = may_idle
    feed.measure()
    while True:
        with drawing_for("validation"):  # not across the yield, after which the caller may never come back
            feed.settle_now()
            if feed.at_end or feed.done == rounds:
                break
            batch = feed.next()
        if batch is not END:
            yield batch, feed.filler
    feed.end_epoch()
