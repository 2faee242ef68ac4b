"""Cutting a pass over a `Loader` into windows, and a window into each rank's batches.

A round is one batch for each rank. Nothing here reads a sample, so every rank can work out the whole plan.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

#: The samples of an update, or a function that gives them from the number of windows before it.
Samples = int | Callable[[int], int]


class Span(NamedTuple):
    """Consecutive positions of a pass that are dealt out together: a window, or else one round."""

    start: int
    size: int
    rounds: int

    @property
    def stop(self) -> int:
        return self.start + self.size


@dataclass(frozen=True)
class Cutter:
    """With `samples`, a span is a window, shared out evenly. Without, ranks take runs of `batch_size` in turn."""

    total: int
    batch_size: int
    ranks: int
    drop_last: bool
    samples: Samples | None = None

    @property
    def round_size(self) -> int:
        return self.batch_size * self.ranks

    def rounds_in(self, samples: int) -> int:
        return -(-samples // self.round_size)

    def wanted(self, number: int) -> int:
        """The samples of the window that has `number` others before it."""
        try:
            samples = self.samples(number) if callable(self.samples) else self.samples
        except Exception as error:
            error.add_note(f"samples({number}) failed. It is asked ahead of time, so it must answer for any step.")
            raise
        if type(samples) is not int and (isinstance(samples, bool) or not isinstance(samples, Integral)):
            raise TypeError(f"samples({number}) must return a whole number, not {samples!r}. Use round().")
        if int(samples) < 1:
            raise ValueError(f"samples({number}) must return at least 1, not {samples}.")
        return int(samples)

    def check_fits(self, number: int) -> None:
        """Refuse a window that is larger than the dataset, if `drop_last` would then drop every sample."""
        if self.drop_last and self.samples is not None and 0 < self.total < (wanted := self.wanted(number)):
            asked = f"samples({number}) is {wanted}" if callable(self.samples) else f"samples is {wanted}"
            raise ValueError(
                f"{asked}, but the dataset has {self.total} samples, so drop_last=True would leave no update. "
                f"Keep Accumulate's samples at or below {self.total}, or turn drop_last off."
            )

    def span(self, start: int, number: int = 0, rounds: int | None = None) -> Span | None:
        """The span from `start` on, of at most `rounds` rounds, or None at the pass's end."""
        size = self.total - start
        if size > 0 and self.samples is not None:
            wanted = self.wanted(number)
            size = 0 if self.drop_last and size < wanted else min(size, wanted)
        elif self.drop_last:
            size -= size % self.round_size
        if rounds is not None:
            size = min(size, rounds * self.round_size)
        return Span(start, size, self.rounds_in(size)) if size > 0 else None

    def spans(self, first: Span | None, number: int = 0, rounds: int | None = None) -> Iterator[Span]:
        """`first`, which is window `number`, and the rest of the pass."""
        while first is not None:
            yield first
            number += 1
            first = self.span(first.stop, number, rounds)

    def rounds_from(self, start: int, number: int = 0) -> int | None:
        """The rounds up to the pass's end. None where that would take a call of `samples` for each window."""
        span = self.span(start, number)
        if span is None or self.samples is None:
            return 0 if span is None else span.rounds
        if callable(self.samples):
            return None
        windows, rest = divmod(self.total - start, self.samples)
        return windows * self.rounds_in(self.samples) + (0 if self.drop_last else self.rounds_in(rest))

    def batches_in(self, span: Span) -> int:
        """Those of all ranks. The last round may have none for the highest ranks."""
        return -(-span.size // self.batch_size) if self.samples is None else min(span.rounds * self.ranks, span.size)

    def share(self, span: Span, rank: int, lengths: Any = None) -> list[Sequence[int]]:
        """The positions in each of a rank's batches. `lengths` is an array with those of the span's samples."""
        batches = self.batches_in(span)
        size, larger = (self.batch_size, 0) if self.samples is None else divmod(span.size, batches)

        def bound(batch: int) -> int:
            return min(batch * size + min(batch, larger), span.size)

        own = range(rank, batches, self.ranks)
        if lengths is None:
            return [range(span.start + bound(batch), span.start + bound(batch + 1)) for batch in own]
        # A round that leaves ranks out stays as it is, since uneven="stop" must drop the same samples.
        whole = batches - batches % self.ranks
        bounds, offsets = np.array([bound(batch) for batch in range(batches + 1)]), np.arange(span.size)
        offsets[: bounds[whole]] = np.argsort(-lengths[: bounds[whole]], kind="stable")
        work = np.diff(bounds) * lengths[offsets[bounds[:-1]]]
        chosen = [*_balanced(work[:whole].reshape(-1, self.ranks), rank), *own[whole // self.ranks :]]
        return [(span.start + offsets[bounds[batch] : bounds[batch + 1]]).tolist() for batch in chosen]


def _balanced(work: Any, rank: int) -> Iterator[int]:
    """A rank's batch in each round, when a round's heaviest batch goes to the rank that has had the least work."""
    totals = np.zeros(work.shape[1])
    for index, row in enumerate(work):
        batch_of = np.empty(len(row), dtype=np.int64)
        batch_of[np.argsort(totals, kind="stable")] = np.argsort(-row, kind="stable")
        totals += row[batch_of]
        yield index * len(row) + int(batch_of[rank])
