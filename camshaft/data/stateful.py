"""Coming back to a place in data that has `state_dict` and `load_state_dict`."""

import copy
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from camshaft.data import inspection, randomness
from camshaft.data.batches import host_checksum
from camshaft.data.reader import END, MAY_SKIP, BatchReader, EndedEarlyError, warn_inexact
from camshaft.distributed.layout import current_layout

#: Data has a state so as to resume quickly, and a pass over a stream may have taken weeks.
_MOST_BATCHES_REPLAYED = 10_000
_BATCHES_PROBED, _BATCHES_COMPARED = 100, 8


class StatefulReader(BatchReader):
    """The data keeps its own place, but a state may lack a shuffle buffer, and lacks the workers' generators.

    Where the saved state does not lead back to the place, the pass is replayed from the state that it began with.
    """

    kind = "stateful"
    _before_upcoming: dict[str, Any]
    _at_start: dict[str, Any] | None = None
    #: For a loader with a sampler, the state between the last batch of a pass and its end.
    _before_end: Any = None
    _left_unfinished = _has_loaded = _drew_in_replay = False

    def _mark(self) -> dict[str, Any]:
        return {"state": copy.deepcopy(self.data.state_dict()), "own_random": self._own_random}

    def _note_start(self) -> None:
        self._at_start, self._left_unfinished = self._start_record() if self.tracked else None, True
        self._before_end = None

    def _iterate(self) -> Iterator[Any]:
        iterator = super()._iterate()
        if self._at_start is not None and "state" not in self._at_start:  # before `iter`, the state is stale
            self._at_start["state"] = self._mark()["state"]
        return iterator

    def _read(self) -> Any:
        if self.ahead and self.tracked:
            self._before_upcoming = self._mark()
        batch = super()._read()
        self._left_unfinished = batch is not END
        return batch

    def finish(self) -> bool:
        if self.tracked and inspection.is_indexed_loader(self.data):
            self._before_end = (self._before_upcoming if self.ahead else self._mark())["state"]
        return super().finish()

    def position(self) -> dict[str, Any]:
        return {
            **super().position(),
            **(self._before_upcoming if self.ahead and self.is_open else self._mark()),
            "generators": inspection.generator_states(self.data),
            "start": self._at_start if self.is_open else None,
            "upcoming": self._upcoming_checksum(),
            "unfinished": self._left_unfinished,
            "before_end": None if self.is_open else self._before_end,
        }

    def _load(self, state: Any) -> None:
        self.data.load_state_dict(copy.deepcopy(state))  # the data may keep and change it, and it may be needed again
        self._has_loaded = True

    def _seek(self, position: dict[str, Any]) -> None:
        same_ranks = position["ranks"] == current_layout().data_size
        self._at_start, self._left_unfinished = position.get("start"), position.get("unfinished", False)
        self._warn_of_workers()
        if not same_ranks:
            rest = f" {MAY_SKIP}" if self.is_open else ""
            warn_inexact(
                f"the number of ranks has changed, so every rank loads the first rank's place in the data.{rest}"
            )
        if not self.is_open:
            self._load_between_passes(position)
        elif same_ranks:
            self._return_exactly(position)
        else:
            self._at_start = None  # the first rank's start does not lead to this rank's place
            self._load_within_pass(position)

    def _load_between_passes(self, position: dict[str, Any]) -> None:
        self._before_end = position.get("before_end")
        self._load(position["state"] if self._before_end is None else self._before_end)
        # torchdata takes up a state only when it next makes an iterator, and a sampler only when it is next read.
        # Left until the next pass, they would draw one seed too many, or go on with the pass before.
        if self._before_end is not None or (self._left_unfinished and inspection.is_indexed_loader(self.data)):
            next(iter(self.data), END)
        elif self._left_unfinished:
            iter(self.data)
        elif self.passes:
            self.data.state_dict()
        inspection.set_generator_states(self.data, position.get("generators", []))

    def _return_exactly(self, position: dict[str, Any]) -> None:
        has_workers = bool(getattr(self.data, "num_workers", None))
        may_replay = self._at_start is not None and self.taken <= _MOST_BATCHES_REPLAYED
        stream = self.data.dataset if inspection.is_stream_loader(self.data) else self.data
        unsaved_sampler = inspection.has_unsaved_sampler(self.data)
        # One equal batch does not show that a worker draws nothing, or that no part of a mixed stream is shuffled.
        in_doubt = has_workers or unsaved_sampler or callable(getattr(stream, "shuffle", None))
        in_doubt |= stream is not self.data and position.get("upcoming") is None
        if in_doubt and may_replay and self._replay(position):
            if not has_workers and not self._isolated and self._order_follows_the_models_draws(position):
                warn_inexact(
                    "the data shuffles during the epoch with the global generators, which the model draws from too. "
                    f"{MAY_SKIP} For later resumes, give the data a generator of its own."
                )
            return
        # Until it is first read, a sampler may report the end of the last pass, so retry without that state.
        may_retry = has_workers and may_replay and inspection.is_indexed_loader(self.data)
        if may_retry and self._replay(position, load=False):
            return
        self._load_within_pass(position)
        if self._finds_another_batch(position):
            if may_replay and not in_doubt:
                if self._replay(position):
                    return
                self._load_within_pass(position)
            self._warn_of_another_batch(replayed=may_replay)
        elif has_workers:
            warn_inexact(
                "a loader's state_dict lacks its workers' random generators. Use camshaft.Loader, "
                "which seeds each sample.",
                condition="the dataset draws random numbers",
            )
        if unsaved_sampler:
            warn_inexact(f"the sampler has no state_dict. {MAY_SKIP}", condition="the sampler draws random numbers")

    def _warn_of_another_batch(self, *, replayed: bool) -> None:
        cause = (
            "Reading the epoch again did not give that batch either, so the data has changed, or depends on state "
            "that nothing saves."
            if replayed
            else "The state may lack a shuffle buffer or the workers' random generators. To replay the epoch's "
            f"{self.taken} batches instead, read the stream with torch's DataLoader, which has no state_dict."
        )
        warn_inexact(f"the data's state_dict led to another batch than the one that was next. {cause} {MAY_SKIP}")

    def _load_within_pass(self, position: dict[str, Any]) -> None:
        self.release()
        self.taken, self.unchecked = position["taken"], True
        has_run_out = self.left() == 0 or (self.ahead and position.get("upcoming") in (None, -1))
        if has_run_out and current_layout().world_size > 1:  # fetched later, a filler would move the data on
            if self._at_start is not None:
                self._load(self._at_start["state"])
            self._spare = self.any_batch()
        self._load(position["state"])
        self._iterator = self._iterate()
        self._own_random = position["own_random"]
        if self.ahead:
            self.upcoming = self._read()
        inspection.set_generator_states(self.data, position.get("generators", []))

    def _is_in(self, state: Any) -> bool:
        checksum = host_checksum(state)
        return checksum is not None and checksum == host_checksum(self.data.state_dict())

    def _begin_again(self, start: dict[str, Any], *, load: bool = True) -> None:
        self.release()
        self.taken, self.unchecked = 0, False
        # After a look at its first batch, a Hugging Face stream reports that place, and yet begins at its start.
        is_untouched = self._isolated and not (isinstance(self.data, DataLoader) or self.passes or self._has_loaded)
        if load and not (is_untouched and self._is_in(start["state"])):
            self._load(start["state"])
        self._rewind_randomness(start)
        self._start()

    def _order_follows_the_models_draws(self, position: dict[str, Any]) -> bool:
        """A replay lacks the model's draws between the batches. Find out whether other draws give another batch."""
        if not self._drew_in_replay or not self.left():
            return False
        found, until = set(), self.taken  # a stream may shuffle one long block after another
        if inspection.is_indexed_loader(self.data):
            until = min(until, _BATCHES_PROBED)
        for seed in (1, 2):
            self._begin_again(position["start"])
            self._discard(1)
            randomness.seed_host(seed)
            self._discard(until)
            randomness.seed_host(0)
            found.add(tuple(host_checksum(self.next()) for _ in range(min(self.left() or 0, _BATCHES_COMPARED))))
        self._replay(position)
        return len(found) > 1

    def _replay(self, position: dict[str, Any], *, load: bool = True) -> bool:
        """Return whether reading the pass again has led to the saved place."""
        self._begin_again(position["start"], load=load)
        try:
            self._discard(min(1, position["taken"]))
            before = host_checksum(randomness.random_state())
            self._discard(position["taken"])
        except EndedEarlyError:
            return False
        self._drew_in_replay = before != host_checksum(randomness.random_state())
        if self._isolated and position["upcoming"] is not None:
            return not self._finds_another_batch(position)
        return host_checksum(self.position()["state"]) == host_checksum(position["state"])
