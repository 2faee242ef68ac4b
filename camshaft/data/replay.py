"""Coming back to a place in a pass by reading the pass again."""

from contextlib import suppress
from typing import Any

from torch.utils.data import DataLoader

from camshaft.data import inspection, randomness
from camshaft.data.batches import fingerprint, tensors_in
from camshaft.data.reader import END, MAY_SKIP, BatchReader, EndedEarlyError, warn_inexact
from camshaft.distributed.layout import current_layout

_FINGERPRINT_ELEMENTS = 64


class ReplayReader(BatchReader):
    """The data is started again from the same random state, and read up to the place."""

    kind = "replayed"
    _at_start: dict[str, Any] | None = None
    _latest: dict[str, Any] | None = None

    def _note_start(self) -> None:
        self._latest = None
        if self.tracked:
            self._at_start = self._start_record()

    def next(self) -> Any:
        if not self.tracked:
            return super().next()
        # Kept so that a replay can read its last batch just as this run did, and compare.
        random = None if self.ahead or isinstance(self.data, list | tuple) else randomness.random_state()
        batch = super().next()
        if batch is not END:
            on_host = [tensor for tensor in tensors_in(batch) if tensor.is_cpu]
            self._latest = {"random": random, "fingerprint": fingerprint(on_host, sample=_FINGERPRINT_ELEMENTS)}
        return batch

    def position(self) -> dict[str, Any]:
        start = self._at_start if self.is_open else {"generators": inspection.generator_states(self.data)}
        return {**super().position(), "start": start, "latest": self._latest, "upcoming": self._upcoming_checksum()}

    def _understands(self, position: dict[str, Any]) -> bool:
        """A stream that had a `state_dict` can be replayed too, where the result can be checked."""
        checkable = self._isolated and position.get("start") is not None and position.get("upcoming") is not None
        return checkable or super()._understands(position)

    def _seek(self, position: dict[str, Any]) -> None:
        start, ranks = position["start"], current_layout().data_size
        self._warn_of_workers()
        if position["ranks"] != ranks and self.is_open:
            warn_inexact(f"the number of ranks has changed. {MAY_SKIP} A camshaft.Loader gives each sample once.")
            done = self.taken * position["ranks"] // ranks
            with suppress(EndedEarlyError):  # this rank's share of a stream may be shorter, and then the epoch is over
                self._skip(min(done, inspection.length_of(self.data) or done))
            return
        if self.passes and isinstance(self.data, DataLoader) and self.data.persistent_workers:
            iter(self.data)  # only the first pass draws a seed for the workers, which would shift all later draws
        if not self.is_open:
            inspection.set_generator_states(self.data, start["generators"])
        elif not self._replay(start, position["taken"], position.get("latest")) or self._finds_another_batch(position):
            warn_inexact(
                f"the epoch came out differently in the replay up to batch {self.taken}. The data has changed, or "
                f"depends on state that nothing saves. {MAY_SKIP} For later resumes, give the data a state_dict, "
                "or use camshaft.Loader."
            )

    def _replay(self, start: dict[str, Any], until: int, latest: dict[str, Any] | None) -> bool:
        """Return whether the last batch came out as it had."""
        self._at_start, self.taken = start, 0
        self._rewind_randomness(start)
        self._start()
        self._discard(until - 1)
        if latest is not None and latest["random"] is not None:
            randomness.restore(latest["random"])
        self._discard(until)
        return latest is None or self._latest is None or self._latest["fingerprint"] == latest["fingerprint"]
