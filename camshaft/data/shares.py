"""This rank's share of one pass over any data, with the index of each sample.

A `Loader` and a `DistributedSampler` deal themselves out. Other data may be the same on all ranks, and is then
dealt out here, or may be each rank's own. Checksums tell which.
"""

import copy
import itertools
import os
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, RandomSampler

from camshaft.data import inspection, randomness
from camshaft.data.batches import batch_size, host_checksum, map_leaves
from camshaft.data.loader import Dealer, Loader
from camshaft.distributed.collectives import gather_json
from camshaft.distributed.layout import Layout

_NO_BATCH = "no batch"


class Share(NamedTuple):
    batches: Iterable[Any]
    #: The indices of each batch's samples. The next item is there once its batch has been read.
    indices: Iterator[Sequence[int]]
    #: Whether the ranks have parts of one whole, so that the indices are places in that.
    is_ordered: bool = True
    #: The samples that all ranks will read together, where a sampler decides that.
    sampled: int | None = None


def check_data(data: Any, caller: str) -> None:
    is_dataset = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
    if is_dataset or isinstance(data, Tensor | np.ndarray):
        raise TypeError(f"{caller} takes batches, not a {type(data).__name__}. Pass camshaft.Loader(data, batch_size).")
    iterable = hasattr(data, "__iter__") or hasattr(data, "__getitem__")
    if not iterable or isinstance(data, str | os.PathLike | Mapping):
        raise TypeError(f"data must be batches, such as a Loader or a list of them, not a {type(data).__name__}.")


@contextmanager
def share_of(data: Any, layout: Layout, *, counted: bool = False, most: int | None = None) -> Iterator[Share]:
    """Collective. The data is left as it was, since a run may be reading it. Only `counted` gives the indices.

    With `most`, no more than the data's first so many batches are compared and dealt out.
    """
    with ExitStack() as stack:
        if isinstance(data, Loader):
            stack.enter_context(_borrowed(data))
            yield Share(data, _when_first_asked(Dealer(data).indices))
            return
        sampler = getattr(data, "sampler", None)
        if isinstance(sampler, DistributedSampler) and sampler.num_replicas > layout.world_size:
            raise ValueError(
                f"The DistributedSampler splits the data {sampler.num_replicas} ways, but the number of ranks "
                f"is {layout.world_size}, so only a part of the data would be read. Use camshaft.Loader."
            )
        stack.enter_context(inspection.without_padding(data))
        for generator in inspection.own_generators(data):
            stack.callback(randomness.set_state, generator, randomness.state_of(generator))
        if (order := _order_of(data, most)) is not None:
            yield _sampled(data, order, layout)
        else:
            yield _iterated(_afresh(data) if isinstance(data, DataLoader) else data, layout, counted, most, stack)


@contextmanager
def _borrowed(loader: Loader) -> Iterator[None]:
    passes = loader.passes
    before = [(vars(holder), dict(vars(holder))) for holder in (passes, passes.workers.sampler)]
    passes.workers, passes.chosen_epoch, passes.ranks_at_len = _afresh(passes.workers), None, None
    try:
        yield
    finally:
        for attributes, values in before:
            attributes.update(values)


