"""Keeping count of an epoch whose batches ignite's loop reads itself."""

from collections.abc import Iterator
from typing import Any

from camshaft.core.state import State
from camshaft.data.feed import Feed
from camshaft.data.reader import END, NO_SHARE


class IgniteFeed(Feed):
    """It reads nothing, and takes the epoch's length from ignite's state."""

    seeks, is_open_stream, upcoming = False, False, None

    def __init__(self, state: State) -> None:
        self._state = state
        self.done, self.filler, self._ends_here = 0, False, False
        #: The iterator of an interrupted run, for the next run to go on with.
        self.kept: Iterator[Any] | None = None

    @property
    def length(self) -> int | None:  # type: ignore[override]
        return self.done if self._ends_here else self._state.epoch_length

    def expected_length(self) -> int | None:
        return self._state.epoch_length

    def measure(self) -> None:
        """ignite knows the length, or finds it by reading."""

    def skip_to(self, passes: int, done: int) -> None:
        """ignite goes on with the data's first batch."""

    def end_epoch(self, *, cut_short: bool = False) -> None:
        self.done, self._ends_here = 0, False

    def pause(self, *, interrupted: bool) -> None:
        """There is no position, and no iterator of ours to release."""

    def carry_on(self, earlier: Feed | None, position: dict[str, Any] | None) -> Feed:
        return earlier if isinstance(earlier, IgniteFeed) and earlier.kept is not None else self

    def look_ahead(self, iterator: Any) -> Iterator[Any]:
        """Learn whether the current batch is the last. Returns the iterator to go on with."""
        ahead = iterator if isinstance(iterator, _Ahead) else _Ahead(iterator)
        self._ends_here = ahead.upcoming is END
        return ahead


class _Ahead:
    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator, self.upcoming = iterator, next(iterator, END)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self.upcoming is END:
            raise StopIteration
        batch, self.upcoming = self.upcoming, next(self._iterator, END)
        return batch


def rest_of_the_pass(feed: Feed) -> Iterator[Any]:
    """What ignite's own iterator would still hold."""
    reader = feed.reader
    if not reader.is_open and not reader.passes:
        reader.open()
    while reader.is_open and (batch := reader.next()) is not END and batch is not NO_SHARE:
        yield batch
