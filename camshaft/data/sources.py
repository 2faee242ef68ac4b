"""Following a batch's indices through datasets that only pass them on, to the sources that hold the samples."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, StackDataset, Subset

#: Hugging Face's formats in which a row depends on the rows that are read with it, or a batch is no list of rows.
_FORMATS_BY_SAMPLE = ("custom", "arrow", "pandas", "polars")

#: Gives a source's samples at some indices, or None if they are to be read one at a time.
ReadTogether = Callable[[Any, list[int]], list[Any] | None]


class Located(NamedTuple):
    """A batch whose samples are `holder[key]` for each key."""

    holder: Any
    keys: Sequence[Any]
    #: The sources that taking those samples will call. The others have been read already.
    unread: list[Any]


class Joined:
    """A dataset that takes each sample from one of several."""

    datasets: list[Any]

    def _locate(self, index: int) -> tuple[int, int]:
        """The source of a sample, and its index there."""
        raise NotImplementedError

    def __getitem__(self, index: int) -> Any:
        source, own_index = self._locate(index)
        return self.datasets[source][own_index]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        places = list(map(self._locate, indices))
        holder, keys, _ = _among(self.datasets, places, lambda source, own: source.__getitems__(own))
        return [holder[key] for key in keys]


def locate(dataset: Any, indices: list[Any], together: ReadTogether | None) -> Located:
    """Read with `together` what has a `__getitems__`, and leave the rest for the caller, who can seed each sample."""
    dataset, indices = within_subsets(dataset, indices)
    getitem = getattr(type(dataset), "__getitem__", None)
    if getitem is StackDataset.__getitem__:
        return _stacked(dataset.datasets, indices, together)
    if getitem is Joined.__getitem__ and are_integers(indices):
        return _among(dataset.datasets, list(map(dataset._locate, indices)), together)  # noqa: SLF001
    if getitem is ConcatDataset.__getitem__ and are_integers(indices):
        if min(indices) >= 0 and max(indices) < len(dataset):  # torch reads its parts by sample too
            return _among(dataset.datasets, list(map(partial(_place, dataset.cumulative_sizes), indices)), None)
    elif together is not None and _reads_batches(dataset) and are_integers(indices):
        samples = together(dataset, list(map(int, indices)))
        if samples is not None:
            return Located(samples, range(len(indices)), [])
    return Located(dataset, indices, [dataset])


def within_subsets(dataset: Any, indices: list[Any]) -> tuple[Any, list[Any]]:
    while getattr(type(dataset), "__getitem__", None) is Subset.__getitem__ and are_integers(indices):
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    return dataset, indices


def are_integers(indices: list[Any]) -> bool:
    """A `Subset` may hold anything that its dataset can be indexed with, such as masks or tensors of one element."""
    return set(map(type, indices)) <= {int} or all(
        index.ndim == 0 and index.dtype in (torch.int64, torch.int32)
        if isinstance(index, Tensor)
        else type(index) is int or isinstance(index, np.integer)
        for index in indices
    )


def _reads_batches(dataset: Any) -> bool:
    """A `__getitems__` that is inherited past a `__getitem__`, or lent by `__getattr__`, would bypass a transform."""
    for cls in type(dataset).__mro__:
        if "__getitems__" in vars(cls) or "__getitem__" in vars(cls):
            if not callable(vars(cls).get("__getitems__")) or dataset.__getitems__ is None:
                return False
            form = getattr(dataset, "format", None)
            return not (isinstance(form, Mapping) and form.get("type") in _FORMATS_BY_SAMPLE)
    return False


def _place(ends: list[int], index: Any) -> tuple[int, Any]:
    part = bisect_right(ends, index)
    return part, index - ends[part - 1] if part else index


class _Lazy:
    def __init__(self, sample_at: Callable[[int], Any]) -> None:
        self._sample_at = sample_at

    def __getitem__(self, position: int) -> Any:
        return self._sample_at(position)


def _among(datasets: list[Any], places: list[tuple[int, Any]], together: ReadTogether | None) -> Located:
    by_source, turns = dict[int, list[Any]](), list[tuple[int, int]]()
    for source, index in places:
        own = by_source.setdefault(source, [])
        turns.append((source, len(own)))
        own.append(index)
    parts = {source: locate(datasets[source], own, together) for source, own in by_source.items()}

    def sample_at(position: int) -> Any:
        source, turn = turns[position]
        return parts[source].holder[parts[source].keys[turn]]

    return Located(_Lazy(sample_at), range(len(places)), [each for part in parts.values() for each in part.unread])


def _stacked(datasets: Any, indices: list[Any], together: ReadTogether | None) -> Located:
    is_named = isinstance(datasets, dict)
    parts = [locate(dataset, indices, together) for dataset in (datasets.values() if is_named else datasets)]

    def sample_at(position: int) -> Any:
        values = [part.holder[part.keys[position]] for part in parts]
        return dict(zip(datasets, values, strict=True)) if is_named else tuple(values)

    return Located(_Lazy(sample_at), range(len(indices)), [each for part in parts for each in part.unread])
