"""Reading a batch as if the generators were seeded before each sample, and as quickly as that allows."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate, get_worker_info

from camshaft.common.notices import warn
from camshaft.data import draws, randomness
from camshaft.data.batches import host_checksum
from camshaft.data.inspection import reachable_generators


class Request(NamedTuple):
    """One batch."""

    #: What the pass's draws are seeded by.
    epoch: int | str
    #: The samples' positions in the pass, and their indices in the dataset.
    positions: Sequence[int]
    indices: list[int]


def is_indexed(dataset: Any) -> bool:
    has_methods = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return has_methods and not isinstance(dataset, torch.utils.data.IterableDataset)


class SampleReader:
    """Reads several samples through `__getitems__`, once that has been seen to give what `__getitem__` gives.

    Only `__getitem__` can be seeded by sample, so a batch must not depend on which of the two has read it.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._together: bool | None = None

    def read(self, indices: list[int]) -> list[Any]:
        dataset, indices = _within_subsets(self._dataset, indices)
        if len(indices) == 1 or self._together is False or not _has_getitems(dataset):
            return [dataset[index] for index in indices]
        if self._together:
            return list(dataset.__getitems__(indices))
        with (watch := draws.Watch(undo=False)):
            samples, others = [dataset[index] for index in indices], dataset.__getitems__(indices)
        is_list = isinstance(others, list | tuple) and len(others) == len(samples)
        self._together = is_list and list(map(host_checksum, others)) == list(map(host_checksum, samples))
        if not self._together and not watch.used:
            warn(
                f"{type(dataset).__name__}.__getitems__ does not return the list of samples that __getitem__ gives, "
                "so they are read one at a time, which is slower. Move what works on a whole batch to collate_fn."
            )
        return samples


def _within_subsets(dataset: Any, indices: list[int]) -> tuple[Any, list[int]]:
    while getattr(type(dataset), "__getitem__", None) is Subset.__getitem__:
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    return dataset, indices


def _has_getitems(dataset: Any) -> bool:
    """One that is inherited past an override of `__getitem__`, or lent by `__getattr__`, would bypass a transform."""
    for cls in type(dataset).__mro__:
        if "__getitems__" in vars(cls) or "__getitem__" in vars(cls):
            return callable(vars(cls).get("__getitems__"))
    return False


def _is_plain_tensors(dataset: Any) -> bool:
    return getattr(type(dataset), "__getitem__", None) is TensorDataset.__getitem__ and all(
        type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested for tensor in dataset.tensors
    )


class Fetcher:
    """What torch's `DataLoader` takes for the dataset. Each worker has its own copy.

    Code that does not touch the generators gives the same batch whether or not they were seeded. So the
    first batch is seeded, and if it uses no generator, later ones are only watched. A batch that does use
    one is read again with seeds, and so is all that follows.
    """

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any], seed: int) -> None:
        self.dataset, self.collate, self.seed = dataset, collate, seed
        self._tried = self._samples_draw = self._collate_draws = False
        self._samples = SampleReader(dataset)

    def __getattr__(self, name: str) -> Any:
        # A worker_init_fn looks for the user's dataset at get_worker_info().dataset.
        if name == "dataset" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __getitem__(self, request: Request) -> Any:
        if self.collate is default_collate and _is_plain_tensors(_within_subsets(self.dataset, [])[0]):
            dataset, indices = _within_subsets(self.dataset, request.indices)
            rows = torch.tensor(indices, dtype=torch.int64, device="cpu")
            return [tensor[rows].contiguous() for tensor in dataset.tensors]
        if self._samples_draw or not draws.can_be_noticed():
            return self.seeded(request)
        return self._watched(request) if self._tried else self._try(request)

    def seeded(self, request: Request) -> Any:
        samples = []
        with _own_generators():
            for position, index in zip(request.positions, request.indices, strict=True):
                self._seed(request, position)
                samples.append(self.dataset[index])
            return self.collate(samples)

    def _seed(self, request: Request, position: int) -> None:
        randomness.seed_host(randomness.derive_seed(self.seed, request.epoch, position))

    def _try(self, request: Request) -> Any:
        """Read as `seeded` does, and note what draws."""
        samples, watch = [], draws.Watch(undo=False)
        with _own_generators():
            for position, index in zip(request.positions, request.indices, strict=True):
                self._seed(request, position)
                with watch:
                    samples.append(self.dataset[index])
                self._samples_draw |= watch.used
            with watch:
                batch = self.collate(samples)
        # What has a generator of its own must never be called twice for one batch.
        self._samples_draw |= bool(reachable_generators(SimpleNamespace(dataset=self.dataset)))
        self._collate_draws |= watch.used or bool(reachable_generators(SimpleNamespace(collate_fn=self.collate)))
        self._tried = True
        return batch

    def _watched(self, request: Request) -> Any:
        watch, collate_draws = draws.Watch(undo=True), self._collate_draws
        try:
            with watch:
                samples = self._samples.read(request.indices)
                batch = None if collate_draws else self.collate(samples)
        except Exception:
            if not watch.used:  # otherwise the failure may come of numbers that the sample is not meant to get
                raise
        if watch.used:
            return self._read_again(request)
        if not collate_draws:
            return batch
        with _own_generators():
            self._seed(request, request.positions[-1])  # the samples have left the last one's seed untouched
            return self.collate(samples)

    def _read_again(self, request: Request) -> Any:
        collate_drew = self._collate_draws
        batch = self._try(request)
        if not self._samples_draw and self._collate_draws == collate_drew:
            self._samples_draw = True
            warn(
                f"Random numbers were drawn while the samples from position {request.positions[0]} were read, but none "
                "when they were read again with their seeds. If the dataset caches what it draws, this one batch is "
                "not the same in every run. To have every read seeded, call random.random() in its __getitem__."
            )
        return batch


def _own_generators() -> AbstractContextManager[None]:
    return randomness.preserved() if get_worker_info() is None else nullcontext()
