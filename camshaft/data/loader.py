"""A data loader whose every batch follows from the seed, the epoch and the position."""

import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine as IgniteEngine
from torch.utils.data import DataLoader, default_collate

from camshaft.common.notices import warn
from camshaft.common.options import check_flags
from camshaft.data import order
from camshaft.data.checking import check_seed, checked_weights, one_for_each
from camshaft.data.fetching import Fetcher, Request, is_indexed
from camshaft.data.windows import Cutter, Samples, Span
from camshaft.distributed.layout import current_layout

_DECIDED_HERE = ("sampler", "batch_sampler", "generator", "in_order")
_purpose: ContextVar[str] = ContextVar("purpose", default="")


@contextmanager
def drawing_for(purpose: str) -> Iterator[None]:
    """Within the block, `Loader` uses other seeds, so that made-up validation data differs from the training data."""
    token = _purpose.set(purpose)
    try:
        yield
    finally:
        _purpose.reset(token)


class Loader:
    """Batches of a map-style dataset, shared out over the ranks, that resume at any position without being read again.

    The order depends on `seed` and the epoch alone. The ranks take `batch_size` samples each in turn, and no sample is
    repeated to even out their shares. Make the same `Loader`, over the whole dataset, on every rank. Up to 4,194,304
    samples are shuffled in memory. A larger dataset gets a permutation that is computed index by index and needs no
    table, so a billion samples start and resume at once.

    **Random draws.** Each sample sees the global generators of torch, `random` and numpy freshly seeded. Augmentation
    is therefore the same for any batch size and any number of workers or ranks, and does not disturb the model's own
    draws. The collate function continues from the random state of the batch's last sample. A validation uses other
    seeds than training does.

    Seeding takes time, so it is skipped for a dataset that does not draw. Each process seeds its first batch, and the
    first batch from each source of a `Mixture` or a `ConcatDataset`. If those samples use no global generator, later
    ones are read without seeds, and watched. The first batch that does use a generator is read again with seeds, with
    a warning, and all later batches are seeded. A collate function of your own is always seeded, and is called once
    for each batch.

    Every draw counts as a use. So does reading a state with `torch.initial_seed`, `torch.get_rng_state`, `fork_rng`,
    `random.getstate` or `numpy.random.get_state`. The last two are noticed only when they are called through their
    modules, so not after `from random import getstate`. Other ways to read a state, such as
    `torch.default_generator.get_state()`, are not noticed. To have every sample seeded and read exactly once, call
    `torch.initial_seed()` at the start of `__getitem__`. That call changes no draw.

    **Reading a batch in one call.** A dataset that has `__getitems__` is read through that method, also within a
    `Subset`, a `StackDataset` or a `Mixture`. With the default collate function, each tensor of a `TensorDataset` is
    indexed once for each batch, unless a `Subset` gives it indices other than integers. These are read sample by
    sample instead:

    - A Hugging Face dataset with a transform or a table format: one whose `format["type"]` is "custom", "arrow",
      "pandas" or "polars".
    - A subclass or a wrapper that defines only `__getitem__`, and the parts of a `ConcatDataset`.
    - A dataset that holds a random generator of its own, or whose `__getitems__` is None.

    If `__getitems__` draws random numbers, or does not return a list of the samples, the loader warns, reads that
    batch again with `__getitem__`, and uses `__getitem__` from then on. If `__getitems__` raises an error, only that
    batch is read with `__getitem__`.

    Args:
        dataset: Anything with `__len__` and `__getitem__`. For a stream, use torch's `DataLoader`.
        batch_size: The number of samples in one rank's batch. Under `Accumulate(samples=...)` it is an upper limit.
        shuffle: Whether each epoch has a random order of its own.
        seed: Decides the order and the samples' random draws. It is a whole number from 0 to 2**32 - 1.
        drop_last: Whether to drop an epoch's last samples if they do not fill a batch on every rank. Under
            `Accumulate(samples=...)`, they are dropped if they do not fill an update.
        lengths: A length for each sample. The samples of each update are sorted by it, longest first, before they
            are cut into batches. The update stays the same, and needs less padding. A validation is sorted as a whole.
        weights: A weight for each sample. An epoch is then `len(dataset)` draws with replacement, with chances in
            proportion to the weights, and `shuffle` has no effect.
        **dataloader_options: Passed to torch's `DataLoader`, such as `collate_fn` and `num_workers`. The options
            `sampler`, `batch_sampler`, `generator` and `in_order` are refused, since the loader decides the order.

    Raises:
        TypeError: The dataset lacks `__len__` or `__getitem__`, or an option has the wrong type.
        ValueError: An option is out of range or refused, or `lengths` or `weights` lacks one number for each sample.

    Examples:
        >>> from camshaft import Loader
        >>> [batch.tolist() for batch in Loader(range(5), 2)]
        [[0, 1], [2, 3], [4]]
        >>> [batch.tolist() for batch in Loader(range(3), 3, weights=[0, 0, 1])]
        [[2, 2, 2]]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        lengths: Any = None,
        weights: Any = None,
        **dataloader_options: Any,
    ) -> None:
        if not is_indexed(dataset):
            raise TypeError("Loader needs a dataset with __len__ and __getitem__. Use a DataLoader for a stream.")
        if isinstance(batch_size, bool) or not isinstance(batch_size, int) or batch_size < 1:
            raise ValueError(f"batch_size must be a whole number of at least 1, not {batch_size!r}.")
        check_seed(seed)
        check_flags(shuffle=shuffle, drop_last=drop_last)
        for option in _DECIDED_HERE:
            if option in dataloader_options:
                raise ValueError(f"Loader decides the order itself, so it takes no {option}. Use a DataLoader.")
        self.dataset = dataset
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.seed = seed
        self.drop_last = drop_last
        self.lengths = None if lengths is None else one_for_each("lengths", lengths, len(dataset), "sample")
        self.weights = None if weights is None else checked_weights(weights, len(dataset), "sample")
        #: The engine's hold on the loader. It is no part of the API.
        self.passes = _Passes(dataset, seed, dataloader_options)
        # Held outside any cycle: collected with one, persistent workers miss their last message and take 5 s to end.
        weakref.finalize(self, _unchanged, self.passes)

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass over the data.

        You rarely need this, since each pass moves on to the next epoch's order by itself.

        Args:
            epoch: The epoch whose order to use, counting from 0.
        """
        self.passes.epoch = self.passes.chosen_epoch = epoch

    def __len__(self) -> int:
        """The iterations in an epoch, without `Accumulate(samples=...)`. Some ranks may lack the last batch."""
        self.passes.ranks_at_len = current_layout().data_size
        return Dealer(self).cutter().rounds_from(0) or 0

    def batches_per_rank(self) -> list[int]:
        """Count the batches that each rank gets when it iterates the loader.

        `len(loader)` is the largest of these numbers on every rank, though some ranks may lack the last batch. A plain
        ignite engine would read a batch twice to make up that length, so the loader warns on such a rank. Give an
        ignite evaluator to `EventBus.watch`, or pass `epoch_length=loader.batches_per_rank()[rank]` to its `run`.

        Returns:
            The number of batches for each rank, in order of rank.
        """
        layout, cutter = current_layout(), Dealer(self).cutter()
        batches = 0 if (whole := cutter.span(0)) is None else cutter.batches_in(whole)
        peers = layout.world_size // layout.data_size
        return [len(range(rank // peers, batches, layout.data_size)) for rank in range(layout.world_size)]

    def __iter__(self) -> Iterator[Any]:
        if (layout := current_layout()).data_size > 1:
            # Look at the caller, since only an ignite engine reads a batch twice to make up len(loader).
            _warn_if_read_twice(self, sys._getframe(1).f_locals.get("self"), layout.rank)
        dealer = Dealer(self)
        cutter = dealer.cutter()
        return dealer.iterate(dealer.begin(), cutter, lambda: cutter.spans(cutter.span(0, rounds=1), rounds=1))


def _warn_if_read_twice(loader: Loader, reader: Any, rank: int) -> None:
    if isinstance(reader, IgniteEngine):
        batches = loader.batches_per_rank()
        if batches[rank] < max(batches) == reader.state.epoch_length:
            warn(
                f"Rank {rank} has one batch fewer than len(loader), so this ignite engine starts the Loader again, "
                "and counts a batch twice. For an evaluator, call EventBus.watch(evaluator), or pass "
                "epoch_length=loader.batches_per_rank()[rank] to its run(). For a trainer, call camshaft.adopt."
            )


class _Passes:
    """What lasts from one pass over a `Loader` to the next."""

    def __init__(self, dataset: Any, seed: int, options: dict[str, Any]) -> None:
        self.epoch = 0
        self.chosen_epoch: int | None = None
        self.ranks_at_len: int | None = None
        self.requests = _Requests()
        self.fetcher = Fetcher(dataset, options.pop("collate_fn", None) or default_collate, seed)
        self.workers: DataLoader[Any] = DataLoader(
            self.fetcher,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self.requests,
            collate_fn=_unchanged,
            generator=torch.Generator(),  # without it, starting the workers would draw from the global generator
            **options,
        )


class _Requests:
    """The sampler. Persistent workers keep this one object, so each pass refills it."""

    make: Callable[[], Iterator[Request]]

    def __iter__(self) -> Iterator[Request]:
        return self.make()

    def __getstate__(self) -> dict[str, Any]:
        """A pickled `Loader` leaves out the last pass, which holds functions that cannot be pickled."""
        return {}


class Pass:
    """One epoch's samples, in order."""

    def __init__(self, loader: Loader, epoch: int, *, by_table: bool) -> None:
        size, seed, self._lengths = len(loader.dataset), loader.seed, loader.lengths
        for option, numbers in (("lengths", loader.lengths), ("weights", loader.weights)):
            if numbers is not None and len(numbers) != size:
                raise ValueError(
                    f"{option} has {len(numbers)} numbers, but the dataset now has {size} samples. Make a new Loader."
                )
        #: Whether a shuffle is made in memory, as the first release made those of any size.
        self.by_table = by_table or size <= order.LARGEST_TABLE
        self._is_held_out = bool(_purpose.get())
        self._epoch = f"{_purpose.get()} {epoch}" if self._is_held_out else epoch
        self._order: order.Order = order.in_sequence
        if loader.weights is not None:
            self._order = order.drawn(np.cumsum(loader.weights / loader.weights.max()), seed, epoch)
        elif loader.shuffle:
            self._order = (order.shuffled_table if self.by_table else order.shuffled_by_key)(size, seed, epoch)

    def requests(self, cutter: Cutter, spans: Iterator[Span], rank: int) -> Iterator[Request]:
        if self._lengths is None:
            for span in spans:
                for run in cutter.share(span, rank):
                    yield Request(self._epoch, run, self._order(run[0], run[-1] + 1))
        elif self._is_held_out:
            yield from self._sorted_throughout(cutter, spans, rank, self._lengths)
        else:
            for span in spans:
                indices = self._order(span.start, span.stop)
                for positions in cutter.share(span, rank, self._lengths[indices]):
                    yield Request(self._epoch, positions, [indices[position - span.start] for position in positions])

    def indices(self, cutter: Cutter, span: Span, rank: int, round_number: int) -> list[int]:
        """The dataset's indices in one of a rank's batches. Nothing is read."""
        return list(self.requests(cutter, iter([span]), rank))[round_number].indices

    def _sorted_throughout(self, cutter: Cutter, spans: Iterator[Span], rank: int, lengths: Any) -> Iterator[Request]:
        """Sort a whole validation by length, then mix the batches, so that the first ones are a fair sample."""
        whole = cutter.span(0)
        indices = np.array(self._order(0, whole.size if whole else 0), dtype=np.int64)
        by_length = np.argsort(-lengths[indices], kind="stable")
        full = by_length[: len(indices) - len(indices) % cutter.batch_size].reshape(-1, cutter.batch_size)
        full[:] = full[np.random.RandomState(0).permutation(len(full))]
        for span in spans:
            for run in cutter.share(span, rank):
                positions = by_length[run[0] : run[-1] + 1]
                yield Request(self._epoch, positions.tolist(), indices[positions].tolist())


class Dealer:
    """What the engine needs of a `Loader` beyond iterating it."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._passes = loader, loader.passes

    def cutter(self, samples: Samples | None = None) -> Cutter:
        loader = self._loader
        return Cutter(len(loader.dataset), loader.batch_size, current_layout().data_size, loader.drop_last, samples)

    def begin(self, *, by_table: bool = False) -> Pass:
        """Return the loader's next pass."""
        passes, epoch = self._passes, self._passes.epoch
        passes.epoch, passes.chosen_epoch = epoch + 1, None
        return Pass(self._loader, epoch, by_table=by_table)

    def iterate(self, samples: Pass, cutter: Cutter, spans: Callable[[], Iterator[Span]]) -> Iterator[Any]:
        """This rank's batches in some spans of a pass."""
        rank = current_layout().data_rank
        self._passes.requests.make = lambda: samples.requests(cutter, spans(), rank)
        workers = self._passes.workers
        if workers.num_workers or workers.pin_memory:
            return map(self._passes.fetcher.received, workers)
        return map(self._passes.fetcher.__getitem__, self._passes.requests)  # a DataLoader would only add its overhead

    def indices(self) -> Iterator[list[int]]:
        """The dataset's indices in each of this rank's batches of the pass that was opened last."""
        return (request.indices for request in self._passes.requests)

    def chosen_epoch(self, otherwise: int) -> int:
        return otherwise if self._passes.chosen_epoch is None else self._passes.chosen_epoch

    def check_told_length(self) -> None:
        told_for, ranks = self._passes.ranks_at_len, current_layout().data_size
        if told_for not in (None, ranks):
            warnings.warn(
                f"len(loader) was taken for {told_for} data ranks, but the run has {ranks}. "
                "Take it after attaching EnsembleGather and TensorParallel.",
                stacklevel=2,
            )

    def any_batch(self, most: int | None = None) -> Any:
        """A full batch, or one of `most` samples: the first that can be drawn, or the longest if that is known."""
        loader = self._loader
        chosen: Any = range(len(loader.dataset)) if loader.weights is None else np.flatnonzero(loader.weights)
        if loader.lengths is not None:
            chosen = np.asarray(chosen)[np.argsort(-loader.lengths[chosen], kind="stable")]
        indices = [int(index) for index in chosen[: min(loader.batch_size, most or loader.batch_size)]]
        return self._passes.fetcher.seeded(Request(0, range(len(indices)), indices))


def _unchanged(batch: Any) -> Any:
    return batch
