"""What can be told about data from the outside."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from camshaft.data import randomness

_PARTS = ("dataset", "collate_fn", "transform", "target_transform", "transforms")
_LISTS_OF_PARTS = ("datasets", "transforms")


def length_of(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError):  # a DataLoader has __len__ even over a stream
        return None


def has_exact_length(data: Any) -> bool:
    if isinstance(data, DataLoader):
        if isinstance(data.dataset, IterableDataset) and data.num_workers:  # each worker may end on a short batch
            return False
        if all(hasattr(data.batch_sampler, name) for name in ("sampler", "max_batch_size")):  # splits, as Opacus's does
            return False
    return length_of(data) is not None


def is_one_shot(data: Any) -> bool:
    return isinstance(data, Iterator)


def has_one_iterator(data: Any) -> bool:
    workers = getattr(getattr(data, "passes", None), "workers", data)  # where a Loader keeps its DataLoader
    return getattr(workers, "persistent_workers", False) or hasattr(data, "state_dict")


def _members(data: Any) -> list[Any]:
    """The data and the objects within it that decide its order, each once."""
    batch_sampler = getattr(data, "batch_sampler", None)
    found = [data, getattr(data, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)]
    if is_stream_loader(data):
        found.append(data.dataset)
    return list({id(member): member for member in found if member is not None}.values())


def set_epoch(data: Any, epoch: int) -> None:
    for member in _members(data):
        if callable(getattr(member, "set_epoch", None)):
            member.set_epoch(epoch)


def own_generators(data: Any) -> list[randomness.Generator]:
    """Those that the data, its samplers and its datasets hold as attributes."""
    owners, dataset = _members(data), getattr(data, "dataset", None)
    while dataset is not None and all(dataset is not owner for owner in owners):
        owners.append(dataset)
        dataset = getattr(dataset, "dataset", None)  # as in a Subset
    values = [value for owner in owners for value in getattr(owner, "__dict__", {}).values()]
    found = [value for value in values if _has_state(value)]
    return list({id(generator): generator for generator in found}.values())


def reachable_generators(data: Any) -> list[randomness.Generator]:
    """`own_generators`, and after them those of joined datasets, transforms and the collate function."""
    found, owners, seen = own_generators(data), _members(data), set[int]()
    for owner in owners:  # the list grows
        if id(owner) in seen:
            continue
        seen.add(id(owner))
        held = getattr(owner, "__dict__", {})
        found += [value for value in held.values() if _has_state(value)]
        owners += [held[name] for name in _PARTS if name in held]
        owners += [part for name in _LISTS_OF_PARTS if isinstance(held.get(name), list | tuple) for part in held[name]]
    return list({id(generator): generator for generator in found}.values())


def generator_states(data: Any) -> list[Any]:
    return [randomness.state_of(generator) for generator in reachable_generators(data)]


def set_generator_states(data: Any, states: list[Any]) -> None:
    for generator, state in zip(reachable_generators(data), states, strict=False):
        randomness.set_state(generator, state)


def _has_state(value: Any) -> bool:
    return isinstance(value, randomness.Generator) and not isinstance(value, random.SystemRandom)


def is_stream_loader(data: Any) -> bool:
    return isinstance(data, DataLoader) and isinstance(data.dataset, IterableDataset)


def is_indexed_loader(data: Any) -> bool:
    return isinstance(data, DataLoader) and not isinstance(data.dataset, IterableDataset)


def has_unsaved_sampler(data: Any) -> bool:
    """Whether a loader that has a `state_dict` uses a sampler that has none, and may draw its order anew."""
    if not is_indexed_loader(data):
        return False
    return not all(
        hasattr(member, "state_dict")
        or type(member) in (BatchSampler, DistributedSampler, SequentialSampler)
        or type(member).__module__.startswith("torchdata.")  # these keep their state in their iterators
        for member in _members(data)
    )


@contextmanager
def without_padding(data: Any) -> Iterator[None]:
    """Make a DistributedSampler yield each sample once, with nothing repeated or dropped."""
    samplers = [member for member in _members(data) if isinstance(member, DistributedSampler)]
    sizes = [(sampler.total_size, sampler.num_samples) for sampler in samplers]
    for sampler in samplers:
        sampler.total_size = len(sampler.dataset)  # type: ignore[arg-type]
        sampler.num_samples = len(range(sampler.rank, sampler.total_size, sampler.num_replicas))
    try:
        yield
    finally:
        for sampler, size in zip(samplers, sizes, strict=True):
            sampler.total_size, sampler.num_samples = size
