"""A data loader whose every batch follows from the seed, the epoch and the position."""

import math
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from camshaft.common.options import check_flags
from camshaft.data import randomness
from camshaft.distributed.layout import current_layout

#: What the pass's draws are seeded by, the position of the first sample in the pass, and the samples' indices.
Order = tuple[int | str, int, list[int]]

_DECIDED_HERE = ("sampler", "batch_sampler", "generator", "in_order")
_purpose: ContextVar[str] = ContextVar("purpose", default="")


@contextmanager
def drawing_for(purpose: str) -> Iterator[None]:
    """Meanwhile a `Loader` seeds its samples apart, or held-out data that is synthesised would be the training's."""
    token = _purpose.set(purpose)
    try:
        yield
    finally:
        _purpose.reset(token)


class Loader:
    """Batches of a map-style dataset. It resumes at once, and deals itself out over ranks.

    The global generators are seeded anew for each sample, so augmentation is the same for any
    number of workers, ranks or batch size, and never disturbs the training's own draws. Ranks
    take runs of `batch_size` samples in turn, with no padding. `drop_last` drops the samples that
    do not fill a batch on every rank. Other options go to torch's `DataLoader`.

    >>> [batch.tolist() for batch in Loader(range(5), 2)]
    [[0, 1], [2, 3], [4]]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        **dataloader_options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not all(hasattr(dataset, m) for m in ("__len__", "__getitem__")):
            raise TypeError("Loader needs a dataset with __len__ and __getitem__. Use a DataLoader for a stream.")
        if isinstance(batch_size, bool) or not isinstance(batch_size, int) or batch_size < 1:
            raise ValueError(f"batch_size must be a whole number of at least 1, not {batch_size!r}.")
        if not isinstance(seed, int) or not 0 <= seed < 2**32:
            raise ValueError(f"seed must be a whole number from 0 to 2**32 - 1, not {seed!r}.")
        check_flags(shuffle=shuffle, drop_last=drop_last)
        for option in _DECIDED_HERE:
            if option in dataloader_options:
                raise ValueError(f"Loader decides the order itself, so it takes no {option}. Use a DataLoader.")
        self.dataset = dataset
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.seed = seed
        self.drop_last = drop_last
        #: The engine's hold on the loader. It is no part of the API.
        self.passes = _Passes(dataset, batch_size, seed, dataloader_options)
        # Held outside any cycle: collected with one, persistent workers miss their last message and take 5 s to end.
        weakref.finalize(self, _unchanged, self.passes)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order, counting from 0. Each pass moves on by itself."""
        self.passes.epoch = self.passes.chosen_epoch = epoch

    def __len__(self) -> int:
        """The iterations in an epoch. It is the same on all ranks, though some may lack a last batch."""
        self.passes.ranks_at_len = current_layout().data_size
        return Dealer(self).rounds_left(0)

    def __iter__(self) -> Iterator[Any]:
        return Dealer(self).iterate(0)


class _Passes:
    """What lasts from one pass over a `Loader` to the next."""

    def __init__(self, dataset: Any, batch_size: int, seed: int, options: dict[str, Any]) -> None:
        self.epoch = 0
        self.chosen_epoch: int | None = None
        self.ranks_at_len: int | None = None
        self.orders = _Orders(batch_size)
        self.batches = _Batches(dataset, options.pop("collate_fn", None) or default_collate, seed)
        self.workers: DataLoader[Any] = DataLoader(
            self.batches,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self.orders,
            collate_fn=_unchanged,
            generator=torch.Generator(),  # or starting the workers would draw from the global one
            **options,
        )


class Dealer:
    """Deals a `Loader`'s samples out over the ranks. A round is one batch for each rank."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._passes = loader, loader.passes

    def _usable(self, start: int) -> int:
        total = len(self._loader.dataset)
        return total - (total - start) % self.samples_in(1) if self._loader.drop_last else total

    def _starts(self, start: int) -> range:
        """Where this rank's batches begin, when `start` samples of the epoch are done."""
        first = start + current_layout().data_rank * self._loader.batch_size
        return range(first, self._usable(start), self.samples_in(1))

    def iterate(self, start: int) -> Iterator[Any]:
        loader, passes = self._loader, self._passes
        epoch, total = passes.epoch, len(loader.dataset)
        passes.epoch, passes.chosen_epoch = epoch + 1, None
        # RandomState's stream is frozen, so a checkpoint means the same order under any numpy.
        indices = np.random.RandomState([loader.seed, epoch]).permutation(total) if loader.shuffle else np.arange(total)
        passes.orders.epoch = f"{_purpose.get()} {epoch}" if _purpose.get() else epoch
        passes.orders.indices, passes.orders.starts = indices, self._starts(start)
        return iter(passes.workers)

    def indices(self) -> Iterator[list[int]]:
        """The dataset's indices in each of this rank's batches of the pass that was opened last."""
        return (indices for _, _, indices in self._passes.orders)

    def chosen_epoch(self, otherwise: int) -> int:
        return otherwise if self._passes.chosen_epoch is None else self._passes.chosen_epoch

    def batches_left(self, samples_done: int) -> int:
        return len(self._starts(samples_done))

    def rounds_left(self, samples_done: int) -> int:
        return self.rounds_in(self._usable(samples_done) - samples_done)

    def check_told_length(self) -> None:
        told_for, ranks = self._passes.ranks_at_len, current_layout().data_size
        if told_for not in (None, ranks):
            warnings.warn(
                f"len(loader) was taken for {told_for} data ranks, but the run has {ranks}. "
                "Take it after attaching EnsembleGather and TensorParallel.",
                stacklevel=2,
            )

    def samples_in(self, rounds: int) -> int:
        return rounds * self._loader.batch_size * current_layout().data_size

    def rounds_in(self, samples: int) -> int:
        return math.ceil(samples / self.samples_in(1))

    def any_batch(self) -> Any:
        return self._passes.batches[0, 0, list(range(min(self._loader.batch_size, len(self._loader.dataset))))]


class _Orders:
    """The sampler. Persistent workers keep this one object, so each pass refills it."""

    epoch: int | str
    indices: Any
    starts: range

    def __init__(self, batch_size: int) -> None:
        self._size = batch_size

    def __iter__(self) -> Iterator[Order]:
        epoch, indices = self.epoch, self.indices
        return ((epoch, first, indices[first : first + self._size].tolist()) for first in self.starts)


class _Batches:
    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any], seed: int) -> None:
        self.dataset, self.collate, self.seed = dataset, collate, seed

    def __getitem__(self, order: Order) -> Any:
        if get_worker_info() is not None:
            return self._load(*order)
        with randomness.preserved():
            return self._load(*order)

    def __getattr__(self, name: str) -> Any:
        # A worker_init_fn looks for the user's dataset at get_worker_info().dataset.
        if name == "dataset" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def _load(self, epoch: int | str, first: int, indices: list[int]) -> Any:
        samples = []
        for position, index in enumerate(indices, first):
            randomness.seed_host(randomness.derive_seed(self.seed, epoch, position))
            samples.append(self.dataset[index])
        return self.collate(samples)


def _unchanged(batch: Any) -> Any:
    return batch