def _when_first_asked(make: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    yield from make()


def _afresh(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    """A twin of the loader that shares no pass with it. The last two attributes are those of torchdata's."""
    twin = copy.copy(loader)
    vars(twin).update(_iterator=None, persistent_workers=False, in_order=True, **changes)
    vars(twin).update(next_iter_state=None, _initial_iter_for_state_dict=False)
    return twin


class _Batches:
    """One pass. A rank that has no batch asks for a second, to find one with which to take part."""

    def __init__(self, batches: Iterable[Any], length: int | None, spare: Iterable[Any] = ()) -> None:
        self._batches, self._length, self._spare = batches, length, spare

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("A stream has no length.")
        return self._length

    def __iter__(self) -> Iterator[Any]:
        batches, self._batches = self._batches, self._spare
        return iter(batches)


def _order_of(data: Any, most: int | None) -> list[Any] | None:
    """The indices in each batch of a DataLoader, the same on all ranks unless its sampler deals them out."""
    if not inspection.is_indexed_loader(data) or data.batch_sampler is None:
        return None
    sampler, size = data.sampler, data.batch_size
    shuffles = type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == len(data.dataset)
    if shuffles and size and not data.drop_last and most is None:  # with `most`, keep the shuffle
        return [np.arange(first, min(first + size, len(sampler))) for first in range(0, len(sampler), size)]
    with randomness.preserved_randomness():
        randomness.seed_host(0)
        order = [np.array(batch) for batch in itertools.islice(data.batch_sampler, most)]
    return order if all(batch.ndim == 1 and batch.dtype.kind in "iu" for batch in order) else None


def _sampled(loader: DataLoader[Any], order: list[Any], layout: Layout) -> Share:
    samples, is_ordered = sum(map(len, order)), True
    if layout.world_size > 1:
        own = [zlib.crc32(b",".join(batch.tobytes() for batch in order)), samples, inspection.length_of(loader.dataset)]
        orders, counts, lengths = zip(*_of_data_ranks(own, layout), strict=True)
        if len(set(orders)) == 1 and _are_the_same(_of_data_ranks(_probe(loader, order), layout)):
            order = order[layout.data_rank :: layout.data_size]
        else:
            samples, is_ordered = sum(counts), len(set(orders)) > 1 and len(set(lengths)) == 1
    listed = _Listed(order)

    def indices() -> Iterator[list[int]]:
        if not listed.was_read:
            raise TypeError(f"A {type(loader).__name__} does not follow its batch_sampler. Use camshaft.Loader.")
        for batch in order:
            yield (batch if is_ordered else batch * layout.data_size + layout.data_rank).tolist()

    spare = _afresh(loader, batch_sampler=[[0]]) if inspection.length_of(loader.dataset) else ()
    return Share(_Batches(_afresh(loader, batch_sampler=listed), len(order), spare), indices(), is_ordered, samples)


def _probe(loader: DataLoader[Any], order: list[Any]) -> Any:
    """A checksum of the first, the middle and the last batch."""
    if not order:
        return _NO_BATCH
    probes = [order[place].tolist() for place in sorted({0, len(order) // 2, len(order) - 1})]
    with randomness.preserved_randomness():
        randomness.seed_host(0)
        return _checksum(list(_afresh(loader, batch_sampler=probes)))


class _Listed:
    """A batch sampler whose order is known."""

    def __init__(self, order: list[Any]) -> None:
        self._order, self.was_read = order, False

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[list[int]]:
        self.was_read = True
        return (batch.tolist() for batch in self._order)


def _iterated(data: Any, layout: Layout, counted: bool, most: int | None, stack: ExitStack) -> Share:
    if most is not None:
        data = data[:most] if isinstance(data, list | tuple) else _first(data, most)
    length = len(data) if inspection.has_exact_length(data) else None
    is_same, spare = True, []
    if layout.world_size > 1 and isinstance(data, list | tuple):
        is_same = _are_the_same(_of_data_ranks(_checksum(data) if data else _NO_BATCH, layout))
        length, spare = len(data[layout.data_rank :: layout.data_size] if is_same else data), list(data[:1])
    elif layout.world_size > 1:
        stream = _Stream(data, layout)
        data, length, is_same, spare = stream, None, stream.is_same, stream.first
        stack.push(lambda kind, *_: stream.compare() if kind is None else None)
    waiting: deque[range] = deque()

    def own_batches() -> Iterator[Any]:
        done = 0
        for number, batch in enumerate(data):
            size = _samples_in(batch) if counted else 0
            if not is_same or number % layout.data_size == layout.data_rank:
                if counted:
                    stride, offset = (1, 0) if is_same else (layout.data_size, layout.data_rank)
                    waiting.append(range(done * stride + offset, (done + size) * stride + offset, stride))
                yield batch
            done += size

    return Share(_Batches(own_batches(), length, spare), iter(waiting.popleft, None), is_same)


def _first(batches: Iterable[Any], most: int) -> Iterator[Any]:
    """Unlike `islice`, it starts the data's pass only when it is read, and so under the reader's seed."""
    yield from itertools.islice(batches, most)


class _Stream:
    """A stream, read from one seed on all ranks, so that a shuffle buffer does not make equal streams differ."""

    def __init__(self, data: Any, layout: Layout) -> None:
        with randomness.preserved_randomness():
            randomness.seed_host(0)
            self._rest = iter(data)
            self.first = list(itertools.islice(self._rest, 1))
            self._random = randomness.random_state()
        self.is_same = _are_the_same(_of_data_ranks(_checksum(self.first) if self.first else _NO_BATCH, layout))
        self._layout, self._checksum = layout, 0

    def __iter__(self) -> Iterator[Any]:
        randomness.restore(self._random)  # the engine's reader keeps a stream's draws apart from the model's
        for batch in itertools.chain(self.first, self._rest):
            if self.is_same or self._layout.data_size < self._layout.world_size:
                self._checksum = zlib.crc32(str(_checksum(batch)).encode(), self._checksum)
            yield batch

    def compare(self) -> None:
        if len(set(_of_data_ranks(self._checksum, self._layout))) > 1 and self.is_same:
            raise ValueError(
                "The ranks' streams began with the same batch, so camshaft took them for one stream and shared out its "
                "batches, but they differ later. Give every rank the same stream, or give each rank a stream that "
                "differs from the first batch on."
            )


def _of_data_ranks(mark: Any, layout: Layout) -> list[Any]:
    """Gather the marks, one for each group of ensemble or tensor-parallel peers."""
    marks, peers = gather_json(layout, mark), layout.world_size // layout.data_size
    if any(own != marks[rank - rank % peers] for rank, own in enumerate(marks)):
        raise ValueError(
            "Ensemble and tensor-parallel peers need the same batches, but their batches differ. "
            "Use camshaft.Loader, or give every rank the whole data."
        )
    return marks[::peers]


def _are_the_same(marks: Sequence[Any]) -> bool:
    if len(marks) > 1 and all(mark is None for mark in marks):
        raise ValueError(
            "The batches hold no tensors, arrays, numbers or text, so camshaft cannot tell whether the ranks have "
            "the same data. Use camshaft.Loader."
        )
    return len(set(marks)) == 1


def _checksum(batches: Any) -> int | None:
    def opened(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.cpu()
        return map_leaves(leaf.to_dict(), opened) if hasattr(type(leaf), "to_dict") else leaf  # as a graph has

    return host_checksum(map_leaves(batches, opened))


def _samples_in(batch: Any) -> int:
    size = batch_size(batch)
    while size is None and isinstance(batch, Mapping | list | tuple) and batch:  # text, or other objects
        first = next(iter(batch.values() if isinstance(batch, Mapping) else batch))
        if isinstance(batch, Mapping) or isinstance(first, list | tuple):
            batch = first
        else:
            size = len(batch)
    if size is None:
        raise ValueError(f"camshaft cannot count the samples in a {type(batch).__name__}. Use camshaft.Loader.")
    return size
