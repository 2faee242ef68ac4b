"""Reading a batch as if the generators were seeded before each sample, and as quickly as that allows."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import TensorDataset, default_collate, get_worker_info

from camshaft.common.notices import warn
from camshaft.data import draws, randomness
from camshaft.data.inspection import reachable_generators
from camshaft.data.sources import Located, are_integers, locate, within_subsets

_HARM = "That batch is wrong if the dataset changes its data in place, or caches what it draws."


class Request(NamedTuple):
    """One batch."""

    #: What the pass's draws are seeded by.
    epoch: int | str
    #: The samples' positions in the pass, and their indices in the dataset.
    positions: Sequence[int]
    indices: list[int]


class _Remarked(NamedTuple):
    """A worker's batch with its warnings. Workers are many and short-lived, so the main process speaks for them."""

    batch: Any
    remarks: list[str]


def is_indexed(dataset: Any) -> bool:
    has_methods = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return has_methods and not isinstance(dataset, torch.utils.data.IterableDataset)


def _is_plain_tensors(dataset: Any) -> bool:
    return getattr(type(dataset), "__getitem__", None) is TensorDataset.__getitem__ and all(
        type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested for tensor in dataset.tensors
    )


def _has_own_generator(dataset: Any) -> bool:
    """Whether the dataset holds a random generator. Reading a batch twice would advance that generator twice."""
    return bool(reachable_generators(SimpleNamespace(dataset=dataset)))


class Fetcher:
    """What torch's `DataLoader` takes for the dataset. Each worker has its own copy.

    Code that does not touch the generators gives the same batch whether or not they were seeded. So each
    source's first batch is seeded, and if it uses no generator, later ones are only watched. A batch that does use
    one is read again with seeds, and so is all that follows. A `__getitems__` cannot be seeded by sample, so it
    is watched from the start.
    """

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any], seed: int) -> None:
        self.dataset, self.collate, self.seed = dataset, collate, seed
        self._samples_draw = False
        #: Sources by their ids: those that have had a seeded batch, and those whose `__getitems__` is of no use.
        self._tried: dict[int, Any] = {}
        self._passed_over: dict[int, Any] = {}
        self._remarks: list[str] = []
        self._said: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        # A worker_init_fn looks for the user's dataset at get_worker_info().dataset.
        if name == "dataset" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __getitem__(self, request: Request) -> Any:
        if self.collate is default_collate and _is_plain_tensors(within_subsets(self.dataset, [])[0]):
            dataset, indices = within_subsets(self.dataset, request.indices)
            if are_integers(indices) and isinstance(dataset, TensorDataset):
                rows = torch.tensor(indices, dtype=torch.int64, device="cpu")
                return [tensor[rows].contiguous() for tensor in dataset.tensors]
        batch = self._read(request)
        if not self._remarks:
            return batch
        remarked, self._remarks, worker = _Remarked(batch, self._remarks), [], get_worker_info()
        return remarked if worker is not None and id(worker.dataset) == id(self) else self.received(remarked)

    def received(self, sent: Any) -> Any:
        """Return the batch that a worker has sent, and give each of its warnings once."""
        if type(sent) is not _Remarked:
            return sent
        for remark in sent.remarks:
            if remark not in self._said:
                self._said.add(remark)
                warn(remark)
        return sent.batch

    def seeded(self, request: Request) -> Any:
        return self._seeded(request, Located(self.dataset, request.indices, []), nullcontext())

    def _read(self, request: Request) -> Any:
        if not draws.can_be_noticed():
            return self.seeded(request)
        located = locate(self.dataset, request.indices, self._together)
        if self._samples_draw:
            return self._seeded(request, located, nullcontext())
        if new := [source for source in located.unread if self._tried.get(id(source)) is not source]:
            batch = self._seeded(request, located, draws.Watch(undo=False))
            self._samples_draw |= any(map(_has_own_generator, new))
            self._tried |= {id(source): source for source in new}
            return batch
        return self._watched(request, located)

    def _together(self, source: Any, indices: list[int]) -> list[Any] | None:
        if self._passed_over.get(id(source)) is source or _has_own_generator(source):
            return None
        watch, samples, failure = draws.Watch(undo=True), None, ""
        try:
            with watch:
                samples = source.__getitems__(indices)
        except Exception as error:  # if the fault is in the data, __getitem__ will raise it
            failure = f"raised {type(error).__name__}"
        if not watch.used and isinstance(samples, list) and len(samples) == len(indices):
            return samples
        if watch.used or not failure:
            self._passed_over[id(source)] = source
            failure = "draws random numbers" if watch.used else "does not return a list of the samples"
        self._remarks.append(
            f"{type(source).__name__}.__getitems__ {failure}, so a batch was read a second time, by __getitem__. "
            f"{_HARM} To have each sample read once, set the dataset's __getitems__ to None."
        )
        return None

    def _seed(self, request: Request, position: int) -> None:
        randomness.seed_host(randomness.derive_seed(self.seed, request.epoch, position))

    def _seeded(self, request: Request, located: Located, watch: draws.Watch | nullcontext[None]) -> Any:
        samples = []
        with _own_generators():
            for position, key in zip(request.positions, located.keys, strict=True):
                self._seed(request, position)
                with watch:
                    samples.append(located.holder[key])
                self._samples_draw |= isinstance(watch, draws.Watch) and watch.used
            return self.collate(samples)

    def _watched(self, request: Request, located: Located) -> Any:
        # Another collate function may change its rows, so it gets one call, with the seed that it might need.
        watch, is_default, holder = draws.Watch(undo=True), self.collate is default_collate, located.holder
        try:
            with watch:
                samples = [holder[key] for key in located.keys]
                batch = self.collate(samples) if is_default else None
        except Exception:
            if not watch.used:  # otherwise the unseeded draws may be the cause, so read again with seeds
                raise
        if watch.used:
            self._samples_draw = True
            self._remarks.append(
                "The dataset drew random numbers after a first batch that drew none, so one batch was read a second "
                f"time, with its seeds. {_HARM} To have each sample read once, call torch.initial_seed() at the "
                "start of the dataset's __getitem__."
            )
            return self._seeded(request, located, nullcontext())
        if is_default:
            return batch
        with _own_generators():
            self._seed(request, request.positions[-1])  # the samples have left the last one's seed untouched
            return self.collate(samples)


def _own_generators() -> AbstractContextManager[None]:
    return randomness.preserved_randomness() if get_worker_info() is None else nullcontext()
